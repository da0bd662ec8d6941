"""Column names: finding a header and the prompt's columns in it, and naming new columns."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any

from playhead.server.batch.tables.table import TableError, cell_text, is_blank

HEADER_ROWS = 30  # A header is looked for among so many.
_WIDE_TITLES = 2  # Such as "Exported,2026". More of them look like a table.
_NAMES_SHOWN = 20


def find_columns(columns: Sequence[str], wanted: Iterable[str]) -> list[int]:
    """Returns the place of each wanted column. Its exact name comes before a looser spelling."""
    places = []
    for name in wanted:
        found = [i for i, each in enumerate(columns) if each == name]
        found = found or [i for i, each in enumerate(columns) if _loose(each) == _loose(name)]
        if not found:
            raise _missing(name, columns)
        if len(found) > 1:
            raise TableError(
                f"{name!r} is the name of columns {found[0] + 1} and {found[1] + 1}; rename the "
                "one that the prompt does not mean"
            )
        places.append(found[0])
    return places


def find_header(rows: Sequence[Sequence[Any]], wanted: Iterable[str]) -> int | None:
    """Returns which of a grid's first rows has the wanted names, with only titles above it."""
    widths = [filled_cells(row) for row in rows]
    found = _rows_with(rows, wanted)
    if not found:
        return None
    header = found[0]
    below = [i for i in range(header + 1, len(rows)) if widths[i]]
    is_a_title = widths[header] == 1 and found[1:] and found[1] == below[0] and widths[below[0]] > 1
    # Or else there is one column, and its first text has a comma in it.
    if is_a_title and 2 * sum(len(rows[i]) > 1 for i in below[1:]) >= len(below[1:]):
        header = found[1]
    # Rows as wide as the header may be the table, of which one cell holds the wanted name.
    wide = [width for width in widths[:header] if width >= widths[header]]
    if not wide:
        return header
    if any(cell_text(cell).isdigit() for cell in rows[header]):
        return None
    is_set_apart = not widths[header - 1]
    return header if wide == [1] or (is_set_apart and len(wide) <= _WIDE_TITLES) else None


def header_error(grids: Iterable[Sequence[Sequence[Any]]], wanted: Sequence[str]) -> TableError:
    """Says what is missing, when none of a file's readings has a header with the wanted names."""
    best, names, later = (0, 0), list[str](), list[int]()
    for rows in grids:
        later += _rows_with(rows, wanted)
        widths = sorted(width for row in rows if (width := filled_cells(row)))
        if not widths:
            continue
        usual = widths[len(widths) // 2]
        header = next(row for row in rows if 2 * filled_cells(row) > usual)
        # The right delimiter gives many rows as many cells as the header.
        score = sum(len(row) == len(header) > 1 for row in rows), len(header)
        if score > best:
            best, names = score, [*map(cell_text, header)]
    problems = []
    try:
        find_columns(names, wanted)
    except TableError as error:
        problems.append(str(error))
    if later:
        problems.append(f"if row {later[0] + 1} is the header, remove the title rows above it")
    return TableError("; or ".join(problems))


def title_notices(above: Iterable[Sequence[Any]]) -> list[str]:
    """Says what lies above a header, since it is left out of the output."""
    titles = [cell_text(cell) for row in above for cell in row if not is_blank(cell)]
    return [f"the text above the header is left out: {' '.join(titles)!r:.100}"] if titles else []


def filled_cells(row: Iterable[Any]) -> int:
    return sum(not is_blank(cell) for cell in row)


def new_names(wished: Iterable[str], taken: Iterable[str]) -> list[str]:
    """Returns the wished names, each with a number after it if it is taken in any letter case."""
    used, names = {name.strip().casefold() for name in taken}, []
    for wish in wished:
        name, number = wish, 1
        while name.casefold() in used:
            number += 1
            name = f"{wish}_{number}"
        used.add(name.casefold())
        names.append(name)
    return names


def distinct_names(columns: Sequence[str]) -> list[str]:
    """Names repeated columns apart, for a format that finds a cell by its column's name."""
    names: dict[str, None] = {}
    for place, name in enumerate(columns, 1):
        if name in names:
            [name] = new_names([name or f"column_{place}"], [*columns, *names])
        names[name] = None
    return [*names]


def _rows_with(rows: Sequence[Sequence[Any]], wanted: Iterable[str]) -> list[int]:
    names = {_loose(name) for name in wanted}
    return [i for i, row in enumerate(rows) if names <= {_loose(cell_text(c)) for c in row}]


def _loose(name: str) -> str:
    """Drops what people do not see or mind in a name: case, spacing, a BOM, a formula's guard."""
    name = unicodedata.normalize("NFKC", name).casefold().lstrip("\ufeff'")
    return re.sub(r"[\s_]+", " ", name).strip() or name


def _missing(name: str, columns: Sequence[str]) -> TableError:
    named = [each for each in columns if each.strip()]
    if not named:
        return TableError(f"it has no column {name!r}, since it is empty")
    shown = ", ".join(f"{each!r:.60}" for each in named[:_NAMES_SHOWN])
    close = get_close_matches(name, named, n=1)
    advice = f"did you mean {{{close[0]}}}?" if close else "name one in --prompt, in braces"
    if not close and not re.fullmatch(r"[\w -]+", name):
        advice = "for a brace that is only text, write {{ or }}"
    more = " and more" if named[_NAMES_SHOWN:] else ""
    return TableError(f"it has no column {name!r}, only {shown}{more}; {advice}")
