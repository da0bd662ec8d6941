"""The step loop: one thread that owns the scheduler, the cache and the runner. It knows no text."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

import numpy as np

from playhead.core.adapter_cache import AdapterCache
from playhead.core.admission import CLOSED, AdmissionQueue
from playhead.core.cache.pages import PageCache
from playhead.core.connection import Connection
from playhead.core.masks import Masker
from playhead.core.metrics import Metrics
from playhead.core.scheduler.request import NO_TOKEN
from playhead.core.scheduler.scheduler import Scheduler
from playhead.core.speculation.choosing import make_speculator
from playhead.core.tracker import RequestTracker
from playhead.engine.loading import LoadedModel
from playhead.messages import Report
from playhead.runtime.runner import Pending
from playhead.settings import Settings
from playhead.step import Step

log = logging.getLogger(__name__)


class StepLoop:
    def __init__(self, loaded: LoadedModel, settings: Settings, threads: int) -> None:
        capacity = loaded.plan.layout.capacity
        cache = PageCache(capacity.pages, share_prefixes=not settings.disable_radix_cache)
        self.scheduler: Scheduler = Scheduler(
            capacity, cache, lambda a: self.residents.ready(a), lambda a: self.residents.size(a)
        )
        self.metrics = Metrics(self.scheduler, loaded.runner.slots.resident)
        self.residents: AdapterCache = AdapterCache(
            loaded.runner.slots,
            loaded.plan.resident_adapters,
            self.metrics,
            in_turn=lambda: self.scheduler.turns.holders,
            on_loop=self.call,
            on_lost=lambda digest: self._tracker.fail_adapter(digest),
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

        # Other threads touch only these.
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.door = AdmissionQueue(settings, capacity.seats)

        self._tracker: RequestTracker = RequestTracker(
            self.scheduler, self._masker, self.residents, self.metrics, self.door
        )
        self._thread = threading.Thread(target=self._run, name="playhead-steps", daemon=True)
        self._thread.start()
        if self._leader:
            self._leader.watch(self.halt)

    def call(self, command: Callable[[], None]) -> None:
        """Has the loop's thread run it, between two steps."""
        self._commands.put(command)

    @property
    def overlaps_steps(self) -> bool:
        """Whether a device runs the steps, so that the host is free meanwhile."""
        return self._backend.steps_in_flight > 1

    def connect(self, send: Callable[[Report], None]) -> Connection:
        """Adds a reader. The loop's thread calls `send` with each report, so it must not block."""
        return Connection(send, self._tracker, self.door, self.call)

    def flush_cache(self) -> None:
        """It takes effect before any job that is submitted afterwards."""
        self.call(self.scheduler.cache.flush)

    def stop(self) -> None:
        self.halt(CLOSED)
        if threading.current_thread() is not self._thread:
            self._thread.join()
            self.residents.close()
            for runner in filter(None, (self._runner, self._draft_runner)):
                runner.close()
            if self._leader:
                self._leader.close()
            self._backend.close()

    def halt(self, reason: str) -> None:
        """Stops the steps. Requests fail with `reason` from now on."""
        self.door.close(reason)
        self.call(lambda: None)

    def _run(self) -> None:
        try:
            while not self.door.closed:
                self._take_commands()
                self._tracker.send_reports()
                busy = self._turn()
                if not busy and not self.door.closed:
                    self._commands.get()()
                    self._last_end = time.monotonic()
        except Exception:
            log.exception("the step loop has failed")
        self.door.close("the step loop has failed; see the log")
        self._take_commands()
        self._tracker.fail_all()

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
        ids = np.where(np.isnan(result.logprobs), NO_TOKEN, result.ids)
        progress = self.scheduler.commit(ids.tolist())
        self._tracker.note_step(progress, result, now)
        self._tracker.send_reports()
        if self.speculator:
            drew = dict.fromkeys(progress.requests)
            self.metrics.drafted.inc(sum(len(span.drafts) for span in step))
            self.metrics.accepted.inc(len(progress.requests) - len(drew))
            self.speculator.after_step(tokens, seconds, drew)

    def _start_step(self, step: Step) -> None:
        metrics, started = self.metrics, time.monotonic()
        for seat in [span.seat for span in step if span.admission]:
            self._tracker.note_admission(self.scheduler.seated[seat].request, started)
        masking = self._masker.masking(step, (flight[:2] for flight in self._flights))
        tokens = sum([span.end - span.start for span in step])
        self._flights.append((step, self._runner.run(step, masking), tokens, started))
        (metrics.eager_steps if self._runner.eager else metrics.replays).inc()
        metrics.step_tokens.inc(tokens)
        if self._capacity.buckets:
            bucket = self._capacity.padded(tokens)
            metrics.padded_tokens.inc(bucket - tokens)
            metrics.bucket_replays.labels(bucket).inc(not self._runner.eager)
