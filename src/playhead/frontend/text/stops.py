"""Ends a reply at a stop string."""

from collections.abc import Sequence
from copy import copy
from typing import Literal


class StopScanner:
    """Finds stop strings in a reply, given its text one token at a time.

    It holds text back for as long as that could be the start of a stop. A stop that ends within
    the first `min_tokens` tokens does not count.
    """

    def __init__(self, stops: Sequence[str], keeps_stop: bool = False, min_tokens: int = 0) -> None:
        self.stopped = ""  # The string that ended the text.
        self._keeps_stop = keeps_stop
        self._stops = stops
        self._min_tokens = min_tokens
        self._tokens = 0
        self._held = ""

    def add(self, text: str) -> str:
        """Returns the text that is now known to belong to the reply."""
        if not self._stops:
            return text
        self._tokens += 1
        return self._scan(text)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def is_answer(self, text: str) -> bool:
        """Returns whether `text`, if it came next, would be in the answer and not the reasoning."""
        return True

    def _scan(self, text: str) -> str:
        scanned = len(self._held)
        text = self._held + text
        found = []
        for stop in self._stops:
            at = text.find(stop, max(0, scanned - len(stop) + 1))
            if at >= 0:
                found.append((at + len(stop), at))
        if found and self._tokens > self._min_tokens:
            # The stop that ends first, so that the result does not depend on where tokens are cut.
            end, start = min(found)
            self.stopped, self._held = text[start:end], ""
            return text[: end if self._keeps_stop else start]
        safe = min((start_of_overlap(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]


class AnswerStopScanner(StopScanner):
    """A scanner for a reply that may start with reasoning, where only `early_stops` count."""

    def __init__(
        self,
        stops: Sequence[str],
        keeps_stop: bool,
        min_tokens: int,
        early_stops: Sequence[str],
        splitter: "ReasoningSplitter",
    ) -> None:
        super().__init__(early_stops, keeps_stop, min_tokens)
        self._answer_stops = stops
        self._splitter = splitter
        self._in_answer = False

    def add(self, text: str) -> str:
        self._tokens += 1
        if self._in_answer:
            return self._scan(text)
        reasoning, answer = self._splitter.split(text)
        passed = self._scan(reasoning)
        if answer and not self.stopped:
            passed += self._begin_answer(answer)
        return passed

    def flush(self) -> str:
        undecided = self._splitter.flush()
        return (self._begin_answer(undecided) if undecided else "") + super().flush()

    def is_answer(self, text: str) -> bool:
        return self._splitter.is_answer(text)

    def _begin_answer(self, text: str) -> str:
        self._in_answer, self._stops = True, self._answer_stops
        return super().flush() + self._scan(text)


class ReasoningSplitter:
    """Finds where a reply's answer starts: after a closer of the reasoning, and its newlines."""

    def __init__(
        self, openers: tuple[str, ...], closers: tuple[str, ...], starts_in_thought: bool
    ) -> None:
        self._openers = openers
        self._closers = closers
        self._part: Literal["start", "reasoning", "newlines", "answer"]
        self._part = "reasoning" if starts_in_thought else "start"
        self._undecided = ""  # The reply so far, while it may still turn out to be the opener.
        self._tail = ""  # The end of the reasoning so far, in which the closer may have begun.

    def split(self, text: str) -> tuple[str, str]:
        """Returns what the reply's next text adds to the reasoning, and to the answer."""
        if self._part == "start":
            text = self.flush() + text
            if text.lstrip().startswith(self._openers):
                self._part = "reasoning"
            elif any(opener.startswith(text.lstrip()) for opener in self._openers):
                self._undecided = text
                return "", ""
            else:
                self._part = "answer"
        answer = text
        if self._part == "reasoning":
            seen = self._tail + text
            ends = [seen.index(closer) + len(closer) for closer in self._closers if closer in seen]
            answer = seen[min(ends, default=len(seen)) :]
            self._tail = seen[-max(map(len, self._closers)) :]
            if ends:
                self._part = "newlines"
        if self._part == "newlines":
            answer = answer.lstrip("\n")
            if answer:
                self._part = "answer"
        return text[: len(text) - len(answer)], answer

    def is_answer(self, text: str) -> bool:
        _, answer = copy(self).split(text)
        return bool(answer) or self._part == "answer"

    def flush(self) -> str:
        undecided, self._undecided = self._undecided, ""
        return undecided


def start_of_overlap(text: str, stop: str, start: int = 0) -> int:
    """Returns where the end of `text` begins to spell `stop`, or else the text's length."""
    at = text.find(stop[0], max(start, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
