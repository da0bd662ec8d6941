"""Reads a reply that is a series of messages with headers, as gpt-oss (Harmony) and Muse write."""

from collections.abc import Collection

from playhead.frontend.text.cursor import SPACE, Cursor, Emit, Reading
from playhead.frontend.text.reply_syntax import (
    BODY,
    CHANNEL,
    CONTENT_TYPE,
    NEXT_MESSAGE,
    RECIPIENT,
    Channels,
)
from playhead.frontend.text.tool_calls import TOOL_NAME, CallReader

_MOST_FIELDS = 6


class ChannelReader:
    """Sends each message's body to the reader of calls, to `think` or else to `content`."""

    def __init__(
        self,
        text: Cursor,
        channels: Channels,
        calls: CallReader | None,
        think: Emit | None,
        content: Emit,
    ) -> None:
        self._text = text
        self._channels = channels
        self._calls = calls
        self._content = _Paragraphs(content)
        self._think = _Paragraphs(think) if think else self._content
        own = (channels.thought, channels.preamble, *channels.answers)
        self._own_fields = {header.strip() for header in own}

    def read(self, starts_in_thought: bool, starts_in_answer: bool) -> Reading[None]:
        """Reads to the end of the text. The prompt may have begun the first message."""
        if starts_in_thought or starts_in_answer:
            yield from self._body(self._think if starts_in_thought else self._content)
        while not (yield from self._text.is_over()):
            yield from self._message()

    def _message(self) -> Reading[None]:
        text, start = self._text, self._text.at
        fields = yield from self._header()
        header = text.text[start : text.at]
        if fields is None:
            if not (text.is_cut and (yield from text.is_over())):
                yield from self._body(self._content, header)
            return
        recipient = next((each for each in fields if each.startswith(RECIPIENT)), "")
        name = recipient.removeprefix(RECIPIENT)
        is_for_tool = bool(recipient) and recipient not in self._own_fields
        calls = self._calls
        if calls and (is_for_tool or calls.knows(name)) and (yield from calls.read_message(name)):
            yield from self._body(self._content)
        elif self._channels.thought.strip() in fields:
            yield from self._body(self._think, header if is_for_tool else "")
        else:  # The header of a call that cannot be read is all that names the tool.
            yield from self._body(self._content, header if is_for_tool else "")

    def _header(self) -> Reading[Collection[str] | None]:
        """Returns a header's fields, such as `to=user`, or None where it stops being a header."""
        text, fields = self._text, list[str]()
        yield from text.take(NEXT_MESSAGE)
        while len(fields) < _MOST_FIELDS:
            key = yield from text.take(BODY, RECIPIENT, CHANNEL, CONTENT_TYPE)
            if key == BODY:
                return fields
            if not (key or fields):
                break
            yield from text.run(SPACE)
            if not (field := key + (yield from text.match(TOOL_NAME))):
                break
            fields.append(field)
        return None

    def _body(self, to: "_Paragraphs", before: str = "") -> Reading[None]:
        to.begin()
        to.add(before)
        ends = (self._channels.end, *self._channels.last_ends, NEXT_MESSAGE)
        if (yield from self._text.through(ends, to.add)) == NEXT_MESSAGE:
            self._text.at -= len(NEXT_MESSAGE)


class _Paragraphs:
    """Joins the bodies of several messages with line breaks."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._separator = ""
        self._has_text = False

    def begin(self) -> None:
        self._separator = "\n" if self._has_text else ""

    def add(self, text: str) -> None:
        if text:
            self._emit(self._separator + text)
            self._separator, self._has_text = "", True
