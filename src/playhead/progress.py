"""What is shown on a terminal: progress bars, summaries, and text made safe to print."""

import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

Advance = Callable[[int], None]

# Controls but tab and newline, line separators, marks of direction, and lone surrogates.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str, *, keep_lines: bool = False) -> str:
    """Escapes the characters that would drive a terminal, reorder a line or forge a new one."""
    text = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
    return text if keep_lines else text.replace("\n", "\\n")


class PrintableFormatter(logging.Formatter):
    """Writes a message on one line, with nothing in it that a terminal would act on."""

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return printable(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        """A traceback keeps its lines."""
        return printable(super().format(record), keep_lines=True)


def log_handler(line_format: str) -> logging.Handler:
    """A handler for standard error that writes each message on one printable line."""
    handler = logging.StreamHandler()
    handler.setFormatter(PrintableFormatter(line_format))
    return handler


@contextmanager
def progress_bar(label: str, total: int, shown: bool = True) -> Iterator[Advance]:
    """Yields a function that moves the bar on. A log file gets the finished bar alone."""
    if not shown:
        yield lambda amount: None
        return
    with Progress(console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(escape(printable(label)), total=total)
        yield lambda amount: bar.advance(task, amount)


@contextmanager
def row_bar(label: str, total: int, shown: bool | None, stays: bool = True) -> Iterator[Advance]:
    """Yields a function that counts rows. Unless told, it shows only in a terminal or a notebook.

    It is tqdm's plain bar, since rich's needs widgets in a notebook.
    """
    if shown is None:
        console = Console(stderr=True)
        shown = console.is_jupyter or console.file.isatty()
    if not (shown and total):
        yield lambda amount: None
        return
    from tqdm import tqdm

    with tqdm(desc=label, total=total, unit="row", leave=stays, miniters=1, smoothing=0) as bar:
        yield bar.update


def print_summary(rows: Mapping[str, str]) -> None:
    for label, text in rows.items():
        print(f"{label:<9}{printable(text)}", file=sys.stderr, flush=True)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if abs(count) < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"
