"""A run of ops between two attentions, as a pure function of its inputs and its weights.

Layers that are alike share one function, so `torch.compile` sees each distinct piece once.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from types import FunctionType
from typing import NamedTuple

import torch
from torch import Tensor

from playhead.backends.device.weights import Matrix
from playhead.backends.torch import experts, kernels
from playhead.graph import ops
from playhead.graph.ops import Op, Value


class Operand(NamedTuple):
    """The weights of one module, or the frequencies of `Angles`."""

    matrix: Matrix | None
    vector: Tensor | None


# Takes the index of an operand, its result and its input, and rewrites the rows that have adapters.
Patcher = Callable[[int, Tensor, Tensor], None]
Function = Callable[[list[Tensor], list[Operand]], list[Tensor]]

_TOKEN_INPUTS = [0, 1, 2]  # Their places among a function's arguments.

patcher: ContextVar[Patcher | None] = ContextVar("patcher", default=None)

# Opaque to the compiler, so that no mix of adapters can make it compile again.
_LIBRARY = torch.library.Library("playhead", "FRAGMENT")
_LIBRARY.define("patch(int operand, Tensor(a!) y, Tensor x) -> ()")
torch.library.register_fake("playhead::patch", lambda operand, y, x: None, lib=_LIBRARY)


@torch.library.impl("playhead::patch", "default", lib=_LIBRARY)
def _patch(operand: int, y: Tensor, x: Tensor) -> None:
    if apply := patcher.get():
        apply(operand, y, x)


def _patched(operand: int, y: Tensor, x: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        torch.ops.playhead.patch(operand, y, x)
    elif apply := patcher.get():
        apply(operand, y, x)
    return y


def make_function(
    listed: Sequence[Op], inputs: Sequence[Value], outputs: Sequence[Value], dtype: torch.dtype
) -> Function:
    """The function takes what `token_inputs` gives, and then the `inputs`."""
    first = len(_TOKEN_INPUTS) * reads_tokens(listed)
    values = [*inputs, *(value for op in listed for value in op.outputs)]
    number = {value: first + i for i, value in enumerate(values)}
    steps, operand = [], 0
    for op in listed:
        arguments = [number[value] for value in op.inputs] or _TOKEN_INPUTS
        steps.append((kernel_for(op, operand, dtype), arguments))
        operand += len(op.modules) + isinstance(op, ops.Angles)
    results = [number[value] for value in outputs]

    def piece(given: list[Tensor], operands: list[Operand]) -> list[Tensor]:
        for x in given[1:]:
            torch._check(x.shape[0] == given[0].shape[0])
        known = list(given)
        for kernel, arguments in steps:
            known += kernel([known[i] for i in arguments], operands)
        return [known[i] for i in results]

    # Dynamo keeps its compilations with the code object, and allows each only a few.
    return FunctionType(piece.__code__.replace(), piece.__globals__, closure=piece.__closure__)


def reads_tokens(listed: Sequence[Op]) -> bool:
    return any(not op.inputs for op in listed)


def token_inputs(listed: Sequence[Op], buffers: Mapping[str, Tensor], rows: int) -> list[Tensor]:
    """The tokens' ids, positions and sets of frequencies, if any of the ops needs them."""
    if not reads_tokens(listed):
        return []
    seats, positions = buffers["token_seats"][:rows], buffers["token_positions"][:rows]
    return [buffers["history"][seats, positions], positions, buffers["long_rope"][seats]]


def kernel_for(op: Op, first: int, dtype: torch.dtype) -> Function:
    """One op as a function. Its operands are those from `first` on."""
    widths = [value.width for value in op.outputs]

    def vector(of: list[Operand]) -> Tensor:
        held = of[first].vector
        assert held is not None
        return held

    def matrix(of: list[Operand], i: int) -> Matrix:
        held = of[first + i].matrix
        assert held is not None
        return held

    def project(x: Tensor, of: list[Operand], i: int) -> Tensor:
        y = kernels.project(x, matrix(of, i), of[first + i].vector, widths[i % len(widths)])
        return _patched(first + i, y, x)

    match op:
        case ops.Embed():
            return lambda x, of: [
                _patched(first, kernels.embed(x[0], matrix(of, 0)).to(dtype), x[0])
            ]
        case ops.RmsNorm(eps=eps):
            return lambda x, of: [_patched(first, kernels.rms_norm(x[0], vector(of), eps), x[0])]
        case ops.RouterLinear():  # It is in one piece with its `Route`, so no arena rounds it.
            return lambda x, of: [project(x[0].float(), of, 0)]
        case ops.Linear(inputs=(_, _)):
            return lambda x, of: [x[1] + project(x[0], of, 0)]
        case ops.Linear():
            return lambda x, of: [project(x[0], of, i) for i in range(len(widths))]
        case ops.GatedLinear(gelu=gelu):
            return lambda x, of: [kernels.gated(project(x[0], of, 0), project(x[0], of, 1), gelu)]
        case ops.Gated(gelu=gelu):
            return lambda x, of: [kernels.gated(x[0], x[1], gelu)]
        case ops.Route(routing=how):
            return lambda x, of: experts.route(
                x[0], vector(of) if how.sigmoid else None, how, widths[0]
            )
        case ops.Combine():
            return lambda x, of: [experts.combine(x[0], x[1])]
        case ops.Scale(factor=factor):
            return lambda x, of: [x[0] * factor]
        case ops.Split(heads=heads):
            return lambda x, of: kernels.split(x[0], widths, heads)
        case ops.Join():
            return lambda x, of: [torch.cat(x, 1)]
        case ops.Add():
            return lambda x, of: [x[0] + x[1]]
        case ops.Angles(scale=scale):
            return lambda x, of: [kernels.angles(x[1], x[2], vector(of), scale).to(dtype)]
        case ops.Rope(head_dim=head_dim, interleaved=interleaved):
            return lambda x, of: [kernels.rope(x[0], x[1], head_dim, interleaved)]
    raise NotImplementedError(f"the torch backend has no kernel for {op}")


def compile_function(function: Function) -> Function:
    """Once, for any number of rows."""
    from torch._dynamo.decorators import mark_unbacked

    compiled = torch.compile(function, fullgraph=True, dynamic=False)

    def run(given: list[Tensor], operands: list[Operand]) -> list[Tensor]:
        given = [x.clone() for x in given]  # A view at another offset would be compiled apart.
        for x in given:
            mark_unbacked(x, 0)  # Unlike a dynamic size, this may also be one.
        with torch.no_grad():
            return compiled(given, operands)

    return run
