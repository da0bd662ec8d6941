"""The step loop, which does continuous batching: take new work, schedule, run, commit, report.

One thread owns the scheduler, the KV cache and the runner. Other threads send it commands.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple, Protocol

import numpy as np

from playhead.core.adapter_cache import AdapterCache
from playhead.core.admission import CLOSED, AdmissionQueue
from playhead.core.cache.cache import BlockCache
from playhead.core.cache.transfer import Transfers
from playhead.core.handles import HandleTable
from playhead.core.masks import Masker
from playhead.core.metrics import Metrics
from playhead.core.pausing import PauseGate
from playhead.core.scheduler.request import NO_TOKEN
from playhead.core.scheduler.scheduler import Scheduler
from playhead.core.speculation.choosing import make_speculator
from playhead.core.tiers.tier import Tier
from playhead.core.tiers.tiered import TieredCache
from playhead.core.tracker import Client, RequestTracker
from playhead.messages import Control, Report, ServedWeights, Status, Submission
from playhead.runtime.loading import RecordedModel
from playhead.runtime.parallel.leader import Leader
from playhead.runtime.runner import Pending
from playhead.settings import Settings
from playhead.step import Step

log = logging.getLogger(__name__)


class Role(Protocol):
    """One side of split prefill and decode, as the loop's thread calls it."""

    def between_steps(self) -> None: ...

    def problems(self) -> list[str]:
        """Returns what keeps prompts from being split now. Any thread may call it."""

    def close(self) -> None: ...


class _InFlight(NamedTuple):
    """A step that has been started, and whose result has not been committed."""

    step: Step
    pending: Pending
    tokens: int
    started: float


