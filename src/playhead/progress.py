"""Progress bars and summaries, on standard error."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

Advance = Callable[[int], None]


@contextmanager
def progress_bar(label: str, total: int, shown: bool = True) -> Iterator[Advance]:
    """Yields a function that moves the bar on. A log file gets the finished bar alone."""
    if not shown:
        yield lambda amount: None
        return
    with Progress(console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)


def print_summary(rows: Mapping[str, str]) -> None:
    for label, text in rows.items():
        print(f"{label:<9}{text}", file=sys.stderr, flush=True)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if abs(count) < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"
