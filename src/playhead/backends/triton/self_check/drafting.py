"""Compares the trained drafters' ops with the `torch` backend's."""

from collections.abc import Iterator

import torch

from playhead.backends.torch import drafting
from playhead.backends.torch.cache import from_cached
from playhead.backends.triton.self_check.trial import Comparison, Trial
from playhead.graph import ops
from playhead.step import PAGE_SIZE


def compare_store(trial: Trial, op: ops.FillPages) -> Iterator[Comparison]:
    given = torch.cat([trial.picked(x).float() for x in trial.random_inputs()], 1)
    slots = trial.picked(trial.frame.memory.tables(op.reader, trial.frame.buffers)["token_slots"])
    with trial.random_cache(op.reader) as cache:
        trial.run()
        stored = cache[slots // PAGE_SIZE, slots % PAGE_SIZE]
    yield Comparison(from_cached(stored), given)


def compare_shift(trial: Trial, op: ops.Shift) -> Iterator[Comparison]:
    [x] = trial.random_inputs()
    expected = trial.picked(drafting.shift(trial.step.buffers, x, op.by)).float()
    yield Comparison(trial.run()[0], expected)


def compare_path(trial: Trial, op: ops.ChoosePath) -> Iterator[Comparison]:
    step, buffers = trial.step, trial.frame.buffers
    logits, _ = inputs = trial.random_inputs()
    logits.normal_(0, 3, generator=trial.generator)
    history = buffers["history"][: len(step.spans), : max(span.length for span in step.spans) + 1]
    drawn = (buffers[name][: step.tokens] for name in ("sampled_ids", "sampled_logprobs"))
    written = [history, *drawn]

    trial.run()
    found = [each.clone() for each in written]
    step.copy_to(buffers, trial.lists)
    predecessors, successors = (trial.weights.matrix(module.weight) for module in op.modules)
    codebooks = predecessors, successors
    drafting.choose_path(op.candidates, codebooks, step.buffers, trial.lists, buffers, inputs)
    return map(Comparison, found, written)
