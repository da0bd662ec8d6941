"""What a tier does, and the tier in the host's memory."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from playhead.core.cache.transfer import Key, Piece

# When each was last used, in nanoseconds. A page is never younger than the one before it, so a
# prefix is evicted from its end, and what is left of it can still be found.
Stamps = Mapping[Key, int]

KEPT_SHARE = 0.9  # Of its size, that a full tier evicts down to, so that it seldom has to sort.


class Tier(Protocol):
    """Pieces by key, up to a size. Any thread may read it, and one thread changes it."""

    def has(self, key: Key) -> bool: ...

    def get(self, key: Key) -> Piece | None: ...

    def put(self, pieces: Sequence[Piece], stamps: Stamps) -> None:
        """Keeps what it can, in place of what was used least recently."""

    def touch(self, stamps: Stamps) -> list[Key]:
        """Notes a use of these keys. Returns those that it lacks, and would take."""

    def clear(self) -> None:
        """Drops all of this model's pieces. If that raises `OSError`, it finds none any more."""

    def rename(self, identity: str) -> None:
        """Turns to the pieces of other weights."""


class HostTier:
    """The tier in the host's memory."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._used = 0
        self._pieces: dict[Key, Piece] = {}
        self._stamps: dict[Key, int] = {}

    def has(self, key: Key) -> bool:
        return key in self._pieces

    def get(self, key: Key) -> Piece | None:
        return self._pieces.get(key)

    def put(self, pieces: Sequence[Piece], stamps: Stamps) -> None:
        for piece in pieces:
            if not self.has(piece.key) and piece.contents.nbytes <= self._size:
                # A view would keep its whole batch, which on a device is pinned memory.
                self._pieces[piece.key] = piece._replace(contents=piece.contents.copy())
                self._stamps[piece.key] = stamps[piece.key]
                self._used += piece.contents.nbytes
            if self._used > self._size:
                self._evict()

    def touch(self, stamps: Stamps) -> list[Key]:
        self._stamps.update((key, stamp) for key, stamp in stamps.items() if self.has(key))
        return [key for key in stamps if not self.has(key)]

    def clear(self) -> None:
        self._pieces, self._stamps, self._used = {}, {}, 0

    def rename(self, identity: str) -> None:
        self.clear()

    def _evict(self) -> None:
        for key in sorted(self._stamps, key=self._stamps.__getitem__):
            if self._used <= KEPT_SHARE * self._size:
                return
            self._used -= self._pieces.pop(key).contents.nbytes
            del self._stamps[key]
