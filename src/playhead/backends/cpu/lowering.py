"""The cpu backend's table: for each op, the native launch that runs it."""

from collections.abc import Callable
from dataclasses import asdict
from typing import NamedTuple

import numpy as np

from playhead.backends.contract import bind_exchange
from playhead.backends.cpu import _native
from playhead.backends.cpu.operands import Operands
from playhead.backends.op_table import OpTable
from playhead.graph import ops
from playhead.graph.ops.drafting import ABSENT_LOGIT
from playhead.graph.ops.recurrent import Scan


class NativeLaunch(NamedTuple):
    """An op as `csrc/ops/` registers it, and what it takes besides its inputs and outputs."""

    name: str
    arguments: dict[str, object]


# Runs in Python between two native recordings. It takes the number of live rows.
Pause = Callable[[int], None]


def native(op: str, /, **arguments: object) -> NativeLaunch:
    return NativeLaunch(op, arguments)


def _linear(op: ops.Linear, on: Operands) -> NativeLaunch:
    return native("linear", modules=[*map(on.module, op.modules)])


def _gated_linear(op: ops.GatedLinear, on: Operands) -> NativeLaunch:
    gate, up = map(on.module, op.modules)
    return native("gated_linear", gate=gate, up=up, gelu=op.gelu, limit=op.limit)


def _grouped(op: ops.Grouped, on: Operands) -> NativeLaunch:
    modules = [*map(on.module, op.modules)]
    return native("grouped", modules=modules, first=op.first, clears=op.clears)


def _rms_norm(op: ops.RmsNorm, on: Operands) -> NativeLaunch:
    [gains] = op.modules
    return native("rms_norm", module=gains.name, weight=on.vector(gains.weight), eps=op.eps)


def _elementwise(op: ops.Elementwise, on: Operands) -> NativeLaunch:
    weights = [on.vector(module.weight) for module in op.modules]
    return native("elementwise", steps=op.steps, weights=weights)


def _route(op: ops.Route, on: Operands) -> NativeLaunch:
    vectors = [on.vector(module.weight) for module in op.modules]
    (bias, scales), table = op.bias_and_scales(vectors), vectors[0] if op.by_token else None
    return native("route", bias=bias, scales=scales, table=table, **asdict(op.routing))


def _embed(op: ops.Embed, on: Operands) -> NativeLaunch:
    alias, meant = op.alias or (0, 0)
    return native("embed", table=on.module(op.modules[0]), alias=alias, meant=meant)


def _angles(op: ops.Angles, on: Operands) -> NativeLaunch:
    frequencies = np.array(op.frequencies, np.float32)
    axes = list(op.axes)
    return native("angles", frequencies=frequencies, scale=op.scale, shift=op.shift, axes=axes)


def _rope(op: ops.Rope, on: Operands) -> NativeLaunch:
    return native("rope", head_dim=op.head_dim, interleaved=op.interleaved, at_end=op.at_end)


def cache_type(name: str) -> _native.Dtype:
    return _native.Dtype[name.removesuffix("_e4m3")]


def _attention(op: ops.Attention, on: Operands) -> NativeLaunch:
    return native(
        "attention",
        pages=on.blocks.bytes,
        table=on.layout.blocks.pages[op.layer].table,
        offset=on.layout.blocks.pages[op.layer].offset,
        dtype=cache_type(on.layout.cache_dtype),
        cache_scales=np.array(op.cache_scales, np.float32),
        may_round=op.layer in on.integer_layers,
        key_heads=op.key_heads,
        head_dim=op.head_dim,
        scale=op.scale,
        window=op.window,
        first_key=op.first_key,
        two_way=op.two_way,
        sinks=op.sinks and on.vector(op.sinks),
    )


def _layer_norm(op: ops.LayerNorm, on: Operands) -> NativeLaunch:
    [module] = op.modules
    bias = module.bias and on.vector(module.bias)
    return native("layer_norm", weight=on.vector(module.weight), bias=bias, eps=op.eps)


