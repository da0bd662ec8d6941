"""Turns a reply's tokens into text as they come, and ends it at a stop string."""

import codecs
from collections.abc import Sequence

from playhead.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Holds back the bytes of a character that is not complete yet."""

    def __init__(self, tokenizer: Tokenizer, starts_text: bool, skip_special: bool) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        self._strip_space = starts_text and tokenizer.adds_leading_space
        self._utf8 = _Utf8Decoder("replace")

    def add(self, id: int) -> str:
        if id in self._skipped:
            return ""
        piece = self._token_bytes(id)
        if self._strip_space and piece:
            piece, self._strip_space = piece.removeprefix(b" "), False
        return self._utf8.decode(piece)

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


class StopScanner:
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._held = ""

    def add(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        # The stop that ends first, so that the result does not depend on where tokens are cut.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        safe = min(_start_of_overlap(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_overlap(text: str, stop: str) -> int:
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
