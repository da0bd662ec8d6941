"""Counters, gauges and histograms in Prometheus's data model, as plain Python.

An engine needs no metrics library, and a step takes no lock: each series has one writing thread.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import ClassVar, NamedTuple, TypeVar

from playhead.messages import MetricFamily, Sample, Table


@dataclass
class Counter:
    """A number that only rises."""

    kind: ClassVar[str] = "counter"
    value: float = 0

    def inc(self, amount: float = 1) -> None:
        self.value += amount

    def samples(self, name: str, labels: dict[str, str]) -> Iterator[Sample]:
        yield Sample(f"{name}_total", labels, self.value)


@dataclass
class Gauge:
    """A number that is read when the metrics are collected."""

    kind: ClassVar[str] = "gauge"
    read: Callable[[], float]

    def samples(self, name: str, labels: dict[str, str]) -> Iterator[Sample]:
        yield Sample(name, labels, self.read())


class Histogram:
    """Counts of observations, in buckets with these upper bounds."""

    kind: ClassVar[str] = "histogram"

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = [float(bound) for bound in bounds]
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def samples(self, name: str, labels: dict[str, str]) -> Iterator[Sample]:
        totals = list(accumulate(self._counts))
        for bound, total in zip([*self._bounds, "+Inf"], totals, strict=True):
            yield Sample(f"{name}_bucket", {**labels, "le": str(bound)}, total)
        yield Sample(f"{name}_count", labels, totals[-1])
        yield Sample(f"{name}_sum", labels, self._sum)


@dataclass
class LabelledCounter:
    """A counter for each value of one label."""

    kind: ClassVar[str] = "counter"
    label: str
    counters: dict[object, Counter] = field(default_factory=dict)

    def labels(self, value: object) -> Counter:
        if value not in self.counters:
            self.counters[value] = Counter()
        return self.counters[value]

    def samples(self, name: str, labels: dict[str, str]) -> Iterator[Sample]:
        for value, counter in self.counters.copy().items():  # Other threads add and remove.
            yield from counter.samples(name, {**labels, self.label: str(value)})


class CounterTable(LabelledCounter):
    """A `LabelledCounter` whose label is text, and may have thousands of values."""

    def table(self) -> Table:
        counters = self.counters.copy()
        values = [counter.value for counter in counters.values()]
        return Table({self.label: list(map(str, counters))}, values)


Instrument = Counter | Gauge | Histogram | LabelledCounter
_Kind = TypeVar("_Kind", bound=Instrument)


class Family(NamedTuple):
    """An instrument with its name and help text."""

    name: str
    meaning: str
    instrument: Instrument

    def samples(self) -> Iterator[Sample]:
        return self.instrument.samples(self.name, {})

    def collect(self) -> MetricFamily:
        name, meaning, instrument = self
        if isinstance(instrument, CounterTable):
            return MetricFamily(name, meaning, instrument.kind, [], instrument.table())
        return MetricFamily(name, meaning, instrument.kind, [*self.samples()])


class MetricRegistry:
    """Instruments under their names, in the order in which they are exported."""

    def __init__(self) -> None:
        self.families: list[Family] = []

    def add(self, name: str, meaning: str, instrument: _Kind) -> _Kind:
        self.families.append(Family(name, meaning, instrument))
        return instrument

    def collect(self) -> list[MetricFamily]:
        """Returns every instrument's present samples, as plain data."""
        return [family.collect() for family in self.families]

    def get_sample_value(self, name: str, labels: dict[str, str] | None = None) -> float | None:
        for family in self.families:
            for sample in family.samples():
                if sample.name == name and sample.labels == (labels or {}):
                    return sample.value
        return None
