"""Makes Transformers round each quantised linear's inputs to int8, as the cpu kernels do.

A number that is halfway between two integers goes either way by its last bit, and one that does
moves the logprobs by up to 0.06. So the reference does not round its own inputs. It adds to them
what rounding adds to the engine's, which is never more than half a step.
"""

from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from safetensors.torch import load_file
from torch.nn.functional import linear, pad, silu

from playhead.checkpoint.tensors import Tensor
from tests.support.quantised import held_weights, hold_in
from tests.support.reference import load_reference

BLOCK = 32


def rounded(x, scales):
    """Each block of a token's inputs is cut into 127 steps on either side of zero."""
    blocks = pad(x * scales, (0, -x.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    largest = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    steps = (blocks * (127 / largest)).round() * (largest / 127)
    return steps.flatten(-2)[..., : x.shape[-1]] / scales


@contextmanager
def watching_inputs(engine):
    """Yields a map from each integer weight to the rows that the engine multiplies by it."""
    program, layout = engine.core.model.runner.program, engine.core.model.plan.layout
    inputs = defaultdict(list)

    def play(recording, eager):
        tokens, _, rows = program.buffers.counts
        ops, count = (
            (layout.graph.body, tokens) if recording is program.body else (layout.graph.head, rows)
        )
        for index, op in enumerate(ops):
            for weight in (m.weight for m in op.modules if op.inputs and m.weight.packing):
                place = layout.arena.places[op.inputs[0]]
                values = torch.tensor(program.arena[place.offset :][: count * place.width])
                inputs[weight].append(values.view(-1, weight.shape[1]))
            recording.launch(index)

    with mock.patch("playhead.runtime.runner.play", play):
        yield inputs


def rounding_reference(folder, engine, inputs, at_load=True):
    """The model with the engine's weights. An adapter's update still gets the exact inputs."""
    from playhead.backends.cpu.matrices import round_tensor  # Which needs the native extension.

    held, stored = held_weights(engine), load_file(folder / "model.safetensors")
    changes = {}
    for weight, pieces in inputs.items():
        tensor = Tensor("float32", stored[weight.name].float().numpy())
        device = engine.core.model.backend.device
        scales = round_tensor(device, tensor, weight.dtype).input_scales if at_load else None
        rows = torch.cat(pieces)
        moved = rounded(rows, 1 if scales is None else torch.from_numpy(scales)) - rows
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
