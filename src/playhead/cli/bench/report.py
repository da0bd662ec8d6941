"""Benchmark results as a table and as JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from rich import box
from rich.table import Table
from rich.text import Text

from playhead.cli.bench.measure import PERCENTILES, Result
from playhead.cli.bench.workloads import Workload
from playhead.progress import printable


def ratio(result: Result, results: Sequence[Result]) -> float:
    """Returns a result's throughput over that of the last server on the same workload."""
    last = [other for other in results if other.workload == result.workload][-1]
    return result.tokens_per_second / last.tokens_per_second


def as_table(results: Sequence[Result]) -> Table:
    several = len({result.server for result in results}) > 1
    percentiles = "/".join(f"p{p}" for p in PERCENTILES)
    table = Table("Workload", "Server", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    headings = ["Tokens/s", f"TTFT, ms\n{percentiles}", f"Inter-token, ms\n{percentiles}"]
    if several:
        headings.insert(1, "Ratio")
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    for result in results:
        figures = [
            f"{result.tokens_per_second:,.1f} {'in ' if result.counts == 'prompt' else 'out'}",
            _milliseconds(result.ttft_ms),
            _milliseconds(result.inter_token_ms),
        ]
        if several:
            figures.insert(1, f"{ratio(result, results):.2f}x")
        table.add_row(result.workload, Text(printable(result.server), overflow="fold"), *figures)
    return table


def as_json(results: Sequence[Result], workloads: Sequence[Workload]) -> str:
    listed = [asdict(result) | {"ratio": ratio(result, results)} for result in results]
    return json.dumps({"workloads": [*map(asdict, workloads)], "results": listed}, indent=2) + "\n"


def _milliseconds(percentiles: Mapping[str, float]) -> str:
    return "/".join(f"{ms:.0f}" if ms >= 10 else f"{ms:.1f}" for ms in percentiles.values()) or "-"
