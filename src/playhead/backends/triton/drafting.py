"""The launches of the trained drafters' ops. That of `FillPages` is with attention's."""

from collections.abc import Iterator

import torch
from torch import Tensor

from playhead.backends.device.weights import Matrix
from playhead.backends.triton.kernels import drafting
from playhead.backends.triton.launches import Frame, Launch, by_rows, launch
from playhead.backends.triton.sampling_sizes import BLOCK, candidate_parts
from playhead.backends.triton.tiles import power_of_two
from playhead.graph import ops
from playhead.step import LONGEST_BLOCK, ceil_div


def shift_launches(op: ops.Shift, frame: Frame) -> Iterator[Launch]:
    x, out = frame.views(op)
    yield by_rows(drafting.shift, out, frame, x=x, BY=op.by)


def widen_launches(op: ops.WidenLogits, columns: Tensor, frame: Frame) -> Iterator[Launch]:
    x, out = frame.views(op)
    yield by_rows(drafting.widen_logits, out, frame, x=x, columns=columns, STRIDE=x.stride(0))


def path_launches(
    op: ops.ChoosePath, predecessors: Matrix, successors: Matrix, frame: Frame
) -> Iterator[Launch]:
    """Lists each block's candidates, then each row's, and then walks each span."""
    logits, hidden = frame.views(op)
    sizes = candidate_parts(len(logits), op.vocab, op.candidates)
    block_logits, block_ids, row_logits, row_ids = frame.floats[: sum(sizes)].split(sizes)
    blocks = ceil_div(op.vocab, BLOCK)
    yield launch(
        drafting.list_candidates,
        (frame.rows, blocks),
        frame.buffers,
        logits=logits,
        ids=None,
        best_logits=block_logits,
        best_ids=block_ids.view(torch.int32),
        STRIDE=logits.stride(0),
        SIZE=op.vocab,
        CANDIDATES=op.candidates,
        BLOCK=BLOCK,
    )
    best = {"best_logits": row_logits, "best_ids": row_ids.view(torch.int32)}
    listed = blocks * op.candidates
    yield launch(
        drafting.list_candidates,
        (frame.rows, 1),
        frame.buffers,
        best,
        logits=block_logits,
        ids=block_ids.view(torch.int32),
        STRIDE=listed,
        SIZE=listed,
        CANDIDATES=op.candidates,
        BLOCK=power_of_two(listed),
    )
    yield launch(
        drafting.walk_path,
        (frame.rows,),
        frame.buffers,
        best,
        hidden=hidden,
        predecessors=predecessors.data,
        successors=successors.data,
        context=frame.capacity.context,
        VOCAB=op.vocab,
        RANK=hidden.shape[1],
        CANDIDATES=op.candidates,
        BLOCK_RANK=power_of_two(hidden.shape[1]),
        BLOCK_CANDIDATES=power_of_two(op.candidates),
        BLOCK_ROWS=power_of_two(LONGEST_BLOCK),
    )
