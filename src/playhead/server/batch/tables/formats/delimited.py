"""CSV and TSV, with the standard library's `csv`. Every cell is text, so `007` stays as written."""

import csv
import io
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import IO, Any

from playhead.server.batch.tables.columns import (
    HEADER_ROWS,
    filled_cells,
    find_columns,
    find_header,
    header_error,
    title_notices,
)
from playhead.server.batch.tables.formulas import guarded
from playhead.server.batch.tables.table import (
    Input,
    Output,
    ReadOptions,
    Row,
    TableError,
    cell_text,
    not_decodable,
)

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # For one column, whose commas a spreadsheet may have left unquoted.
_SAMPLE = 1 << 20  # In characters.
_LONGEST_CELL = 1 << 26  # It also bounds what a quote that is never closed can take.


def read(file: IO[bytes], options: ReadOptions) -> Input:
    csv.field_size_limit(_LONGEST_CELL)
    text = io.TextIOWrapper(file, options.encoding, newline="")
    try:
        dialect, header = _find_dialect(text.read(_SAMPLE), options)
    except UnicodeError as error:
        raise not_decodable(error, options.encoding) from error
    text.seek(0)
    records = _records(text, dialect, options.encoding)
    *above, columns = (cells for _, cells in islice(records, header + 1))
    find_columns(columns, options.wanted)
    rows = _rows(records, columns, dialect["delimiter"])
    return Input(columns, rows, title_notices(above), is_grid=True, is_delimited=True)


def write(file: IO[bytes], output: Output, delimiter: str) -> None:
    writer = csv.writer(_Lines(file), delimiter=delimiter)
    for row in chain([output.columns], output.rows()):
        writer.writerow([guarded(cell_text(cell)) for cell in row])


class _Lines:
    """Ends each row with LF. The writer must think that it is CRLF, or it would not quote a CR."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, row: str) -> None:
        self._file.write(f"{row[:-2]}\n".encode(errors="backslashreplace"))


def _find_dialect(sample: str, options: ReadOptions) -> tuple[dict[str, Any], int]:
    """Returns the dialect in which some row has the wanted columns, and that row's number."""
    quoting: Any = csv.QUOTE_NONE if options.literal_quotes else csv.QUOTE_MINIMAL
    found, grids = [], []
    for delimiter in _DELIMITERS:
        lines = io.StringIO(sample, newline="")
        reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True)
        rows = [*islice(reader, HEADER_ROWS)]
        grids.append(rows)
        if (header := find_header(rows, options.wanted)) is not None:
            width = len(rows[header])
            fitting = sum(len(row) == width for row in rows[header:])
            found.append((width == 1, header, -fitting, -width, delimiter))
    if not found:
        raise header_error(grids, options.wanted)
    is_one_column, header, *_, delimiter = min(found)
    dialect = {"delimiter": _NO_DELIMITER if is_one_column else delimiter, "quoting": quoting}
    reader = csv.reader(io.StringIO(sample, newline=""), delimiter=delimiter, quoting=quoting)
    later_names = next(islice(reader, header, None), [])[1:]
    is_spaced = bool(later_names) and all(name.startswith(" ") for name in later_names)
    return dialect | {"skipinitialspace": is_spaced}, header


def _records(
    text: IO[str], dialect: dict[str, Any], encoding: str
) -> Iterator[tuple[int, list[str]]]:
    """Yields each row's cells, with the line that it starts on."""
    reader, line = csv.reader(text, strict=True, **dialect), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except UnicodeError as error:
        raise not_decodable(error, encoding) from error
    except csv.Error as error:
        if "field limit" in str(error):
            raise TableError(f"line {line}: a cell has over {_LONGEST_CELL:,} characters") from None
        raise TableError(
            f"line {line}: a cell starts with a quote and does not end with one; mend it, or give "
            "--literal-quotes if this file's quotes are only text"
        ) from error


def _rows(
    records: Iterator[tuple[int, Sequence[str]]], columns: list[str], delimiter: str
) -> Iterator[Row]:
    """Yields the rows. Cells past the header get columns with no name."""
    width = len(columns)
    for line, cells in records:
        if not filled_cells(cells[width:]):
            yield Row([*cells[:width]])
            continue
        columns += [""] * (len(cells) - len(columns))
        problem = f"line {line} has {len(cells)} cells and the header {width}"
        yield Row([*cells], f"{problem}; put quotes around a cell that holds {delimiter!r}")
