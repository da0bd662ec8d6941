"""Turns GBNF into a Lark grammar for the same language.

GBNF works on characters. llguidance first cuts text into lexemes, each as long as it can be, and is
a hundred times slower when they are single characters. So every part of a grammar that is not
recursive starts as one lexeme, and is split only if it could take a character from what follows.
A run of characters that has been split is still read at once where nothing else could be meant.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from llguidance.gbnf_to_lark import (
    AlternativeNode,
    ASTNode,
    GrammarParser,
    LiteralNode,
    RegexNode,
    RepetitionNode,
    RuleRefNode,
    SequenceNode,
    resolve,
)

from playhead.frontend.text.terminals import TerminalError, is_empty

_CHARACTER = re.compile(r"\\x\w\w|\\.|.", re.DOTALL)
_RANGE = re.compile(rf"({_CHARACTER.pattern})(?:-({_CHARACTER.pattern}))?", re.DOTALL)
_MAX_WORK = 5000  # About two seconds. Past it every lexeme is split, which is always right.
_LOWER_CASE = frozenset(range(ord("a"), ord("z") + 1))
_NOT_ASCII = 0x80  # In a set of characters, it stands for all from there on: they share bytes.


def gbnf_to_lark(source: str) -> str:
    try:
        rules = GrammarParser().parse(re.sub(r"\\(?:u\w{4}|U\w{8}|.)", _without_unicode, source))
        resolve(rules)
    except RecursionError:
        raise
    except Exception as error:  # The reader of GBNF raises nothing more specific.
        raise ValueError(f"not valid GBNF: {error}") from error
    grammar = _Grammar(rules["start"].alternatives)
    while greedy := grammar.greedy_lexemes():
        for lexeme in greedy:
            grammar.split(lexeme)
    return grammar.lark()


def _without_unicode(escape: re.Match[str]) -> str:
    r"""Rewrites an escape, since llguidance drops the zeros of `\u00e8` and lacks `\-`, `\'`."""
    text = escape[0]
    if len(text) == 2 and text[1] not in "-'^/":
        return text
    code = ord(text[1]) if len(text) == 2 else int(text[2:], 16)
    return f"\\x{code:02x}" if code < 0x100 else chr(code)


@dataclass(eq=False)
class _Part:
    """One place in the grammar: a lexeme, or if it has been split, a rule over its parts."""

    node: ASTNode
    parts: list[_Part] | None = None
    may_be_empty: bool = False
    first: set[_Part] = field(default_factory=set)  # The lexemes that it may start with.
    follow: set[_Part] = field(default_factory=set)  # Those that may come next.
    rivals: set[_Part] = field(default_factory=set)  # Those that may be expected along with it.


class _LexemeGroup(NamedTuple):
    """Lexemes that are expected at one point and have one terminal."""

    terminal: _Terminal
    lexemes: list[_Part]
    follow: frozenset[_Part]
    after: frozenset[int]  # The characters that may come next.


class _Grammar:
    """A GBNF grammar as a tree of rules and lexemes, which are split until none is greedy."""

    def __init__(self, root: ASTNode) -> None:
        self._terminals = _Terminals()
        self._parts: list[_Part] = []
        self._recursive: dict[int, _Part] = {}
        self._root = self._part(root)

    def _part(self, node: ASTNode) -> _Part:
        if id(node) in self._recursive:
            return self._recursive[id(node)]
        part = _Part(node)
        self._parts.append(part)
        if not node.is_terminal():
            self._recursive[id(node)] = part
            self.split(part)
        return part

    def split(self, part: _Part) -> None:
        part.parts = [*map(self._part, _children(part.node))]

    def lark(self) -> str:
        names = {part: f"r{i}" for i, part in enumerate(self._parts) if part.parts is not None}
        lexemes = {each: self._terminals.of(each.node) for each in self._parts if each not in names}
        names |= {part: terminal.name for part, terminal in lexemes.items()}
        lines = [f"start: {names[self._root]}"]
        for part in self._parts:
            if part.parts is None:
                continue
            inner = [names[each] for each in part.parts]
            if run := self._run_within(part):
                name = f"RUN{len(lines)}"
                lines.append(f"{name}: {run}")
                inner = [f"({name} | {inner[0]})"]
            lines.append(f"{names[part]}: {_joined(part.node, inner)}")
        return "\n".join(lines) + _definitions(*lexemes.values())

    def _run_within(self, part: _Part) -> str | None:
        """Returns, for a split `[a-z]+`, a lexeme for a run of characters that start no other."""
        if not (_is_open_repetition(part.node) and part.parts and part.parts[0].rivals):
            return None
        [character] = part.parts
        terminal = self._terminals.of(character.node)
        rivals = [self._terminals.of(each.node) for each in character.rivals - {character}]
        codes = terminal.first.difference(*(rival.first for rival in rivals))
        # Runs that end within most words would cost more than single characters do.
        if not (codes and _is_class(character.node)) or (terminal.first - codes) & _LOWER_CASE:
            return None
        if character in part.follow and any(_needs_twice(each, character) for each in self._parts):
            return None
        return f"({terminal.name} & /{_one_of(codes)}/)+"

    def greedy_lexemes(self) -> list[_Part]:
        """Lists the lexemes that could read on where one, perhaps the same, should have ended."""
        self._find_first_and_follow()
        greedy: set[_Part] = set()
        start = frozenset(self._root.first)
        pending = [(start, start)]  # Pairs of sets of lexemes that may be expected at one point.
        seen = set(pending)
        while pending:
            if len(seen) + len(self._terminals.compared) > _MAX_WORK:
                return [p for p in self._parts if p.parts is None and _children(p.node)]
            ending, others = map(self._alike, pending.pop())
            for short, long in product(ending, others):
                if short.terminal.first.isdisjoint(long.terminal.first):
                    continue
                if short.after and self._terminals.share(
                    long.terminal, short.terminal, short.after
                ):
                    greedy.update(long.lexemes)
                both = short.follow, long.follow
                if both not in seen and self._terminals.share(long.terminal, short.terminal):
                    seen.add(both)
                    pending.append(both)
        for some, more in seen:
            for lexeme in some:
                lexeme.rivals |= more
        return [part for part in self._parts if part in greedy and _children(part.node)]

    def _alike(self, lexemes: frozenset[_Part]) -> list[_LexemeGroup]:
        by_terminal: dict[_Terminal, list[_Part]] = {}
        for lexeme in lexemes:
            by_terminal.setdefault(self._terminals.of(lexeme.node), []).append(lexeme)
        groups = []
        for terminal, alike in by_terminal.items():
            follow = frozenset[_Part]().union(*(lexeme.follow for lexeme in alike))
            after = frozenset[int]().union(*(self._terminals.of(e.node).first for e in follow))
            groups.append(_LexemeGroup(terminal, alike, follow, after))
        return groups

    def _find_first_and_follow(self) -> None:
        for part in self._parts:
            is_lexeme = part.parts is None
            part.first = {part} if is_lexeme else set()
            part.follow, part.rivals = set(), set()
            part.may_be_empty = is_lexeme and self._terminals.of(part.node).may_be_empty
        size, earlier = 0, -1
        while size != earlier:
            for part in [*reversed(self._parts), *self._parts]:
                if part.parts is not None:
                    _update(part, part.parts)
            sizes = (len(part.first) + len(part.follow) + part.may_be_empty for part in self._parts)
            size, earlier = sum(sizes), size


def _update(part: _Part, inner: list[_Part]) -> None:
    """Passes `first` and `may_be_empty` up from a rule's parts, and `follow` down to them."""
    empties = [each.may_be_empty for each in inner]
    part.may_be_empty = _may_be_empty(part.node, empties)
    for each in inner[: _leading(part.node, empties)]:
        part.first |= each.first
    follow = part.follow
    if isinstance(part.node, RepetitionNode) and part.node.max_times != 1:
        follow = follow | part.first
    for each in reversed(inner):
        each.follow |= follow
        if not isinstance(part.node, AlternativeNode):
            follow = each.first | follow if each.may_be_empty else each.first


