"""What one reply may hold besides plain text: reasoning, and calls of which tools."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from playhead.errors import RequestError
from playhead.frontend.text.reply_formats import LLAMA3
from playhead.frontend.text.reply_syntax import BODY, Channels, ReplyFormats, Thinking, ToolFormat
from playhead.frontend.text.template import Chat
from playhead.frontend.text.tokenizer import Tokenizer
from playhead.frontend.text.tool_calls import TOOL_NAME

MAX_TOOLS = 512

_TAIL_TOKENS = 16


@dataclass(frozen=True)
class ReplyShape:
    """The reasoning and the tool calls that one reply may or must hold."""

    thinking: Thinking | None = None
    starts_in_thought: bool = False  # The template has written the opener.
    format: ToolFormat | None = None
    functions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # By name.
    must_call: bool = False
    parallel: bool = True
    is_described: bool = False  # The format is one that Playhead has asked for.
    starts_in_answer: bool = False  # With channels: the prompt has the answer's header.
    special_ids: Sequence[int] = ()  # That free text may hold, in rising order.

    @property
    def channels(self) -> Channels | None:
        return self.thinking.channels if self.thinking else None

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(m for each in (self.thinking, self.format) if each for m in each.markers)

    @property
    def holds_to_schemas(self) -> bool:
        """Whether calls are held to their whole schemas, and not only to the names in them."""
        is_strict = any(each.get("strict") for each in self.functions.values())
        return self.must_call or self.is_described or is_strict


def shape_reply(
    chat: Chat,
    prompt: Sequence[int],
    tokenizer: Tokenizer,
    formats: ReplyFormats,
    special_ids: Sequence[int],
) -> ReplyShape:
    """Works out a reply's shape from the chat's tools, and from how its prompt ends."""
    thinking, format = formats.thinking, formats.tools
    tail = b"".join(map(tokenizer.token_bytes, prompt[-_TAIL_TOKENS:])).rstrip()
    in_thought = bool(thinking and tail.endswith(thinking.opener.rstrip().encode()))
    in_answer = False
    if thinking and thinking.channels:
        in_answer = not in_thought and (chat.continue_final_message or tail.endswith(BODY.encode()))
    elif thinking and tail.endswith(thinking.closer.encode()):  # The template has turned it off.
        thinking = None
    elif thinking and chat.continue_final_message:
        begun = str(chat.messages[-1].get("content"))
        in_thought = begun.rfind(thinking.opener) > begun.rfind(thinking.closer)
        thinking = thinking if in_thought else None
    offered = read_functions(chat.tools)
    choice = _read_tool_choice(chat.tool_choice, offered)
    functions, must_call = {name: offered[name] for name in choice.names}, choice.must_call
    if functions and not (format or must_call):
        raise RequestError(
            "tools",
            "this model's chat template shows no known way to call them; name one in tool_choice, "
            "or start the server with --tool-call-parser, set to its format or to described",
        )
    format = (format or LLAMA3) if functions else None
    parallel = chat.parallel_tool_calls and not choice.only_once
    is_described = formats.describes_tools and bool(functions)
    return ReplyShape(
        thinking,
        in_thought,
        format,
        functions,
        must_call,
        parallel,
        is_described,
        in_answer,
        special_ids,
    )


def may_call(chat: Chat) -> bool:
    """Returns whether a chat's reply may call any tool."""
    return bool(_read_tool_choice(chat.tool_choice, read_functions(chat.tools)).names)


def read_functions(tools: Sequence[Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
    """Checks a chat's tools, and returns their functions by name."""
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
