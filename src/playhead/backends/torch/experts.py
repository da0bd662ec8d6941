"""Routing and `Grouped`, in shapes that do not depend on which experts are chosen."""

import torch
from torch import Tensor
from torch.nn.functional import linear, softplus

from playhead.backends.device.weights import Matrix
from playhead.graph.ops import ID_BASE, Routing


def route(
    logits: Tensor,
    bias: Tensor | None,
    scales: Tensor | None,
    how: Routing,
    uses: int,
    ids: Tensor | None = None,
) -> list[Tensor]:
    """Chooses each row's experts, unless `ids` has them."""
    if how.softplus:
        scores = softplus(logits.float()).sqrt()
    else:
        scores = logits.float().sigmoid() if how.sigmoid else logits.float().softmax(-1)
    merits = scores if bias is None else scores + bias
    if how.kept_groups < how.groups:
        groups = merits.unflatten(1, (how.groups, -1))
        totals = groups.topk(min(1 + how.sigmoid, groups.shape[2])).values.sum(-1)
        barred = torch.full_like(totals, -torch.inf).scatter(1, totals.topk(how.kept_groups)[1], 0)
        merits = (groups + barred[..., None]).flatten(1)
    ids = merits.topk(uses).indices if ids is None else ids
    weights = scores.gather(1, ids)
    if how.normalises:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    if scales is not None:
        weights = weights * scales[ids]
    digits = torch.cat([ids % ID_BASE, ids // ID_BASE], 1)
    return [(weights * how.scale).to(logits.dtype), digits.to(logits.dtype)]


def combine(x: Tensor, weights: Tensor) -> Tensor:
    return (x.unflatten(1, (weights.shape[1], -1)) * weights[..., None].float()).sum(1).to(x.dtype)


def read_ids(digits: Tensor) -> Tensor:
    low, high = digits.long().chunk(2, 1)
    return low + ID_BASE * high


def by_head(x: Tensor, stack: Matrix) -> Tensor:
    """Projects each head of `x`, which is [row, head, input], by its own matrix."""
    return (x.transpose(0, 1) @ stack.data.mT).transpose(0, 1)


def by_expert(x: Tensor, ids: Tensor, stack: Matrix) -> Tensor:
    """Projects `x`, which is [row, use, input], in tiles that each have one expert."""
    count, items, experts = len(stack.data), x.flatten(0, 1), ids.flatten()
    size = max(1, len(items) // count)
    tiles = min(len(items), len(items) // size + count)

    order = experts.argsort(stable=True)
    totals = experts.new_zeros(count).index_add_(0, experts, torch.ones_like(experts))
    padding = -totals % size
    places = torch.empty_like(order)
    before = (padding.cumsum(0) - padding)[experts[order]]
    places[order] = torch.arange(len(items), device=x.device) + before

    tiled, of_tile = items.new_zeros(tiles * size, items.shape[1]), experts.new_zeros(tiles)
    tiled[places], of_tile[places // size] = items, experts
    results = [
        linear(some, stack.member(expert).floats().to(x.dtype))
        for some, expert in zip(tiled.split(size), of_tile.split(1), strict=True)
    ]
    return torch.cat(results)[places].unflatten(0, ids.shape)
