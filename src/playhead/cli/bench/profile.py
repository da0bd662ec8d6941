"""Times each op inside real replays of made-up steps."""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

from playhead.backends.contract import Layout, Program, Recording
from playhead.backends.cpu import _native
from playhead.cli.bench.costs import op_cost
from playhead.graph.ops import Cost, Op, Weight
from playhead.runtime.runner import Runner
from playhead.step import Admission, Sampling, Span, StateMove, Step, pages_for


@dataclass(frozen=True)
class Shape:
    """A step in which each of some requests computes `tokens`, after `context` are cached."""

    requests: int
    tokens: int
    context: int

    def __str__(self) -> str:
        kind = "Decode" if self.tokens == 1 else f"Prefill of {self.tokens:,} tokens"
        return (
            f"{kind}, {self.requests} request{'s' * (self.requests > 1)}, {self.context:,} cached"
        )


class Launch(NamedTuple):
    """One op's time in one replay."""

    op: Op
    start: float
    seconds: float
    cost: Cost


class Row(NamedTuple):
    """Every launch of one kind of op on one kind of module."""

    label: str
    launches: int
    seconds: float
    cost: Cost


class Timed:
    """Stands in for a recording, and notes when each launch starts and ends."""

    def __init__(self, recording: Recording, log: list[list[float]]) -> None:
        assert isinstance(recording, _native.Recording)
        self._recording = recording
        self._log = log
        self.launch = recording.launch

    def __len__(self) -> int:
        return len(self._recording)

    def replay(self) -> None:
        self._log.append(self._recording.timed_replay())


class Profiler:
    """Runs made-up steps on a cpu program, and times each launch."""

    def __init__(
        self, program: Program, layout: Layout, weight_bytes: Callable[[Weight], int]
    ) -> None:
        self._layout = layout
        self._weight_bytes = weight_bytes
        self._log: list[list[float]] = []
        body, head = Timed(program.body, self._log), Timed(program.head, self._log)
        self._runner = Runner(replace(program, body=body, head=head), layout)

    def run(
        self, shape: Shape, repeats: int, after_each: Callable[[], None] = lambda: None
    ) -> list[list[Launch]]:
        """Returns the launches of each repeat."""
        *filling, step = self._steps(shape)
        for each in (*filling, step):
            self._runner.run(each)
        launches = []
        for _ in range(repeats):
            launches.append(self._launches(step))
            after_each()
        return launches

    def _steps(self, shape: Shape) -> Iterator[Step]:
        """Yields the steps that fill the cache, and then the one to time."""
        rng, end, chunk = (
            random.Random(0),
            shape.context + shape.tokens,
            self._layout.capacity.tokens,
        )
        capacity, timed = self._layout.capacity, []
        paged = pages_for(end) * capacity.tables
        for seat in range(shape.requests):
            first = 1 + seat * (paged + capacity.state_blocks)
            pages = range(first, first + paged)
            state = range(pages.stop, pages.stop + capacity.state_blocks)
            ids = rng.choices(range(self._layout.graph.vocab), k=end)
            admission = Admission(ids, end, Sampling(), two_way=[range(end)] * capacity.whole_texts)
            span = Span(seat, shape.context, end, 1, 0, pages, admission)
            for start in range(0, shape.context, chunk):
                stop = min(start + chunk, shape.context)
                move = StateMove(start, stop, state)
                yield [span._replace(start=start, end=stop, rows=0, state=move)]
            timed.append(span._replace(state=StateMove(shape.context, end, state)))
        yield timed

    def _launches(self, step: Step) -> list[Launch]:
        self._log.clear()
        self._runner.run(step)
        graph, block = self._layout.graph, self._layout.capacity.rows
        parts = [(graph.body, sum(span.end - span.start for span in step))]
        parts += [(graph.head, len(step[i : i + block])) for i in range(0, len(step), block)]
        return [
            Launch(
                op, start, end - start, op_cost(op, rows, step, self._layout, self._weight_bytes)
            )
            for (ops, rows), times in zip(parts, self._log, strict=True)
            for op, start, end in zip(ops, times, times[1:], strict=False)
        ]


def summarise(repeats: Sequence[Sequence[Launch]]) -> list[Row]:
    """Returns the rows of the table, slowest first. Each launch counts with its median time."""
    rows: dict[str, Row] = {}
    for same in zip(*repeats, strict=True):
        name, seconds = label(same[0].op), median(launch.seconds for launch in same)
        row = rows.get(name, Row(name, 0, 0, Cost()))
        rows[name] = Row(name, row.launches + 1, row.seconds + seconds, row.cost.plus(same[0].cost))
    return sorted(rows.values(), key=lambda row: -row.seconds)


def label(op: Op) -> str:
    names = dict.fromkeys(module.name.rpartition(".")[2].partition("[")[0] for module in op.modules)
    short = ", ".join(
        name.removesuffix("_proj") for name in names if op.modules[0].weight.is_matrix
    )
    return f"{type(op).__name__} {short}".strip()


def as_trace(profiles: dict[Shape, list[list[Launch]]]) -> str:
    """Returns Chrome's trace format, which Perfetto opens, with one track for each shape."""
    events: list[dict[str, object]] = []
    origin = min(repeats[0][0].start for repeats in profiles.values())
    for track, (shape, repeats) in enumerate(profiles.items(), 1):
        where = {"pid": 1, "tid": track}
        events.append({"ph": "M", "name": "thread_name", "args": {"name": str(shape)}, **where})
        events += [
            {
                "ph": "X",
                "name": label(launch.op),
                "ts": round(1e6 * (launch.start - origin), 3),
                "dur": round(1e6 * launch.seconds, 3),
                "args": {"op": str(launch.op), **launch.cost._asdict()},
                **where,
            }
            for launches in repeats
            for launch in launches
        ]
    return json.dumps({"traceEvents": events})
