"""Turns a reply's tokens into text as they come."""

import codecs
from collections.abc import Collection, Sequence

from playhead.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Holds back the bytes of a character that is not complete yet."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        starts_text: bool,
        skip_special: bool,
        kept: Collection[int] = (),
    ) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        self._kept = kept
        self._strip_space = starts_text and tokenizer.adds_leading_space
        self._utf8 = _Utf8Decoder("replace")

    def add(self, id: int) -> str:
        if id in self._skipped and id not in self._kept:
            return ""
        piece = self._token_bytes(id)
        if self._strip_space and piece:
            piece, self._strip_space = piece.removeprefix(b" "), False
        return self._utf8.decode(piece)

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


def detokenize(tokenizer: Tokenizer, ids: Sequence[int], skip_special: bool) -> str:
    detokenizer = Detokenizer(tokenizer, True, skip_special)
    return "".join(map(detokenizer.add, ids)) + detokenizer.flush()
