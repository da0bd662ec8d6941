"""Makes Transformers round each linear's inputs, as the cpu kernels do.

A number that is halfway between two integers goes either way by its last bit, and one that does
moves the logprobs by up to 0.06. So the reference does not round its own inputs. It adds to them
what rounding adds to the engine's, which is never more than half a step.
"""

from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from unittest import mock

import torch
from safetensors.torch import load_file
from torch.nn.functional import linear, pad, silu

from playhead.checkpoint.tensors import Tensor
from tests.support.quantised import held_weights, hold_in
from tests.support.reference import load_reference

BLOCK = 32


def in_blocks(x, scales):
    """Each block of a token's inputs is cut into 127 steps on either side of zero."""
    blocks = pad(x * scales, (0, -x.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    largest = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    steps = (blocks * (127 / largest)).round() * (largest / 127)
    return steps.flatten(-2)[..., : x.shape[-1]] / scales


def rotated(x, scales):
    """A token's inputs are turned, and all cut into 127 steps on either side of zero."""
    width = x.shape[-1]
    depth = max(64, width + -width % BLOCK)
    size = min(512, 1 << depth.bit_length() - 1)
    windows = [slice(at, at + size) for at in (*range(0, depth - size, size), depth - size)]
    turned, signs = pad(x * scales, (0, depth - width)), _signs(size)
    for window in windows:
        turned[:, window] = _hadamard(turned[:, window] * signs)
    step = turned.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    turned = (turned * (1 / step)).round() * step
    for window in reversed(windows):
        turned[:, window] = _hadamard(turned[:, window]) * signs
    return turned[:, :width] / scales


def _signs(count):
    def advance(state, _):
        return (state * 6364136223846793005 + 1442695040888963407) % 2**64

    states = [*accumulate(range(count), advance, initial=1)][1:]
    return torch.tensor([-1.0 if state >> 63 else 1.0 for state in states])


def _hadamard(x):
    """Adds in the kernels' order, so that the same numbers are halfway between two steps."""
    size = x.shape[-1]
    x = x * (1 / torch.tensor(float(size)).sqrt())
    for stage in range(size.bit_length() - 1):
        first, second = x.view(len(x), -1, 2, 1 << stage).unbind(2)
        x = torch.stack([first + second, first - second], 2).flatten(1)
    return x


def form_of(engine, weight):
    """The name of the form in which a weight takes its inputs."""
    from playhead.backends.cpu.matrices import choose_inputs  # Which needs the native extension.

    return choose_inputs(engine.core.model.backend.device, weight).name


def rounded_inputs(engine, weight, stored, x):
    from playhead.backends.cpu.matrices import round_tensor

    form = form_of(engine, weight)
    if form == "bfloat16":
        return x.bfloat16().float()
    if form == "floats" or not weight.packing:  # 16-bit integers are all but exact.
        return x
    scales = 1
    if weight.packing.at_load and (form == "rotated" or weight.dtype == "int4"):
        tensor = Tensor("float32", stored[weight.name].float().numpy())
        device = engine.core.model.backend.device
        scales = torch.from_numpy(round_tensor(device, tensor, "int4").input_scales)
    if form != "rotated":
        return in_blocks(x, scales)
    ratios = scales / scales.sort().values[len(scales) // 2]
    return rotated(x, ratios.clamp(max=1) * ratios.sqrt().sqrt())


@contextmanager
def watching_inputs(engine):
    """Yields a map from each linear's weight to the rows that the engine multiplies by it."""
    program, layout = engine.core.model.runner.program, engine.core.model.plan.layout
    inputs = defaultdict(list)

    def play(recording, eager):
        tokens, _, rows = program.buffers.counts
        ops, count = (
            (layout.graph.body, tokens) if recording is program.body else (layout.graph.head, rows)
        )
        for index, op in enumerate(ops):
            for weight in (m.weight for m in op.modules if op.inputs and _may_round(m.weight)):
                place = layout.arena.places[op.inputs[0]]
                values = torch.tensor(program.arena[place.offset :][: count * place.width])
                inputs[weight].append(values.view(-1, weight.shape[1]))
            recording.launch(index)

    with mock.patch("playhead.runtime.runner.play", play):
        yield inputs


def _may_round(weight):
    return weight.is_matrix and (weight.rounds or weight.packing)


def rounding_reference(folder, engine, inputs):
    """The model with the engine's weights. An adapter's update still gets the exact inputs."""
    held, stored = held_weights(engine), load_file(folder / "model.safetensors")
    changes = {}
    for weight, pieces in inputs.items():
        rows = torch.cat(pieces)
        moved = rounded_inputs(engine, weight, stored, rows) - rows
        name = weight.name.removesuffix(".weight")
        changes[name] = partial(_of_nearest_row, rows, linear(moved, held[weight.name]))

    model = hold_in(load_reference(folder), held)
    for name, module in model.named_modules():
        if name in changes:
            module.register_forward_hook(lambda _, x, y, name=name: y + changes[name](x[0]))
        elif name.endswith(".experts"):
            module.forward = partial(_experts, module, name, changes)
    return model


def _of_nearest_row(rows, changes, x):
    return changes[torch.cdist(x, rows).argmin(-1)]


def _experts(module, name, changes, x, chosen, shares):
    """Transformers stacks the experts, so they are no modules that could take a hook."""
    total = torch.zeros_like(x)
    for i, (gate_up, down) in enumerate(zip(module.gate_up_proj, module.down_proj, strict=True)):
        gate, up, out = (changes[f"{name}.{i}.{part}_proj"] for part in ("gate", "up", "down"))
        exact_gate, exact_up = linear(x, gate_up).chunk(2, -1)
        inner = silu(exact_gate + gate(x)) * (exact_up + up(x))
        total += (linear(inner, down) + out(inner)) * (shares * (chosen == i)).sum(-1, True)
    return total
