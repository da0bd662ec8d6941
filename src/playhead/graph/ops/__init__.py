"""The ops, by subject, and the values, weights and graphs that they are made of."""

from playhead.graph.ops.attention import (
    Angles,
    Attention,
    ExpandedAttention,
    FrequencySets,
    FusedRope,
    LatentAttention,
    Rope,
    RotaryAttention,
)
from playhead.graph.ops.base import Op, signature
from playhead.graph.ops.context_parallel import MergeAttention, MergeSelections
from playhead.graph.ops.cost import Cost, Load
from playhead.graph.ops.drafting import ChoosePath, FillPages, Shift, WidenLogits
from playhead.graph.ops.edges import AllToAll, Collective, InputEmbeddings, Sample, TakeRows
from playhead.graph.ops.elementwise import Elementwise, ElementwiseStep, Term
from playhead.graph.ops.experts import ID_BASE, Combine, Route, Routing
from playhead.graph.ops.graph import Graph
from playhead.graph.ops.linear import Embed, GatedLinear, GeluLinear, Grouped, Linear, RouterLinear
from playhead.graph.ops.mtp import KeepSelection, PreviousHidden, SaveHidden
from playhead.graph.ops.pooling import AddPlaces, Emit, PoolMode, PoolRows
from playhead.graph.ops.rank import Rank
from playhead.graph.ops.recurrent import Conv, DeltaRule, Mamba2
from playhead.graph.ops.rowwise import Add, Gated, Join, LayerNorm, RmsNorm, Split
from playhead.graph.ops.sparse import (
    NO_MERIT,
    PART_TAIL,
    KeyCache,
    Pool,
    Select,
    Selection,
    SparseAttention,
    StoredKeys,
    StoreKeys,
)
from playhead.graph.ops.streams import MOST_STREAMS, Mixing, ReadStreams, WriteStreams
from playhead.graph.ops.values import (
    BLOCK_INPUTS,
    ITEM_BYTES,
    LARGEST_FP8,
    Cut,
    Module,
    Packing,
    Shard,
    Value,
    Weight,
)

__all__ = [
    "BLOCK_INPUTS",
    "ID_BASE",
    "ITEM_BYTES",
    "LARGEST_FP8",
    "MOST_STREAMS",
    "NO_MERIT",
    "PART_TAIL",
    "Add",
    "AddPlaces",
    "AllToAll",
    "Angles",
    "Attention",
    "ChoosePath",
    "Collective",
    "Combine",
    "Conv",
    "Cost",
    "Cut",
    "DeltaRule",
    "Elementwise",
    "ElementwiseStep",
    "Embed",
    "Emit",
    "ExpandedAttention",
    "FillPages",
    "FrequencySets",
    "FusedRope",
    "Gated",
    "GatedLinear",
    "GeluLinear",
    "Graph",
    "Grouped",
    "InputEmbeddings",
    "Join",
    "KeepSelection",
    "KeyCache",
    "LatentAttention",
    "LayerNorm",
    "Linear",
    "Load",
    "Mamba2",
    "MergeAttention",
    "MergeSelections",
    "Mixing",
    "Module",
    "Op",
    "Packing",
    "Pool",
    "PoolMode",
    "PoolRows",
    "PreviousHidden",
    "Rank",
    "ReadStreams",
    "RmsNorm",
    "Rope",
    "RotaryAttention",
    "Route",
    "RouterLinear",
    "Routing",
    "Sample",
    "SaveHidden",
    "Select",
    "Selection",
    "Shard",
    "Shift",
    "SparseAttention",
    "Split",
    "StoreKeys",
    "StoredKeys",
    "TakeRows",
    "Term",
    "Value",
    "Weight",
    "WidenLogits",
    "WriteStreams",
    "signature",
]
