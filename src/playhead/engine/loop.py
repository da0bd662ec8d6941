"""The step loop: one thread that owns the scheduler, the cache and the runner."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from playhead.cache.pages import PageCache
from playhead.engine.door import CLOSED, Door
from playhead.engine.job import Choice, Job
from playhead.engine.loading import Loaded
from playhead.engine.masks import Masker
from playhead.engine.metrics import Metrics
from playhead.engine.outbox import Outbox
from playhead.engine.residents import Residents
from playhead.engine.speculating import make_speculator
from playhead.errors import EngineError, GrammarError
from playhead.plan.settings import Settings
from playhead.runner.runner import Pending
from playhead.scheduler.request import Finish, Progress, Request
from playhead.scheduler.scheduler import Scheduler
from playhead.step import Step

log = logging.getLogger(__name__)

_NOT_FINITE = (
    "the model's output for this request is not finite; "
    "if its keys or values overflow float16, --kv-cache-dtype float32 or bfloat16 helps"
)


class StepLoop:
    def __init__(self, loaded: Loaded, settings: Settings, threads: int) -> None:
        capacity = loaded.plan.layout.capacity
        cache = PageCache(capacity.pages, share_prefixes=not settings.disable_radix_cache)
        self.scheduler: Scheduler = Scheduler(
            capacity, cache, lambda a: self.residents.ready(a), lambda a: self.residents.size(a)
        )
        self.metrics = Metrics(self.scheduler, loaded.runner.slots.resident)
        self.residents: Residents = Residents(
            loaded.runner.slots,
            loaded.plan.resident_adapters,
            self.metrics,
            in_turn=lambda: self.scheduler.turns.holders,
            on_loop=self.call,
            on_lost=self._fail_adapter,
        )
        self.speculator = make_speculator(loaded, settings, self.scheduler)
        self._masker = Masker(self.scheduler, capacity.mask_words, threads)
        self._runner = loaded.runner
        self._draft_runner = loaded.draft_runner
        self._backend = loaded.backend
        self._leader = loaded.leader
        self._capacity = capacity
        self._flights: deque[tuple[Step, Pending, int, float]] = deque()  # With tokens and start.
        self._last_end = time.monotonic()  # Of a step, or of a wait for work.
        self._choices: dict[Request, Choice] = {}
        self._outbox = Outbox()

        # Other threads touch only these.
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.door = Door(settings, capacity.seats)

        self._thread = threading.Thread(target=self._run, name="playhead-steps", daemon=True)
        self._thread.start()
        if self._leader:
            self._leader.watch(self._halt)

    def call(self, command: Callable[[], None]) -> None:
        """Has the loop's thread run it, between two steps."""
        self._commands.put(command)

    def submit(self, job: Job) -> None:
        self.door.enter(len(job.choices), lambda: self.call(lambda: self._start(job)))

    def cancel(self, job: Job) -> None:
        self.call(lambda: self._cancel(job))

    def abort(self, job: Job) -> None:
        """Unlike a cancelled job, it gets a last output for each choice."""
        self.call(lambda: self._abort(job))

    def flush_cache(self) -> None:
        """It takes effect before any job that is submitted afterwards."""
        self.call(self.scheduler.cache.flush)

    def stop(self) -> None:
        self._halt(CLOSED)
        if threading.current_thread() is not self._thread:
            self._thread.join()
            self.residents.close()
            for runner in filter(None, (self._runner, self._draft_runner)):
                runner.close()
            if self._leader:
                self._leader.close()
            self._backend.close()

    def _halt(self, reason: str) -> None:
        self.door.close(reason)
        self.call(lambda: None)

    def _run(self) -> None:
        try:
            while not self.door.closed:
                self._take_commands()
                busy = self._turn()
                self._outbox.send()
                if not busy and not self.door.closed:
                    self._commands.get()()
                    self._last_end = time.monotonic()
        except Exception:
            log.exception("the step loop has failed")
        self.door.close("the step loop has failed; see the log")
        self._take_commands()
        for job in {choice.job for choice in self._choices.values()}:
            self._outbox.add(job.mailbox, self.door.error())
        self._outbox.send()

    def _take_commands(self) -> None:
        while not self._commands.empty():
            self._commands.get()()

    def _turn(self) -> bool:
        """Returns false if nothing can happen until a command comes."""
        preemptions = self.scheduler.preemptions
        drafting = self.speculator and self.speculator.wants_drafts
        step = () if drafting and self._flights else self.scheduler.schedule()
        if self.scheduler.preemptions > preemptions:
            self.metrics.preemptions.inc(self.scheduler.preemptions - preemptions)
        if step:
            self._start_step(step)
        if not self._flights:
            return False
        if not step or len(self._flights) == self._backend.steps_in_flight:
            self._end_step(*self._flights.popleft())
        return True

    def _end_step(self, step: Step, pending: Pending, tokens: int, started: float) -> None:
        result, now = pending(), time.monotonic()
        self.metrics.step_time.observe(now - max(started, self._last_end))
        seconds, self._last_end = now - self._last_end, now
        self.door.note_progress()
        progress = self.scheduler.commit(result)
        self.metrics.generated_tokens.inc(sum(len(each.generated) for each in progress))
        for each in progress:
            self._advance(each, now)
        if self.speculator:
            self._outbox.send()  # Readers need not wait for the drafting.
            self.metrics.drafted.inc(sum(len(span.drafts) for span in step))
            self.metrics.accepted.inc(sum(len(each.generated[1:]) for each in progress))
            self.speculator.after_step(tokens, seconds, progress)

    def _start_step(self, step: Step) -> None:
        metrics, started = self.metrics, time.monotonic()
        if any(span.admission for span in step):
            for choice in (self._choices[request] for request in self.scheduler.running):
                if choice.started_at:
                    continue
                choice.started_at, request = started, choice.request
                metrics.queue_time.observe(started - choice.job.arrived)
                metrics.prompt_tokens.inc(request.prompt_length)
                metrics.cached_tokens.inc(request.cached_tokens or 0)
        masking = self._masker.masking(step, (flight[:2] for flight in self._flights))
        tokens = sum(span.end - span.start for span in step)
        self._flights.append((step, self._runner.run(step, masking), tokens, started))
        (metrics.eager_steps if self._runner.eager else metrics.replays).inc()
        metrics.step_tokens.inc(tokens)
        if self._capacity.buckets:
            bucket = self._capacity.padded(tokens)
            metrics.padded_tokens.inc(bucket - tokens)
            metrics.bucket_replays.labels(bucket).inc(not self._runner.eager)

    def _advance(self, progress: Progress, now: float) -> None:
        choice = self._choices.get(progress.request)
        if choice is None:  # Another choice of its job has just failed.
            return
        if progress.generated:
            if not choice.first_token_at:
                choice.first_token_at = now
                self.metrics.first_token.observe(now - choice.job.arrived)
            else:
                self.metrics.between_tokens.observe(now - choice.last_token_at)
            choice.last_token_at = now
        if choice.add(progress):
            choice.request.finish = "stop"  # Whatever the drafts after it came to.
            self.scheduler.finish(choice.request, "stop")
        self._report(choice)

    def _report(self, choice: Choice) -> None:
        job, finish = choice.job, choice.request.finish
        if finish == "error":
            problem = choice.matcher and choice.matcher.error
            self._fail(
                job,
                GrammarError(f"the grammar cannot go on: {problem}")
                if problem
                else EngineError(_NOT_FINITE),
            )
        elif output := choice.take_output():
            self._outbox.add(job.mailbox, output)
            if output.finish_reason:
                self._forget(choice, output.finish_reason)

    def _fail(self, job: Job, error: EngineError) -> None:
        self._outbox.add(job.mailbox, error)
        self._cancel(job, "error")

    def _fail_adapter(self, digest: str) -> None:
        for job in {
            choice.job for request, choice in self._choices.items() if request.adapter == digest
        }:
            self._fail(job, EngineError("the adapter cannot be read back from disk; see the log"))

    def _start(self, job: Job) -> None:
        for choice in job.choices:
            self._choices[choice.request] = choice
            if choice.version:
                self.residents.hold(choice.version)
            if choice.request.finish:  # It asks for no token and no score.
                self._report(choice)
            else:
                self.scheduler.add(choice.request)
                self._masker.add(choice.request, choice.matcher, choice.bans)

    def _abort(self, job: Job) -> None:
        for choice in job.choices:
            if choice.request in self._choices:
                self.scheduler.finish(choice.request, "abort")
                self._report(choice)

    def _cancel(self, job: Job, reason: Finish = "cancelled") -> None:
        self._outbox.add(job.mailbox, None)
        for choice in job.choices:
            if choice.request in self._choices:
                self.scheduler.finish(choice.request, reason)
                self._forget(choice, choice.request.finish or reason)

    def _forget(self, choice: Choice, reason: str) -> None:
        """The one place where a request ends."""
        del self._choices[choice.request]
        self._masker.remove(choice.request)
        self.door.leave(1)
        times = choice.job.arrived, choice.started_at, choice.first_token_at, time.monotonic()
        self.metrics.note_end(choice.request, reason, *times)
        if choice.version:
            self.residents.release(choice.version)
        if adapter := choice.job.adapter:
            adapter.counters.add(choice.request)
        del choice.job  # Or the cycle would keep the job's adapter on disk until a collection.
