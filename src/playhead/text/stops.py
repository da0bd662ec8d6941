"""Ends a reply at a stop string."""

from collections.abc import Sequence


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
