"""Runs an engine's steps op by op, and keeps the values of norms, linears and indexers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_checks.loads import arena_view, intercepted
from playhead import Engine
from playhead.backends.contract import Recording
from playhead.backends.device.link import DeviceLink
from playhead.backends.device.lists import StepLists
from playhead.backends.torch.sampling import sample
from playhead.checkpoint.tensors import Array
from playhead.graph import ops
from playhead.graph.ops import Op

# These are judged by the logprobs, by the experts' results, and by what `out_proj` reads. In
# Transformers the delta rule's norm includes the gate after it, and the last is no module.
_UNTAPPED = ("lm_head", "mlp.gate", "mlp.router", "linear_attn.norm", "o_norm", "compress_gate")


class Point(NamedTuple):
    module: str  # As the graph names it.
    side: Literal["input", "output", "selection"]


class Tapped(NamedTuple):
    """One request's part of a value, with a row for each position."""

    values: Tensor
    launched_rows: Array  # How many rows were computed together with each.


@dataclass(frozen=True)
class _Part:
    """All the rows that the body or the head has run."""

    # For each step, each row's prompt length and position. They stay on the host, since each wait
    # for a device that several processes share takes a time slice.
    places: list[tuple[Array, Array]]
    values: dict[Point, list[Tensor]]


class Taps:
    """Requests are told apart by the lengths of their prompts, which they must score."""

    def __init__(self, engine: Engine, checks_draws: bool) -> None:
        self.draws = 0
        self.wrong_draws = 0
        self._checks_draws = checks_draws
        self._program = engine.core.model.runner.program
        self._layout = engine.core.model.plan.layout
        self._view = partial(arena_view, engine)
        self._parts = {is_head: _Part([], defaultdict(list)) for is_head in (False, True)}

    def of_request(self, prompt_length: int, positions: int) -> dict[Point, Tapped]:
        found = {}
        for part in self._parts.values():
            # A request's rows are consecutive in each step, so no index goes to the device.
            runs, at, together = {}, [], []
            for step, (lengths, places) in enumerate(part.places):
                if len(own := np.flatnonzero(lengths == prompt_length)):
                    runs[step] = slice(own[0], own[-1] + 1)
                    at += places[runs[step]].tolist()
                    together += [len(lengths)] * len(own)
            assert at == [*range(positions)], "each position must be computed once, in order"
            for point, steps in part.values.items():
                values = torch.cat([steps[step][rows] for step, rows in runs.items()])
                found[point] = Tapped(values, np.array(together))
        return found

    def run(self, recording: Recording, listed: Sequence[Op], is_head: bool) -> None:
        step, part = self._program.buffers, self._parts[is_head]
        tokens = step.row_tokens[: step.counts[2]] if is_head else np.arange(step.counts[0])
        lengths, positions = (
            step.prompt_length[step.token_seats[tokens]],
            step.token_positions[tokens],
        )
        part.places.append((lengths, positions))

        for index, op in enumerate(listed):
            if isinstance(op, ops.Sample) and self._checks_draws:
                drawing = np.flatnonzero(positions + 1 >= lengths)
                self._check_draws(recording, index, self._view(op.inputs[0], len(tokens)), drawing)
                continue
            if not _is_tapped(op):
                recording.launch(index)
                if isinstance(op, ops.Select):
                    chosen = self._view(op.outputs[0], len(tokens)).view(torch.int32)
                    part.values[Point(op.keys.layer, "selection")].append(
                        chosen[:, : op.count].long()
                    )
                continue
            # A norm that has two inputs adds them first.
            first, *residual = (self._view(value, len(tokens)) for value in op.inputs)
            given = first.float() + residual[0] if residual else first.clone()
            part.values[Point(op.modules[0].name, "input")].append(given)
            recording.launch(index)
            written = torch.cat([self._view(value, len(tokens)) for value in op.outputs], 1)
            for module in op.modules:
                is_norm = isinstance(op, ops.RmsNorm)  # Its weight may be one head's.
                width = op.outputs[0].width if is_norm else module.weight.shape[0]
                if not module.name.endswith(_UNTAPPED):
                    part.values[Point(module.name, "output")].append(written[:, :width].clone())
                written = written[:, width:]

    def _check_draws(self, recording: Recording, index: int, logits: Tensor, rows: Array) -> None:
        """Gives the same logits, settings and noise to the `torch` backend's sampler.

        That takes one row at a time, so it is given only the rows that draw.
        """
        step, link, capacity = (
            copy(self._program.buffers),
            self._program.link,
            self._layout.capacity,
        )
        assert isinstance(link, DeviceLink)
        step.counts = np.array([*step.counts[:2], len(rows)])
        step.row_tokens, step.top_count = step.row_tokens[rows], np.zeros_like(step.top_count)
        lists = StepLists(step, capacity, np.full(capacity.adapters + 1, self._layout.graph.vocab))
        lists.update()
        expected = {name: tensor.clone() for name, tensor in link.tensors.items()}
        sample(step, lists.arrays, expected, logits[rows])
        recording.launch(index)
        differ = link.tensors["sampled_ids"][rows] != expected["sampled_ids"][: len(rows)]
        self.draws += len(rows)
        self.wrong_draws += int(differ.sum())


@contextmanager
def tapped(engine: Engine, checks_draws: bool = False) -> Iterator[Taps]:
    """The engine must be idle, and on the `triton` backend, which launches each op apart."""
    program, graph = engine.core.model.runner.program, engine.core.model.plan.layout.graph
    taps = Taps(engine, checks_draws)
    body = partial(taps.run, program.body, graph.body, is_head=False)
    head = partial(taps.run, program.head, graph.head, is_head=True)
    with intercepted(engine, body, head):
        yield taps


def _is_tapped(op: Op) -> bool:
    if not isinstance(op, ops.Linear | ops.RmsNorm):
        return False
    return op.modules[0].weight.is_stored and not op.modules[0].name.endswith(_UNTAPPED)
