"""The launches of the ops that merge a context-parallel group's results."""

from collections.abc import Iterator

import torch
from torch import Tensor

from playhead.backends.triton.kernels import context_parallel
from playhead.backends.triton.launches import Frame, Launch, launch
from playhead.backends.triton.tiles import power_of_two
from playhead.graph import ops


def attention_launches(
    op: ops.MergeAttention, sinks: list[Tensor], frame: Frame
) -> Iterator[Launch]:
    parts, out = frame.views(op)
    yield launch(
        context_parallel.merge_attention,
        (frame.rows, op.heads),
        parts=parts,
        sinks=sinks[0] if sinks else None,
        out=out,
        RANKS=op.ranks,
        HEADS=op.heads,
        DIM=op.value_dim,
    )


def selection_launches(op: ops.MergeSelections, frame: Frame) -> Iterator[Launch]:
    lists, out = (each.view(torch.int32) for each in frame.views(op))
    block_ranks, block = power_of_two(op.ranks), power_of_two(op.count, 2)
    # Registers hold every candidate. ptxas would spill to save a few of them.
    warps = 16 if block_ranks * block > 8192 else 8
    registers = {name: min(most, 2048 // warps) for name, most in frame.all_registers.items()}
    yield launch(
        context_parallel.merge_selections,
        (frame.rows,),
        frame.buffers,
        lists=lists,
        out=out,
        LIST_STRIDE=lists.stride(0) // op.ranks,
        OUT_STRIDE=out.stride(0),
        RANKS=op.ranks,
        COUNT=op.count,
        BLOCK_RANKS=block_ranks,
        BLOCK=block,
        num_warps=warps,
        **registers,
    )
