"""The check of `ReadStreams`, which on a device may have a `WriteStreams` inside."""

from collections.abc import Iterator

from playhead.backends.torch import streams
from playhead.backends.triton.self_check.trial import Comparison, Trial
from playhead.graph import ops


def compare_read(trial: Trial, op: ops.ReadStreams) -> Iterator[Comparison]:
    x, *writing = (trial.picked(x).float() for x in trial.random_inputs())
    found, (projection, scales) = trial.run(), op.modules
    if writing:
        yield Comparison(found[-1], streams.write(x, *writing))
        x = found[-1].float()  # As it was rounded.
    assert projection.bias
    vectors = map(trial.weights.vector, (projection.weight, projection.bias, scales.weight))
    total, *gates = streams.read(op.mixing, x, *vectors)
    yield Comparison(found[0], total)
    if gates:
        yield Comparison(
            streams.whole_gates(found[1]), streams.whole_gates(gates[0]), None, found[1].dtype
        )
