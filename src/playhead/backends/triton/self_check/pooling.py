"""Compares the ops of embedding and reranking models with the `torch` backend's."""

from collections.abc import Iterator

import torch

from playhead.backends.torch import pooling
from playhead.backends.triton.self_check.trial import Comparison, Trial
from playhead.graph import ops


def compare_places(trial: Trial, op: ops.AddPlaces) -> Iterator[Comparison]:
    [x], tables = trial.random_inputs(), [trial.weights.vector(m.weight) for m in op.modules]
    expected = pooling.with_places(op, tables, trial.frame.buffers, x.float())
    yield Comparison(trial.run()[0], trial.picked(expected))


def compare_pooled(trial: Trial, op: ops.PoolRows) -> Iterator[Comparison]:
    [x] = trial.random_inputs()
    yield Comparison(trial.run()[0], trial.picked(pooling.pooled(op, trial.step.buffers, x)))


def compare_emitted(trial: Trial) -> Iterator[Comparison]:
    [x], vectors = trial.random_inputs(), trial.frame.buffers["vectors"].fill_(torch.nan)
    trial.run()
    yield Comparison(trial.picked(vectors), trial.picked(x).float())
