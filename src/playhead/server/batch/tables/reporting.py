"""What a run over a table shows on standard error: its progress, and its totals."""

import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from playhead.progress import Advance, print_summary, printable
from playhead.server.batch.tables.task import Answer

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # Between a log's lines, in seconds.


@contextmanager
def row_progress(done: int, total: int) -> Iterator[Advance]:
    """Yields a function that counts rows. A terminal gets a bar, and a log a line now and then."""
    console = Console(stderr=True)
    if not console.is_interactive:
        yield _ProgressLog(done, total).advance
        return
    columns = ("Rows", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "left")
    with Progress(*columns, console=console, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda rows: bar.advance(task, rows)


class _ProgressLog:
    """Prints the rows done and the time left, at pauses that grow."""

    def __init__(self, done: int, total: int) -> None:
        self._first = self._done = done
        self._total = total
        self._started = self._printed = time.monotonic()
        self._pause = _FIRST_PAUSE

    def advance(self, rows: int) -> None:
        self._done += rows
        now = time.monotonic()
        if now - self._printed < self._pause and self._done < self._total:
            return
        self._printed, self._pause = now, min(2 * self._pause, _LONGEST_PAUSE)
        rate = (self._done - self._first) / max(now - self._started, 1e-6)
        left = timedelta(seconds=round((self._total - self._done) / rate))
        share = f"{self._done:,}/{self._total:,} ({100 * self._done // self._total}%)"
        print_summary({"Rows": f"{share}, {rate:,.1f} a second, {left} left"})


class Totals:
    """Counts the output's rows by their label, and those that went wrong."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.rows = self.errors = self.cut = 0
        self.labels = Counter(dict.fromkeys(labels, 0))
        self._first_error = ""

    def add(self, answer: Answer) -> None:
        self.rows += 1
        self.cut += answer.is_cut
        if answer.error is not None:
            self.errors += 1
            self._first_error = self._first_error or f"row {self.rows:,}: {answer.error:.300}"
        elif self.labels:
            self.labels[answer.text] += 1

    def show(self, output: str) -> None:
        lines = [f"{self.rows:,} rows in {output}, {self.errors:,} with errors"]
        if self.errors:
            lines.append(f"The first is {self._first_error}")
        if self.cut:
            lines.append(f"{self.cut:,} replies were cut short by --max-tokens")
        label_width = max(map(len, self.labels), default=0)
        for label, count in self.labels.most_common():
            share = count / max(self.rows, 1)
            lines.append(
                f"  {label:<{label_width}}  {count:>{len(f'{self.rows:,}')},}  {share:6.1%}"
            )
        print(*map(printable, lines), sep="\n", file=sys.stderr)
