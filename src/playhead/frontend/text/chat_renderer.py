"""Renders one model's chats: its template, with the help that the template needs for tools."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from playhead.frontend.text.messages import (
    REASONING_KEYS,
    Message,
    read_messages,
    with_numbered_calls,
)
from playhead.frontend.text.reply_shape import may_call, read_functions
from playhead.frontend.text.reply_syntax import ReplyFormats
from playhead.frontend.text.template import Chat, ChatTemplate, Rendering
from playhead.frontend.text.tool_text import with_rounds_as_text, with_tools_described

log = logging.getLogger(__name__)

_DESCRIBED = (
    "tools are described in the system message and not by the chat template, and each call is held "
    "to its schema; a model that was not trained to call tools may use them poorly"
)
_REWRITTEN = "earlier tool calls and their results are written into the turns as text"
# What a message may hold beside its content, and many templates pass over on purpose.
_ASIDES = {
    **dict.fromkeys(REASONING_KEYS, "the chat template leaves some earlier reasoning out"),
    "name": "the chat template leaves the names of messages out",
}
_SAMPLE = 64  # Characters, by which an aside is looked for in the prompt.


class ChatRenderer:
    """Renders chats, and logs once each way in which a prompt differs from what was sent."""

    def __init__(self, template: ChatTemplate, formats: ReplyFormats, joins_parts: bool) -> None:
        self._template = template
        self._formats = formats
        self._joins_parts = joins_parts
        self._logged: set[str] = set()

    def render(self, chat: Chat, check: Callable[[str], None]) -> Rendering:
        """Renders a chat. `check` sees each text as soon as it is rendered, and may refuse it."""
        formats, given = self._formats, chat
        if formats.describes_tools and chat.tools:
            chat = self._described(chat)
        if formats.tools and formats.tools.numbers_calls:
            chat = replace(chat, messages=with_numbered_calls(chat.messages))
        # An agent cannot choose the order of its turns, and a description needs a system message.
        is_agents = bool(given.tools or _count_rounds(given.messages))
        rendering = self._template.fit(chat, check, self._joins_parts, formats.as_text, is_agents)
        self._log_changes(given, rendering)
        return rendering

    def _described(self, chat: Chat) -> Chat:
        format = self._formats.tools
        assert format
        messages = read_messages(chat.messages, self._template.source or "")
        if self._formats.rewrites_rounds:
            messages = with_rounds_as_text(messages, format)
        if may_call(chat):
            messages = with_tools_described(
                messages, [*read_functions(chat.tools).values()], format
            )
            self._log_once(_DESCRIBED)
        return replace(chat, messages=messages, tools=())

    def _log_changes(self, chat: Chat, rendering: Rendering) -> None:
        if _count_rounds(rendering.variables["messages"]) < _count_rounds(chat.messages):
            self._log_once(_REWRITTEN)
        for key, words in _ASIDES.items():
            asides = (each.get(key) for each in chat.messages if each.get("role") != "tool")
            # The first is the likeliest to be left out, and one search keeps this linear.
            first = next((each for each in asides if each), "")
            if words not in self._logged and str(first).strip()[:_SAMPLE] not in rendering.text:
                self._log_once(words)

    def _log_once(self, words: str) -> None:
        if words not in self._logged:
            self._logged.add(words)
            log.warning(words)


def _count_rounds(messages: Sequence[Message]) -> int:
    """Counts the messages that are calls or results."""
    valid = (each for each in messages if isinstance(each, Mapping))
    return sum(bool(each.get("tool_calls")) or each.get("role") == "tool" for each in valid)
