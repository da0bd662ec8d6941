"""Finds the control tokens that a chat template writes itself, as against those it is given.

A copy of the template is compiled in which the control tokens of its own strings are spelled with
marks: one lone surrogate for each character. No prompt may hold a surrogate, and the copy gets the
request's data without any, so a client cannot write a mark. The copy takes a mark for its character
wherever it compares or searches, so it writes the same text as the template.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from jinja2 import Template, nodes
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from playhead.errors import ModelError, RequestError
from playhead.frontend.text.sandbox import TemplateSandbox
from playhead.frontend.text.template import Rendering

_MARKS = range(0xD800, 0xE000)
_RUN = re.compile("[\ud800-\udfff]+")
# What may be the start of a token, up to the end of a string or to a field that is formatted.
_FRAGMENT = re.compile(r"[^\w\s][^%{]*")
_SEARCHES = ("startswith", "endswith", "find", "rfind", "index", "rindex", "count")
_CUTS = ("strip", "lstrip", "rstrip", "partition", "rpartition", "removeprefix", "removesuffix")


class WrittenToken(NamedTuple):
    """A control token that the template wrote, and where it starts in the text."""

    start: int
    token: str


class _MarkedToken(NamedTuple):
    """A control token that starts with a mark."""

    written: WrittenToken
    run: int  # Which of the text's runs of marks it starts in.
    ending: str  # What of it lies beyond that run.


class Marker:
    """Marks one set of control tokens in templates. Any thread may call it."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._tokens = frozenset(tokens)
        self._lengths = sorted({len(token) for token in tokens}, reverse=True)
        self._prefixes = {token[:end] for token in tokens for end in range(1, len(token) + 1)}
        alphabet = sorted({ord(char) for token in tokens for char in token})
        if len(alphabet) > len(_MARKS):
            raise ModelError(
                f"the special tokens have over {len(_MARKS)} different characters, and cannot be "
                "kept out of messages; start with --trust-special-tokens"
            )
        self._to_marks = dict(zip(alphabet, _MARKS, strict=False))
        self._from_marks = dict(zip(_MARKS, alphabet, strict=False))
        self._compiled: dict[str, Template] = {}

    def written(self, rendering: Rendering) -> list[WrittenToken]:
        """Lists the control tokens in the chat's text that are the template's own."""
        named = {name: self.mark(text) for name, text in rendering.named_tokens.items()}
        variables = _map_strings(rendering.variables, _without_marks)
        rendering = replace(rendering, named_tokens=named, variables=variables)
        marked = self._run(rendering)
        text = self.unmark(marked)
        found = list(self._find(marked, text))

        # '<|' + role + '|>' is the template's token, but '<' + key + '>' is the client's.
        blunted = _blunted(rendering, {each.ending.lower() for each in found if each.ending})
        if blunted != variables:
            again = self._run(replace(rendering, variables=blunted))
            if _RUN.findall(again) != _RUN.findall(marked):
                raise _inseparable()
            kept = {(each.run, each.ending) for each in self._find(again, self.unmark(again))}
            found = [each for each in found if not each.ending or (each.run, each.ending) in kept]

        written = [each.written for each in found]
        return written if text == rendering.text else self._aligned(written, rendering.text)

    def find(self, text: str) -> list[WrittenToken]:
        """Lists every control token in a text, whoever wrote it."""
        return [WrittenToken(match.start(), match[0]) for match in self._pattern.finditer(text)]

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._tokens, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def mark(self, text: str) -> str:
        """Spells with marks each control token in the text, and what may be the start of one."""
        pieces, place = [], 0
        while place < len(text):
            own = ""
            if text[place] in self._prefixes:
                own = self._token_at(text, place, len(text)) or self._fragment_at(text, place)
            pieces.append(own.translate(self._to_marks) or text[place])
            place += len(own) or 1
        return "".join(pieces)

    def unmark(self, value: Any) -> Any:
        if isinstance(value, tuple):  # As `startswith` takes.
            return tuple(map(self.unmark, value))
        if not isinstance(value, str) or value.isascii():
            return value
        return _RUN.sub(lambda run: run[0].translate(self._from_marks), value)

    def _run(self, rendering: Rendering) -> str:
        template = self._compiled.get(rendering.source)
        if template is None:
            template = _MarkedSandbox(self).marked(rendering.source)
            self._compiled[rendering.source] = template
        try:
            return rendering.run(template)
        except Exception as error:
            raise _inseparable() from error

    def _find(self, marked: str, text: str) -> Iterator[_MarkedToken]:
        for number, run in enumerate(_RUN.finditer(marked)):
            place, end = run.span()
            while place < end:
                token = self._token_at(text, place, end) or self._token_at(text, place, len(text))
                if token:
                    yield _MarkedToken(WrittenToken(place, token), number, token[end - place :])
                place += len(token) or 1

    def _aligned(self, written: list[WrittenToken], text: str) -> list[WrittenToken]:
        """Places the tokens in a text that marks changed, if it has those and no others."""
        found = self.find(text)
        if [each.token for each in found] != [each.token for each in written]:
            raise _inseparable()
        return found

    def _token_at(self, text: str, start: int, end: int) -> str:
        candidates = (text[start : min(start + length, end)] for length in self._lengths)
        return next((each for each in candidates if each in self._tokens), "")

    def _fragment_at(self, text: str, start: int) -> str:
        match = _FRAGMENT.match(text, start)
        return match[0] if match and match[0] in self._prefixes else ""


