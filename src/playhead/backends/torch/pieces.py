"""A piece: a run of ops between two attentions, as a pure function of its inputs and its weights.

Layers that are alike share one function, so `torch.compile` sees each distinct piece once.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType
from typing import NamedTuple

import torch
from torch import Tensor

from playhead.backends.device.weights import Matrix
from playhead.backends.torch.adapters import Patch
from playhead.graph.ops import Op, Value


class Operand(NamedTuple):
    """The weights of one module, or the frequencies of `Angles`."""

    matrix: Matrix | None
    vector: Tensor | None


# Takes the index of an operand, its result and its input, and rewrites the rows that have adapters.
Patcher = Callable[[int, Tensor, Tensor], None]
Function = Callable[[list[Tensor], list[Operand]], list[Tensor]]
# One of `adapters.py`'s functions: from a result, its input, a scale and a patch to a new result.
Rewrite = Callable[[Tensor, Tensor, float, Patch], Tensor]

_TOKEN_INPUTS = [0, 1, 2, 3]  # Their places among a function's arguments.

patcher: ContextVar[Patcher | None] = ContextVar("patcher", default=None)

# Opaque to the compiler, so that no mix of adapters can make it compile again.
_LIBRARY = torch.library.Library("playhead", "FRAGMENT")
_LIBRARY.define("patch(int operand, Tensor(a!) y, Tensor x) -> ()")
torch.library.register_fake("playhead::patch", lambda operand, y, x: None, lib=_LIBRARY)


@torch.library.impl("playhead::patch", "default", lib=_LIBRARY)
def _patch(operand: int, y: Tensor, x: Tensor) -> None:
    if apply := patcher.get():
        apply(operand, y, x)


class OpWeights:
    """One op's part of the operands of its piece."""

    def __init__(self, listed: Sequence[Operand], first: int = 0) -> None:
        self._listed = listed
        self._first = first

    def matrix(self, i: int) -> Matrix:
        held = self._listed[self._first + i].matrix
        assert held is not None
        return held

    def bias(self, i: int) -> Tensor | None:
        return self._listed[self._first + i].vector

    def vector(self, i: int) -> Tensor:
        held = self._listed[self._first + i].vector
        assert held is not None
        return held

    def patched(self, i: int, y: Tensor, x: Tensor) -> Tensor:
        """Returns a module's result `y` for the input `x`, with each row's adapter applied."""
        if torch.compiler.is_compiling():
            torch.ops.playhead.patch(self._first + i, y, x)
        elif apply := patcher.get():
            apply(self._first + i, y, x)
        return y


@dataclass(frozen=True)
class PureForm:
    """An op as a function of its inputs and its weights.

    Layers that are alike share the first one's function, so it must not hold a weight itself.
    """

    function: Callable[[list[Tensor], OpWeights], list[Tensor]]
    operands: Sequence[Operand] = ()
    rewrites: Sequence[Rewrite] = ()  # For each module, if the op takes adapters.
    reads_tokens: bool = False  # Whether what `token_inputs` gives follows its inputs.


def make_function(
    forms: Sequence[tuple[Op, PureForm]], inputs: Sequence[Value], outputs: Sequence[Value]
) -> Function:
    """Returns a function of what `token_inputs` gives, if any op needs that, and the `inputs`."""
    first = len(_TOKEN_INPUTS) * any(form.reads_tokens for _, form in forms)
    values = [*inputs, *(value for op, _ in forms for value in op.outputs)]
    number = {value: first + i for i, value in enumerate(values)}
    steps, operand = [], 0
    for op, form in forms:
        arguments = [number[value] for value in op.inputs] + _TOKEN_INPUTS * form.reads_tokens
        steps.append((form.function, arguments, operand))
        operand += len(form.operands)
    results = [number[value] for value in outputs]

    def piece(given: list[Tensor], operands: list[Operand]) -> list[Tensor]:
        for x in given[1:]:
            torch._check(x.shape[0] == given[0].shape[0])
        known = list(given)
        for function, arguments, first_operand in steps:
            known += function([known[i] for i in arguments], OpWeights(operands, first_operand))
        return [known[i] for i in results]

    # Dynamo keeps its compilations with the code object, and allows each only a few.
    return FunctionType(piece.__code__.replace(), piece.__globals__, closure=piece.__closure__)


def token_inputs(buffers: Mapping[str, Tensor], rows: int) -> list[Tensor]:
    """Returns the tokens' ids, positions, sets of frequencies and offsets for RoPE."""
    seats, positions = buffers["token_seats"][:rows], buffers["token_positions"][:rows]
    ids, offsets = buffers["history"][seats, positions], buffers["rope_offsets"][:rows]
    return [ids, positions, buffers["long_rope"][seats], offsets]


def compile_function(function: Function) -> Function:
    """Compiles a piece once, for any number of rows."""
    from torch._dynamo.decorators import mark_unbacked

    compiled = torch.compile(function, fullgraph=True, dynamic=False)

    def run(given: list[Tensor], operands: list[Operand]) -> list[Tensor]:
        given = [x.clone() for x in given]  # A view at another offset would be compiled apart.
        for x in given:
            mark_unbacked(x, 0)  # Unlike a dynamic size, this may also be one.
        with torch.no_grad():
            return compiled(given, operands)

    return run
