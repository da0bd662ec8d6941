"""Arranges labels' tokens as a trie, so that each token that several share is computed once."""

from collections import defaultdict
from collections.abc import Sequence

from playhead.frontend.workers import yield_point
from playhead.messages import Segment
from playhead.step import MAX_LISTED_IDS

_WIDEST = 1 + MAX_LISTED_IDS  # The tokens that one row can score.


class LabelTree:
    """The segments that score some tails after a stem, and where each tail's logprobs will be.

    A label's last token is only scored, so labels of one token need nothing but the stem.
    """

    def __init__(self, stem: Sequence[int], tails: Sequence[Sequence[int]]) -> None:
        self.segments: list[Segment] = []
        self.places: list[list[int]] = [[] for _ in tails]  # Among all the segments' scores.
        self.size = 0  # How many scores those are.
        self._tails = tails
        # Each has a parent, its first tokens, their depth in the tails, and the tails that go on.
        self._unbuilt = [(-1, list(stem), 0, list(range(len(tails))))]
        while self._unbuilt:
            self._build(*self._unbuilt.pop())

    def _build(self, parent: int, tokens: list[int], depth: int, members: list[int]) -> None:
        """Adds a segment that runs on from `tokens` until its members part or end."""
        passed: list[list[int]] = []  # For each token that it gains, the members that have it.
        while True:
            yield_point()
            groups: defaultdict[int, list[int]] = defaultdict(list)
            for member in members:
                groups[self._tails[member][depth]].append(member)
            depth += 1
            if len(groups) > 1 or not (longer := self._longer(members, depth)):
                break
            tokens += groups.keys()
            passed.append(members)
            members = longer

        following = list(groups)
        if len(following) > _WIDEST and len(tokens) > 1:
            # Each share of them needs the last token again, so that hangs from the rest.
            parent = self._add(parent, tokens[:-1], tokens[-1:], passed or [[]])
            tokens, passed = tokens[-1:], []
        for first in range(0, len(following), _WIDEST):
            share = following[first : first + _WIDEST]
            index = self._add(parent, tokens, share, passed + [groups[id] for id in share])
            for id in share:
                if longer := self._longer(groups[id], depth):
                    self._unbuilt.append((index, [id], depth, longer))

    def _add(
        self, parent: int, tokens: list[int], following: list[int], owners: list[list[int]]
    ) -> int:
        """Adds a segment, and returns its index. `owners` has the members of each of its scores."""
        rows = len(owners) - len(following) + 1
        self.segments.append(Segment(parent, tokens, following, rows, self.size))
        for place, members in enumerate(owners, self.size):
            for member in members:
                self.places[member].append(place)
        self.size += len(owners)
        return len(self.segments) - 1

    def _longer(self, members: list[int], depth: int) -> list[int]:
        return [member for member in members if len(self._tails[member]) > depth]
