"""The bytes that weights and adapters take on a device. Planning needs no PyTorch."""

from collections.abc import Iterable
from typing import NamedTuple

from playhead.adapters.sites import list_sites
from playhead.backends.contract import Layout
from playhead.checkpoint.quantised import HALF_BLOCK
from playhead.graph.ops import BLOCK_INPUTS, ITEM_BYTES, Graph, Packing, Weight
from playhead.step import round_up

# The torch backend makes attention's scores and unpacked weights about this many at a time.
FLOATS_AT_A_TIME = 1 << 23

POOL_UNIT = 256  # Offsets in the adapter pool count these many bytes.
# An adapter starts with these words for each module. All from `down` on are offsets, or 0.
PATCH_FIELDS = ("rank", "scale", "down", "up", "output_scale", "bias", "row_map", "rows")


DEPTH_UNIT = 128  # A quantised matrix's inputs are padded to a multiple of this.
CHUNK_WORDS = 8  # See `Matrix`.
# The kinds of quantised matrix on a device, and the bits of each one's numbers.
KIND_BITS = {"int4": 4, "int8": 8, "fp8": 8, "mxfp4": 4, "nvfp4": 4, "affine4": 4, "affine8": 8}
FP4_KINDS = ("mxfp4", "nvfp4")  # Their scales are bytes.
AFFINE_KINDS = ("affine4", "affine8")  # Their groups have minimums.


class Grouping(NamedTuple):
    """A quantised matrix's inputs, padded to whole groups of whole blocks."""

    group: int
    groups: int

    @property
    def depth(self) -> int:
        """The inputs with the padding after the last group, which has no scale of its own."""
        return round_up(self.group * self.groups, DEPTH_UNIT)


def grouping(packing: Packing) -> Grouping:
    group = packing.group if packing.group == HALF_BLOCK else round_up(packing.group, BLOCK_INPUTS)
    return Grouping(group, -(-packing.depth // packing.group))


def held_kind(dtype: str, packing: Packing) -> str:
    """Returns the kind that holds a type on a device. Types with no kernel are widened to bytes."""
    if packing.has_minimums:
        return "affine4" if dtype == "int4" else "affine8"
    if dtype == "fp4" and packing.group <= BLOCK_INPUTS:
        if packing.scale_type == "e8m0" and not packing.span:
            return "mxfp4"
        if packing.scale_type == "e4m3" and packing.span >= packing.depth:
            return "nvfp4"
    return dtype if dtype in ("int4", "fp8") else "int8"


def scale_rows(kind: str, groups: Grouping) -> int:
    """Returns the 32-bit words that each output has in a `Matrix`'s scales."""
    if kind in FP4_KINDS:
        return groups.depth // groups.group // 4 + (kind == "nvfp4")
    return groups.groups * (2 if kind in AFFINE_KINDS else 1)


def weight_bytes(weight: Weight) -> int:
    if not weight.is_matrix:
        return 4 * weight.size
    if not (packing := weight.packing):
        return ITEM_BYTES[weight.dtype] * weight.size
    (outputs, inputs), groups = weight.shape, grouping(packing)
    kind = held_kind(weight.dtype, packing)
    per_output = groups.depth * KIND_BITS[kind] // 8 + 4 * scale_rows(kind, groups)
    is_plain = weight.dtype == "fp8" or packing.scale_type == "e8m0"
    if is_plain and groups.group == packing.group:  # Its inputs are in order, and not scaled.
        return outputs * per_output
    return outputs * per_output + 4 * (groups.depth + 2 * inputs)  # At most, for reordering.


def table_bytes(layout: Layout) -> int:
    return _pooled([4 * len(PATCH_FIELDS) * len(layout.modules())])


def adapter_bytes(layout: Layout, rank: int) -> int:
    """Returns the size of an adapter that has this rank on the linears of every layer."""
    linears = [site for site in list_sites(layout.graph).values() if site.kind == "linear"]
    modules = (module for site in linears for module in site.parts or [site.module])
    return table_bytes(layout) + _pooled(
        2 * rank * side for m in modules for side in m.weight.shape
    )


def own_tables_bytes(graph: Graph, dtype: str) -> int:
    """Returns what an adapter adds by bringing its own embedding and head."""
    width = graph.whole.body[0].outputs[0].width
    return 2 * _pooled([(graph.largest_vocab + 1) * (width * ITEM_BYTES[dtype] + 8)])


def _pooled(sizes: Iterable[int]) -> int:
    return sum(round_up(size, POOL_UNIT) for size in sizes)
