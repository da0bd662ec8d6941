"""The tile that each kernel takes, by architecture and shape.

They are chosen to compile without spills and to fit the least shared memory.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from playhead.backends.device.sizes import AFFINE_KINDS, KIND_BITS
from playhead.backends.triton.target import Target

# The vendor's library, after unpacking if the matrix is quantised; or its FP8 product.
Library = Literal["mm", "scaled_mm"]


class Tile(NamedTuple):
    """What one program of a linear computes."""

    rows: int
    outputs: int
    depth: int  # The inputs that it takes at a time.
    warps: int
    stages: int
    fill: int = 0  # Inputs are split until each multiprocessor has about this many programs.


class AttentionTile(NamedTuple):
    """The keys that one program of attention takes at a time, and how it is compiled."""

    keys: int
    warps: int
    stages: int


class Problem(NamedTuple):
    """A product for which a tile is chosen."""

    kind: str  # As `Matrix` has it.
    dtype: str  # Of the inputs.
    rows: int  # A power of two. For a stack, those of each matrix if they are spread evenly.
    outputs: int
    inputs: int
    matrices: int = 1


Choice = Tile | Library
_T = TypeVar("_T")
_ANY = 1 << 30


class _Architecture(NamedTuple):
    """The tiles of one GPU architecture.

    Each mapping has an entry under the most rows, or bytes, that it is for.
    """

    linears: Mapping[str, Mapping[int, Tile]]  # By kind.
    stacks: Mapping[str, Mapping[int, Tile]]
    most_own_rows: Mapping[str, int]  # Above them the library is faster.
    narrow: Mapping[int, AttentionTile]  # By the bytes of one position's key and value.
    wide: Mapping[int, AttentionTile]


_KINDS = "floats", *KIND_BITS
_MOST_OWN_ROWS = {kind: 512 if bits == 4 else 256 for kind, bits in KIND_BITS.items()}
_MOST_OWN_ROWS |= {"floats": 0, "fp8": 128}
_FLOAT32 = {16: Tile(16, 64, 32, 4, 2, 2), _ANY: Tile(32, 64, 32, 4, 2, 2)}
_SMALL_TILES = {
    16: Tile(16, 64, 128, 4, 3, 4),
    32: Tile(32, 64, 128, 4, 3, 3),
    64: Tile(64, 128, 64, 4, 3, 2),
    _ANY: Tile(128, 128, 64, 8, 3, 1),
}
_PORTABLE = _Architecture(
    linears=dict.fromkeys(_KINDS, _SMALL_TILES),
    stacks=dict.fromkeys(_KINDS, _SMALL_TILES),
    most_own_rows=_MOST_OWN_ROWS,
    narrow={
        512: AttentionTile(64, 4, 5),
        1024: AttentionTile(32, 4, 5),
        1152: AttentionTile(16, 8, 5),
        2048: AttentionTile(16, 8, 5),
        _ANY: AttentionTile(16, 8, 2),
    },
    wide={640: AttentionTile(32, 8, 5), _ANY: AttentionTile(16, 8, 5)},
)

_HOPPER_FLOATS = {
    16: Tile(16, 64, 128, 4, 4, 2),
    32: Tile(32, 64, 128, 4, 4, 2),
    64: Tile(64, 128, 64, 4, 4, 1),
    _ANY: Tile(128, 256, 64, 8, 3, 1),
}
_HOPPER_QUANTISED = {
    16: Tile(16, 64, 256, 4, 4, 4),
    32: Tile(32, 64, 256, 4, 3, 3),
    64: Tile(64, 128, 128, 8, 4, 2),
    128: Tile(128, 128, 128, 8, 3, 1),
    _ANY: Tile(256, 128, 64, 8, 4, 1),
}
# A second float for each chunk of weights leaves no registers for the tallest tile.
_HOPPER_TWO_TERMS = _HOPPER_QUANTISED | {_ANY: _HOPPER_QUANTISED[128]}
_HOPPER_TILES = {
    **dict.fromkeys(_KINDS, _HOPPER_QUANTISED),
    **dict.fromkeys(("nvfp4", *AFFINE_KINDS), _HOPPER_TWO_TERMS),
    "floats": _HOPPER_FLOATS,
}
_HOPPER = _Architecture(
    linears=_HOPPER_TILES,
    stacks=_HOPPER_TILES,
    most_own_rows=_MOST_OWN_ROWS,
    narrow={**_PORTABLE.narrow, 1152: AttentionTile(32, 8, 5)},
    wide={1024: AttentionTile(64, 8, 5), _ANY: AttentionTile(32, 8, 5)},
)
_BLACKWELL = _PORTABLE._replace(narrow=_HOPPER.narrow, wide=_HOPPER.wide)
_ORDERED_DEPTH = 64


@dataclass(frozen=True)
class TileTable:
    """Chooses each kernel's tile: a tuned one, or else its architecture's."""

    target: Target
    deterministic: bool = False
    tuned: Mapping[Problem, Choice] = field(default_factory=dict)

    @property
    def _architecture(self) -> _Architecture:
        return {90: _HOPPER, 100: _BLACKWELL, 103: _BLACKWELL}.get(self.target.sm, _PORTABLE)

    def linear(self, problem: Problem) -> Choice:
        if not self.deterministic:
            if problem in self.tuned:
                return self.tuned[problem]
            most = self._architecture.most_own_rows[problem.kind]
            if problem.rows > most or (problem.kind, problem.dtype) == ("floats", "float32"):
                return "scaled_mm" if problem.kind == "fp8" else "mm"
        return self.own(problem)

    def own(self, problem: Problem) -> Tile:
        """Returns the tile of Playhead's own kernel, whether or not the library is faster."""
        tuned = self.tuned.get(problem)
        if isinstance(tuned, Tile) and not self.deterministic:
            return tuned
        by_kind = self._architecture.stacks if problem.matrices > 1 else self._architecture.linears
        tile = _entry(
            _FLOAT32 if problem.dtype == "float32" else by_kind[problem.kind], problem.rows
        )
        if self.deterministic:  # Every tile then adds up an output's products in one order.
            return tile._replace(depth=min(tile.depth, _ORDERED_DEPTH), fill=0)
        return tile

    def attention(self, rows: int, position_bytes: int, paged: bool = True) -> AttentionTile:
        """Returns the tile of attention for so many queries.

        Triton shares the stages between the load of page numbers and the load that they address, so
        keys that are not paged need about half as many.
        """
        by_bytes = self._architecture.wide if rows >= 64 else self._architecture.narrow
        tile = _entry(by_bytes, position_bytes)
        return tile if paged else tile._replace(stages=(tile.stages + 1) // 2)


def _entry(table: Mapping[int, _T], size: int) -> _T:
    return table[min(most for most in table if size <= most)]
