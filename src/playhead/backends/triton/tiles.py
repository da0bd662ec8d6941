"""How work is cut into programs, and the scratch that follows. Planning needs no Triton."""

from dataclasses import dataclass
from typing import Self

from playhead.adapters.config import MAX_RANK
from playhead.backends.contract import Layout
from playhead.backends.device.sizes import grouping
from playhead.backends.triton.recurrent_sizes import RecurrentSizes
from playhead.backends.triton.sampling_sizes import candidate_parts, sampling_floats
from playhead.backends.triton.sparse_sizes import SelectSizes, held_words, partial_floats
from playhead.errors import SettingsError
from playhead.graph.ops import (
    ITEM_BYTES,
    Attention,
    ChoosePath,
    ExpandedAttention,
    LatentAttention,
    Linear,
    ReadStreams,
    Route,
    Select,
    SparseAttention,
)
from playhead.step import Capacity, ceil_div, round_up

# Enough to give each of a large GPU's 130 or so multiprocessors a few at once.
PROGRAMS = 512

PIECE_WORDS = 8  # First token, tokens, seat, first position, first key, end key, first partial.
MERGE_WORDS = 4  # Token, pieces, first partial, partials between two pieces.
PARTIAL_TAIL = 4  # After the weighted values: the top score, the sum of weights, and padding.
LEAST_KEYS = 128  # In a piece. Fewer would cost more to merge than to attend to.
SHORT_SPAN = 16  # The most tokens of a span that takes decode's narrow tile.

SPAN_WORDS = 4  # Of an expanded span: its seat, its keys, its first block and its end block.
EXPANDED_BLOCK = 128  # Positions that one program expands.
ABSORBED_SPAN = 256  # The most tokens of a span for which MLA's absorption is the cheaper way.
_EXPANDED_BYTES = 512 << 20
_LARGEST_FLOAT32_HEAD = 256  # A larger one's tiles do not fit in shared memory.
_MOST_ROUNDS = 16

ADAPTER_TILE_WORDS = 3  # First row, rows, and the start of their adapter in the pool.
SHRINK_SPLITS = 8  # The most into which an adapter's inputs are split, for few rows.
MOST_SPLITS = 16  # The same for a linear.
_UNPACKED = 80 << 20  # The most numbers of a quantised matrix that are unpacked at a time.
UNPACKED_ROWS = 256  # They are a multiple of this many of its rows.

STREAM_ROWS = 32  # That share each read of a hyper-connection's matrix.
STREAM_SPLITS = 64  # The most into which its inputs are split.
_FIXED_STREAM_SPLITS = 8


def power_of_two(size: int, least: int = 1) -> int:
    return max(least, 1 << (size - 1).bit_length())


def adapter_rows(bucket: int, deterministic: bool) -> int:
    """Returns the rows of an adapter's tile."""
    return 16 if deterministic or bucket <= 512 else 64