class StepLoop:
    """Runs steps on a thread of its own, from when it is made until `stop`."""

    def __init__(
        self,
        model: RecordedModel,
        leader: Leader | None,
        settings: Settings,
        threads: int,
        tiers: Sequence[Tier] = (),
    ) -> None:
        capacity = model.plan.layout.capacity
        shares_prefixes = not (settings.disable_radix_cache or capacity.whole_texts)
        # Blocks move between servers through the tree, even where no other request may find them.
        has_tree = shares_prefixes or bool(
            settings.disaggregation_mode and not capacity.vector_width
        )
        cache = BlockCache(capacity, has_tree, model.identity)
        self._transfers = Transfers(cache, model.runner.program.blocks, shares_prefixes)
        self._role: Role | None = None
        self.scheduler: Scheduler = Scheduler(
            capacity,
            cache,
            lambda digest: self.adapter_cache.ready(digest),
            lambda digest: self.adapter_cache.size(digest),
            None
            if settings.disable_priority_preemption
            else settings.priority_scheduling_preemption_threshold,
            self._transfers,
        )
        self.metrics = Metrics(self.scheduler, model.runner.slots.resident)
        self._tiers: TieredCache | None = None
        if tiers:
            touch = model.runner.program.touch_blocks
            self._tiers = TieredCache(self._transfers, tiers, self.metrics, self.wake, touch)
        self.adapter_cache: AdapterCache = AdapterCache(
            model.runner.slots,
            model.plan.resident_adapters,
            self.metrics,
            scheduled=lambda: self.scheduler.rotation.holders,
            on_loop=self.call,
            on_lost=lambda digest: self.tracker.fail_adapter(digest),
        )
        self.speculator = make_speculator(model, settings, self.scheduler)
        self._masker = Masker(self.scheduler, capacity, threads, self.wake)
        self._runner = model.runner
        self._draft_runner = model.draft_runner
        self._backend = model.backend
        self._leader = leader
        self._capacity = capacity
        self._stages = settings.pp_size
        self._most_in_flight = max(self._stages, model.backend.steps_in_flight)
        self._in_flight: deque[_InFlight] = deque()
        self._last_end = time.monotonic()  # Of a step, or of a wait for work.

        # Other threads change only these three.
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.admission = AdmissionQueue(settings, capacity.seats, bool(capacity.vector_width))
        self.handles = HandleTable()

        self.tracker: RequestTracker = RequestTracker(
            self.scheduler,
            self._masker,
            self.adapter_cache,
            self.metrics,
            self.admission,
            self.handles,
            settings.urgency,
        )
        self.gate = PauseGate(self.scheduler, self.tracker, self.admission, self.wake)
        self.weights = ServedWeights()
        self._thread = threading.Thread(target=self._run, name="playhead-steps", daemon=True)
        self._thread.start()
        if leader:
            leader.watch(self.halt)

    def call(self, command: Callable[[], None]) -> None:
        """Has the loop's thread run `command` between two steps. Commands run in order."""
        self._commands.put(command)

    @property
    def transfers(self) -> Transfers:
        return self._transfers

    def attach(self, role: Role) -> None:
        """Gives the loop its role. It must come before any request."""
        self.call(self._transfers.measure)
        self._role = role

    @property
    def overlaps_steps(self) -> bool:
        """Whether a device runs the steps, so that the host is free meanwhile."""
        return self._backend.steps_in_flight > 1

    def status(self) -> Status:
        """Returns the health and the load, without waiting for a step."""
        admission, cache = self.admission, self.scheduler.cache
        waiting = [len(request.tokens) for request in list(self.scheduler.waiting)]
        waiting += self.gate.held_prompts()
        return Status(
            closed=admission.error() if admission.closed else None,
            fault=admission.fault,
            unfinished=admission.unfinished,
            running=len(self.scheduler.running),
            waiting=len(waiting),
            waiting_tokens=sum(waiting),
            used_tokens=cache.used_tokens,
            capacity_tokens=cache.capacity_tokens,
            is_paused=admission.is_paused,
            weights=self.weights,
            split_problems=role.problems() if (role := self._role) else (),
        )

    def flush_cache(self) -> Future[None] | None:
        """Empties the prefix cache, before any request that is submitted afterwards.

        With tiers, it returns a future that ends once they are empty too.
        """
        cache, tiers = self.scheduler.cache, self._tiers
        if not tiers:
            self.call(cache.flush)
            return None
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()  # A client that hangs up does not stop it.

        def flush() -> None:
            cache.flush()
            tiers.flush(done)

        self.admission.enter(0, "", partial(self.call, flush))
        return done

    def renew_cache(self, identity: str, retract: bool) -> None:
        """Drops what the old weights have computed. It is for the loop's thread, between steps.

        Unless they are retracted, running requests keep their own keys and values.
        """
        scheduler = self.scheduler
        if retract:
            scheduler.retract()
        scheduler.walks.restart()
        # Their images or audio have been through the old encoder.
        self.tracker.abort(lambda request: request.supplied and request not in scheduler.running)
        for request in scheduler.waiting:
            request.forget_version()
        self.tracker.score_again()
        scheduler.rotation.holders.clear()  # An adapter's size may have changed.
        scheduler.cache.flush(identity)
        if self._tiers:
            self._tiers.flush(Future(), identity)

    def name_weights(self, weights: ServedWeights) -> None:
        """Names the weights of the steps that follow. It is for the loop's thread."""
        self.weights = weights
        self.tracker.name_weights(weights.version)

    def stop(self) -> None:
        """Ends the thread, and frees the model."""
        self.halt(CLOSED)
        if threading.current_thread() is not self._thread:
            self._thread.join()
            self._in_flight.clear()
            if self.admission.closed == CLOSED:  # A failure may have left the cache in pieces.
                self.scheduler.cache.flush()
            self.adapter_cache.close()
            del self._transfers.store
            self._runner.close()
            if self._draft_runner:
                self._draft_runner.close()
            if self._leader:
                self._leader.close()
            self._backend.close()

    def halt(self, reason: str) -> None:
        """Stops the steps. Requests fail with `reason` from now on."""
        self.admission.close(reason)
        self.wake()

    def wake(self) -> None:
        """Ends the loop's wait for work, if it is waiting."""
        self.call(lambda: None)

    def _run(self) -> None:
        try:
            while not self.admission.closed:
                self._run_commands()
                self.gate.between_steps()
                self.tracker.send_reports()
                if self._role:
                    self._role.between_steps()
                if self._tiers:
                    self._tiers.between_steps()
                busy = self._advance()
                if not busy and not self.admission.closed:
                    self._wait_for_command()
                    self._last_end = time.monotonic()
        except Exception:
            if not (self._leader and self._leader.finds_loss()):
                log.exception("the step loop has failed")
        self.admission.close("the step loop has failed; see the log")
        self._run_commands()
        self.gate.close()
        self.tracker.fail_all()
        if self._role:
            self._role.close()
            self._role = None
        if self._tiers:
            self._close_tiers(self._tiers)

    def _close_tiers(self, tiers: TieredCache) -> None:
        try:
            if self.admission.closed == CLOSED:
                for step in self._in_flight:  # A pipeline reads blocks only after these.
                    step.pending()
                tiers.finish_saving()
        finally:
            tiers.close()
            self._tiers = None  # With the host's memory that they hold.

    def _wait_for_command(self) -> None:
        used = self.scheduler.cache.pool.touched
        is_idle = not self._transfers.imports  # Or a request waits for the very next command.
        while is_idle and self._commands.empty() and self._runner.program.warm_blocks(used):
            pass
        self._commands.get()()

    def _run_commands(self) -> None:
        while not self._commands.empty():
            self._commands.get()()

    def _advance(self) -> bool:
        """Starts a step, ends one, or both. Returns false if there is no work until a command."""
        preemptions = self.scheduler.preemptions
        # Drafts follow from the last step's tokens, so that step must end first.
        drafts_next = self.speculator and self.speculator.wants_drafts
        shares = 0 if self._stages == 1 else 1 if drafts_next else self._stages
        step: Step = ()
        if not (self.gate.is_frozen or (drafts_next and self._in_flight)):
            step = self.scheduler.schedule(self._masker.prepare(), shares)
        if self.scheduler.preemptions > preemptions:
            self.metrics.preemptions.inc(self.scheduler.preemptions - preemptions)
        if step:
            self._start_step(step)
        if not self._in_flight:
            return False
        if not step or len(self._in_flight) == self._most_in_flight:
            self._end_step(*self._in_flight.popleft())
        return True

    def _start_step(self, step: Step) -> None:
        metrics, started = self.metrics, time.monotonic()
        for seat in [span.seat for span in step if span.admission]:
            self.tracker.note_admission(self.scheduler.seated[seat].request, started)
        masking = self._masker.masking(step, ((s.step, s.pending) for s in self._in_flight))
        tokens = sum([span.end - span.start for span in step])
        pending = self._runner.run(step, masking)
        self._in_flight.append(_InFlight(step, pending, tokens, started))

        steps = metrics.eager_steps if self._runner.eager else metrics.replays
        steps.inc()
        metrics.step_tokens.inc(tokens)
        if self._capacity.buckets:
            bucket = self._capacity.padded(tokens)
            metrics.padded_tokens.inc(bucket - tokens)
            metrics.bucket_replays.labels(bucket).inc(not self._runner.eager)

    def _end_step(self, step: Step, pending: Pending, tokens: int, started: float) -> None:
        result = pending()
        now = time.monotonic()
        self.metrics.step_time.observe(now - max(started, self._last_end))
        seconds = now - self._last_end
        self._last_end = now
        self.admission.note_progress()

        ids = np.where(np.isnan(result.logprobs), NO_TOKEN, result.ids)
        progress = self.scheduler.commit(ids.tolist())
        self.tracker.note_step(progress, result, now)
        self.tracker.send_reports()
        if self.speculator:
            drew = dict.fromkeys(progress.requests)
            self.metrics.drafted.inc(sum(len(span.drafts) for span in step))
            self.metrics.accepted.inc(len(progress.requests) - len(drew))
            self.speculator.after_step(tokens, seconds, drew)


class Connection:
    """One front end's way into the loop. Any thread may call it, and calls take effect in order."""

    def __init__(self, loop: StepLoop, send: Callable[[Report], None]) -> None:
        self._loop = loop
        self._client = Client(send)
        connect = partial(loop.tracker.connect, self._client)
        loop.admission.enter(0, "", partial(loop.call, connect))

    def submit(self, submission: Submission) -> None:
        """Starts requests. Raises `EngineError` if the loop has stopped."""
        loop = self._loop
        start = partial(loop.gate.submit, self._client, submission)
        requests = submission.requests
        tenant = requests[0].tenant if requests else ""  # A job has one.
        loop.admission.enter(len(requests), tenant, partial(loop.call, start))

    def tell(self, control: Control) -> None:
        self._loop.call(partial(self._loop.gate.apply, self._client, control))

    def close(self) -> None:
        """Cancels the requests of a front end that has gone. No other call may follow."""
        self._loop.call(partial(self._loop.gate.disconnect, self._client))
