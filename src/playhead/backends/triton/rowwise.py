"""The launches of the ops that are one simple kernel over rows."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from playhead.backends.device.weights import Matrix
from playhead.backends.triton.kernels import elementwise, embed, rowwise
from playhead.backends.triton.launches import Frame, Launch, by_rows, launch
from playhead.backends.triton.tiles import power_of_two
from playhead.graph import ops
from playhead.step import ceil_div


def embed_launches(op: ops.Embed, table: Matrix, frame: Frame) -> Iterator[Launch]:
    out, block = frame.memory.view(op.outputs[0]), 256
    alias, meant = op.alias or (0, 0)
    yield launch(
        embed.embed,
        (frame.rows, ceil_div(table.inputs, block)),
        frame.buffers,
        frame.adapters(op),
        vars(table),
        context=frame.capacity.context,
        out=out,
        ALIAS=alias,
        MEANT=meant,
        KIND=table.kind,
        VOCAB=table.outputs,
        WIDTH=table.inputs,
        GROUP=table.group,
        DEPTH=table.depth,
        GROUPS=table.groups,
        HAS_ZEROS=table.has_zeros,
        BLOCK=block,
    )


def norm_launches(op: ops.RmsNorm, gains: Tensor, frame: Frame) -> Iterator[Launch]:
    x, *skipped = map(frame.memory.view, op.inputs)
    out, *total = map(frame.memory.view, op.outputs)
    width, block = x.shape[1], power_of_two(len(gains))
    yield launch(
        rowwise.rms_norm,
        (frame.rows, width // len(gains)),
        frame.adapters(op),
        x=x,
        skipped=skipped[0] if skipped else None,
        total=total[0] if total else None,
        out=out,
        gains=gains,
        X_STRIDE=x.stride(0),
        SKIPPED_STRIDE=skipped[0].stride(0) if skipped else 0,
        WIDTH=width,
        SIZE=len(gains),
        EPS=op.eps,
        BLOCK=block,
        num_warps=min(16, max(1, block // 512)),
    )


def gated_launches(op: ops.Gated, frame: Frame) -> Iterator[Launch]:
    gate, up, out = frame.views(op)
    strides = {"GATE_STRIDE": gate.stride(0), "UP_STRIDE": up.stride(0)}
    form = {"GELU": op.gelu, "LIMIT": op.limit if math.isfinite(op.limit) else None}
    yield by_rows(rowwise.gated, out, frame, gate=gate, up=up, **form, **strides)


def add_launches(op: ops.Add, frame: Frame) -> Iterator[Launch]:
    a, b, out = frame.views(op)
    yield copy_launch(a, out, frame, added=b, ADDED_STRIDE=b.stride(0))


def elementwise_launches(
    op: ops.Elementwise, weights: list[Tensor], frame: Frame
) -> Iterator[Launch]:
    *inputs, out = frame.views(op)
    sources, first_source = (*inputs, *weights), {"input": 0, "weight": len(inputs)}
    steps = [
        ("load", first_source[step.kind] + step.a, *step[2:]) if step.kind in first_source else step
        for step in op.steps
    ]
    fields = dict(zip(("KINDS", "A", "B", "LOW", "HIGH"), zip(*steps, strict=True), strict=True))
    yield by_rows(
        elementwise.elementwise,
        out,
        frame,
        sources=sources,
        STRIDES=tuple(x.stride(0) if x.ndim == 2 else 0 for x in sources),
        REPEATS=tuple(op.width // x.shape[-1] for x in sources),
        **fields,
    )


def split_launches(op: ops.Split, frame: Frame) -> Iterator[Launch]:
    x, *parts = frame.views(op)
    start = 0
    for part, size in zip(parts, op.sizes, strict=True):
        yield copy_launch(x[:, start:], part, frame, SIZE=size, APART=sum(op.sizes))
        start += size


def join_launches(op: ops.Join, frame: Frame) -> Iterator[Launch]:
    *parts, out = frame.views(op)
    for part, columns in zip(parts, out.split([x.shape[1] for x in parts], 1), strict=True):
        yield copy_launch(part, columns, frame)


def copy_launch(source: Tensor, target: Tensor, frame: Frame, **named: object) -> Launch:
    plain = {"added": None, "ADDED_STRIDE": 0, "SIZE": target.shape[1], "APART": 0}
    strides = {"X_STRIDE": source.stride(0), "OUT_STRIDE": target.stride(0)}
    return by_rows(rowwise.gather_columns, target, frame, x=source, **plain | strides | named)


def input_embeddings_launches(op: ops.InputEmbeddings, frame: Frame) -> Iterator[Launch]:
    x, out = frame.views(op)
    yield by_rows(rowwise.input_embeddings, out, frame, x=x)


def take_rows_launches(op: ops.TakeRows, frame: Frame) -> Iterator[Launch]:
    x, out = frame.views(op)
    yield by_rows(rowwise.take_rows, out, frame, x=x, STRIDE=x.stride(0))


def previous_hidden_launches(op: ops.PreviousHidden, frame: Frame) -> Iterator[Launch]:
    *x, out = frame.views(op)
    given = x[0] if x else None
    yield by_rows(rowwise.previous_hidden, out, frame, x=given, **ring_arguments(op.layer, frame))


def ring_launches(op: ops.SaveHidden | ops.Pool, frame: Frame) -> Iterator[Launch]:
    """Saves an op's inputs, which are one or two of the same width."""
    x, *beside = map(frame.memory.view, op.inputs)
    yield launch(
        rowwise.save_in_ring,
        (frame.rows, ceil_div(x.shape[1], 1024)),
        frame.buffers,
        ring_arguments(op.layer, frame),
        x=x,
        beside=beside[0] if beside else None,
        STRIDE=x.stride(0),
        BESIDE_STRIDE=beside[0].stride(0) if beside else 0,
        WIDTH=x.shape[1],
        BLOCK=1024,
    )


def keep_selection_launches(op: ops.KeepSelection, frame: Frame) -> Iterator[Launch]:
    x, out = (rows.view(torch.int32) for rows in frame.views(op))
    ring = ring_arguments(op.layer, frame) | {"states": frame.memory.states.view(torch.int32)}
    count = op.state.floats
    shape = {"STRIDE": x.stride(0), "WIDTH": count, "BLOCK": 1024}
    grid = frame.rows, ceil_div(count, 1024)
    yield launch(rowwise.keep_selection, grid, frame.buffers, ring, shape, x=x, out=out)


def ring_arguments(layer: str, frame: Frame) -> dict[str, object]:
    """Returns the arguments by which a kernel finds each seat's ring of positions."""
    states, pieces = frame.memory.states, frame.memory.pieces(layer)
    return {
        "states": states,
        "pieces": pieces,
        "COLUMNS": frame.capacity.state_blocks,
        "FLOATS": states.shape[1],
        "POSITIONS": len(pieces),
    }


def collective_launches(
    op: ops.Collective, run: Callable[[Tensor, Tensor], None], frame: Frame
) -> Iterator[Launch]:
    """Yields the call to NCCL, which a device graph records like any kernel."""
    x, out = (frame.memory.view(value)[: frame.rows] for value in (*op.inputs, *op.outputs))
    yield partial(run, x, out)
