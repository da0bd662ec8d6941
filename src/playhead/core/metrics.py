"""What an engine counts and times. The server exports it to Prometheus."""

from collections.abc import Callable, Sized
from typing import NamedTuple

from playhead.core.instruments import (
    Counter,
    CounterTable,
    Gauge,
    Histogram,
    LabelledCounter,
    MetricRegistry,
)
from playhead.core.scheduler.request import Request
from playhead.core.scheduler.scheduler import Scheduler

SECONDS = [scale * 10**power for power in range(-3, 3) for scale in (1, 2.5, 5)]
_TOKENS = [scale * 10**power for power in range(6) for scale in (1, 2, 5)]


class AdapterCounters(NamedTuple):
    """The series of one adapter's name."""

    requests: Counter
    prompt_tokens: Counter
    cached_tokens: Counter
    generation_tokens: Counter

    def add(self, request: Request) -> None:
        self.requests.inc()
        if request.cached_tokens is not None:  # It was admitted.
            self.prompt_tokens.inc(request.prompt_length)
            self.cached_tokens.inc(request.cached_tokens)
            self.generation_tokens.inc(len(request.tokens) - request.prompt_length)


class Metrics:
    """Every series that the step loop writes or that reads the scheduler's state."""

    def __init__(self, scheduler: Scheduler, resident_adapters: Sized) -> None:
        self.registry = MetricRegistry()
        counter, labelled = self._counter, self._labelled
        seconds, gauge = self._seconds, self._gauge

        self.replays = counter("graph_replays", "Steps that ran as a replay.")
        self.eager_steps = counter("eager_steps", "Steps launched op by op (--disable-cuda-graph).")
        self.step_tokens = counter("step_tokens", "Tokens computed, in prefill and decode.")
        self.bucket_replays = labelled("bucket_replays", "Replays of each bucket.", "bucket")
        self.padded_tokens = counter("padded_tokens", "Padding that filled steps up to a bucket.")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of admitted requests.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens found in the prefix cache.")
        self.generated_tokens = counter("generation_tokens", "Tokens generated.")
        self.preemptions = counter("preemptions", "Requests put back in the queue to free pages.")
        self.drafted = counter("spec_draft_tokens", "Draft tokens that steps have checked.")
        self.accepted = counter("spec_accepted_tokens", "Those of them that were right.")
        self.hicache_hit_tokens = counter("hicache_hit_tokens", "Tokens read back from the tiers.")
        self.hicache_saved_bytes = counter("hicache_saved_bytes", "Bytes copied out for the tiers.")
        self.finished = labelled("requests", "Requests that have ended.", "finish_reason")

        self.adapter_reloads = counter("adapter_reloads", "Adapters read back after eviction.")
        meaning = "Of the requests that have ended, by adapter."
        self._by_adapter = [
            self.registry.add(f"playhead_adapter_{name}", meaning, CounterTable("adapter"))
            for name in AdapterCounters._fields
        ]
        self._adapters: set[str] = set()
        gauge("adapters_registered", "Adapters that have a name.", self._adapters.__len__)
        gauge("adapters_resident", "Adapters in memory.", resident_adapters.__len__)

        self.queue_time = seconds("queue_time", "From arrival to the first step.")
        self.first_token = seconds("time_to_first_token", "From arrival to the first token.")
        self.between_tokens = seconds("inter_token_latency", "Between two tokens of a request.")
        self.request_time = seconds("e2e_request_latency", "From arrival to the end.")
        self.step_time = seconds("step_duration", "Running one step.")
        self.prefill_time = seconds("prefill_time", "From the first step to the first token.")
        self.decode_time = seconds("decode_time", "From the first token to the end.")
        self.prompt_length = self._tokens("request_prompt", "Of each request that has ended.")
        self.reply_length = self._tokens("request_generation", "Of each request that has ended.")

        cache = scheduler.cache
        gauge("requests_running", "Requests that hold pages.", lambda: len(scheduler.running))
        gauge("requests_waiting", "Requests in the queue.", lambda: len(scheduler.waiting))
        # Blocks of every group count as the tokens that would take as much memory.
        for name, meaning, tokens in (
            ("capacity", "that the cache can hold", lambda: cache.capacity_tokens),
            ("used", "that running requests hold", lambda: cache.used_tokens),
            ("idle", "kept only as cached prefixes", lambda: cache.idle_tokens),
            (
                "touched",
                "that have ever been used, and so are resident",
                lambda: cache.touched_tokens,
            ),
        ):
            gauge(f"cache_{name}_tokens", f"Positions {meaning}.", tokens)

    def note_end(
        self,
        request: Request,
        reason: str,
        arrived: float,
        started: float,
        first: float,
        now: float,
    ) -> None:
        """Records a request that has ended. `first` is the time of its first token, or 0."""
        self.finished.labels(reason).inc()
        self.request_time.observe(now - arrived)
        self.prompt_length.observe(request.prompt_length)
        self.reply_length.observe(len(request.tokens) - request.prompt_length)
        if first:
            self.prefill_time.observe(first - started)
            self.decode_time.observe(now - first)

    def add_adapter(self, name: str) -> AdapterCounters:
        self._adapters.add(name)
        return AdapterCounters(*(family.labels(name) for family in self._by_adapter))

    def remove_adapter(self, name: str) -> None:
        self._adapters.remove(name)
        for family in self._by_adapter:
            del family.counters[name]

    def _counter(self, name: str, meaning: str) -> Counter:
        return self.registry.add(f"playhead_{name}", meaning, Counter())

    def _labelled(self, name: str, meaning: str, label: str) -> LabelledCounter:
        return self.registry.add(f"playhead_{name}", meaning, LabelledCounter(label))

    def _seconds(self, name: str, meaning: str) -> Histogram:
        return self.registry.add(f"playhead_{name}_seconds", meaning, Histogram(SECONDS))

    def _tokens(self, name: str, meaning: str) -> Histogram:
        return self.registry.add(f"playhead_{name}_tokens", meaning, Histogram(_TOKENS))

    def _gauge(self, name: str, meaning: str, read: Callable[[], int]) -> None:
        self.registry.add(f"playhead_{name}", meaning, Gauge(read))
