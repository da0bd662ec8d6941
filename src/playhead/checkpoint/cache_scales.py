"""Reads the scales that a checkpoint has for keys and values in an FP8 KV cache."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from playhead.checkpoint.tensors import FLOAT_DTYPES, Floats, StoredTensor
from playhead.errors import ModelError
from playhead.graph.ops import (
    Attention,
    Graph,
    KeyCache,
    LatentAttention,
    Op,
    SparseAttention,
    StoreKeys,
)

# After a layer's name: compressed-tensors' spelling, Model Optimizer's two, vLLM's, and an old one.
_SPELLINGS = ("{0}_scale", "{0}_proj.{0}_scale", "qkv_proj.{0}_scale", "attn.{0}_scale", "kv_scale")
_RANGE = 2.0**-64, 2.0**64


def with_cache_scales(graph: Graph, source: str, tensors: Mapping[str, StoredTensor]) -> Graph:
    """Gives each attention its layer's scales. Where only one kind is stored, it serves both."""

    heads = max((op.heads for op in graph.body if isinstance(op, SparseAttention)), default=1)

    def scaled_latents(cache: KeyCache | None) -> KeyCache | None:
        """Keys that share a softmax share a scale, so a window's and pooled ones take none."""
        if not cache or cache.is_index or cache.window or cache.group > 1:
            return cache
        found = (_read(source, tensors, cache.layer, heads, kind) for kind in "kv")
        return replace(cache, scale=next((float(own.max()) for own in found if own is not None), 1))

    def scaled(op: Op) -> Op:
        if isinstance(op, StoreKeys):
            return replace(op, cache=scaled_latents(op.cache) or op.cache)
        if isinstance(op, SparseAttention):
            return replace(op, keys=scaled_latents(op.keys), recent=scaled_latents(op.recent))
        if not isinstance(op, Attention):
            return op
        count = op.heads if isinstance(op, LatentAttention) else op.key_heads
        stored = (_read(source, tensors, op.layer, count, kind) for kind in "kv")
        found = [own for own in stored if own is not None]
        if not found:
            return op
        if isinstance(op, LatentAttention):  # Its latent is key and value, for all heads.
            return replace(op, cache_scales=(float(found[0].max()),))
        by_head = [np.broadcast_to(own, op.key_heads) for own in (found[0], found[-1])]
        return replace(op, cache_scales=tuple(np.concatenate(by_head).tolist()))

    return replace(graph, body=tuple(map(scaled, graph.body)))


def _read(
    source: str, tensors: Mapping[str, StoredTensor], layer: str, heads: int, kind: str
) -> Floats | None:
    names = (f"{layer}.{spelling.format(kind)}" for spelling in _SPELLINGS)
    if not (name := next(filter(tensors.__contains__, names), None)):
        return None
    stored = tensors[name]
    if stored.dtype in FLOAT_DTYPES and np.prod(stored.shape) in (1, heads):
        scales = stored.copy().floats().reshape(-1)
        if ((scales >= _RANGE[0]) & (scales <= _RANGE[1])).all():
            return scales
    raise ModelError(
        f"{source}: tensor {name!r} must hold one positive scale, or one for each of {heads} "
        "heads; without --kv-cache-dtype fp8_e4m3 it is not read"
    )
