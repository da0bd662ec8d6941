"""Checks the labels to choose among, and encodes each as the continuation of a prompt."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from playhead.errors import RequestError
from playhead.frontend.media_prompts import without_media
from playhead.frontend.prompts import Prompt, as_list
from playhead.frontend.served_model import ServedModel
from playhead.frontend.text.continuation import encode_continuation
from playhead.frontend.text.reply_frame import ReplyFrame, find_reply_frame
from playhead.frontend.text.template import Chat
from playhead.frontend.truncation import common_start
from playhead.frontend.workers import yield_point

MAX_LABELS = 4096
MAX_LABEL_CHARACTERS = 1 << 18  # Of all the labels together,
MAX_LABEL_TOKENS = 1 << 16  # as is this.

_SEAM_TOKENS = 32  # Of a prompt's end, that are encoded again with each label.


class EncodedLabels(NamedTuple):
    """The tokens with which the prompt and every label start, and the rest for each label."""

    stem: list[int]
    tails: list[list[int]]


def check_labels(choices: object) -> list[str]:
    """Returns the labels as a list. Raises unless they are distinct texts, within the limits."""
    labels = as_list("choices", choices, "a list of strings")
    if not 0 < len(labels) <= MAX_LABELS:
        problem = f"must have from 1 to {MAX_LABELS:,} labels, not {len(labels):,}"
        raise RequestError("choices", problem)
    for place, label in enumerate(labels):
        if not isinstance(label, str):
            problem = f"item {place} must be a string, not {type(label).__name__}"
            raise RequestError("choices", problem)
        if not label:
            raise RequestError("choices", f"item {place} is empty; give each label some text")
    if sum(map(len, labels)) > MAX_LABEL_CHARACTERS:
        raise RequestError("choices", f"may have {MAX_LABEL_CHARACTERS:,} characters in all")
    try:
        "".join(labels).encode()
    except UnicodeError:
        raise RequestError("choices", "a label holds half of a surrogate pair") from None
    [(commonest, count)] = Counter(labels).most_common(1)
    if count > 1:
        raise RequestError("choices", f"{commonest[:100]!r} is there {count} times; give it once")
    return labels


def encode_labels(
    model: ServedModel, prompt: Prompt, ids: list[int], labels: Sequence[str], context: int
) -> EncodedLabels:
    """Encodes each label after a prompt's `ids`, as the tokenizer would their texts together.

    A label never joins the prompt's last word, or "order" and "shipping" would give "orders".
    In a chat a label is the assistant's whole answer, so it has the end of the turn after it.
    """
    frame = ReplyFrame()
    if isinstance(prompt, Chat):
        render = partial(model.render, context=context)
        control = model.chat_encoder.control_ids
        frame = find_reply_frame(
            without_media(prompt), render, model.tokenizer, model.end_ids, control
        )
    if frame.lead:
        kept, added = _Seam(model, ids, _SEAM_TOKENS).join(frame.lead)
        ids = ids[:kept] + added
    texts = [label + frame.trail for label in labels]
    # Ids that the caller has chosen stay as they are.
    seam = _Seam(model, ids, _SEAM_TOKENS * isinstance(prompt, str | Chat))
    joined = [] if seam.ends_in_word else seam.join_labels(texts)
    if not (joined and all(kept for kept, _ in joined)):  # Some token must predict each label.
        joined = _Seam(model, ids, 0).join_labels(texts)
    stem = min(kept for kept, _ in joined)
    end = [] if frame.end_id is None else [frame.end_id]
    return EncodedLabels(ids[:stem], [ids[stem:kept] + added + end for kept, added in joined])


class _Seam:
    """The end of a prompt, whose tokens the text after it may change."""

    def __init__(self, model: ServedModel, ids: list[int], most: int) -> None:
        """It takes up to `most` tokens, which must be encoded alone as they were in the prompt."""
        self._model = model
        self._control = control = model.chat_encoder.control_ids
        self._length = len(ids)
        window = ids[max(0, len(ids) - most) :]
        # Nothing merges across a control token, but one may change how the next word starts.
        window = window[max((i for i, id in enumerate(window) if id in control), default=0) :]
        while window and self._encode(self._decode(window)) != window:
            window = window[1:]
        self._window, self._text = window, self._decode(window)
        self.ends_in_word = self._text[-1:].isalnum()

    def join(self, text: str) -> tuple[int, list[int]]:
        """Returns how many of the prompt's tokens stay before a text, and the tokens after them."""
        ids = self._encode(self._text + text)
        common = common_start(self._window, ids)
        return self._length - len(self._window) + common, ids[common:]

    def join_labels(self, texts: Sequence[str]) -> list[tuple[int, list[int]]]:
        """Joins each text, in which whatever spells a control token stays text."""
        model, joined, total = self._model, [], 0
        as_text = partial(model.chat_encoder.encode_text, most=MAX_LABEL_CHARACTERS * 4)
        for place, text in enumerate(texts):
            yield_point()
            kept, added = self.join(text)
            if not (self._control.isdisjoint(added) or model.settings.trust_special_tokens):
                kept, added = self._length, encode_continuation(model.tokenizer, text, as_text)
            if not added:
                raise RequestError("choices", f"item {place} has no tokens; spell it another way")
            total += len(added)
            if total > MAX_LABEL_TOKENS:
                raise RequestError("choices", f"may have {MAX_LABEL_TOKENS:,} tokens in all")
            joined.append((kept, model.check_ids("choices", added)))
        return joined

    def _encode(self, text: str) -> list[int]:
        tokenizer = self._model.tokenizer
        encode = partial(tokenizer.encode, add_special_tokens=False)
        return encode_continuation(tokenizer, text, encode)

    def _decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._model.tokenizer.token_bytes, ids)).decode(errors="replace")