def _add_places(op: ops.AddPlaces, on: Operands) -> NativeLaunch:
    positions, types = (on.vector(module.weight) for module in op.modules)
    return native("add_places", positions=positions, types=types, shift=op.shift)


def _key_cache(cache: ops.KeyCache, on: Operands) -> list[object]:
    """Returns what C++ reads as a `KeyCache`."""
    place = on.layout.blocks.pages[cache.layer]
    dtype = cache_type(cache.dtype(on.layout.cache_dtype, on.layout.dtype))
    sizes = cache.width, cache.group, cache.first, cache.window
    return [*place, dtype, *sizes, cache.scale, cache.shard, cache.shards]


def _store_keys(op: ops.StoreKeys, on: Operands) -> NativeLaunch:
    return native("store_keys", pages=on.blocks.bytes, keys=_key_cache(op.cache, on))


def _pool(op: ops.Pool, on: Operands) -> NativeLaunch:
    return native(
        "pool",
        bias=on.vector(op.modules[0].weight),
        overlap=op.overlap,
        first=op.first,
        states=on.blocks.floats,
        pieces=on.layout.blocks.pieces[op.layer],
    )


def _select(op: ops.Select, on: Operands) -> NativeLaunch:
    keys = _key_cache(op.keys, on)
    return native("select", pages=on.blocks.bytes, keys=keys, as_first_draft=op.as_first_draft)


def _sparse_attention(op: ops.SparseAttention, on: Operands) -> NativeLaunch:
    return native(
        "sparse_attention",
        pages=on.blocks.bytes,
        keys=op.keys and _key_cache(op.keys, on),
        recent=op.recent and _key_cache(op.recent, on),
        sinks=on.vector(op.modules[0].weight) if op.modules else None,
        scale=op.scale,
        value_dim=op.value_dim,
        count=op.count,
        group=op.group,
        as_first_draft=op.as_first_draft,
    )


def _merge_attention(op: ops.MergeAttention, on: Operands) -> NativeLaunch:
    sinks = on.vector(op.modules[0].weight) if op.modules else None
    return native("merge_attention", ranks=op.ranks, value_dim=op.value_dim, sinks=sinks)


def _hidden(name: str, layer: str, on: Operands) -> NativeLaunch:
    return native(name, states=on.blocks.floats, pieces=on.layout.blocks.pieces[layer])


def _conv(op: ops.Conv, on: Operands) -> NativeLaunch:
    weights = np.concatenate([on.vector(module.weight) for module in op.modules])
    biases = [on.vector(module.bias) for module in op.modules if module.bias]
    return native(
        "conv",
        weights=np.ascontiguousarray(weights[:, 0].T),
        bias=np.concatenate(biases) if biases else None,
        silu=op.silu,
        lookahead=op.lookahead,
        piece_channels=op.piece_channels,
        states=on.blocks.floats,
        pieces=on.layout.blocks.pieces[op.layer],
    )


def _delta_rule(op: ops.DeltaRule, on: Operands) -> NativeLaunch:
    a_log, dt_bias = (on.vector(module.weight) for module in op.modules)
    return _scan("delta_rule", op, on, a_log=a_log, dt_bias=dt_bias, lower_bound=op.lower_bound)


def _mamba2(op: ops.Mamba2, on: Operands) -> NativeLaunch:
    a_log, dt_bias, skip = (on.vector(module.weight) for module in op.modules)
    least, most = op.step_limits
    return _scan(
        "mamba2", op, on, a_log=a_log, dt_bias=dt_bias, skip=skip, least_step=least, most_step=most
    )


