"""The bytes that weights and adapters take on a device. Planning needs no PyTorch."""

from collections.abc import Iterable
from typing import NamedTuple

from playhead.adapters.sites import list_sites
from playhead.backends.contract import Layout
from playhead.checkpoint.quantised import BITS
from playhead.graph.ops import BLOCK_INPUTS, ITEM_BYTES, Graph, Packing, Weight
from playhead.step import round_up

# The torch backend makes attention's scores and unpacked weights about this many at a time.
FLOATS_AT_A_TIME = 1 << 23

POOL_UNIT = 256  # Offsets in the adapter pool count these many bytes.
# An adapter starts with these words for each module. All from `down` on are offsets, or 0.
PATCH_FIELDS = ("rank", "scale", "down", "up", "output_scale", "bias", "row_map", "rows")


DEPTH_UNIT = 128  # A quantised matrix's inputs are padded to a multiple of this.
CHUNK_WORDS = 8  # See `Matrix`.


class Grouping(NamedTuple):
    """A quantised matrix's inputs, padded to whole groups of whole blocks."""

    group: int
    groups: int

    @property
    def depth(self) -> int:
        """The inputs with the padding after the last group, which has no scale of its own."""
        return round_up(self.group * self.groups, DEPTH_UNIT)


def grouping(packing: Packing) -> Grouping:
    return Grouping(round_up(packing.group, BLOCK_INPUTS), -(-packing.depth // packing.group))


def weight_bytes(weight: Weight) -> int:
    if not weight.is_matrix:
        return 4 * weight.size
    if not (packing := weight.packing):
        return ITEM_BYTES[weight.dtype] * weight.size
    (outputs, inputs), groups = weight.shape, grouping(packing)
    per_output = groups.depth * BITS[weight.dtype] // 8 + 4 * groups.groups
    if weight.dtype == "fp8" and groups.group == packing.group:  # Its inputs are in order.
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
    width = graph.body[0].outputs[0].width
    return 2 * _pooled([(graph.largest_vocab + 1) * (width * ITEM_BYTES[dtype] + 8)])


def _pooled(sizes: Iterable[int]) -> int:
    return sum(round_up(size, POOL_UNIT) for size in sizes)
