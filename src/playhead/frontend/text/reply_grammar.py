"""Puts a request's grammar, its tools and its reasoning into one grammar for the whole reply."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from playhead.frontend.text.grammar import Grammar, Part, schema_part
from playhead.frontend.text.lark_text import LarkText
from playhead.frontend.text.reply_shape import ReplyShape
from playhead.frontend.text.reply_syntax import BODY, NEXT_MESSAGE, Channels, Tags, ToolFormat, fill
from playhead.frontend.text.schema.argument_types import argument_names
from playhead.frontend.text.schema.reading import unwrap
from playhead.frontend.text.tokenizer import Tokenizer

_ANY = "/(?s:.*)/"
_INDEX = "/[0-9]{1,5}/"
_JSON_TOKEN = re.compile(r'"[^"]*"|[{:,] ?')
_BARE_NAME = re.compile(r"[\w$@./-]{1,64}", re.ASCII)
# The start of a bare call in JSON, in each way that the reader would take for one.
_BARE_HEAD = r'/\{\s*("type":\s*"function",\s*)?"name":\s*/ NAME /,\s*"(parameters|arguments)":/'
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def reply_grammar(shape: ReplyShape, asked: Grammar | None, tokenizer: Tokenizer) -> Grammar | None:
    """Returns the whole reply's grammar, or None if it needs none.

    The grammar that was `asked` for binds the answer alone: the reasoning before it is free, and
    so are calls. A call always has the name of a function, and only arguments that it has.
    """
    if not (shape.functions or (asked and shape.markers)):
        return asked
    asked = None if shape.must_call else asked
    special = tokenizer.special_within(shape.markers)
    only_names = not (shape.holds_to_schemas or asked)
    rules = _Rules(shape, special, bool(asked), only_names)
    if shape.channels:
        start = rules.messages(shape.channels)
    else:
        opener_id = tokenizer.token_id(shape.thinking.opener) if shape.thinking else None
        start = rules.reply(opener_id)
    parts: list[Part] = [{"lark_grammar": "\n".join([f"start: {start}", *rules.lines])}]
    if asked:
        parts.append({**asked.parts[0], "name": "asked"})
    parts += _argument_parts(shape, special, only_names)
    return Grammar(asked.field if asked else "tools", parts)


def _argument_parts(
    shape: ReplyShape, special: Mapping[str, int], only_names: bool
) -> Iterator[Part]:
    """Yields the part for each function's arguments. The first one's name is f0."""
    syntax: Part = {}
    if shape.format and (arguments := shape.format.arguments):
        own = {text: id for text, id in special.items() if text in "".join(arguments.markers)}
        syntax = {"format": shape.format.name, "special": own}
    for i, (name, function) in enumerate(shape.functions.items()):
        assert shape.format
        schema = _argument_schema(function.get("parameters"), shape.format, only_names)
        part = schema_part(schema, bool(function.get("strict")), is_object=True)
        yield {**part, **syntax, "name": f"f{i}", "field": "tools", "about": name}


def _argument_schema(
    parameters: Mapping[str, Any] | None, format: ToolFormat, only_names: bool
) -> Mapping[str, Any]:
    """Returns the schema that a call is held to. With `only_names`, all else is the model's."""
    if not parameters:
        return _NO_ARGUMENTS
    names = argument_names(parameters)
    closed = {} if names is None else {"propertyNames": {"enum": names}}
    # Outside JSON, only a schema that names a key can spell an unusual one.
    if only_names and (not format.arguments or all(map(_BARE_NAME.fullmatch, names or ()))):
        # Where no tag tells a string from other values, a string's text can spell them all.
        is_text = isinstance(format.arguments, Tags) and not format.arguments.string_argument
        return {**closed, "additionalProperties": {"type": "string"} if is_text else True}
    if not closed or parameters.get("additionalProperties") is False:
        return parameters
    return unwrap(dict(parameters), None)[0] | closed


def _any_token(ids: Sequence[int]) -> str:
    """Returns Lark for one of some tokens, whose ids rise."""
    runs = ([id for _, id in run] for _, run in groupby(enumerate(ids), lambda p: p[1] - p[0]))
    return f"<[{','.join(f'{run[0]}-{run[-1]}' for run in runs)}]>"


class _Rules:
    """The lines of a reply's Lark grammar. The methods add to them, and return a rule's body."""

    def __init__(
        self,
        shape: ReplyShape,
        special: Mapping[str, int],
        has_answer_grammar: bool,
        only_names: bool,
    ) -> None:
        self.lines: list[str] = []
        self._shape = shape
        self._has_answer_grammar = has_answer_grammar
        self._only_names = only_names
        self._other_ids = [id for id in shape.special_ids if id not in special.values()]
        self._terminals: dict[str, str] = {}
        self._text = LarkText(special, self._terminal)

    def reply(self, opener_id: int | None) -> str:
        """Returns a reply that is not in channels: any reasoning, and then the answer."""
        thinking, answer = self._shape.thinking, self._answer()
        if not thinking:
            return answer
        self.lines.append(f"answer: {answer}")
        rest = self._through(thinking.closer) + r" /\n{1,4}/? answer"
        if self._only_names:  # Models call from a thought that they never close. The reader checks.
            rest += f" | {_ANY}"
        if self._shape.starts_in_thought:
            return rest
        # By its id if it has one, or an answer that could start so would take it as text.
        opener = self._text.literal(thinking.opener) if opener_id is None else f"<[{opener_id}]>"
        return f"{opener} ({rest}) | answer"

    def _answer(self) -> str:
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
        calls += r" /\n/?"  # Or a model that ends its line would have to make another call.
        if format.bare:
            text = self._no_call(format)
            after_text = self._through(format.opener, text + "?")
            free = f"{opener} {calls} | {after_text} {calls} | {text}?"
        else:
            text, free = _ANY, f"{self._through(format.opener)} {calls} | {_ANY}"
        # No terminal matches a special token, and the request may stop at one.
        return f"({text}? {_any_token(self._other_ids)})* ({free})" if self._other_ids else free

    def _no_call(self, format: ToolFormat) -> str:
        """Returns a terminal for the texts that do not start as a bare call does."""
        if not self._has_bare_heads(format):
            return rf"/[^{{{re.escape(format.first)}\s](?s:.*)/"
        heads = " | ".join(self._bare_head(name) for name in self._shape.functions)
        return self._terminal(rf"/\S(?s:.*)/ & ~(({heads}) {_ANY})")

    def _has_bare_heads(self, format: ToolFormat) -> bool:
        """Returns whether a reply may be JSON that is no call, though calls have no opener."""
        return format.bare and self._only_names and not format.arguments

    def _bare_head(self, name: str) -> str:
        return self._terminal(_BARE_HEAD.replace("NAME", json.dumps(f'"{name}"')))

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
        if self._has_bare_heads(format):
            return f'{self._bare_head(name)} " "?'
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
