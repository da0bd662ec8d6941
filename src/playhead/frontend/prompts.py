"""The kinds of prompt, and the checks that turn a Python caller's collections into lists.

A table iterates over its columns, a mapping over its keys and a string over its characters. Each
would be answered without a word, though not as the caller meant, so each is refused.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from playhead.errors import PlayheadError, RequestError
from playhead.frontend.text.template import Chat


@dataclass(frozen=True)
class Infill:
    """A prompt with a gap to fill in: the reply is what belongs between `prefix` and `suffix`."""

    prefix: str
    suffix: str
    files: Sequence[
        tuple[str, str]
    ] = ()  # Others for context, by name and text. The last matter most.
    filename: str = "file"  # Of the one with the gap. It is written only after other files.


Prompt = str | Sequence[int] | Chat | Infill

_PROMPT_KINDS = "a string, token ids or a Chat"


def prompt_field(prompt: Prompt) -> str:
    """Returns the name of the request's field that an error about this prompt should give."""
    return "messages" if isinstance(prompt, Chat) else "prompt"


def as_list(field: str, given: Any, expected: str, most: int | None = None) -> list[Any]:
    """Returns the items of a list, an array, a column, a generator or the like."""
    problem = f"must be {expected}, not {_kind(given)}"
    if hasattr(type(given), "columns"):
        raise RequestError(field, f"{problem}; pick one column, or turn the rows into a list")
    if isinstance(given, str | bytes | bytearray | memoryview | Mapping):
        raise RequestError(field, problem)
    try:
        items = iter(given)
    except TypeError:
        raise RequestError(field, problem) from None
    return list(islice(items, most))


def list_prompts(given: object) -> list[Any]:
    """Returns a collection's rows, which have yet to be checked."""
    if isinstance(given, str | Chat | Infill):
        raise RequestError("prompt", "give a list of prompts, or call generate() with this one")
    return as_list("prompt", given, "a list of prompts")


def check_prompts(given: object) -> list[Prompt]:
    rows = list_prompts(given)
    for i, row in enumerate(rows):
        if not isinstance(row, str):
            with naming_row(i, len(rows)):
                rows[i] = check_prompt(row)
    return rows


@contextmanager
def naming_row(row: int, rows: int) -> Iterator[None]:
    """Says which of several prompts an error is about."""
    try:
        yield
    except RequestError as error:
        if rows == 1:
            raise
        raise error_of_row(error, row, rows) from None


def error_of_row(error: PlayheadError, row: int, rows: int) -> PlayheadError:
    """Returns a copy of an error that has a prompt's index, and no traceback."""
    where = f" (row {row} of the prompts, counting from 0)" * (rows > 1)
    *others, message = error.args
    copy = type(error)(*others, f"{message}{where}")
    copy.index = row
    return copy


def check_prompt(given: object) -> Prompt:
    """Returns a prompt as a string, a list of ids, or a Chat or an Infill of lists."""
    if isinstance(given, str):
        return given
    if isinstance(given, Chat):
        return replace(
            given,
            messages=_mappings("messages", given.messages),
            tools=() if given.tools is None else _mappings("tools", given.tools),
        )
    if isinstance(given, Infill):
        return _check_infill(given)
    if isinstance(given, bytes | Mapping | Set):
        raise RequestError(
            "prompt",
            f"must be {_PROMPT_KINDS}, not {_kind(given)}; generate_many() takes a list of "
            "prompts, and chat() a list of messages",
        )
    return given if isinstance(given, list) else as_list("prompt", given, _PROMPT_KINDS)


def _check_infill(given: Infill) -> Infill:
    for name in ("prefix", "suffix", "filename"):
        if not isinstance(value := getattr(given, name), str):
            raise RequestError(name, f"must be a string, not {_kind(value)}")
    files = as_list("files", given.files, "a list of pairs of a name and a text")
    for i, file in enumerate(files):
        if (
            not isinstance(file, tuple | list)
            or [isinstance(each, str) for each in file] != [True] * 2
        ):
            raise RequestError("files", f"item {i} must be a pair of strings: a name and a text")
    return replace(given, files=files)


def _mappings(field: str, given: object) -> list[Any]:
    items = as_list(field, given, "a list of dicts")
    for i, item in enumerate(items):
        if not isinstance(item, Mapping):
            raise RequestError(field, f"item {i} must be a dict, not {_kind(item)}")
    return items


def _kind(value: object) -> str:
    return repr(value) if value is None or isinstance(value, float) else type(value).__name__
