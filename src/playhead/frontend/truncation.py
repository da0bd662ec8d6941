"""Shortens a prompt that is too long, when its request asks for that.

`truncate_prompt_tokens` cuts token ids, as vLLM does. `truncation="auto"` drops a chat's oldest
turns, so that what is left is still a conversation.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise, takewhile
from operator import eq
from typing import NamedTuple, TypeVar

from playhead.errors import ContextLengthError
from playhead.frontend.core_client import ModelInfo
from playhead.frontend.params import SamplingParams
from playhead.frontend.prompts import Infill, Prompt
from playhead.frontend.served_model import ServedModel
from playhead.frontend.text.template import Chat, Message

Media = TypeVar("Media")
# Takes a prompt and the most tokens that it may have. Gives its ids, and the media among them.
Encode = Callable[[Prompt, int], tuple[list[int], list[Media]]]

# A prompt is encoded whole before it is cut, so it has a limit too: this, or twice the context.
MAX_UNCUT_TOKENS = 1 << 18

_REPLY_ROOM = 512  # What `auto` leaves for a reply of no stated length, up to 1/4 of the context.
_INSTRUCTIONS = ("system", "developer")


class Cut(NamedTuple):
    """How much of a prompt was left out."""

    tokens: int = 0
    messages: int = 0  # Whole ones.


def encode_truncated(
    prompt: Prompt,
    params: SamplingParams,
    info: ModelInfo,
    model: ServedModel,
    encode: Encode[Media],
) -> tuple[list[int], list[Media], Cut]:
    """Encodes as much of a prompt as `params` asks. Usually that is all of it."""
    if not params.truncates:
        return *encode(prompt, info.context), Cut()
    most = most_uncut_tokens(info)
    ids, media = encode(prompt, most)
    whole, keep, dropped = len(ids), _tokens_to_keep(params, info.longest_request), 0
    if whole <= keep or keep < 1:  # If the reply alone is too long, the usual error says so.
        return ids, media, Cut()
    if isinstance(prompt, Chat) and (params.truncation == "auto" or media):
        shorter, (ids, media) = _without_oldest_turns(prompt, keep, lambda c: encode(c, most))
        dropped = len(prompt.messages) - len(shorter.messages)
        if len(ids) > keep and not media:
            around = encode(_without_longest_text(shorter), most)[0]
            ids = _cut_within(ids, around, keep)
        if 0 < (params.truncate_prompt_tokens or 0) < len(ids):
            problem = f"the last turn cannot be cut below {len(ids)} tokens; allow at least those"
            raise ContextLengthError("truncate_prompt_tokens", problem)
    elif isinstance(prompt, Infill):
        ids = model.encode_infill(prompt, most, keep)
    else:
        is_text = isinstance(prompt, str | Chat)
        added = model.tokenizer.encode("", add_special_tokens=True) if is_text else []
        ids = cut_ids(ids, keep, params.truncation_side, added)
    return ids, media, Cut(whole - len(ids), dropped)


def most_uncut_tokens(info: ModelInfo) -> int:
    return max(MAX_UNCUT_TOKENS, 2 * info.context)


def cut_ids(ids: list[int], keep: int, side: str, added: Sequence[int] = ()) -> list[int]:
    """Cuts the `side` of `ids` down to `keep` tokens.

    The tokens that a tokenizer has `added` around the text, such as BOS, stay if there is room.
    """
    if len(ids) <= keep:
        return ids
    head = tail = 0
    if len(added) < keep:
        head = common_start(ids, added)
        tail = common_start(ids[::-1], added[head:][::-1])
    start = head if side == "left" else keep - tail
    return ids[:start] + ids[start + len(ids) - keep :]


def droppable_turns(messages: Sequence[Message]) -> list[list[int]]:
    """Groups the places of the messages that may be dropped, oldest first.

    An earlier turn goes whole, from its user's message on. Of the last turn, each of the
    assistant's messages goes with the results of its calls. Instructions, the user's last message
    and the latest round stay.
    """
    roles = [message.get("role") for message in messages]
    # A user's words between a call and its result do not start a turn.
    turns = [
        i for i, role in enumerate(roles) if role == "user" and roles[i + 1 : i + 2] != ["tool"]
    ]
    # Some clients send each of a round's calls as a message of its own.
    rounds = [
        i
        for i in range(max(turns, default=0) + 1, len(roles))
        if roles[i] == "assistant" and roles[i - 1] != "assistant"
    ]
    groups = [
        [place for place in range(start, end) if roles[place] not in _INSTRUCTIONS]
        for start, end in (*pairwise([0, *turns]), *pairwise(rounds))
    ]
    return [group for group in groups if group]


def _tokens_to_keep(params: SamplingParams, limit: int) -> int:
    asked = params.truncate_prompt_tokens or -1
    if asked > 0 and params.truncation != "auto":
        return asked
    room = params.max_tokens
    if room is None:
        room = max(params.min_tokens or 1, min(_REPLY_ROOM, limit // 4))
    elif params.clamp_max_tokens:  # It is a ceiling, and may be more than the whole context.
        room = max(params.min_tokens or 0, min(room, limit // 4))
    return min(asked, limit - room) if asked > 0 else limit - room


def _without_oldest_turns(
    chat: Chat, keep: int, encode: Callable[[Chat], tuple[list[int], list[Media]]]
) -> tuple[Chat, tuple[list[int], list[Media]]]:
    """Drops the fewest turns that make a chat fit, or all that may go. Returns it, encoded too."""
    turns = droppable_turns(chat.messages)

    def without(count: int) -> Chat:
        gone = {place for turn in turns[:count] for place in turn}
        kept = [message for place, message in enumerate(chat.messages) if place not in gone]
        return replace(chat, messages=kept)

    encoded = cache(lambda count: encode(without(count)))
    count = bisect_left(
        range(len(turns)), True, lo=min(1, len(turns)), key=lambda n: len(encoded(n)[0]) <= keep
    )
    return without(count), encoded(count)


def _without_longest_text(chat: Chat) -> Chat:
    """Returns the chat with one character in place of its longest message."""
    messages = list(chat.messages)
    longest = max(range(len(messages)), key=lambda place: len(str(messages[place].get("content"))))
    messages[longest] = {**messages[longest], "content": "\N{HORIZONTAL ELLIPSIS}"}
    return replace(chat, messages=messages)


def _cut_within(ids: list[int], around: Sequence[int], keep: int) -> list[int]:
    """Cuts the start of the text by which `ids` is longer than `around`, if that is enough."""
    if len(around) > keep:
        return ids
    start = common_start(ids, around)
    return ids[:start] + ids[start + len(ids) - keep :]


def common_start(ids: Sequence[int], others: Sequence[int]) -> int:
    """Counts the tokens with which two lists both start."""
    return sum(takewhile(bool, map(eq, ids, others)))
