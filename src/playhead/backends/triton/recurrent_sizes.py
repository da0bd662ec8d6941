"""How the recurrent layers' work is cut into programs. Planning needs no Triton."""

from dataclasses import dataclass
from typing import Self

from playhead.backends.contract import Layout
from playhead.graph.ops import ITEM_BYTES, Conv, DeltaRule
from playhead.graph.ops.recurrent import MOST_TAPS, Scan

SPAN_WORDS = 4  # First token, tokens, seat, first position.
TILE_WORDS = 6  # A span, then the tokens of it that come before the tile, and the tile's own.
CONV_TOKENS = MOST_TAPS  # In a tile. With no fewer, only a span's first tile looks before it.

CHUNK = 64  # Positions that a chunked scan takes together.
FACTORS = 4  # Floats that the delta rule's first kernel leaves for each token and head.
SHORTEST_CHUNKED = 17  # A shorter span is done before the two chunked launches would be.
_LONGEST_KEY_BYTES = 256  # A chunk of longer queries and keys does not fit in shared memory.


def solved_width(op: DeltaRule) -> int:
    """Returns the activations that the delta rule's first kernel leaves for each token and head."""
    return 2 * CHUNK + (3 * op.key_dim if op.decays > 1 else 0)


@dataclass(frozen=True)
class RecurrentSizes:
    """The lengths of the work lists in each bucket. One set of lists serves every layer."""

    seats: int
    is_chunked: bool  # If not, every span goes token by token.
    solving: tuple[DeltaRule, ...] = ()  # The ops whose chunks need scratch.

    @classmethod
    def of(cls, layout: Layout, deterministic: bool) -> Self | None:
        """Returns None for a model without recurrent layers."""
        if not any(isinstance(op, Conv | Scan) for op in layout.ops):
            return None
        scans = [op for op in layout.ops if isinstance(op, Scan)]
        fits = all(op.key_dim * ITEM_BYTES[layout.dtype] <= _LONGEST_KEY_BYTES for op in scans)
        if deterministic or not (scans and fits):
            return cls(layout.capacity.seats, False)
        return cls(layout.capacity.seats, True, tuple(s for s in scans if isinstance(s, DeltaRule)))

    def stepped_spans(self, bucket: int) -> int:
        return min(self.seats, bucket)

    def conv_tiles(self, bucket: int) -> int:
        spans = self.stepped_spans(bucket)
        return spans + (bucket - spans) // CONV_TOKENS

    def chunked_spans(self, bucket: int) -> int:
        return min(self.seats, bucket // SHORTEST_CHUNKED) if self.is_chunked else 0

    def chunks(self, bucket: int) -> int:
        """A span may start and end within a chunk."""
        spans = self.chunked_spans(bucket)
        return spans and 2 * spans + bucket // CHUNK

    def factors(self, bucket: int) -> int:
        """With a decay for each channel, they are each chunk's decays."""
        sizes = (
            op.heads * (self.chunks(bucket) * op.key_dim if op.decays > 1 else bucket * FACTORS)
            for op in self.solving
        )
        return max(sizes, default=0)

    def solved(self, bucket: int) -> int:
        return bucket * max((op.heads * solved_width(op) for op in self.solving), default=0)
