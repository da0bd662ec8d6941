"""Compares the recurrent layers' kernels with PyTorch's forms: their results, and their state."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from playhead.backends.torch import recurrent
from playhead.backends.triton.self_check.trial import Comparison, Trial
from playhead.graph import ops
from playhead.graph.ops.recurrent import Scan


def compare_conv(trial: Trial, op: ops.Conv) -> Iterator[Comparison]:
    weights, bias = recurrent.conv_weights(op, trial.weights.vector)
    (found, rings), (expected, expected_rings) = _run_both(
        trial, op, lambda *given: recurrent.conv(op, weights, bias, *given)
    )
    yield Comparison(found, expected, weights.flatten(1).norm(dim=1))
    yield Comparison(rings, expected_rings)


def compare_scan(trial: Trial, op: Scan) -> Iterator[Comparison]:
    """Heads differ widely in size, and the chunked kernels' errors follow each head's own."""
    vectors = [trial.weights.vector(module.weight) for module in op.modules]
    (found, state), (expected, expected_state) = _run_both(
        trial, op, lambda *given: recurrent.scan(op, vectors, *given)
    )
    found, expected = (rows.unflatten(1, (op.heads, -1)) for rows in (found, expected))
    for ours, theirs in (found, expected), (state, expected_state):
        yield Comparison(ours, theirs, theirs.abs().amax(-1, keepdim=True), found.dtype)


def _run_both(
    trial: Trial, op: ops.Conv | Scan, form: Callable[..., Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """Returns the results and the states that the kernels, and then `form`, make of one state."""
    pieces = recurrent.Pieces.of(op, trial.frame.memory, trial.frame.buffers)
    seats, inputs = range(len(trial.step.spans)), trial.random_inputs()
    before = [pieces[seat] for seat in seats]
    random = [trial.randomise(torch.empty_like(each)) for each in before]

    def from_random_state(run: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        for seat in seats:
            pieces[seat] = random[seat]
        return run(), torch.stack([pieces[seat] for seat in seats])

    try:
        return [
            from_random_state(lambda: trial.run()[0]),
            from_random_state(lambda: trial.picked(form(trial.step.buffers, pieces, inputs))),
        ]
    finally:
        for seat in seats:
            pieces[seat] = before[seat]
