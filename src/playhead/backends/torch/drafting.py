"""The PyTorch forms of the trained drafters' ops."""

from collections.abc import Mapping

import torch
from torch import Tensor

from playhead.backends.device.weights import Matrix
from playhead.backends.torch.kernels import embed, sequences
from playhead.backends.torch.sampling import noise
from playhead.checkpoint.tensors import Array
from playhead.graph.ops.drafting import ABSENT_LOGIT
from playhead.step_buffers import StepBuffers


def shift(step: StepBuffers, x: Tensor, by: int) -> Tensor:
    out = torch.zeros_like(x)
    for first, end, _, _ in sequences(step):
        if (count := end - first - abs(by)) > 0:
            out[first + max(by, 0) :][:count] = x[first + max(-by, 0) :][:count]
    return out


def widen_logits(x: Tensor, columns: Tensor) -> Tensor:
    return torch.where(columns >= 0, x[:, columns.long().clamp(min=0)], ABSENT_LOGIT)


def choose_path(
    candidates: int,
    codebooks: tuple[Matrix, Matrix],
    step: StepBuffers,
    lists: Mapping[str, Array],
    on_device: Mapping[str, Tensor],
    inputs: list[Tensor],
) -> None:
    """Each row reads the token before it from the history, where the last row has drawn it."""
    (predecessors, successors), (logits, hidden) = codebooks, inputs
    names = ("row_seats", "row_positions", "row_vocabs")
    listed = zip(*(lists[name][: step.counts[2]].tolist() for name in names), strict=True)
    for row, (seat, position, vocab) in enumerate(listed):
        history, own = on_device["history"][seat], logits[row, : min(vocab, successors.outputs)]
        ids = own.argsort(descending=True, stable=True)[:candidates]
        before = embed(history[position, None].clamp(max=predecessors.outputs - 1), predecessors)
        raced = scores = own[ids] + (before * hidden[row] * embed(ids, successors)).sum(1)
        if temperature := float(step.temperature[seat]):
            raced = scores - temperature * noise(lists["row_keys"][row], ids).log()
        chosen = raced.argmax()[None]
        on_device["sampled_ids"][row] = history[position + 1] = ids[chosen][0]
        on_device["sampled_logprobs"][row] = scores.log_softmax(0)[chosen][0]
