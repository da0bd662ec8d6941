"""The Triton sampler against the `torch` backend's, on logits of every shape."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from playhead.backends.device.lists import StepLists
from playhead.backends.torch.sampling import sample
from playhead.backends.triton.sampling import sample_launches
from playhead.backends.triton.sampling_sizes import sampling_floats, scratch_parts
from playhead.step import Capacity, ceil_div
from playhead.step_buffers import Draws, StepBuffers
from tests.support.hardware import DEVICE, ON_GPU

pytestmark = pytest.mark.on_device

WIDTH = 152064 if ON_GPU else 9008
VOCAB = WIDTH - 70  # The rest is for adapters that add tokens.
SEEDS = 32 if ON_GPU else 1

SETTINGS = [
    {"temperature": 0, "top_count": 5},
    {"temperature": 0.7},
    {"min_p": 0.05},
    {"top_k": 1},
    {"top_k": 70, "top_p": 0.8},
    {"top_k": 3000, "row_masks": 1},
    {"top_p": 0.9, "repetition_penalty": 1.5},
    {"top_p": 0},
    {"temperature": 0, "top_count": 3, "processed": 1, "row_masks": 1, "listed_count": 3},
    {"temperature": 0.7, "top_k": 2, "top_count": 4, "processed": 1, "listed_count": 2},
    {"prompt_length": 6, "prompt_top_count": 2, "listed_count": 3, "processed": 1},
]


def logits_of(shape, generator):
    noise = torch.randn(WIDTH, generator=generator)
    match shape:
        case "peaked":
            return 4 * noise
        case "flat":
            return noise / 4
        case "clustered":  # As in a real vocabulary, whose common tokens come first.
            return noise - 2 * torch.arange(1, WIDTH + 1).log()
        case "tied":
            return noise.round().masked_fill(noise < 0, -torch.inf)


def make_step(settings):
    """One row for each of the settings, at the end of a prompt of four tokens."""
    rows = len(settings)
    capacity = Capacity(rows, rows, rows, 8, 1, mask_words=ceil_div(WIDTH, 32))
    step = StepBuffers(capacity)
    step.counts[:] = rows
    step.row_tokens[:] = step.token_seats[:] = range(rows)
    step.token_positions[:], step.prompt_length[:], step.temperature[:] = 3, 4, 1
    step.history[:, :4] = 0, 1, 1, 5
    step.listed_ids[:, :3] = 4, VOCAB - 1, 1
    step.masks[0] = 0x55555555
    for row, fields in enumerate(settings):
        for name, value in fields.items():
            step.arrays[name][row] = value
    lists = StepLists(step, capacity, np.array([VOCAB]))
    lists.update()
    arrays = step.arrays | lists.arrays
    tensors = {name: torch.tensor(array, device=DEVICE) for name, array in arrays.items()}
    return SimpleNamespace(capacity=capacity, host=step, lists=lists.arrays, tensors=tensors)


def by_triton(settings, logits):
    """Returns the draws, and the scratch."""
    step, rows = make_step(settings), len(settings)
    frame = SimpleNamespace(
        rows=rows,
        capacity=step.capacity,
        buffers=step.tensors,
        memory=SimpleNamespace(view=lambda value: logits),
        floats=torch.full([sampling_floats(rows, WIDTH)], torch.nan, device=DEVICE),
        seen=torch.zeros(rows * WIDTH, dtype=torch.int32, device=DEVICE),
    )
    for launch in sample_launches(SimpleNamespace(inputs=[None]), frame):
        launch()
    assert not frame.seen.any()
    sizes = scratch_parts(rows, WIDTH)
    scratch = dict(zip(sizes, frame.floats.split([*sizes.values()]), strict=True))
    return Draws(*(step.tensors[name].cpu() for name in Draws._fields)), scratch


def by_torch(settings, logits):
    step = make_step(settings)
    sample(step.host, step.lists, step.tensors, logits)
    return Draws(*(step.tensors[name].cpu() for name in Draws._fields))


def rows_of(shape, count, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    logits = torch.stack([logits_of(shape, generator) for _ in range(count)])
    logits[:, VOCAB:] = torch.nan
    return logits.to(DEVICE, dtype)


@pytest.mark.parametrize("shape", ["peaked", "flat", "clustered", "tied"])
def test_it_draws_the_torch_backends_tokens(shape):
    settings = [fields | {"seed": i} for i, fields in enumerate(SETTINGS * SEEDS)]
    logits = rows_of(shape, len(settings))
    drawn, _ = by_triton(settings, logits)
    torch.testing.assert_close(drawn, by_torch(settings, logits), atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", ["peaked", "flat", "clustered"])
def test_the_cut_keeps_exactly_the_tokens_asked_for(shape):
    """A draw seldom lands on the last token that is kept, so it would hide a small error."""
    settings = [{"top_k": 50}, {"top_k": 700}, {"top_p": 0.5}, {"top_p": 0.99}]
    logits = rows_of(shape, len(settings), torch.float32)
    _, scratch = by_triton(settings, logits)
    for fields, row, cut in zip(settings, logits[:, :VOCAB], scratch["cuts"][::2], strict=True):
        if "top_k" in fields:
            assert (row >= cut).sum() == fields["top_k"]
        else:
            odds = row.double().softmax(0)
            assert odds[row > cut].sum() - 3e-6 < fields["top_p"] < odds[row >= cut].sum() + 3e-6


def test_top_k_top_p_and_top_logprobs_read_few_groups_of_a_peaked_row():
    for fields, most in (({"top_k": 50}, 55), ({"top_p": 0.3}, 70), ({"top_count": 20}, 25)):
        _, scratch = by_triton([fields], rows_of("peaked", 1, torch.float32))
        assert 0 < scratch["listed"].isfinite().sum() <= most


def test_a_row_draws_the_same_bits_alone_and_in_a_batch():
    settings = [{"top_k": 9}, {"top_p": 0.9, "top_count": 3, "seed": 5}]
    logits = rows_of("peaked", 2)
    (together, _), (alone, _) = by_triton(settings, logits), by_triton(settings[1:], logits[1:])
    torch.testing.assert_close([each[1:] for each in together], [*alone], atol=0, rtol=0)
