"""What all the processes that take a server's requests have in common."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from playhead.messages import MetricFamily
from playhead.server.http.ledger import Ledger, LocalLedger

# Loads the first of these adapters that is under --lora-root. Returns whether one was.
Autoload = Callable[[Sequence[str]], Awaitable[bool]]
MetricSource = Callable[[], list[MetricFamily]]


@dataclass(frozen=True)
class Tenancy:
    """The ledger, the loader of adapters on first use, and the metrics that are no engine's."""

    ledger: Ledger = field(default_factory=LocalLedger)
    autoload: Autoload | None = None
    sources: Sequence[MetricSource] = ()

    async def metrics(self) -> list[MetricFamily]:
        own = [family for source in self.sources for family in source()]
        return [*await self.ledger.metrics(), *own]
