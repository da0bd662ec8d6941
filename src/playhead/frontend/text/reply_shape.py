"""What one reply may hold besides plain text, and the grammar that holds it to that."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from playhead.errors import RequestError
from playhead.frontend.text.grammar import Grammar, schema_part
from playhead.frontend.text.reply_formats import LLAMA3, Thinking
from playhead.frontend.text.template import Chat
from playhead.frontend.text.tokenizer import Tokenizer
from playhead.frontend.text.tool_calls import TOOL_NAME, ToolFormat

MAX_TOOLS = 512

_TAIL_TOKENS = 16
_ANY = "/(?s:.*)/"
_NO_BARE_CALL = r"/[^{\s](?s:.*)/"
_JSON_TOKEN = re.compile(r'"[^"]*"|[{:,] ?')
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ReplyShape:
    """The reasoning and the tool calls that one reply may or must hold."""

    thinking: Thinking | None = None
    starts_in_thought: bool = False  # The template has written the opener.
    format: ToolFormat | None = None
    functions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # By name.
    must_call: bool = False
    parallel: bool = True
    has_barred_tools: bool = False  # The prompt offers more than the functions.

    @property
    def markers(self) -> tuple[str, ...]:
        return (*(self.thinking or ()), *(self.format.markers if self.format else ()))

    @property
    def binds_calls(self) -> bool:
        """Whether a grammar holds calls to the functions' names and schemas."""
        is_strict = any(each.get("strict") for each in self.functions.values())
        return self.must_call or self.has_barred_tools or is_strict

    def grammar(self, asked: Grammar | None, tokenizer: Tokenizer) -> Grammar | None:
        """Returns the whole reply's grammar, or None if it needs none.

        The grammar that was `asked` for binds the answer alone: the reasoning before it is free,
        and so are calls.
        """
        if not (self.binds_calls or (asked and self.markers)):
            return asked
        rules = _Rules(tokenizer, self.markers)
        parts = [{**asked.parts[0], "name": "asked"}] if asked and not self.must_call else []
        answer = "@asked"
        if self.format:
            answer = self._with_calls(rules, self.format, bool(parts))
            for i, (name, function) in enumerate(self.functions.items()):
                schema = function.get("parameters") or _NO_ARGUMENTS
                part = schema_part(schema, bool(function.get("strict")), is_object=True)
                labels = {"name": f"f{i}", "field": "tools", "about": name}
                parts.append({**part, **labels, "xml": self.format.xml})
        thought = ""
        if self.thinking:
            thought = rules.through(self.thinking.closer) + r" /\n{1,4}/?"
            if not self.starts_in_thought:
                # By its id if it has one, or an answer that could start so would take it as text.
                id = tokenizer.token_id(self.thinking.opener)
                opener = rules.text(self.thinking.opener) if id is None else f"<[{id}]>"
                thought = f"({opener} {thought})?"
        rules.lines.append(f"start: {thought} ({answer})")
        main = {"lark_grammar": "\n".join(rules.lines)}
        return Grammar(asked.field if asked and not self.must_call else "tools", [main, *parts])

    def _with_calls(self, rules: "_Rules", format: ToolFormat, asked: bool) -> str:
        head, tail = format.call.split("ARGUMENTS")
        # A bare call starts as an answer in JSON does, and one long lexeme would shut that out.
        pieces = _JSON_TOKEN.findall(head) if format.bare and asked else [head]
        heads = (
            " ".join(rules.text(piece.replace("NAME", name)) for piece in pieces)
            for name in self.functions
        )
        one = " | ".join(f"{text} @f{i}" for i, text in enumerate(heads))
        more = f"({rules.text(format.separator)} call)*" if self.parallel else ""
        rules.lines.append(f"call: ({one}) {rules.text(tail)}")
        rules.lines.append(
            f"calls: {rules.text(format.first)} call {more} {rules.text(format.closer)}"
        )
        opener = rules.text(format.opener)
        if format.bare:
            opener = f"({opener})?" if format.opener in rules.special else ""
        if self.must_call or asked:
            return f"{opener} calls | @asked" if asked else f"{opener} calls"
        if format.bare:
            later = rules.through(format.opener, f"{_NO_BARE_CALL}?")
            return f"{opener} calls | {later} calls | {_NO_BARE_CALL}"
        return f"{rules.through(format.opener)} calls | {_ANY}"


