"""Turns a reply's tokens into text as they come, and ends it at a stop string."""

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


class StopScanner:
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keeps_stop: bool = False) -> None:
        self.stopped = ""  # The string that ended the text.
        self._keeps_stop = keeps_stop
        self._stops = stops
        self._held = ""

    def add(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        # The stop that ends first, so that the result does not depend on where tokens are cut.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.stopped, self._held = text[start:end], ""
            return text[: end if self._keeps_stop else start]
        safe = min(start_of_overlap(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def start_of_overlap(text: str, stop: str) -> int:
    """Where the end of `text` begins to spell `stop`."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
