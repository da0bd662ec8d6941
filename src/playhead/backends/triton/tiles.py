"""How work is cut into programs, and the scratch that follows. Planning needs no Triton."""

from dataclasses import dataclass
from typing import Self

from playhead.adapters.config import MAX_RANK
from playhead.backends.contract import Layout
from playhead.backends.device.sizes import ITEM_BYTES, grouping, round_up
from playhead.backends.triton.sampling_sizes import sampling_floats
from playhead.graph.ops import Attention, Graph, LatentAttention, Linear, Route, RouterLinear
from playhead.step import Capacity

# Enough to give each of a large GPU's 130 or so multiprocessors a few at once.
PROGRAMS = 512

PIECE_WORDS = 8  # First token, tokens, seat, first position, first key, end key, first partial.
MERGE_WORDS = 4  # Token, pieces, first partial, partials between two pieces.
PARTIAL_TAIL = 4  # After the weighted values: the top score, the sum of weights, and padding.
LEAST_KEYS = 256  # In a piece. Fewer would cost more to merge than to attend to.

FLOAT_RUN = 64  # The inputs of an unquantised matrix that a kernel takes at a time.
ADAPTER_ROWS = 16
MOST_SPLITS = 16


def power_of_two(size: int, least: int = 1) -> int:
    return max(least, 1 << (size - 1).bit_length())


def linear_tile(rows: int) -> tuple[int, int]:
    """Rows and outputs. Memory sets the pace for few rows, and the multipliers for many."""
    return (16, 64) if rows <= 32 else (64, 128)


def splits(programs: int, runs: int) -> int:
    """How many ways to cut a sum of `runs` parts, so that a launch fills the device."""
    return max(1, min(PROGRAMS // programs, MOST_SPLITS, runs // 2))


def adapter_tiles(rows: int, capacity: Capacity) -> int:
    return min(rows, rows // ADAPTER_ROWS + capacity.adapters)


@dataclass(frozen=True)
class AttentionTiles:
    """One list of pieces serves every layer."""

    tokens: int  # In a piece.
    wanted: int  # Keys are split until a step has about this many pieces.
    window: int
    seats: int

    @classmethod
    def of(cls, graph: Graph, capacity: Capacity) -> Self:
        layers = [op for op in graph.body if isinstance(op, Attention)]
        tokens = min(query_rows(op) // query_group(op) for op in layers)
        wanted = min(128, max(8, PROGRAMS // max(op.heads // query_group(op) for op in layers)))
        windows = [op.window for op in layers]
        return cls(tokens, wanted, max(windows) if all(windows) else 0, capacity.seats)

    def pieces(self, bucket: int) -> int:
        return min(bucket, self.seats + bucket // self.tokens) + self.wanted

    def merges(self, bucket: int) -> int:
        return min(bucket, self.wanted * self.tokens)

    @property
    def partials(self) -> int:
        """Tiles that are split have more keys than a piece, so rounding up at most doubles them."""
        return 2 * self.wanted * self.tokens


def query_group(op: Attention) -> int:
    """The heads that one program serves. All share a latent, but few fit its registers."""
    heads = op.heads
    if isinstance(op, LatentAttention):
        return max(size for size in range(1, 33) if heads % size == 0)
    return heads // op.key_heads


def query_rows(op: Attention) -> int:
    return power_of_two(query_group(op), least=64 if op.head_dim <= 128 else 32)


@dataclass(frozen=True)
class Scratch:
    """In numbers."""

    floats: int  # Each op's own while it runs.
    arranged: int  # A quantised linear's inputs, in the arena's type.
    seen: int  # For penalties.
    routes: int  # Each expert's count of items, then its list of them, then the router's logits.

    @classmethod
    def of(cls, layout: Layout) -> Self:
        graph, capacity = layout.graph, layout.capacity
        logits = capacity.rows * graph.largest_vocab
        floats = [sampling_floats(capacity.rows, graph.largest_vocab)]
        arranged = [0]
        partials = AttentionTiles.of(graph, capacity).partials
        for op in layout.ops:
            if isinstance(op, Attention):
                floats.append(partials * op.heads * (op.head_dim + PARTIAL_TAIL))
            elif isinstance(op, Linear):
                rows = max(capacity.tokens, PROGRAMS * ADAPTER_ROWS // len(op.modules))
                floats.append(min(rows, capacity.tokens * MOST_SPLITS) * len(op.modules) * MAX_RANK)
                packings = [*filter(None, (module.weight.packing for module in op.modules))]
                arranged += [capacity.tokens * grouping(packing).depth for packing in packings]
                if packings or isinstance(op, RouterLinear):
                    tile_rows, tile_outputs = linear_tile(capacity.tokens)
                    floats.append(PROGRAMS * tile_rows * tile_outputs)
        experts = max((op.inputs[0].width for op in layout.ops if isinstance(op, Route)), default=0)
        routes = power_of_two(experts, 4) + 2 * experts * round_up(capacity.tokens, 4)
        return cls(max(floats), max(arranged), logits, routes)

    def bytes(self, dtype: str) -> int:
        return 4 * (self.floats + self.seen + self.routes) + ITEM_BYTES[dtype] * self.arranged