class _Rules:
    """The lines of a Lark grammar, in which a special token matches only by its id."""

    def __init__(self, tokenizer: Tokenizer, markers: Sequence[str]) -> None:
        self.lines: list[str] = []
        self.special = tokenizer.special_among(markers)

    def text(self, text: str) -> str:
        """Returns the Lark for a literal text."""
        pieces = [text]
        if self.special:
            pieces = re.split(f"({'|'.join(map(re.escape, self.special))})", text)
        return " ".join(
            f"<[{self.special[piece]}]>" if piece in self.special else json.dumps(piece)
            for piece in filter(None, pieces)
        )

    def through(self, marker: str, text: str = _ANY) -> str:
        """Adds a rule for text up to the first `marker` and with it, and returns its name."""
        name = f"through{len(self.lines)}"
        lazy = "" if marker in self.special else "[lazy]"
        self.lines.append(f"{name}{lazy}: {text} {self.text(marker)}")
        return name


def shape_reply(
    chat: Chat,
    prompt: Sequence[int],
    tokenizer: Tokenizer,
    thinking: Thinking | None,
    format: ToolFormat | None,
) -> ReplyShape:
    """Works out a reply's shape from the chat's tools, and from how its prompt ends."""
    tail = b"".join(map(tokenizer.token_bytes, prompt[-_TAIL_TOKENS:])).rstrip()
    if thinking and tail.endswith(thinking.closer.encode()):  # The template has turned it off.
        thinking = None
    in_thought = bool(thinking and tail.endswith(thinking.opener.encode()))
    if thinking and chat.continue_final_message:
        begun = str(chat.messages[-1].get("content"))
        in_thought = begun.rfind(thinking.opener) > begun.rfind(thinking.closer)
        thinking = thinking if in_thought else None
    offered = _functions(chat.tools)
    choice = _read_tool_choice(chat.tool_choice, offered)
    functions, must_call = {name: offered[name] for name in choice.names}, choice.must_call
    if functions and not (format or must_call):
        raise RequestError(
            "tools",
            "this model's chat template shows no known way to call them; name one in tool_choice, "
            "or start the server with --chat-template and --tool-call-parser",
        )
    format = (format or LLAMA3) if functions else None
    parallel = chat.parallel_tool_calls and not choice.only_once
    has_barred = 0 < len(functions) < len(offered)
    return ReplyShape(thinking, in_thought, format, functions, must_call, parallel, has_barred)


def _functions(tools: Sequence[Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
    if len(tools) > MAX_TOOLS:
        raise RequestError("tools", f"may hold at most {MAX_TOOLS}")
    functions: dict[str, Mapping[str, Any]] = {}
    for i, tool in enumerate(tools):
        match {"type": "function", **tool}:
            case {"type": "function", "function": {"name": str(name)} as function} if (
                TOOL_NAME.fullmatch(name)
                and name not in functions
                and isinstance(function.get("parameters") or {}, Mapping)
            ):
                functions[name] = function
            case _:
                raise RequestError(
                    f"tools[{i}]",
                    "must be a function with a name of its own, in at most 128 letters, digits "
                    "and _.:/-, and with an object as its parameters",
                )
    return functions


class _ToolChoice(NamedTuple):
    """A request's `tool_choice`, whichever way it was spelt."""

    names: Sequence[str]  # Of the functions that the reply may call.
    must_call: bool = False
    only_once: bool = False


def _read_tool_choice(choice: Any, offered: Collection[str]) -> _ToolChoice:
    """Reads `tool_choice` as OpenAI's two APIs spell it, or as clients pass it on from others."""
    match choice:
        case "none" | {"type": "none"}:
            return _ToolChoice([])
        case "auto" | {"type": "auto"}:
            return _ToolChoice([*offered])
        case "required" | "any" | {"type": "required" | "any"} if offered:
            return _ToolChoice([*offered], must_call=True)
        case {"allowed_tools": {"mode": _} as allowed}:
            return _read_tool_choice(allowed, offered)
        case {"mode": mode, "tools": [*tools]}:
            names = [_name_in(tool, offered) for tool in tools]
            if mode == "auto" or (mode == "required" and names):
                return _ToolChoice(names, must_call=mode == "required")
        case {"function": _} | {"name": _}:
            return _ToolChoice([_name_in(choice, offered)], must_call=True, only_once=True)
    raise RequestError(
        "tool_choice",
        "must be none or auto; or with tools, required, one of them, or allowed_tools",
    )


def _name_in(tool: Any, offered: Collection[str]) -> str:
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)} if name in offered:
            return name
    raise RequestError("tool_choice", "must name only functions that the request offers")
