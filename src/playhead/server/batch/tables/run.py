"""One run over a table: read it, answer the rows that the journal lacks, and write the output."""

import asyncio
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol, Self

from playhead.errors import SettingsError
from playhead.progress import print_summary
from playhead.server.batch.files import STANDARD_STREAM, copy_from_stdin, file_errors
from playhead.server.batch.tables.columns import find_columns, new_names
from playhead.server.batch.tables.destination import Destination
from playhead.server.batch.tables.formats import format_by_content, format_by_name, load_format
from playhead.server.batch.tables.formulas import unguarded
from playhead.server.batch.tables.journal import WrittenOutput, cells_digest, open_journal
from playhead.server.batch.tables.reporting import Totals, row_progress
from playhead.server.batch.tables.spool import Spool, place_in_queue
from playhead.server.batch.tables.table import (
    ABSENT,
    Input,
    Output,
    ReadOptions,
    Row,
    TableError,
    cell_text,
    is_blank,
)
from playhead.server.batch.tables.task import Answer, Task


class Asker(Protocol):
    """What answers rows."""

    identity: str  # Of all that an answer depends on, but for the row's cells.
    concurrency: int  # So many rows at once fill every step.

    async def check(self) -> None:
        """Refuses a task that would fail on every row."""

    async def ask(self, cells: Mapping[str, str]) -> Answer: ...


@dataclass(frozen=True)
class TableFiles:
    """The files of a run, and how to read and write them. The fields are named as the flags are."""

    input: str
    output: str
    input_format: str | None = None
    output_format: str | None = None
    encoding: str = "utf-8-sig"
    sheet: str | None = None
    literal_quotes: bool = False
    journal: str | None = None
    overwrite: bool = False


