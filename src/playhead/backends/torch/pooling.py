"""The ops of embedding and reranking models in PyTorch."""

from collections.abc import Mapping

import torch
from torch import Tensor

from playhead.backends.torch.frame import Frame
from playhead.graph import ops
from playhead.step_buffers import StepBuffers


def with_places(
    op: ops.AddPlaces, tables: list[Tensor], buffers: Mapping[str, Tensor], x: Tensor
) -> Tensor:
    by_position, by_type = tables
    positions = buffers["token_positions"][: len(x)]
    second = buffers["second_text"][buffers["token_seats"][: len(x)]]
    types = ((second > 0) & (positions >= second) & (len(by_type) > 1)).long()
    return x + by_type[types] + by_position[positions + op.shift]


def pooled(op: ops.PoolRows, step: StepBuffers, x: Tensor) -> Tensor:
    """Returns a float32 row for each of the step's rows."""
    rows = x.new_empty(int(step.counts[2]), x.shape[1], dtype=torch.float32)
    for row, token in enumerate(step.row_tokens[: len(rows)].tolist()):
        last = int(step.token_positions[token])
        first = min(int(step.pool_from[step.token_seats[token]]), last)
        text = x[token - last + first : token + 1].float()
        if op.mode == "first":
            rows[row] = text[0]
        elif op.mode == "max":
            rows[row] = text.amax(0)
        elif op.mode == "weighted_mean":
            weights = torch.arange(first + 1, last + 2, device=x.device)[:, None]
            rows[row] = (text * weights).sum(0) / weights.sum()
        else:
            rows[row] = text.sum(0) / len(text) ** (0.5 if op.mode == "sqrt_mean" else 1)
    return rows


def add_places(op: ops.AddPlaces, tables: list[Tensor], frame: Frame) -> None:
    frame.outputs(op)[0][:] = with_places(op, tables, frame.tensors, frame.inputs(op)[0])


def pool_rows(op: ops.PoolRows, frame: Frame) -> None:
    tokens, [out] = frame.memory.view(op.inputs[0]), frame.outputs(op)
    out[: frame.live_rows] = pooled(op, frame.step, tokens)


def emit(op: ops.Emit, frame: Frame) -> None:
    frame.tensors["vectors"][: frame.rows] = frame.inputs(op)[0]
