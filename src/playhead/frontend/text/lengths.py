"""Finds that a text has far too many tokens, without encoding all of it.

A tokenizer takes some hundred bytes for each character, and cannot be interrupted. So a long text
is first counted in pieces. The count only ever refuses: ids always come from the whole text.
"""

import re
from contextlib import AbstractContextManager, nullcontext

import tokenizers

from playhead.frontend.workers import Lane, in_lane, yield_point

_PIECE = 1 << 15  # In characters.
_SEAM = 256  # The characters on each side of a cut that show how many tokens it adds.
_CUT_TOKENS = 4  # What a cut may add beyond that, far along a run of one character.
# A text that is a little too long is encoded whole if that is cheap, so its error has the count.
_CHEAP_CHARACTERS = 1 << 20
_CHEAP_MARGIN, _MARGIN = 1.25, 1.02


class TooManyTokensError(Exception):
    """A text has at least `count` tokens, which is more than was allowed."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.count = count


def check_length(pipeline: tokenizers.Tokenizer, text: str, most: int) -> None:
    """Raises `TooManyTokensError` for a text that has well over `most` tokens."""
    if len(text) <= _PIECE:
        return
    text = _without_swallowed_spaces(pipeline, text)
    bound = most * (_CHEAP_MARGIN if len(text) <= _CHEAP_CHARACTERS else _MARGIN)
    widest = 1 if text.isascii() else 4  # At worst, each byte is a token.

    def tokens(start: int, end: int) -> int:
        [encoding] = pipeline.encode_batch_fast([text[start:end]], add_special_tokens=False)
        return len(encoding)

    count = 0
    for cut in range(_PIECE, len(text) + _PIECE, _PIECE):
        if count + (len(text) - cut + _PIECE) * widest <= bound:
            break
        yield_point()
        left, right = cut - _SEAM, cut + _SEAM
        added = tokens(left, cut) + tokens(cut, right) - tokens(left, right)
        count += tokens(cut - _PIECE, cut) - max(0, added) - _CUT_TOKENS
        if count > bound:
            raise TooManyTokensError(count)
    yield_point()


def lane_for(text: str) -> AbstractContextManager[None]:
    """Returns the context in which to encode a whole text. Long ones go one at a time."""
    return in_lane(Lane.LONG_TEXTS) if len(text) > _CHEAP_CHARACTERS else nullcontext()


def _without_swallowed_spaces(pipeline: tokenizers.Tokenizer, text: str) -> str:
    """Removes the white space that added tokens take into themselves, which may span pieces."""
    added = pipeline.get_added_tokens_decoder().values()
    after = [re.escape(token.content) for token in added if token.rstrip]
    before = [re.escape(token.content[::-1]) for token in added if token.lstrip]
    if after:
        text = re.sub(rf"({'|'.join(after)})\s{{32,}}", r"\1", text)
    if before:  # Backwards, or the search would start again at each of a run's spaces.
        text = re.sub(rf"({'|'.join(before)})\s{{32,}}", r"\1", text[::-1])[::-1]
    return text