def adapter_tiles(bucket: int, capacity: Capacity, deterministic: bool = True) -> int:
    return min(bucket, bucket // adapter_rows(bucket, deterministic) + capacity.adapters)


def stream_splits(bucket: int, deterministic: bool) -> int:
    if deterministic:
        return _FIXED_STREAM_SPLITS
    return min(STREAM_SPLITS, ceil_div(PROGRAMS, ceil_div(bucket, STREAM_ROWS)))


def stream_sums(logits: int) -> int:
    """Returns the floats that a split leaves for a row: its logits, its squares, and padding."""
    return power_of_two(logits + 1, 16)


@dataclass(frozen=True)
class PieceList:
    """The shape of a list of pieces of attention. One list serves every layer."""

    name: str
    tokens: int  # In a piece.
    wanted: int  # Keys are split until the list has about this many pieces. With 0, never.
    shortest: int  # The spans that it takes, in tokens.
    longest: int
    seats: int

    def spans(self, bucket: int) -> int:
        return min(self.seats, bucket // self.shortest)

    def pieces(self, bucket: int) -> int:
        if not (spans := self.spans(bucket)):
            return 0
        tokens = min(bucket, spans * self.longest)
        return min(tokens, spans + tokens // self.tokens) + self.wanted

    @property
    def partials(self) -> int:
        """Tiles that are split have more keys than a piece, so rounding up at most doubles them."""
        return 2 * self.wanted * self.tokens


@dataclass(frozen=True)
class Expansion:
    """The room in which `ExpandedAttention` holds keys and values, a round of heads at a time."""

    pieces: PieceList
    heads: int
    blocks: int  # Of one head each.
    rounds: int
    numbers: int

    @classmethod
    def of(cls, layout: Layout) -> Self | None:
        op = next((op for op in layout.ops if isinstance(op, ExpandedAttention)), None)
        capacity = layout.capacity
        if not op or capacity.tokens <= ABSORBED_SPAN:
            return None
        block = EXPANDED_BLOCK * sum(value.width for value in op.inputs) // op.heads
        wanted = op.heads * ceil_div(4 * capacity.tokens, EXPANDED_BLOCK)
        blocks = min(wanted, _EXPANDED_BYTES // ITEM_BYTES[layout.dtype] // block)
        at_once = max(1, blocks // ceil_div(capacity.context, EXPANDED_BLOCK))
        rounds = min(ceil_div(op.heads, at_once), _MOST_ROUNDS)
        rows = _wide_rows(max(op.key_dim, op.value_dim), layout.dtype)
        pieces = PieceList(
            "expanded_pieces", rows, 0, ABSORBED_SPAN + 1, capacity.tokens, capacity.seats
        )
        return cls(pieces, op.heads, blocks, rounds, blocks * block)

    @property
    def most_blocks(self) -> int:
        """The most blocks that a step's spans may take. Spans that do not fit stay absorbed."""
        return self.blocks // ceil_div(self.heads, self.rounds)


@dataclass(frozen=True)
class AttentionTiles:
    """The shapes of the lists that cut a step's attention into pieces."""

    narrow: PieceList | None  # For decode and drafts.
    wide: PieceList
    window: int
    product_dtype: str  # The cache's type, or for FP8 the activations'.
    expansion: Expansion | None

    @classmethod
    def of(cls, layout: Layout, deterministic: bool) -> Self:
        layers = [op for op in layout.ops if isinstance(op, Attention)]
        plain = (op.head_dim for op in layers if not isinstance(op, LatentAttention))
        dtype = layout.dtype if layout.cache_dtype == "fp8_e4m3" else layout.cache_dtype
        if dtype == "float32" and max(plain, default=0) > _LARGEST_FLOAT32_HEAD:
            raise SettingsError(
                f"--backend triton takes head_dim up to {_LARGEST_FLOAT32_HEAD} with a float32 KV "
                "cache, or an FP8 one and --dtype float32; use a 16-bit type, or --backend torch"
            )
        programs = max((op.heads // query_group(op) for op in layers), default=1)
        windows, capacity = [op.window for op in layers], layout.capacity
        window = max(windows, default=0) if all(windows) else 0

        def tokens(wide: bool) -> int:
            each = (query_rows(op, wide, dtype) // query_group(op) for op in layers)
            return min(each, default=SHORT_SPAN)

        if deterministic:
            only = PieceList("wide_pieces", tokens(True), 0, 1, capacity.tokens, capacity.seats)
            return cls(None, only, window, dtype, None)
        many, few = (max(4, PROGRAMS // share // programs) for share in (1, 4))
        return cls(
            PieceList("narrow_pieces", tokens(False), many, 1, SHORT_SPAN, capacity.seats),
            PieceList(
                "wide_pieces", tokens(True), few, SHORT_SPAN + 1, capacity.tokens, capacity.seats
            ),
            window,
            dtype,
            Expansion.of(layout),
        )

    @property
    def lists(self) -> list[PieceList]:
        return [self.narrow, self.wide] if self.narrow else [self.wide]

    def merges(self, bucket: int) -> int:
        return min(bucket, sum(each.wanted * each.tokens for each in self.lists))

    @property
    def partials(self) -> int:
        return sum(each.partials for each in self.lists)


def query_group(op: Attention) -> int:
    """Returns the heads of one program. All share a latent, but few fit its registers."""
    heads = op.heads
    if isinstance(op, LatentAttention):
        return max(size for size in range(1, 33) if heads % size == 0)
    return heads // op.key_heads


def query_rows(op: Attention, wide: bool, dtype: str) -> int:
    return power_of_two(query_group(op), _wide_rows(op.head_dim, dtype) if wide else 16)


def _wide_rows(dim: int, dtype: str) -> int:
    """Returns the most query rows whose sums fit in registers."""
    if dim > 256 or dtype == "float32":
        return 32
    return 128 if dim <= 128 else 64


@dataclass(frozen=True)
class Scratch:
    """The sizes of the kernels' scratch, in numbers."""

    floats: int  # Each op's own while it runs.
    partials: int  # Of a linear whose inputs are split. Its adapters run beside it, in `floats`.
    arranged: int  # A quantised linear's inputs, in the arena's type.
    unpacked: int  # Its weights, MLA's keys and values, or a scan's chunks, in that type too.
    seen: int  # For penalties.
    routes: int  # Each expert's count of items, then its list of them, then the router's logits.

    @classmethod
    def of(cls, layout: Layout, deterministic: bool) -> Self:
        graph, capacity = layout.graph, layout.capacity
        vocab = 1 if graph.vector_width else graph.largest_vocab  # That is sampled from.
        logits = capacity.rows * vocab
        attention = AttentionTiles.of(layout, deterministic)
        floats = [sampling_floats(capacity.rows, vocab)]
        arranged, unpacked = [0], [attention.expansion.numbers if attention.expansion else 0]
        if recurrent := RecurrentSizes.of(layout, deterministic):
            floats.append(recurrent.factors(capacity.tokens))
            unpacked.append(recurrent.solved(capacity.tokens))
        for op in layout.ops:
            if isinstance(op, Attention):
                floats.append(attention.partials * op.heads * (op.head_dim + PARTIAL_TAIL))
            elif isinstance(op, ReadStreams):
                buckets = (*capacity.buckets, *capacity.row_buckets)
                parts = max(rows * stream_splits(rows, deterministic) for rows in buckets)
                floats.append(parts * stream_sums(op.logits))
            elif isinstance(op, Select):
                floats.append(SelectSizes.of(op, capacity, PROGRAMS).floats)
            elif isinstance(op, SparseAttention):
                floats.append(partial_floats(op, PROGRAMS) + capacity.tokens * held_words(op))
            elif isinstance(op, ChoosePath):
                floats.append(sum(candidate_parts(capacity.rows, op.vocab, op.candidates)))
            elif isinstance(op, Linear):
                rows = max(capacity.tokens, min(PROGRAMS, capacity.tokens) * SHRINK_SPLITS)
                floats.append(rows * len(op.modules) * MAX_RANK)
                weights = [module.weight for module in op.modules]
                if depths := [grouping(each.packing).depth for each in weights if each.packing]:
                    outputs = round_up(sum(each.shape[0] for each in weights), UNPACKED_ROWS)
                    arranged.append(capacity.tokens * max(depths))
                    most = max(_UNPACKED, UNPACKED_ROWS * max(depths))
                    unpacked.append(0 if deterministic else min(outputs * max(depths), most))
        experts = max((op.inputs[0].width for op in layout.ops if isinstance(op, Route)), default=0)
        routes = power_of_two(experts, 4) + 2 * experts * round_up(capacity.tokens, 4)
        partials = PROGRAMS * 128 * 128
        return cls(max(floats), partials, max(arranged), max(unpacked), logits, routes)

    def bytes(self, dtype: str) -> int:
        words = self.floats + self.partials + PROGRAMS + self.seen + self.routes
        return 4 * words + ITEM_BYTES[dtype] * (self.arranged + self.unpacked)
