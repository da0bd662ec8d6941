"""The triton backend's table: for each op, the function that gives its launches for a bucket."""

from functools import partial

from playhead.backends.contract import bind_exchange
from playhead.backends.device.loading import Loading
from playhead.backends.op_table import OpTable
from playhead.backends.torch.recurrent import conv_weights
from playhead.backends.triton import (
    attention,
    context_parallel,
    drafting,
    experts,
    pooling,
    recurrent,
    rowwise,
    sampling,
    sparse,
    streams,
)
from playhead.backends.triton.launches import Lowered
from playhead.backends.triton.linear import Projection
from playhead.graph import ops


def _embed(op: ops.Embed, on: Loading) -> Lowered:
    return partial(rowwise.embed_launches, op, on.weights.matrix(op.modules[0].weight))


def _linear(op: ops.Linear, on: Loading) -> Lowered:
    return Projection(op, on.weights, on.dtype).launches


def _route(op: ops.Route, on: Loading) -> Lowered:
    return partial(experts.route_launches, op, on.vectors(op))


def _rope(op: ops.FusedRope, on: Loading) -> Lowered:
    return partial(attention.rope_launches, op, on.constant(op.frequencies), on.indices(op.axes))


def _attention(op: ops.Attention, on: Loading) -> Lowered:
    return partial(attention.attention_launches, op, attention.Constants.of(op, on))


def _grouped(op: ops.Grouped, on: Loading) -> Lowered:
    return partial(experts.grouped_launches, op, on.stack(op), on.weights.biases(op.modules))


def _expanded_attention(op: ops.ExpandedAttention, on: Loading) -> Lowered:
    keys, values = on.weights.grouped(op.keys), on.weights.grouped(op.values)
    return partial(attention.expanded_launches, op, keys, values, on.cache_scales(op.absorbed))


def _layer_norm(op: ops.LayerNorm, on: Loading) -> Lowered:
    [gains], bias = on.vectors(op), op.modules[0].bias
    assert bias
    return partial(sparse.layer_norm_launches, op, gains, on.weights.vector(bias))


def _conv(op: ops.Conv, on: Loading) -> Lowered:
    weights, bias = conv_weights(op, on.weights.vector)
    return partial(recurrent.conv_launches, op, weights[:, 0].T.contiguous(), bias)


def _delta_rule(op: ops.DeltaRule, on: Loading) -> Lowered:
    return partial(recurrent.delta_rule_launches, op, on.vectors(op))


def _choose_path(op: ops.ChoosePath, on: Loading) -> Lowered:
    predecessors, successors = (on.weights.matrix(module.weight) for module in op.modules)
    return partial(drafting.path_launches, op, predecessors, successors)


def _collective(op: ops.Collective, on: Loading) -> Lowered:
    return partial(rowwise.collective_launches, op, bind_exchange(op, on.exchange))


def _merge_attention(op: ops.MergeAttention, on: Loading) -> Lowered:
    return partial(context_parallel.attention_launches, op, on.vectors(op))


OPS: OpTable[Loading, Lowered] = OpTable(
    "triton",
    {
        ops.Embed: _embed,
        ops.Linear: _linear,
        ops.RouterLinear: _linear,
        ops.Grouped: _grouped,
        ops.RmsNorm: lambda op, on: partial(rowwise.norm_launches, op, on.vectors(op)[0]),
        ops.Add: lambda op, on: partial(rowwise.add_launches, op),
        ops.Gated: lambda op, on: partial(rowwise.gated_launches, op),
        ops.Elementwise: lambda op, on: partial(rowwise.elementwise_launches, op, on.vectors(op)),
        ops.Split: lambda op, on: partial(rowwise.split_launches, op),
        ops.Join: lambda op, on: partial(rowwise.join_launches, op),
        ops.ReadStreams: streams.lower_read,
        ops.WriteStreams: lambda op, on: partial(streams.write_launches, op),
        ops.Route: _route,
        ops.Combine: lambda op, on: partial(experts.combine_launches, op),
        ops.FusedRope: _rope,
        ops.Attention: _attention,
        ops.LatentAttention: _attention,
        ops.RotaryAttention: _attention,
        ops.ExpandedAttention: _expanded_attention,
        ops.LayerNorm: _layer_norm,
        ops.StoreKeys: lambda op, on: partial(sparse.store_launches, op),
        ops.Pool: lambda op, on: partial(sparse.pool_launches, op, on.vectors(op)[0]),
        ops.Select: lambda op, on: partial(sparse.select_launches, op),
        ops.SparseAttention: lambda op, on: partial(sparse.attention_launches, op, on.vectors(op)),
        ops.Conv: _conv,
        ops.DeltaRule: _delta_rule,
        ops.Mamba2: lambda op, on: partial(recurrent.mamba2_launches, op, on.vectors(op)),
        ops.KeepSelection: lambda op, on: partial(rowwise.keep_selection_launches, op),
        ops.SaveHidden: lambda op, on: partial(rowwise.ring_launches, op),
        ops.PreviousHidden: lambda op, on: partial(rowwise.previous_hidden_launches, op),
        ops.FillPages: lambda op, on: partial(attention.store_launches, op),
        ops.Shift: lambda op, on: partial(drafting.shift_launches, op),
        ops.WidenLogits: lambda op, on: partial(drafting.widen_launches, op, on.vectors(op)[0]),
        ops.ChoosePath: _choose_path,
        ops.InputEmbeddings: lambda op, on: partial(rowwise.input_embeddings_launches, op),
        ops.TakeRows: lambda op, on: partial(rowwise.take_rows_launches, op),
        ops.AddPlaces: lambda op, on: partial(pooling.places_launches, op, on.vectors(op)),
        ops.PoolRows: lambda op, on: partial(pooling.pool_launches, op),
        ops.Emit: lambda op, on: partial(pooling.emit_launches, op),
        ops.Collective: _collective,
        ops.AllToAll: _collective,
        ops.MergeAttention: _merge_attention,
        ops.MergeSelections: lambda op, on: partial(context_parallel.selection_launches, op),
        ops.Sample: lambda op, on: partial(sampling.sample_launches, op),
    },
)