class TableRun:
    """A table that has been read and checked, with its journal locked. That needs no model."""

    def __init__(self, files: TableFiles, task: Task) -> None:
        self._files = files
        self._task = task
        self._run = ""
        self._sound_rows = 0  # Those that can be put to the model.
        self._destination = Destination(files.output, files.input, files.overwrite)
        with ExitStack() as stack:
            self._journal = stack.enter_context(open_journal(self._journal_path()))
            self._earlier = self._destination.check(self._journal)
            self._read(stack)
            self._name_columns()
            with _table_errors("--output", files.output):
                self._format.check(self._output(lambda row: Answer(error="")))
            self._stack = stack.pop_all()

    async def answer(self, asker: Asker) -> None:
        """Asks about each row that has no answer yet. Rows with the same cells are asked once."""
        self._run = asker.identity
        if self._earlier and self._earlier.run != self._run:
            self._destination.refuse_to_replace(
                "it holds the answers of another prompt, model, adapter or sampling"
            )
        if left := self._enqueue():
            await asker.check()
        queue = self._spool.queue()

        async def work() -> None:
            for row, count in queue:
                cells = self._prompt_cells(row)
                answer = await asker.ask(cells)
                self._journal.add_answer(self._run, cells_digest(cells.values()), answer)
                advance(count)

        with row_progress(self._spool.count - left, self._spool.count) as advance:
            await asyncio.gather(*(work() for _ in range(asker.concurrency)))

    def write(self) -> Totals:
        """Writes every row with its answer, in the input's order."""
        totals = Totals(self._task.choices)

        def answer_of(row: Row) -> Answer:
            cells = self._prompt_cells(row)
            if problem := _problem(row, cells):
                answer: Answer | None = Answer(error=problem)
            else:
                answer = self._journal.answer(self._run, cells_digest(cells.values()))
            assert answer
            if totals.rows < self._spool.count:  # Some formats go over the rows twice.
                totals.add(answer)
            return answer

        def fill(file: IO[bytes]) -> None:
            with _table_errors("--output", self._files.output):
                self._format.write(file, self._output(answer_of))

        self._destination.write(fill, self._journal, WrittenOutput(self._run, self._sound_rows))
        return totals

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def _journal_path(self) -> Path | None:
        files, output = self._files, self._destination.path
        if files.journal is None:
            return output and output.with_name(f"{output.name}.journal")
        if (path := Path(files.journal).resolve()) in (output, Path(files.input).resolve()):
            raise SettingsError(f"--journal {files.journal}: it is the input or the output")
        return path

    def _read(self, stack: ExitStack) -> None:
        """Copies the input's rows to the spool, and finds the prompt's columns."""
        files, wanted = self._files, self._task.wanted
        filled: set[int] = set()

        def kept_rows(table: Input) -> Iterator[Row]:
            """Notes the columns that have cells, and leaves out a grid's empty rows."""
            empty = between = 0
            for row in table.rows:
                if table.is_grid and all(map(is_blank, row.cells)):
                    empty += 1
                    continue
                between = empty
                for i, cell in enumerate(row.cells):
                    if i not in filled and not is_blank(cell):
                        filled.add(i)
                yield row
            if between:  # Those at the end move no other row.
                table.notices.append(f"empty rows are left out, {between:,} before the last row")

        read_as = files.input_format or format_by_name("--input", files.input)
        write_as = files.output_format or format_by_name("--output", files.output)
        with _table_errors("--input", files.input), _opened(files.input) as file:
            read_as = read_as or format_by_content(file)
            self._format = load_format(write_as or read_as)
            options = ReadOptions(wanted, files.encoding, files.sheet, files.literal_quotes)
            self._input = table = load_format(read_as).read(file, options)
            self._spool = Spool(kept_rows(table))
            stack.callback(self._spool.close)
            if not (self._spool.count or table.columns):  # JSON with no records has no keys.
                table.columns += wanted
            self._places = dict(zip(wanted, find_columns(table.columns, wanted), strict=True))
        # A spreadsheet also saves the empty columns around a table.
        self._kept = [
            i
            for i, name in enumerate(table.columns)
            if name.strip() or i in filled or table.arrow_schema
        ]
        for notice in table.notices:
            print_summary({"Notice": notice})

    def _name_columns(self) -> None:
        """Names the added columns so that each of the input's keeps its name and its cells."""
        own = [self._input.columns[i] for i in self._kept]
        wished = ["error", *self._task.columns(self._format.nests)]
        error, *added = names = new_names(wished, own)
        self._columns = [*own, *added, error]
        renamed = [f"{a} is {b}" for a, b in zip(wished, names, strict=True) if a != b]
        if renamed:
            print_summary({"Notice": f"some names are taken, so the new {', '.join(renamed):.300}"})

    def _enqueue(self) -> int:
        """Queues the rows that need an answer, and returns how many they are."""
        left = known = held = 0
        for number, row in enumerate(self._spool.rows(), 1):
            cells = self._prompt_cells(row)
            if _problem(row, cells):
                continue
            digest = cells_digest(cells.values())
            earlier = self._journal.answer(self._run, digest)
            known += earlier is not None
            if earlier and self._task.holds(earlier):
                held += 1
            else:
                self._spool.enqueue(place_in_queue(cells.values(), digest), number)
                left += 1
        self._sound_rows = left + held
        # A table's only row may have been mended.
        if self._earlier and self._earlier.rows > 1 and not known:
            self._destination.refuse_to_replace("it holds the answers for another input")
        if held:
            print_summary({"Resumed": f"{held:,} rows have their answers, and {left:,} are left"})
        return left

    def _prompt_cells(self, row: Row) -> dict[str, str]:
        """Returns a row's texts for the prompt, which are the same however the file was saved."""
        cells = {}
        for name, place in self._places.items():
            text = cell_text(row.cells[place]) if place < len(row.cells) else ""
            text = unguarded(text) if self._input.is_delimited else text
            cells[name] = text.replace("\r\n", "\n")
        return cells

    def _output(self, answer_of: Callable[[Row], Answer]) -> Output:
        missing = "" if self._input.is_delimited else ABSENT

        def rows() -> Iterator[list[Any]]:
            for row in self._spool.rows():
                answer, count = answer_of(row), len(row.cells)
                own = [row.cells[i] if i < count else missing for i in self._kept]
                yield [*own, *self._task.cells(answer, self._format.nests), answer.error]

        untyped = len(self._kept) if self._input.is_delimited else 0
        return Output(self._columns, rows, untyped, self._input.arrow_schema)


def _problem(row: Row, cells: Mapping[str, str]) -> str:
    """Says why a row is not put to the model, which would make up an answer about nothing."""
    if row.problem or any(map(str.strip, cells.values())):
        return row.problem
    return f"the row has nothing in {', '.join(map(repr, cells))}"


@contextmanager
def _opened(name: str) -> Iterator[IO[bytes]]:
    """Opens the input. A pipe is copied first, since a reader must be able to seek."""
    if name != STANDARD_STREAM and Path(name).is_file():
        with Path(name).open("rb") as file:
            yield file
        return
    with tempfile.TemporaryFile() as copy:
        if name == STANDARD_STREAM:
            copy_from_stdin(copy)
        else:
            with Path(name).open("rb") as pipe:
                shutil.copyfileobj(pipe, copy)
            copy.seek(0)
        yield copy


@contextmanager
def _table_errors(flag: str, name: str) -> Iterator[None]:
    try:
        with file_errors(flag, name):
            yield
    except TableError as error:
        raise SettingsError(f"{flag} {name}: {error}") from error
    except RecursionError:
        raise SettingsError(f"{flag} {name}: a record is nested too deeply") from None
