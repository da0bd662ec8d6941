"""The step loop: one thread that owns the scheduler, the cache and the runner."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from playhead.cache.pages import PageCache
from playhead.engine.job import Choice, Job
from playhead.engine.loading import Loaded
from playhead.engine.metrics import Metrics
from playhead.engine.outbox import Outbox
from playhead.engine.residents import Residents
from playhead.engine.speculating import make_speculator
from playhead.errors import EngineError, OverloadedError, RequestError
from playhead.plan.settings import Settings
from playhead.runner.runner import Pending
from playhead.scheduler.request import Finish, Progress, Request
from playhead.scheduler.scheduler import Scheduler
from playhead.step import Step

log = logging.getLogger(__name__)


class StepLoop:
    def __init__(self, loaded: Loaded, settings: Settings) -> None:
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
        self._runner = loaded.runner
        self._draft_runner = loaded.draft_runner
        self._backend = loaded.backend
        self._capacity = capacity
        self._flights: deque[tuple[Step, Pending, float]] = deque()  # With the time of each start.
        self._last_end = time.monotonic()  # Of a step, or of a wait for work.
        self._choices: dict[Request, Choice] = {}
        self._queued: dict[Request, None] = {}
        self._outbox = Outbox()

        # Other threads touch only these.
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._door = threading.Lock()
        self._unfinished = 0
        self._room = settings.max_queued_requests and settings.max_queued_requests + capacity.seats
        self._stopped: str | None = None
        self._pid = os.getpid()

        self._thread = threading.Thread(target=self._run, name="playhead-steps", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        return self._stopped is None

    @property
    def unfinished(self) -> int:
        return self._unfinished

    def check_size(self, requests: int) -> None:
        if self._room and requests > self._room:
            raise RequestError(
                "prompt", f"{requests} choices in all are more than the queue holds ({self._room})"
            )

    def check_open(self) -> None:
        if os.getpid() != self._pid:
            raise EngineError("an engine does not survive fork(); open one in the child process")
        if self._stopped:
            raise EngineError(self._stopped)

    def call(self, command: Callable[[], None]) -> None:
        """Has the loop's thread run it, between two steps."""
        self._commands.put(command)

    def submit(self, job: Job) -> None:
        self.check_open()  # First without the lock, which a fork may have copied while held.
        with self._door:
            self.check_open()
            if self._room and self._unfinished + len(job.choices) > self._room:
                raise OverloadedError("the queue is full (--max-queued-requests); retry shortly")
            self._unfinished += len(job.choices)
            self._commands.put(lambda: self._start(job))

    def cancel(self, job: Job) -> None:
        self._commands.put(lambda: self._cancel(job))

    def stop(self) -> None:
        self._close_door("the engine is closed")
        self._commands.put(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join()
            self.residents.close()
            for runner in filter(None, (self._runner, self._draft_runner)):
                runner.close()
            self._backend.close()

    def _close_door(self, reason: str) -> str:
        with self._door:
            self._stopped = self._stopped or reason
            return self._stopped

    def _run(self) -> None:
        try:
            while not self._stopped:
                self._take_commands()
                busy = self._turn()
                self._outbox.send()
                if not busy and not self._stopped:
                    self._commands.get()()
                    self._last_end = time.monotonic()
        except Exception:
            log.exception("the step loop has failed")
        reason = self._close_door("the step loop has failed; see the log")
        self._take_commands()
        for job in {choice.job for choice in self._choices.values()}:
            self._outbox.add(job.mailbox, EngineError(reason))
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

    def _end_step(self, step: Step, pending: Pending, started: float) -> None:
        result, now = pending(), time.monotonic()
        self.metrics.step_time.observe(now - max(started, self._last_end))
        seconds, self._last_end = now - self._last_end, now
        progress = self.scheduler.commit(result)
        self.metrics.generated_tokens.inc(sum(len(each.generated) for each in progress))
        for each in progress:
            self._advance(each, now)
        if self.speculator:
            self._outbox.send()  # Readers need not wait for the drafting.
            self.metrics.drafted.inc(sum(len(span.drafts) for span in step))
            self.metrics.accepted.inc(sum(len(each.generated[1:]) for each in progress))
            self.speculator.after_step(
                sum(span.end - span.start for span in step), seconds, progress
            )

    def _start_step(self, step: Step) -> None:
        metrics, started = self.metrics, time.monotonic()
        if any(span.admission for span in step):
            for request in [
                request for request in self.scheduler.running if request in self._queued
            ]:
                del self._queued[request]
                metrics.queue_time.observe(started - self._choices[request].job.arrived)
                metrics.prompt_tokens.inc(request.prompt_length)
                metrics.cached_tokens.inc(request.cached_tokens or 0)
        self._flights.append((step, self._runner.run(step), started))
        (metrics.eager_steps if self._runner.eager else metrics.replays).inc()
        tokens = sum(span.end - span.start for span in step)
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
            if choice.last_token_at is None:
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
            error = EngineError(
                "the model's output for this request is not finite; "
                "if its keys or values overflow float16, --kv-cache-dtype float32 helps"
            )
            self._fail(job, error)
        elif output := choice.take_output():
            self._outbox.add(job.mailbox, output)
            if output.finish_reason:
                self._forget(choice, output.finish_reason)

    def _fail(self, job: Job, error: EngineError) -> None:
        self._outbox.add(job.mailbox, error)
        self._cancel(job, "error")

    def _fail_adapter(self, digest: str) -> None:
        for job in {choice.job for choice in self._choices.values() if choice.job.digest == digest}:
            self._fail(job, EngineError("the adapter cannot be read back from disk; see the log"))

    def _start(self, job: Job) -> None:
        for choice in job.choices:
            self._choices[choice.request] = choice
            if job.adapter:
                self.residents.hold(job.adapter.version)
            if choice.request.finish:  # It asks for no token and no score.
                self._report(choice)
            else:
                self._queued[choice.request] = None
                self.scheduler.add(choice.request)

    def _cancel(self, job: Job, reason: Finish = "cancelled") -> None:
        self._outbox.add(job.mailbox, None)
        for choice in job.choices:
            if choice.request in self._choices:
                self.scheduler.finish(choice.request, reason)
                self._forget(choice, choice.request.finish or reason)

    def _forget(self, choice: Choice, reason: str) -> None:
        """The one place where a request ends."""
        del self._choices[choice.request]
        self._queued.pop(choice.request, None)
        with self._door:
            self._unfinished -= 1
        self.metrics.finished.labels(reason).inc()
        self.metrics.request_time.observe(time.monotonic() - choice.job.arrived)
        if adapter := choice.job.adapter:
            self.residents.release(adapter.version)
            adapter.counters.add(choice.request)
        del choice.job  # Or the cycle would keep the job's adapter on disk until a collection.
