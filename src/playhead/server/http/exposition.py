"""The reply to `/metrics`: the series that a caller may see, in Prometheus's text format."""

import asyncio
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.metrics_core import Metric
from starlette.responses import Response

from playhead.messages import MetricFamily, Table
from playhead.server.http.guard import Call

_ROWS_AT_ONCE = 500


async def metrics_response(families: Iterable[MetricFamily], call: Call) -> Response:
    """Writes the metrics a piece at a time, so that streams go on meanwhile."""
    pieces = []
    for family in families:
        for piece in _text(family, call):
            pieces.append(piece)
            await asyncio.sleep(0)
    return Response(b"".join(pieces), media_type=CONTENT_TYPE_LATEST)


def _text(family: MetricFamily, call: Call) -> Iterator[bytes]:
    metric = Metric(family.name, family.meaning, family.kind)
    for sample in family.samples:
        metric.add_sample(*sample)
    collector: Any = SimpleNamespace(collect=lambda: [metric])
    yield generate_latest(collector)
    if family.table:
        name = f"{family.name}_total" if family.kind == "counter" else family.name
        yield from _rows(name, _visible(family.table, call))


def _visible(table: Table, call: Call) -> Table:
    """Leaves out the series of other keys and of adapters, unless the caller may see all usage."""
    labels, values = table
    if (call.sees_names and call.key.sees_all_usage) or not labels.keys() & {"key", "adapter"}:
        return table
    own = [i for i, name in enumerate(labels.get("key", ())) if name == call.key.name]
    kept = {label: [column[i] for i in own] for label, column in labels.items()}
    return Table(kept, [values[i] for i in own])


def _rows(name: str, table: Table) -> Iterator[bytes]:
    """Writes a table's series. prometheus_client takes several times as long for each."""
    labels = sorted(table.labels)
    line = name + "{" + ",".join(f'{label}="%s"' for label in labels) + "} %r\n"
    for start in range(0, len(table.values), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        columns = [map(_escaped, table.labels[label][part]) for label in labels]
        rows = zip(*columns, map(float, table.values[part]), strict=True)
        yield "".join(line % row for row in rows).encode()


def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
