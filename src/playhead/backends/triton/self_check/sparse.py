"""Compares sparse attention's kernels with PyTorch's forms, which run on the same memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from playhead.backends.device.lists import StepLists
from playhead.backends.torch import context_parallel, sparse
from playhead.backends.torch.cache import from_cached, to_cached
from playhead.backends.torch.frame import Frame
from playhead.backends.torch.recurrent import Pieces
from playhead.backends.triton.self_check.trial import Comparison, Trial
from playhead.graph import ops

_NO_KEY = 100  # Further from zero than any score of a trial.


def compare_store(trial: Trial, op: ops.StoreKeys) -> Iterator[Comparison]:
    for x in trial.random_inputs():
        x *= op.cache.scale
    with _random_keys(trial, [op.cache]) as [used]:
        before = used.clone()
        trial.run()
        found = used.clone()
        used.copy_(before)
        sparse.store_keys(op, _torch_frame(trial))
        yield Comparison(from_cached(found), from_cached(used.clone()))


def compare_pool(trial: Trial, op: ops.Pool) -> Iterator[Comparison]:
    pieces = Pieces.of(op, trial.frame.memory, trial.frame.buffers)
    seats, bias = range(len(trial.step.spans)), trial.weights.vector(op.modules[0].weight)
    before = torch.stack([pieces[seat] for seat in seats])
    random = trial.randomise(torch.empty_like(before))

    def exchange(rings: Tensor) -> Tensor:
        held = torch.stack([pieces[seat] for seat in seats])
        for seat in seats:
            pieces[seat] = rings[seat]
        return held

    trial.random_inputs()
    try:
        exchange(random)
        [found], found_rings = trial.run(), exchange(random)
        sparse.pool(op, bias, _torch_frame(trial))
    finally:
        rings = exchange(before)
    yield Comparison(found, trial.picked(trial.view(op.outputs[0])), found.new_ones(1))
    yield Comparison(found_rings, rings)


def compare_select(trial: Trial, op: ops.Select) -> Iterator[Comparison]:
    """Sums of products of quarters are exact, so the selections must be equal, ties included."""
    trial.random_inputs()
    with _random_keys(trial, [op.keys]):
        [found] = trial.run()
        sparse.select(op, _torch_frame(trial))
    expected = trial.picked(trial.view(op.outputs[0]))
    yield Comparison(sparse.indices_in(found), sparse.indices_in(expected))


def compare_kept(trial: Trial, op: ops.KeepSelection) -> Iterator[Comparison]:
    """Compares what is handed on and what is saved, and leaves the pool as it was."""
    [[column, offset]], count = trial.frame.memory.blocks.pieces[op.layer].tolist(), op.state.floats
    saved = trial.frame.memory.states.view(torch.int32)[:, offset : offset + count]
    blocks = trial.frame.buffers["state_table"][: len(trial.step.spans), column]
    sparse.indices_in(trial.view(op.inputs[0])).random_(1 << 20, generator=trial.generator)
    before = saved[blocks]
    saved[blocks] = random = torch.empty_like(before).random_(1 << 20, generator=trial.generator)
    [found], found_saved = trial.run(), saved[blocks]
    saved[blocks] = random
    sparse.keep_selection(op, _torch_frame(trial))
    expected, expected_saved = trial.picked(trial.view(op.outputs[0])), saved[blocks]
    saved[blocks] = before
    yield Comparison(sparse.indices_in(found), sparse.indices_in(expected))
    yield Comparison(found_saved, expected_saved)


def compare_attention(trial: Trial, op: ops.SparseAttention) -> Iterator[Comparison]:
    trial.random_inputs()
    for query in filter(None, (op.inputs[0], op.tails)):  # So that no one key takes all the weight.
        trial.view(query).div_(max(1, op.caches[0].scale))
    if op.selection:
        positions = trial.frame.buffers["token_positions"][: trial.frame.rows, None]
        groups = (positions + 1 - op.caches[0].first).clamp(min=0) // op.group
        # Every other group, where there are enough.
        nth = torch.arange(op.count, device=positions.device)
        skipped = torch.minimum(nth + 1, (groups - op.count).clamp(min=0))
        sparse.indices_in(trial.view(op.selection))[:] = nth + skipped
    sinks = trial.weights.vector(op.modules[0].weight) if op.modules else None
    with _random_keys(trial, op.caches):
        [found] = trial.run()
        sparse.attention(op, sinks, _torch_frame(trial))
    results = found, trial.picked(trial.view(op.outputs[0]))
    if op.shards == 1:
        yield Comparison(*results)
        return
    parts, dim = [each.unflatten(1, (op.heads, -1)) for each in results], op.value_dim
    yield Comparison(*(part[..., :dim].flatten(1) for part in parts))
    # Only the sum of the tail counts. Where there is no key, it is -inf.
    ours, theirs = (part[..., dim:].float().sum(2).clamp(min=-_NO_KEY) for part in parts)
    yield Comparison(ours, theirs, ours.new_ones(1), rounded_to=found.dtype)


def compare_merged(trial: Trial, op: ops.MergeSelections) -> Iterator[Comparison]:
    """The merits take few values, so that many tie. The first token has no candidates."""
    lists = trial.view(op.inputs[0]).view(torch.int32).unflatten(1, (op.ranks, -1))
    indices, merits = lists[..., : 2 * op.count].chunk(2, 2)
    indices[:] = torch.arange(op.count * op.ranks, device=lists.device).view(-1, op.ranks).T
    merits.random_(-3, 4, generator=trial.generator)
    merits[0] = ops.NO_MERIT
    [found] = trial.run()
    context_parallel.merge_selections(op, _torch_frame(trial))
    expected = trial.picked(trial.view(op.outputs[0]))
    yield Comparison(sparse.indices_in(found), sparse.indices_in(expected))


def _torch_frame(trial: Trial) -> Frame:
    own, step = trial.frame, trial.step.buffers
    lists = StepLists(step, own.capacity, own.pool.vocabs)
    return Frame(own.rows, "body", step, own.buffers, lists, own.memory, own.pool)


@contextmanager
def _random_keys(trial: Trial, caches: Sequence[ops.KeyCache]) -> Iterator[list[Tensor]]:
    """Yields the step's pages of each layer with random numbers in them, and then restores them."""
    used = [trial.frame.memory.keys(cache)[trial.step.first_page :] for cache in caches]
    before = [pages.clone() for pages in used]
    try:
        for pages in used:
            numbers = trial.randomise(torch.empty_like(pages, dtype=torch.float16))
            pages.copy_(to_cached(numbers, pages.dtype))
        yield used
    finally:
        for pages, held in zip(used, before, strict=True):
            pages.copy_(held)
