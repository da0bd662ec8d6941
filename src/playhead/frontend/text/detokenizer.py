"""Turns a reply's tokens into text as they come."""

import codecs
from collections.abc import Collection, Sequence

from playhead.frontend.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def _replace_each_byte(error: UnicodeError) -> tuple[str, int]:
    """Writes U+FFFD for each byte of a broken character, as tokenizers with byte fallback do."""
    assert isinstance(error, UnicodeDecodeError)
    return "\ufffd" * (error.end - error.start), error.end


codecs.register_error("playhead.replace_each_byte", _replace_each_byte)


class Detokenizer:
    """An incremental detokenizer. It holds back the bytes of a character that is not complete."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        starts_text: bool,
        skip_special: bool,
        kept: Collection[int] = (),
        repeated: str = "",
    ) -> None:
        """The special tokens that are `kept` are never skipped.

        The text that a healed reply has `repeated` from its prompt is left out.
        """
        self._repeated = len(repeated.encode())
        self.kept_ends: set[int] = set()  # Where in the text one of those has ended.
        self._length = 0
        self._token_bytes = tokenizer.token_bytes
        self._first_token_bytes = tokenizer.first_token_bytes if starts_text else None
        self._skipped = tokenizer.skipped_ids if skip_special else frozenset()
        self._kept = kept
        errors = "playhead.replace_each_byte" if tokenizer.byte_fallback else "replace"
        self._utf8 = _Utf8Decoder(errors)

    def add(self, id: int) -> str:
        if id in self._skipped and id not in self._kept:
            return ""
        piece = self._token_bytes(id)
        if self._first_token_bytes and piece:
            piece, self._first_token_bytes = self._first_token_bytes(id), None
        if self._repeated:
            piece, self._repeated = piece[self._repeated :], max(0, self._repeated - len(piece))
        text = self._utf8.decode(piece)
        self._length += len(text)
        if id in self._kept:
            self.kept_ends.add(self._length)
        return text

    def only_repeats(self, id: int) -> bool:
        """Returns whether the next token lies within the text that is repeated."""
        return self._repeated > 0 and len(self._token_bytes(id)) <= self._repeated

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


def detokenize(tokenizer: Tokenizer, ids: Sequence[int], skip_special: bool) -> str:
    detokenizer = Detokenizer(tokenizer, True, skip_special)
    return "".join(map(detokenizer.add, ids)) + detokenizer.flush()
