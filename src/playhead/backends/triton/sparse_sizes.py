"""How sparse attention's work is cut, and the scratch that follows. Planning needs no Triton."""

from dataclasses import dataclass
from typing import Self

from playhead.errors import SettingsError
from playhead.graph.ops import Select, SparseAttention
from playhead.step import Capacity, ceil_div, round_up

CHUNK = 2048  # The keys that a program sifts at a time.
_MOST_SELECTED = 4096  # The candidates for more would not fit in registers.
_SCORE_FLOATS = 32 << 20
MOST_SPREAD_ROWS = 256  # More fill a GPU with a program each.
_MOST_HEADS = 32  # Whose sums over values of 512 fit in a program's registers.
MOST_SPLITS = 16
_LEAST_KEYS = 128  # In a split. Fewer would cost more to merge than to attend to.
PARTIAL_TAIL = 4  # After the weighted values: the top score, the sum of weights, and padding.
HELD_START = 4  # Of the indices in a shard's list of selected keys, which starts with their number.


@dataclass(frozen=True)
class SelectSizes:
    """The scratch of a `Select`, which never grows with tokens times context.

    In a small bucket, each token's keys are spread over many programs, which write all its scores.
    In a large one, a program scores a token's keys itself, and holds only a chunk of them.
    """

    keys: int  # The most that a token sees, padded. 0 if all are always selected.
    spread_rows: int  # The largest of the small buckets.
    room: int  # For a program's candidates.
    programs: int

    @classmethod
    def of(cls, op: Select, capacity: Capacity, programs: int) -> Self:
        keys = capacity.context // op.keys.group
        if keys <= op.count:
            return cls(0, 0, 0, programs)
        if op.count > _MOST_SELECTED:
            raise SettingsError(
                f"--backend triton takes index_topk up to {_MOST_SELECTED * op.keys.group}; "
                "use --backend torch"
            )
        keys = round_up(ceil_div(keys, op.keys.shards), 16)
        room = 1 << (2 * op.count + CHUNK - 1).bit_length()
        rows = min(MOST_SPREAD_ROWS, capacity.tokens, _SCORE_FLOATS // keys)
        return cls(keys, rows, room, min(programs, capacity.tokens))

    @property
    def candidate_words(self) -> int:
        """Every program's ranks and indices, which come before the scores."""
        return self.programs * 2 * self.room

    @property
    def floats(self) -> int:
        return self.candidate_words + max(self.spread_rows * self.keys, self.programs * CHUNK)


def block_heads(op: SparseAttention) -> int:
    return 16 if op.heads <= 16 else _MOST_HEADS


def key_splits(op: SparseAttention, capacity: Capacity, rows: int, programs: int) -> int:
    """Returns how many programs share each token's keys, so that a small bucket fills the GPU."""
    whole = rows * ceil_div(op.heads, block_heads(op))
    most = min(MOST_SPLITS, op.most_keys(capacity.context) // op.shards // _LEAST_KEYS)
    return max(1, min(programs // 2 // whole, most))


def held_words(op: SparseAttention) -> int:
    """Returns the room for a token's list of the selected keys that a shard holds, or 0."""
    is_listed = op.shards > 1 and op.selection
    return HELD_START + round_up(op.count * op.keys_per_index, HELD_START) if is_listed else 0


def partial_floats(op: SparseAttention, programs: int) -> int:
    return programs // 2 * block_heads(op) * (op.value_dim + PARTIAL_TAIL)
