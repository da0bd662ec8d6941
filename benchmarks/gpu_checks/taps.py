"""Runs an engine's steps op by op, and keeps what each norm and each linear reads and writes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from playhead import Engine
from playhead.backends.contract import Recording
from playhead.backends.device.link import DeviceLink
from playhead.backends.device.lists import StepLists
from playhead.backends.torch.sampling import sample
from playhead.graph import ops
from playhead.graph.ops import Op, Value

_UNTAPPED = ("lm_head", "mlp.gate")  # They are judged by the logprobs and by the experts' results.


class Point(NamedTuple):
    module: str  # As Transformers names it.
    side: Literal["input", "output"]


class _Rows(NamedTuple):
    """One step's part of a value."""

    prompt_lengths: Tensor  # Of each row's request.
    positions: Tensor
    values: Tensor


class Taps:
    """Requests are told apart by the lengths of their prompts, which they must score."""

    def __init__(self, engine: Engine, checks_draws: bool) -> None:
        self.draws = 0
        self.wrong_draws = 0
        self._checks_draws = checks_draws
        self._program = engine.loaded.runner.program
        self._layout = engine.loaded.plan.layout
        self._kept: dict[Point, list[_Rows]] = defaultdict(list)

    def values(self, prompt_length: int, positions: int) -> dict[Point, Tensor]:
        """Returns a request's row for each position. One that was never computed holds NaN."""
        found = {}
        for point, steps in self._kept.items():
            rows = _Rows(*map(torch.cat, zip(*steps, strict=True)))
            self._kept[point] = [rows]
            own = rows.prompt_lengths == prompt_length
            found[point] = rows.values.new_full((positions, rows.values.shape[1]), torch.nan)
            found[point][rows.positions[own]] = rows.values[own]
        return found

    def run(self, recording: Recording, listed: Sequence[Op], is_head: bool) -> None:
        step, device = self._program.buffers, self._program.arena.device
        tokens = step.row_tokens[: step.counts[2]] if is_head else np.arange(step.counts[0])
        prompt_lengths = torch.tensor(step.prompt_length[step.token_seats[tokens]], device=device)
        positions = torch.tensor(step.token_positions[tokens], device=device).long()

        def keep(point: Point, values: Tensor) -> None:
            self._kept[point].append(_Rows(prompt_lengths, positions, values))

        for index, op in enumerate(listed):
            if isinstance(op, ops.Sample) and self._checks_draws:
                self._check_draws(recording, index, self._view(op.inputs[0], len(tokens)))
                continue
            if not _is_tapped(op):
                recording.launch(index)
                continue
            # A norm that has two inputs adds them first.
            first, *residual = (self._view(value, len(tokens)) for value in op.inputs)
            given = first.float() + residual[0] if residual else first.clone()
            keep(Point(op.modules[0].name, "input"), given)
            recording.launch(index)
            written = torch.cat([self._view(value, len(tokens)) for value in op.outputs], 1)
            for module in op.modules:
                width = module.weight.shape[0]
                keep(Point(module.name, "output"), written[:, :width].clone())
                written = written[:, width:]

    def _check_draws(self, recording: Recording, index: int, logits: Tensor) -> None:
        """Gives the same logits, settings and noise to the `torch` backend's sampler."""
        step, link, capacity = self._program.buffers, self._program.link, self._layout.capacity
        assert isinstance(link, DeviceLink)
        lists = StepLists(step, capacity, np.full(capacity.adapters + 1, self._layout.graph.vocab))
        lists.update()
        expected = {name: tensor.clone() for name, tensor in link.tensors.items()}
        sample(step, lists.arrays, expected, logits)
        recording.launch(index)
        differ = link.tensors["sampled_ids"] != expected["sampled_ids"]
        self.draws += len(logits)
        self.wrong_draws += int(differ[: len(logits)].sum())

    def _view(self, value: Value, rows: int) -> Tensor:
        place, arena = self._layout.arena.places[value], self._program.arena
        view: Tensor = arena.as_strided((rows, place.width), (place.stride, 1), place.offset)
        return view


@dataclass(frozen=True)
class _TappedRecording:
    taps: Taps
    own: Recording
    listed: Sequence[Op]
    is_head: bool

    def __len__(self) -> int:
        return len(self.own)

    def replay(self) -> None:
        self.taps.run(self.own, self.listed, self.is_head)

    def launch(self, index: int, /) -> None:
        self.own.launch(index)


@contextmanager
def tapped(engine: Engine, checks_draws: bool = False) -> Iterator[Taps]:
    """The engine must be idle, and on the `triton` backend, which launches each op apart."""
    runner, graph = engine.loaded.runner, engine.loaded.plan.layout.graph
    program, taps = runner.program, Taps(engine, checks_draws)
    runner.program = replace(
        program,
        body=_TappedRecording(taps, program.body, graph.body, is_head=False),
        head=_TappedRecording(taps, program.head, graph.head, is_head=True),
    )
    try:
        yield taps
    finally:
        runner.program = program


def _is_tapped(op: Op) -> bool:
    return isinstance(op, ops.Linear | ops.RmsNorm) and not op.modules[0].name.endswith(_UNTAPPED)
