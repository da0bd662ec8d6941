"""Excel workbooks, with openpyxl, a row at a time. No cell is ever written as a formula."""

import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain, islice, repeat
from typing import IO, Any

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.styles.numbers import is_datetime

from playhead.server.batch.tables.columns import (
    HEADER_ROWS,
    find_columns,
    find_header,
    header_error,
    title_notices,
)
from playhead.server.batch.tables.formulas import is_formula
from playhead.server.batch.tables.table import (
    Input,
    Output,
    ReadOptions,
    Row,
    TableError,
    cell_text,
)

_MOST_ROWS, _MOST_COLUMNS, _LONGEST_CELL, _DIGITS = 1_048_576, 16_384, 32_767, 15  # Excel's.
_FIRST_YEAR = 1900  # Excel shows an earlier date as ####.
# A workbook spells what XML cannot hold as _x001B_, and so must escape text that looks like that.
_ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f]|005[Ff]|FFF[EF])_")
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_ID_FORMAT = re.compile(r"00+(?:\\?-0+)*")  # Such as a postcode's.
# What a spreadsheet shows as it was written.
_PLAIN_NUMBER = re.compile(r"0|-?(?:[1-9][0-9]{0,8}|0(?=\.))(?:\.[0-9]{0,5}[1-9])?")


def read(file: IO[bytes], options: ReadOptions) -> Input:
    with _workbook_errors():
        values = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    names = [sheet.title for sheet in values.worksheets]
    if options.sheet is None:
        tried = [sheet.title for sheet in values.worksheets if sheet.sheet_state == "visible"]
    elif not (tried := [name for name in names if name.casefold() == options.sheet.casefold()]):
        raise TableError(f"it has no sheet {options.sheet!r}, only {', '.join(map(repr, names))}")
    grids = []
    for name in tried:
        grid = _grid(values[name], _formulas(file, name))
        first = [*islice(grid, HEADER_ROWS)]
        grids.append(first)
        if (header := find_header(first, options.wanted)) is None:
            continue
        columns, notices = [*map(cell_text, first[header])], title_notices(first[:header])
        find_columns(columns, options.wanted)
        if tried[1:]:
            notices.append(f"only the sheet {name!r} is read; --sheet names another")
        rows = _rows(chain(first[header + 1 :], grid), columns)
        return Input(columns, rows, notices, is_grid=True)
    raise header_error(grids, options.wanted)


def check(output: Output) -> None:
    """Refuses a table that Excel would cut short."""
    way_out = "write another format"
    if len(output.columns) > _MOST_COLUMNS:
        raise TableError(f"a sheet holds at most {_MOST_COLUMNS:,} columns; {way_out}")
    for number, row in enumerate(chain([output.columns], output.rows()), 1):
        if number > _MOST_ROWS:
            raise TableError(f"a sheet holds at most {_MOST_ROWS:,} rows; {way_out}")
        for name, cell in zip(output.columns, row, strict=True):
            if len(_escaped(cell_text(cell))) > _LONGEST_CELL:
                raise TableError(
                    f"row {number:,}, column {name!r:.60}: a cell of a sheet holds at most "
                    f"{_LONGEST_CELL:,} characters; {way_out}"
                )


def write(file: IO[bytes], output: Output) -> None:
    check(output)
    numeric = set(range(output.untyped_columns))
    for row in output.rows() if numeric else ():
        numeric = {i for i in numeric if not row[i] or _PLAIN_NUMBER.fullmatch(row[i])}
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()
    sheet.freeze_panes = "A2"
    sheet.append([_stored(sheet, name) for name in output.columns])
    for row in output.rows():
        cells = (Decimal(cell) if cell and i in numeric else cell for i, cell in enumerate(row))
        sheet.append([_stored(sheet, cell) for cell in cells])
    workbook.save(file)


def _formulas(file: IO[bytes], name: str) -> Iterator[tuple[int, Any]]:
    """Yields a sheet's numbered rows with their formulas. The file is read again only if needed."""
    sheet = openpyxl.load_workbook(file, read_only=True, keep_links=False)[name]
    sheet.reset_dimensions()
    yield from enumerate(sheet.iter_rows(values_only=True))


def _grid(sheet: Any, formulas: Iterator[tuple[int, Any]]) -> Iterator[list[Any]]:
    """Yields a sheet's rows. The size that a sheet claims for itself is often wrong."""

    def shown(number: int, cells: Any) -> list[Any]:
        texts: Any = repeat(None)
        if any(cell.value is None and cell is not EMPTY_CELL for cell in cells):
            texts = next(row for place, row in formulas if place == number)
        return [*map(_value, cells, texts)]

    sheet.reset_dimensions()
    rows = enumerate(sheet.iter_rows())
    while True:
        with _workbook_errors():
            some = [shown(*each) for each in islice(rows, 256)]
        if not some:
            return
        yield from some


def _value(cell: Any, formula: Any) -> Any:
    """Returns what a cell shows. A formula that was never calculated shows its own text."""
    value = cell.value
    if value is None:
        return None if cell.data_type == "str" else getattr(formula, "text", formula)
    if isinstance(value, str):
        return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), value)
    if type(value) is int and value >= 0 and _ID_FORMAT.fullmatch(cell.number_format):
        return _padded(value, cell.number_format.replace("\\", ""))
    if isinstance(value, datetime) and value.time() == time():
        return value.date() if is_datetime(cell.number_format.lower()) == "date" else value
    return value


def _padded(number: int, pattern: str) -> str:
    """Returns a number as a format of zeros shows it: 7 as 007, or 7001 as 00-7001."""
    places = pattern.count("0")
    digits = str(number).zfill(places)
    return digits[:-places] + pattern.replace("0", "{}").format(*digits[-places:])


def _rows(grid: Iterator[list[Any]], columns: list[str]) -> Iterator[Row]:
    for cells in grid:
        columns += [""] * (len(cells) - len(columns))
        yield Row(cells)


def _stored(sheet: Any, cell: Any) -> Any:
    """Returns a cell as a number or a time if Excel holds it exactly, and otherwise as text."""
    match cell:
        case bool():
            return cell
        case int() | Decimal() if _is_exact(Decimal(cell)):
            return cell
        case float() if math.isfinite(cell):
            number = WriteOnlyCell(sheet, repr(cell))  # openpyxl would drop a 17th digit.
            number.data_type = "n"
            return number
        case date() if cell.year < _FIRST_YEAR:
            pass
        case date() | time() | timedelta() if not getattr(cell, "tzinfo", None):
            return cell
    if not (text := cell_text(cell)):
        return None
    stored = WriteOnlyCell(sheet, _escaped(text))
    stored.data_type = "s"
    if is_formula(text):
        stored.quotePrefix = True  # So that it stays text when someone edits it.
    return stored


def _is_exact(number: Decimal) -> bool:
    return len(number.as_tuple().digits) <= _DIGITS and abs(number.adjusted()) < 300


def _escaped(text: str) -> str:
    text = _SURROGATE.sub("\ufffd", text)
    return _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


@contextmanager
def _workbook_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of styles and the like, which go unread.
            yield
    except Exception as error:  # A damaged file raises whatever its parser does.
        raise TableError(
            f"it cannot be read as an XLSX workbook ({error!s:.200}); save it as one, with no "
            "password"
        ) from error