def _needs_twice(part: _Part, lexeme: _Part) -> bool:
    """Returns whether a rule may need a run to be cut in two, as `pair ::= item item` does."""
    inner = part.parts or []
    starts = sum(lexeme in each.first for each in inner)
    if isinstance(part.node, RepetitionNode):
        return starts > 0 and part.node.min_times > 1
    return starts > 1 and isinstance(part.node, SequenceNode) and not _is_list(part, inner)


def _is_list(sequence: _Part, inner: list[_Part]) -> bool:
    """Returns whether a sequence is a repetition by recursion, as `items ::= item items?` is."""
    reached, pending = set[_Part](), [*inner]
    while pending:
        part = pending.pop()
        if part not in reached:
            reached.add(part)
            if part.parts and not isinstance(part.node, SequenceNode):
                pending += part.parts
    return len(inner) == 2 and sequence in reached


@dataclass(eq=False, frozen=True)
class _Terminal:
    """A Lark terminal, with the terminals that its body names."""

    name: str
    body: str
    inner: list[_Terminal]
    may_be_empty: bool
    first: frozenset[int]  # The characters that it may start with.
    literal: tuple[int, ...]  # Its characters, if it has only one text.


class _Terminals:
    """Lark's terminals for the parts of a grammar that are not recursive."""

    def __init__(self) -> None:
        self._by_node: dict[int, tuple[ASTNode, _Terminal]] = {}  # The node keeps its id taken.
        self._by_body: dict[str, _Terminal] = {}
        self.compared: dict[tuple[_Terminal, _Terminal, frozenset[int]], bool] = {}

    def of(self, node: ASTNode) -> _Terminal:
        if id(node) not in self._by_node:
            terminal = self._make(node)
            self._by_node[id(node)] = node, self._by_body.setdefault(terminal.body, terminal)
        return self._by_node[id(node)][1]

    def _make(self, node: ASTNode) -> _Terminal:
        inner: list[_Terminal] = []
        codes: list[int] = []
        if isinstance(node, LiteralNode):
            codes = [*map(_code, _CHARACTER.findall(node.value))]
            body = "/" + "".join(rf"\x{{{code:x}}}" for code in codes) + "/" if codes else '""'
            may_be_empty, first = not codes, {min(code, _NOT_ASCII) for code in codes[:1]}
        elif isinstance(node, RegexNode):
            body, first = _character_class(node.rx)
            may_be_empty = False
        else:
            inner = [*map(self.of, _children(node))]
            empties = [each.may_be_empty for each in inner]
            body = _joined(node, [each.name for each in inner])
            may_be_empty = _may_be_empty(node, empties)
            first = set().union(*(each.first for each in inner[: _leading(node, empties)]))
        name = f"T{len(self._by_body)}"
        return _Terminal(name, body, inner, may_be_empty, frozenset(first), tuple(codes))

    def share(self, long: _Terminal, short: _Terminal, after: frozenset[int] = frozenset()) -> bool:
        """Returns whether `long` matches a text of `short`'s.

        With `after`, that text must go on with one of those characters.
        """
        if long.literal and short.literal:
            size = len(short.literal)
            if not after or len(long.literal) <= size:
                return not after and long is short
            return (
                long.literal[:size] == short.literal
                and min(long.literal[size], _NOT_ASCII) in after
            )
        if (long, short, after) not in self.compared:
            rest = f"/{_one_of(after)}(?s:.*)/" if after else ""
            both = f"{long.name} & (({short.name} & /(?s:.+)/) {rest})"
            try:
                self.compared[long, short, after] = not is_empty(both + _definitions(long, short))
            except TerminalError:
                self.compared[long, short, after] = True
        return self.compared[long, short, after]


