"""The sampler's launches. Only their grids depend on the bucket, so the batch changes no draw."""

from collections.abc import Iterator

import torch

from playhead.backends.triton.kernels import sample
from playhead.backends.triton.launches import Frame, Launch, launch
from playhead.backends.triton.sampling_sizes import BLOCK, GROUP, scratch_parts
from playhead.backends.triton.tiles import power_of_two
from playhead.graph import ops
from playhead.step import ceil_div


def sample_launches(op: ops.Sample, frame: Frame) -> Iterator[Launch]:
    logits = frame.memory.view(op.inputs[0])
    rows, width = logits.shape
    blocks = ceil_div(width, BLOCK)
    sizes = scratch_parts(rows, width)
    parts = frame.floats[: sum(sizes.values())].split([*sizes.values()])
    scratch = dict(zip(sizes, parts, strict=True))
    for name in ("adjusted", "listed"):
        scratch[name] = scratch[name].view(torch.int32)
    arguments = {
        **frame.buffers,
        **scratch,
        "logits": logits,
        "seen": frame.seen,
        "context": frame.capacity.context,
        "WIDTH": width,
        "MASK_WORDS": frame.capacity.mask_words,
        "PADDED_BLOCKS": power_of_two(blocks),
        "PADDED_GROUPS": power_of_two(ceil_div(width, GROUP)),
    }
    yield launch(sample.count_tokens, (frame.rows,), arguments)
    yield launch(sample.score_block, (frame.rows, blocks), arguments)
    yield launch(sample.find_cut, (frame.rows,), arguments, num_warps=16)
    yield launch(sample.race_block, (frame.rows, blocks), arguments)
    yield launch(sample.draw, (frame.rows,), arguments, num_warps=16)
