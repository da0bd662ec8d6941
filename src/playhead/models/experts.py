"""A mixture of experts."""

import math

from playhead.checkpoint.config import Config
from playhead.graph.ops import Routing, Value
from playhead.graph.recorder import Recorder

COUNT_FIELDS = ("num_experts", "num_local_experts")  # As Qwen writes it, and Transformers 5.

_MOST_EXPERTS = 2048


def routed(
    g: Recorder,
    x: Value,
    name: str,
    config: Config,
    count: int,
    routing: Routing,
    limit: float = math.inf,
) -> Value:
    """Records the router and `count` gated MLPs, and returns the weighted sum of the chosen."""
    weights, ids = route(g, x, name, config, count, routing)
    inner = config.integer("moe_intermediate_size")
    return g.combine(run_experts(g, x, ids, name, count, inner, limit=limit), weights)


def route(
    g: Recorder, x: Value, name: str, config: Config, count: int, routing: Routing
) -> tuple[Value, Value]:
    """Records the router, and returns the weights and the ids of the experts that it chooses."""
    chosen = config.integer("num_experts_per_tok")
    if count % routing.groups:
        config.refuse("n_group", "must divide the number of experts")
    if routing.kept_groups > routing.groups:
        config.refuse("topk_group", "must not exceed n_group")
    if chosen > count // routing.groups * routing.kept_groups:
        config.refuse("num_experts_per_tok", "is more than there are to choose from")
    return g.route(x, f"{name}.gate", count, chosen, routing)


def run_experts(
    g: Recorder,
    x: Value,
    ids: Value,
    name: str,
    count: int,
    inner: int,
    gelu: bool = False,
    limit: float = math.inf,
) -> Value:
    """Records `count` gated MLPs, and returns the chosen ones' results side by side."""

    def project(inputs: Value, kind: str, shape: tuple[int, int]) -> Value:
        return g.experts(inputs, ids, [f"{name}.experts.{i}.{kind}" for i in range(count)], shape)

    gate, up = (project(x, kind, (inner, x.width)) for kind in ("gate_proj", "up_proj"))
    return project(g.gated(gate, up, gelu, limit), "down_proj", (x.width, inner))


def is_sparse_layer(config: Config, i: int) -> bool:
    """Whether a layer has experts in place of its MLP, by the fields of Qwen's configs."""
    is_on_step = (i + 1) % config.integer("decoder_sparse_step", 1) == 0
    is_dense = i in config.numbers("mlp_only_layers", allow_zero=True)
    return count_experts(config, *COUNT_FIELDS) > 0 and is_on_step and not is_dense


def count_experts(config: Config, *spellings: str) -> int:
    field = next(filter(config.has, spellings), spellings[0])
    if (count := config.integer(field, least=0)) > _MOST_EXPERTS:
        config.refuse(field, f"must be at most {_MOST_EXPERTS}")
    return count
