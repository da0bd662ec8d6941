"""The part of `playhead plan` that shows each rank's memory, and what it sends."""

from typing import Any

from playhead.backends.contract import Backend
from playhead.progress import format_bytes
from playhead.runtime.plan.layouts import traffic
from playhead.runtime.plan.plan import Plan
from playhead.settings import Settings

_HEADINGS = "Ranks", "First layer", "Weights", "Cache", "Total", "Sent in stage", "To next stage"


def stage_figures(
    plan: Plan, cuts: tuple[int, ...], settings: Settings, backend: Backend
) -> list[dict[str, Any]]:
    """Returns, for each stage, the figures of one of its ranks."""
    capacity, stages = plan.layout.capacity, []
    for index, (layout, memory) in enumerate(plan.stages):
        first = (settings.pp_size - 1 - index) * settings.tp_size
        steps = {"token": (1, 1), "largest_step": (capacity.tokens, capacity.seats)}
        sent = {name: traffic(layout, *size, settings, backend) for name, size in steps.items()}
        stages.append(
            {
                "ranks": [*range(first, first + settings.tp_size)],
                "first_layer": (0, *cuts)[index],
                "memory": vars(memory) | {"total": memory.total},
                "bytes_sent": {name: each._asdict() for name, each in sent.items()},
            }
        )
    return stages


def stage_lines(stages: list[dict[str, Any]], step_tokens: int) -> list[str]:
    """Returns the table of ranks, or nothing for a single one."""
    if stages[0]["ranks"] == [0]:
        return []
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for stage in stages:
        first, last = stage["ranks"][0], stage["ranks"][-1]
        sizes = (format_bytes(stage["memory"][part]) for part in ("weights", "cache", "total"))
        by_kind = zip(*(each.values() for each in stage["bytes_sent"].values()), strict=True)
        sent = (" / ".join(map(format_bytes, pair)) if any(pair) else "-" for pair in by_kind)
        ranks = f"{first}-{last}" if last > first else str(first)
        rows.append((ranks, str(stage["first_layer"]), *sizes, *sent))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "",
        f"For each rank, with what it sends for one token / in a step of {step_tokens:,}. "
        "The lines above are for rank 0.",
        *("  ".join(map(str.rjust, row, widths)) for row in rows),
    ]