def _definitions(*terminals: _Terminal) -> str:
    """Returns the Lark that defines these terminals, and all that they name."""
    reached, pending = dict[str, str](), [*terminals]
    while pending:
        terminal = pending.pop()
        if terminal.name not in reached:
            reached[terminal.name] = terminal.body
            pending += terminal.inner
    return "".join(f"\n{name}: {body}" for name, body in reached.items())


def _children(node: ASTNode) -> list[ASTNode]:
    if isinstance(node, RuleRefNode) and node.target:
        return [node.target.alternatives]
    if isinstance(node, LiteralNode):
        characters = _CHARACTER.findall(node.value)
        if len(characters) > 1:
            return [LiteralNode(character) for character in characters]
    return node.children()


def _is_class(node: ASTNode) -> bool:
    if isinstance(node, RuleRefNode) and node.target:
        return _is_class(node.target.alternatives)
    return isinstance(node, RegexNode)


def _is_open_repetition(node: ASTNode) -> bool:
    return isinstance(node, RepetitionNode) and node.min_times <= 1 and node.max_times is None


def _one_of(codes: frozenset[int]) -> str:
    listed = "".join(rf"\x{code:02x}" for code in sorted(codes))
    return f"[{listed}]".replace(r"\x80", r"\x80-\x{10ffff}")


def _joined(node: ASTNode, names: list[str]) -> str:
    """Returns the Lark for a node, given the names of its children."""
    if isinstance(node, RepetitionNode):
        most = "" if node.max_times is None else node.max_times
        return f"{names[0]}{{{node.min_times},{most}}}" if most != 0 else '""'
    return (" | " if isinstance(node, AlternativeNode) else " ").join(names) or '""'


def _may_be_empty(node: ASTNode, children: list[bool]) -> bool:
    if isinstance(node, RepetitionNode) and not node.min_times:
        return True
    return any(children) if isinstance(node, AlternativeNode) else all(children)


def _leading(node: ASTNode, may_be_empty: list[bool]) -> int:
    """Returns how many of a node's children its text may start in."""
    if isinstance(node, AlternativeNode) or all(may_be_empty):
        return len(may_be_empty)
    return may_be_empty.index(False) + 1


def _character_class(written: str) -> tuple[str, set[int]]:
    """Returns a regex for `.` or a class, and its characters."""
    if written in (".", "[^]"):
        return "/(?s:.)/", {*range(_NOT_ASCII + 1)}
    negation = "^" if written.startswith("[^") else ""
    ranges = [(_code(a), _code(b or a)) for a, b in _RANGE.findall(written[1 + len(negation) : -1])]
    codes = {code for code in range(_NOT_ASCII) if any(a <= code <= b for a, b in ranges)}
    if negation:
        codes = {*range(_NOT_ASCII + 1)} - codes
    elif any(last >= _NOT_ASCII for _, last in ranges):
        codes.add(_NOT_ASCII)
    listed = "".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in ranges)
    return f"/[{negation}{listed}]/", codes


def _code(character: str) -> int:
    if character.startswith("\\x"):
        return int(character[2:], 16)
    return ord({"\\n": "\n", "\\r": "\r", "\\t": "\t"}.get(character, character[-1]))
