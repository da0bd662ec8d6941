"""Finds what a chat template writes around an assistant's answer, by rendering one."""

import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from playhead.errors import RequestError
from playhead.frontend.text.reply_formats import THINKING
from playhead.frontend.text.template import Chat, Message
from playhead.frontend.text.tokenizer import Tokenizer

_ANSWER = str(10**20 + secrets.randbelow(10**20))  # Digits come through every filter unchanged.
_HEADER_END = 4  # Characters, by which two renderings are seen to end in the same header.


class ReplyFrame(NamedTuple):
    """The text between a chat's prompt and an answer, and what follows that to end the turn."""

    lead: str = ""  # Such as a space, empty reasoning or a channel's header.
    trail: str = ""
    end_id: int | None = None


def find_reply_frame(
    chat: Chat,
    render: Callable[[Chat], str],
    tokenizer: Tokenizer,
    end_ids: Collection[int],
    control_ids: Collection[int],
) -> ReplyFrame:
    """Returns the frame of an answer that comes with no reasoning."""
    earlier = chat.messages[:-1] if chat.continue_final_message else chat.messages
    answered = [*earlier, {"role": "assistant", "content": _ANSWER}]

    def around(messages: Sequence[Message]) -> tuple[str, str]:
        whole = replace(
            chat, messages=messages, add_generation_prompt=False, continue_final_message=False
        )
        try:
            before, found, after = render(whole).rpartition(_ANSWER)
        except RequestError:  # The template takes no answer here, so it shows no frame.
            return "", ""
        return (before, after) if found else ("", "")

    def ending(text: str, among: Collection[int]) -> tuple[str, int] | None:
        for id in tokenizer.encode(text, add_special_tokens=False):
            if (id in end_ids or id in among) and (name := tokenizer.token_name(id)) in text:
                return text.partition(name)[0], id
        return None

    before, after = around(answered)
    trail, end_id = (
        ending(after, control_ids)
        # As in GLM, a turn may end only with the next one's first token.
        or ending(around([*answered, {"role": "user", "content": "a"}])[1], ())
        or ("", min(end_ids, default=None) if tokenizer.end_id is None else tokenizer.end_id)
    )
    lead = "" if chat.continue_final_message else _lead(render(chat), before)
    return ReplyFrame(lead, trail, end_id)


def _lead(prompt: str, before_answer: str) -> str:
    """Returns what takes a prompt to where the answer begins."""
    header, lead = before_answer.rstrip(), ""
    if before_answer.startswith(prompt):
        lead = before_answer[len(prompt) :]
    elif header.endswith(prompt[-_HEADER_END:]):  # Mistral's template moves the system message.
        lead = before_answer[len(header) :]
    text = prompt + lead
    for thinking in THINKING.values():
        if not thinking.channels and text.rstrip().endswith(thinking.opener.rstrip()):
            # As such a model closes reasoning that is empty.
            return lead + (f"\n{thinking.closer}\n\n" if text.endswith("\n") else thinking.closer)
    return lead
