"""What each side counts of its transfers."""

from collections.abc import Callable, Sequence

from playhead.core.instruments import Counter, Gauge, Histogram, LabelledCounter, MetricRegistry
from playhead.core.metrics import SECONDS

_PREFIX = "playhead_disaggregation_"


class TransferMetrics:
    """The series of split prefill and decode. Both roles have all, so that replicas' line up."""

    def __init__(
        self,
        registry: MetricRegistry,
        count_open: Callable[[], int],
        problems: Callable[[], Sequence[str]],
    ) -> None:
        def counter(name: str, meaning: str) -> Counter:
            return registry.add(_PREFIX + name, meaning, Counter())

        self.sent_bytes = counter("sent_bytes", "Bytes of blocks read out for decode servers.")
        self.received_bytes = counter("received_bytes", "Bytes of blocks from prefill servers.")
        self.received_tokens = counter("received_tokens", "Prompt tokens that those have covered.")
        self._ended = LabelledCounter("outcome")
        self._seconds = Histogram(SECONDS)
        registry.add(f"{_PREFIX}transfers", "Transfers that have ended.", self._ended)
        registry.add(f"{_PREFIX}open_transfers", "Transfers under way.", Gauge(count_open))
        registry.add(f"{_PREFIX}transfer_seconds", "From an order to its end.", self._seconds)
        unsolved = Gauge(lambda: len(problems()))
        registry.add(f"{_PREFIX}problems", "Causes, in /server_info, of not splitting.", unsolved)
        for outcome in ("done", "failed", "cancelled"):
            self._ended.labels(outcome)

    def note_end(self, outcome: str, seconds: float) -> None:
        self._ended.labels(outcome).inc()
        self._seconds.observe(seconds)