def _scan(name: str, op: Scan, on: Operands, **own: object) -> NativeLaunch:
    return native(
        name,
        **own,
        starts=op.starts,
        heads=op.heads,
        key_heads=op.key_heads,
        key_dim=op.key_dim,
        value_dim=op.value_dim,
        lookahead=op.lookahead,
        cuts=op.cuts,
        entry_floats=op.entry_floats,
        logs_per_piece=op.logs_per_piece,
        states=on.blocks.floats,
        pieces=on.layout.blocks.pieces[op.layer],
    )


def _read_streams(op: ops.ReadStreams, on: Operands) -> NativeLaunch:
    projection, scales = op.modules
    return native(
        "read_streams",
        matrix=on.vector(projection.weight),
        bias=projection.bias and on.vector(projection.bias),
        scales=on.vector(scales.weight),
        **asdict(op.mixing),
    )


def _widen_logits(op: ops.WidenLogits, on: Operands) -> NativeLaunch:
    return native("widen_logits", columns=on.vector(op.modules[0].weight), absent=ABSENT_LOGIT)


def _choose_path(op: ops.ChoosePath, on: Operands) -> NativeLaunch:
    before, after = map(on.module, op.modules)
    return native("choose_path", predecessors=before, successors=after, candidates=op.candidates)


def _collective(op: ops.Collective, on: Operands) -> Pause:
    x, out, run = on.view(op.inputs[0]), on.view(op.outputs[0]), bind_exchange(op, on.exchange)
    return lambda rows: run(x[:rows], out[:rows])


OPS: OpTable[Operands, NativeLaunch | Pause] = OpTable(
    "cpu",
    {
        ops.Embed: _embed,
        ops.Linear: _linear,
        ops.RouterLinear: _linear,
        ops.GatedLinear: _gated_linear,
        ops.GeluLinear: lambda op, on: native("gelu_linear", modules=[on.module(op.modules[0])]),
        ops.Grouped: _grouped,
        ops.RmsNorm: _rms_norm,
        ops.Add: lambda op, on: native("add"),
        ops.Gated: lambda op, on: native("gated", gelu=op.gelu, limit=op.limit),
        ops.Elementwise: _elementwise,
        ops.Split: lambda op, on: native("split", heads=op.heads),
        ops.Join: lambda op, on: native("join"),
        ops.ReadStreams: _read_streams,
        ops.WriteStreams: lambda op, on: native("write_streams", streams=op.streams),
        ops.Route: _route,
        ops.Combine: lambda op, on: native("combine"),
        ops.Angles: _angles,
        ops.Rope: _rope,
        ops.Attention: _attention,
        ops.LatentAttention: _attention,
        ops.LayerNorm: _layer_norm,
        ops.StoreKeys: _store_keys,
        ops.Pool: _pool,
        ops.Select: _select,
        ops.SparseAttention: _sparse_attention,
        ops.KeepSelection: lambda op, on: _hidden("keep_selection", op.layer, on),
        ops.SaveHidden: lambda op, on: _hidden("save_hidden", op.layer, on),
        ops.PreviousHidden: lambda op, on: _hidden("previous_hidden", op.layer, on),
        ops.FillPages: lambda op, on: _attention(op.reader, on)._replace(name="fill_pages"),
        ops.Shift: lambda op, on: native("shift", by=op.by),
        ops.WidenLogits: _widen_logits,
        ops.ChoosePath: _choose_path,
        ops.Conv: _conv,
        ops.DeltaRule: _delta_rule,
        ops.Mamba2: _mamba2,
        ops.InputEmbeddings: lambda op, on: native("input_embeddings"),
        ops.TakeRows: lambda op, on: native("take_rows"),
        ops.AddPlaces: _add_places,
        ops.PoolRows: lambda op, on: native("pool_rows", mode=op.mode),
        ops.Emit: lambda op, on: native("emit"),
        ops.Collective: _collective,
        ops.AllToAll: _collective,
        ops.MergeAttention: _merge_attention,
        ops.MergeSelections: lambda op, on: native("merge_selections"),
        ops.Sample: lambda op, on: native("sample"),
    },
)
