"""The tile that each kernel takes, by architecture and shape.

They are chosen to compile without spills and to fit the least shared memory.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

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
_Rows = Mapping[int, Choice]  # By the most rows that each is for. The last is for any number.

_ANY = 1 << 30
_FLOAT32: _Rows = {16: Tile(16, 64, 32, 4, 2, 2), _ANY: Tile(32, 64, 32, 4, 2, 2)}
_PORTABLE: _Rows = {
    16: Tile(16, 64, 128, 4, 3, 4),
    32: Tile(32, 64, 128, 4, 3, 3),
    64: Tile(64, 128, 64, 4, 3, 2),
    _ANY: Tile(128, 128, 64, 8, 3, 1),
}
_HOPPER: Mapping[str, _Rows] = {
    "floats": {
        16: Tile(16, 64, 128, 4, 4, 2),
        32: Tile(32, 64, 128, 4, 4, 2),
        64: Tile(64, 128, 64, 4, 4, 1),
        _ANY: Tile(128, 256, 64, 8, 3, 1),
    },
    "quantised": {
        16: Tile(16, 64, 256, 4, 4, 4),
        32: Tile(32, 64, 256, 4, 3, 3),
        64: Tile(64, 128, 128, 8, 4, 2),
        128: Tile(128, 128, 128, 8, 3, 1),
        _ANY: Tile(256, 128, 64, 8, 4, 1),
    },
}
_MOST_OWN_ROWS = {"floats": 0, "fp8": 128, "int4": 512, "int8": 256}  # Then the library is faster.
_ORDERED_DEPTH = 64


@dataclass(frozen=True)
class TileTable:
    target: Target
    deterministic: bool = False
    tuned: Mapping[Problem, Choice] = field(default_factory=dict)

    def linear(self, problem: Problem) -> Choice:
        if not self.deterministic:
            if problem in self.tuned:
                return self.tuned[problem]
            if problem.rows > _MOST_OWN_ROWS[problem.kind]:
                return "scaled_mm" if problem.kind == "fp8" else "mm"
        return self.own(problem)

    def own(self, problem: Problem) -> Tile:
        """The tile for a product that the library cannot take."""
        tuned = self.tuned.get(problem)
        if isinstance(tuned, Tile) and not self.deterministic:
            return tuned
        by_rows = _PORTABLE
        if problem.dtype == "float32":
            by_rows = _FLOAT32
        elif self.target.sm == 90:
            by_rows = _HOPPER["floats" if problem.kind == "floats" else "quantised"]
        tile = next(tile for rows, tile in by_rows.items() if problem.rows <= rows)
        assert isinstance(tile, Tile)
        if self.deterministic:  # Every tile then adds up an output's products in one order.
            return tile._replace(depth=min(tile.depth, _ORDERED_DEPTH), fill=0)
        return tile

    def attention(self, rows: int, key_bytes: int, paged: bool = True) -> AttentionTile:
        """For a tile of so many queries, and keys of this size without their tails.

        Triton shares the stages between the load of page numbers and the load that they address, so
        five stages hold two blocks of paged keys.
        """
        roomy = self.target.shared_bytes >= 200 << 10
        if key_bytes > 512:
            return AttentionTile(32 if roomy and key_bytes <= 1024 else 16, 8, 5 if roomy else 2)
        keys = min(64, (16 << 10) // key_bytes)
        if rows < 64:
            return AttentionTile(keys, 4, 5)
        if roomy:
            return AttentionTile(2 * keys, rows // 16, 5 if paged else 2)
        return AttentionTile(keys, rows // 16, 3 if paged else 2)