def _without_marks(text: str) -> str:
    """Replaces a request's surrogates, which could steer the marked copy or be written by it."""
    return text if text.isascii() else _RUN.sub(lambda run: "\ufffd" * len(run[0]), text)


def _blunted(rendering: Rendering, endings: Collection[str]) -> Mapping[str, Any]:
    """Changes the characters of each string of the request that could have given an ending."""
    variables = rendering.variables
    if not endings:
        return variables
    wholes = tuple(endings)
    starts = {ending[:end] for ending in endings for end in range(1, len(ending))}
    # A template may edit a string into an ending. So unless the roles explain them all, only the
    # strings that it could be branching on are spared.
    roles = ("assistant", *{message["role"].lower() for message in variables["messages"]})
    suspects_all = not all(ending.startswith(roles) for ending in endings)
    codes = [*range(0x21, 0x7F), *map(ord, "".join(endings))]
    others = {code: 0x100 + code % 0x100 for code in codes}

    def blunt(given: str) -> str:
        text = given.strip().lower()
        is_like = text in starts or text.startswith(wholes)
        if is_like or (suspects_all and given not in rendering.source):
            return given.translate(others)
        return given

    changed = _map_strings(variables, blunt)
    for message, given in zip(changed["messages"], variables["messages"], strict=True):
        message["role"] = given["role"]  # Only a role that the template names gets this far.
    return changed


def _map_strings(variables: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Copies the variables, with every string in their values changed, keys included."""

    def copy(value: object) -> object:
        if isinstance(value, str):
            return change(value)
        if isinstance(value, list):
            return [copy(item) for item in value]
        if isinstance(value, tuple):
            return tuple(copy(item) for item in value)
        if isinstance(value, Mapping):
            return {copy(key): copy(item) for key, item in value.items()}
        return value

    try:
        return {name: copy(value) for name, value in variables.items()}
    except RecursionError:
        raise RequestError("messages", "are nested too deeply") from None


def _inseparable() -> RequestError:
    return RequestError(
        "messages",
        "the special tokens that this chat template writes cannot be told from the text of these "
        "messages; if they are trusted, start the server with --trust-special-tokens",
    )


class _MarkedSandbox(TemplateSandbox):
    """Compiles a template with marks, which its comparisons and string methods see through."""

    def __init__(self, marker: Marker) -> None:
        super().__init__()
        self._marker = marker
        self.filters["unmark"] = marker.unmark
        self.filters["replace"] = self._replace_filter

    def marked(self, source: str) -> Template:
        tree = _MarkLiterals(self._marker.mark).visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    def call(self, context: Context, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        unmark, name = self._marker.unmark, getattr(callee, "__name__", None)
        text = getattr(callee, "__self__", None)
        if type(text) is str and args and args[0]:
            if name in ("split", "rsplit"):
                callee = partial(self._split, name, text)
            elif name == "replace":
                callee = partial(self._replace, text)
            elif name in _SEARCHES:
                callee, args = getattr(unmark(text), name), unmark(args)
            elif name in _CUTS:
                args = unmark(args)
        return super().call(context, callee, *args, **kwargs)

    def _split(self, method: str, text: str, separator: str, maxsplit: int = -1) -> list[str]:
        split = getattr(self._marker.unmark(text), method)
        pieces, start = [], 0
        for piece in split(self._marker.unmark(separator), maxsplit):
            pieces.append(text[start : start + len(piece)])
            start += len(piece) + len(separator)
        return pieces

    def _replace(self, text: str, old: str, new: str, count: int = -1) -> str:
        if not old:
            return text.replace(old, new, count)
        return new.join(self._split("split", text, old, count))

    def _replace_filter(self, text: object, old: object, new: object, count: int = -1) -> str:
        return self._replace(str(text), str(old), str(new), count)


class _MarkLiterals(NodeTransformer):
    """Rewrites a template's syntax tree: its strings are marked, and what it compares unmarked."""

    def __init__(self, mark: Callable[[str], str]) -> None:
        self._mark = mark

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        if isinstance(node, nodes.Const) and isinstance(node.value, str):
            node.value = self._mark(node.value)
        elif isinstance(node, nodes.TemplateData):
            node.data = self._mark(node.data)
        elif isinstance(node, nodes.Compare):
            node.expr = self._compared(node.expr)
            for operand in node.ops:
                operand.expr = self._compared(operand.expr)
        else:
            super().generic_visit(node)
        return node

    def _compared(self, node: nodes.Expr) -> nodes.Expr:
        if isinstance(node, nodes.Const):
            return node
        if isinstance(node, nodes.List | nodes.Tuple):
            node.items = [self._compared(item) for item in node.items]
            return node
        return nodes.Filter(self.visit(node), "unmark", [], [], None, None, lineno=node.lineno)
