"""How the recurrent layers' work is cut into programs. Planning needs no Triton."""

from dataclasses import dataclass
from typing import Self

from playhead.backends.contract import Layout
from playhead.graph.ops import ITEM_BYTES, Conv, DeltaRule
from playhead.graph.ops.recurrent import MOST_TAPS

SPAN_WORDS = 4  # First token, tokens, seat, first position.
TILE_WORDS = 6  # A span, then the tokens of it that come before the tile, and the tile's own.
CONV_TOKENS = MOST_TAPS  # In a tile. With no fewer, only a span's first tile looks before it.

CHUNK = 64  # Positions that the chunked delta rule solves together.
FACTORS = 4  # Floats that it leaves for each token and head, besides two rows of a chunk.
SHORTEST_CHUNKED = 17  # A shorter span is done before the two chunked launches would be.
_LONGEST_KEY_BYTES = 256  # A chunk of longer queries and keys does not fit in shared memory.


@dataclass(frozen=True)
class RecurrentSizes:
    """The lengths of the work lists in each bucket. One set of lists serves every layer."""

    seats: int
    chunked_heads: int  # The most of any layer, or 0 if every span goes token by token.

    @classmethod
    def of(cls, layout: Layout, deterministic: bool) -> Self | None:
        """Returns None for a model without recurrent layers."""
        if not any(isinstance(op, Conv | DeltaRule) for op in layout.ops):
            return None
        scans = [op for op in layout.ops if isinstance(op, DeltaRule)]
        fits = all(op.key_dim * ITEM_BYTES[layout.dtype] <= _LONGEST_KEY_BYTES for op in scans)
        heads = max((op.heads for op in scans), default=0)
        return cls(layout.capacity.seats, heads if fits and not deterministic else 0)

    def stepped_spans(self, bucket: int) -> int:
        return min(self.seats, bucket)

    def conv_tiles(self, bucket: int) -> int:
        spans = self.stepped_spans(bucket)
        return spans + (bucket - spans) // CONV_TOKENS

    def chunked_spans(self, bucket: int) -> int:
        return min(self.seats, bucket // SHORTEST_CHUNKED) if self.chunked_heads else 0

    def chunks(self, bucket: int) -> int:
        """A span may start and end within a chunk."""
        spans = self.chunked_spans(bucket)
        return spans and 2 * spans + bucket // CHUNK

    def factors(self, bucket: int) -> int:
        return bucket * self.chunked_heads * FACTORS

    def solved(self, bucket: int) -> int:
        return bucket * self.chunked_heads * 2 * CHUNK
