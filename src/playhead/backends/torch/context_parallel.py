"""The PyTorch forms of the ops that merge a context-parallel group's results."""

import torch
from torch import Tensor

from playhead.backends.torch.frame import Frame
from playhead.backends.torch.sparse import indices_in
from playhead.graph.ops import NO_MERIT, MergeAttention, MergeSelections


def merge_attention(op: MergeAttention, x: Tensor, sinks: Tensor | None) -> Tensor:
    parts, dim = x.float().unflatten(1, (op.ranks, op.heads, -1)), op.value_dim
    top = parts[..., dim].amax(1, keepdim=True).clamp(min=torch.finfo(torch.float32).min)
    if sinks is not None:
        top = top.maximum(sinks)
    shares = (parts[..., dim] - top + parts[..., dim + 1]).exp()
    total = shares.sum(1, keepdim=True) + (0 if sinks is None else (sinks - top).exp())
    shares = shares / total.where(total != 0, 1)
    return torch.sum(parts[..., :dim] * shares[..., None], 1).flatten(1).to(x.dtype)


def merge_selections(op: MergeSelections, frame: Frame) -> None:
    [x], out = frame.inputs(op), indices_in(frame.outputs(op)[0])
    lists = x.view(torch.int32).unflatten(1, (op.ranks, -1))[..., : 2 * op.count].long()
    indices, merits = (each.flatten(1) for each in lists.chunk(2, 2))
    best = (merits * 2**31 - indices).topk(op.count).indices
    is_full = (merits != NO_MERIT).sum(1, keepdim=True) >= op.count
    everything = torch.arange(op.count, device=x.device)
    out[:] = indices.gather(1, best).sort(1).values.where(is_full, everything)
