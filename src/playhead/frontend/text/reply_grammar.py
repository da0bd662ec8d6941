"""Puts a request's grammar, its tools and its reasoning into one grammar for the whole reply."""

import json
import re
from collections.abc import Iterator, Mapping

from playhead.frontend.text.grammar import Grammar, Part, schema_part
from playhead.frontend.text.lark_text import LarkText
from playhead.frontend.text.reply_shape import ReplyShape
from playhead.frontend.text.reply_syntax import BODY, NEXT_MESSAGE, Channels, ToolFormat, fill
from playhead.frontend.text.tokenizer import Tokenizer

_ANY = "/(?s:.*)/"
_INDEX = "/[0-9]{1,5}/"
_JSON_TOKEN = re.compile(r'"[^"]*"|[{:,] ?')
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def reply_grammar(shape: ReplyShape, asked: Grammar | None, tokenizer: Tokenizer) -> Grammar | None:
    """Returns the whole reply's grammar, or None if it needs none.

    The grammar that was `asked` for binds the answer alone: the reasoning before it is free, and
    so are calls.
    """
    if not (shape.binds_calls or (asked and shape.markers)):
        return asked
    asked = None if shape.must_call else asked
    special = tokenizer.special_within(shape.markers)
    rules = _Rules(shape, special, has_answer_grammar=bool(asked))
    if shape.channels:
        start = rules.messages(shape.channels)
    else:
        opener_id = tokenizer.token_id(shape.thinking.opener) if shape.thinking else None
        start = f"{rules.thought(opener_id)} ({rules.answer()})"
    parts: list[Part] = [{"lark_grammar": "\n".join([f"start: {start}", *rules.lines])}]
    if asked:
        parts.append({**asked.parts[0], "name": "asked"})
    return Grammar(asked.field if asked else "tools", [*parts, *_argument_parts(shape, special)])


def _argument_parts(shape: ReplyShape, special: Mapping[str, int]) -> Iterator[Part]:
    """Yields the part for each function's arguments. The first one's name is f0."""
    syntax: Part = {}
    if shape.format and (arguments := shape.format.arguments):
        own = {text: id for text, id in special.items() if text in "".join(arguments.markers)}
        syntax = {"format": shape.format.name, "special": own}
    for i, (name, function) in enumerate(shape.functions.items()):
        schema = function.get("parameters") or _NO_ARGUMENTS
        part = schema_part(schema, bool(function.get("strict")), is_object=True)
        yield {**part, **syntax, "name": f"f{i}", "field": "tools", "about": name}


class _Rules:
    """The lines of a reply's Lark grammar. The methods add to them, and return a rule's body."""

    def __init__(
        self, shape: ReplyShape, special: Mapping[str, int], has_answer_grammar: bool
    ) -> None:
        self.lines: list[str] = []
        self._shape = shape
        self._has_answer_grammar = has_answer_grammar
        self._terminals: dict[str, str] = {}
        self._text = LarkText(special, self._terminal)

    def thought(self, opener_id: int | None) -> str:
        thinking = self._shape.thinking
        if not thinking:
            return ""
        thought = self._through(thinking.closer) + r" /\n{1,4}/?"
        if self._shape.starts_in_thought:
            return thought
        # By its id if it has one, or an answer that could start so would take it as text.
        opener = self._text.literal(thinking.opener) if opener_id is None else f"<[{opener_id}]>"
        return f"({opener} {thought})?"

    def answer(self) -> str:
        """Returns what may follow the reasoning: calls, or text, or one and then the other."""
        format = self._shape.format
        if not format:
            return "@asked"
        opener = self._text.literal(format.opener)
        if format.bare:
            opener = f"({opener})?" if self._text.has_token(format.opener) else ""
        calls = self._calls(format)
        if self._shape.must_call:
            return f"{opener} {calls}"
        if self._has_answer_grammar:
            return f"{opener} {calls} | @asked"
        if not format.bare:
            return f"{self._through(format.opener)} {calls} | {_ANY}"
        no_call = rf"/[^{{{re.escape(format.first)}\s](?s:.*)/"
        return (
            f"{opener} {calls} | {self._through(format.opener, no_call + '?')} {calls} | {no_call}"
        )

    def messages(self, channels: Channels) -> str:
        """Returns a reply in channels: thoughts and preambles, and then calls or an answer."""
        shape, literal = self._shape, self._text.literal
        is_free = not (shape.must_call or self._has_answer_grammar)
        answer = _ANY if is_free else "@asked"
        rest = f"{self._through(channels.end)} {literal(NEXT_MESSAGE)}"
        earlier = (channels.thought, channels.preamble) if is_free else (channels.thought,)
        last = [self._calls(shape.format)] if shape.format else []
        if not shape.must_call:
            last.append(f"({' | '.join(literal(h + BODY) for h in channels.answers)}) {answer}")
        reply = f"(({' | '.join(literal(h + BODY) for h in earlier)}) {rest})* ({' | '.join(last)})"
        if shape.starts_in_thought:
            return f"{rest} {reply}"
        if not shape.starts_in_answer:
            return reply
        return f"{literal(channels.end + NEXT_MESSAGE)} {reply}" if shape.must_call else answer

    def _calls(self, format: ToolFormat) -> str:
        literal = self._text.literal
        one = " | ".join(
            f"({self._head(format, name)}) @f{i}" for i, name in enumerate(self._shape.functions)
        )
        self.lines.append(f"call: ({one}) {literal(format.call.partition('ARGUMENTS')[2])}")
        more = ""
        if self._shape.parallel and format.separator is not None:
            more = f"({literal(format.separator)} call)*"
        self.lines.append(f"calls: {literal(format.first)} call {more} {literal(format.closer)}")
        return "calls"

    def _head(self, format: ToolFormat, name: str) -> str:
        """Returns all of a call that comes before its arguments."""
        literal, head = self._text.literal, format.call.partition("ARGUMENTS")[0]
        if format.headers:
            heads = (header + BODY + format.opener + head for header in format.headers)
            return " | ".join(literal(fill(each, NAME=name)) for each in heads)
        if format.numbers_calls:
            before, _, after = head.partition("INDEX")
            return self._text.around(fill(before, NAME=name), _INDEX, after)
        # A bare call starts as an answer in JSON does, and one long lexeme would shut that out.
        is_split = format.bare and self._has_answer_grammar and not format.arguments
        pieces = _JSON_TOKEN.findall(head) if is_split else [head]
        return " ".join(literal(fill(piece, NAME=name)) for piece in pieces)

    def _through(self, marker: str, text: str = _ANY) -> str:
        """Returns a rule for text up to the first `marker`, and with it."""
        if self._text.has_token(marker):
            return self._text.around("", text, marker)
        name = f"through{len(self.lines)}"
        self.lines.append(f"{name}[lazy]: {text} {json.dumps(marker)}")
        return name

    def _terminal(self, body: str) -> str:
        if body not in self._terminals:
            self._terminals[body] = f"T{len(self._terminals)}"
            self.lines.append(f"{self._terminals[body]}: {body}")
        return self._terminals[body]
