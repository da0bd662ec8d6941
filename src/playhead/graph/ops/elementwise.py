"""The `Elementwise` op, and the terms in which a model file writes one."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np

from playhead.graph.ops.base import Op
from playhead.graph.ops.rank import Claims, Rank
from playhead.graph.ops.values import Columns

MOST_STEPS = 32

Kind = Literal[
    "input", "weight", "position", "constant",
    "add", "multiply", "clamp",
    "sigmoid", "silu", "gelu", "exact_gelu", "tanh", "exp", "softplus", "sqrt", "log", "floor",
]  # fmt: skip


class ElementwiseStep(NamedTuple):
    """One step. `a` and `b` number earlier steps, or `a` is the input or weight to load."""

    kind: Kind
    a: int = 0
    b: int = 0
    low: float = 0  # Of a clamp. A constant has its value here.
    high: float = 0


@dataclass(frozen=True, kw_only=True)
class Elementwise(Op):
    """Runs its steps in order and in float32 on each column, and gives the last one's result.

    The output is as wide as the widest input. A narrower input, or a narrower weight of a module,
    has a number for each head or one for the row, which is repeated over its run of columns.
    """

    steps: tuple[ElementwiseStep, ...]
    in_mlp: bool = False  # It is an MLP's activation, whose columns the ranks share out.

    @property
    def width(self) -> int:
        return max(value.width for value in self.inputs)

    @property
    def reads_position(self) -> bool:
        return any(step.kind == "position" for step in self.steps)

    def output_widths(self) -> tuple[int, ...]:
        self.require(bool(self.inputs), "it needs an input")
        self.require(len(self.steps) <= MOST_STEPS, f"it has more than {MOST_STEPS} steps")
        self.require(all(len(m.weight.shape) == 1 for m in self.modules), "a weight is no vector")
        sizes = [*(x.width for x in self.inputs), *(m.weight.size for m in self.modules)]
        self.require(all(self.width % size == 0 for size in sizes), "each must divide the widest")
        return (self.width,)

    @property
    def needs_body(self) -> bool:
        return self.reads_position

    def claim(self, rank: Rank) -> Claims:
        values = (*self.inputs, *self.outputs)
        return rank.alike(*values) or (rank.inner(*values) if self.in_mlp else {})

    def gives_partial_sums(self, rank: Rank) -> bool:
        """Partial sums may be added to each other, and multiplied by what is whole."""
        is_partial: list[bool] = []
        for step in self.steps:
            if step.kind in ("input", "weight", "position", "constant"):
                is_partial.append(step.kind == "input" and self.inputs[step.a] in rank.partial_sums)
                continue
            partials = is_partial[step.a] + (
                step.kind in ("add", "multiply") and is_partial[step.b]
            )
            if partials and (step.kind, partials) not in (("add", 2), ("multiply", 1)):
                return False
            is_partial.append(bool(partials))
        return is_partial[-1]

    def shard(self, rank: Rank) -> Self:
        if (own := rank.columns.get(self.outputs[0])) is None:
            return self

        def own_numbers(size: int) -> Columns:
            kept, columns = np.unique(own // (self.width // size), return_counts=True)
            self.require(len(set(columns)) == 1, "its heads are cut unevenly")
            return kept

        for value in self.inputs:
            own_numbers(value.width)
        modules = tuple(m.of_outputs(own_numbers(m.weight.size)) for m in self.modules)
        return replace(self, modules=modules)


class Term:
    """A symbolic row. Each operator or method appends a step, and returns the term of its result.

    There is no division: multiply by the reciprocal.
    """

    def __init__(self, steps: list[ElementwiseStep], step: ElementwiseStep) -> None:
        self._steps = steps
        self._index = len(steps)
        steps.append(step)

    @property
    def steps(self) -> tuple[ElementwiseStep, ...]:
        """The steps so far, of which this term's is the last."""
        return tuple(self._steps[: self._index + 1])

    def __add__(self, other: "Term | float") -> "Term":
        return self._binary("add", other)

    def __mul__(self, other: "Term | float") -> "Term":
        return self._binary("multiply", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Term":
        return self * -1

    def __sub__(self, other: "Term | float") -> "Term":
        return self + -other

    def __rsub__(self, other: float) -> "Term":
        return -self + other

    def clamp(self, low: float = -math.inf, high: float = math.inf) -> "Term":
        step = ElementwiseStep("clamp", self._index, low=float(low), high=float(high))
        return Term(self._steps, step)

    def relu(self) -> "Term":
        return self.clamp(low=0)

    def sigmoid(self) -> "Term":
        return self._unary("sigmoid")

    def silu(self) -> "Term":
        return self._unary("silu")

    def gelu(self) -> "Term":
        """The tanh form of GELU."""
        return self._unary("gelu")

    def exact_gelu(self) -> "Term":
        return self._unary("exact_gelu")

    def tanh(self) -> "Term":
        return self._unary("tanh")

    def exp(self) -> "Term":
        return self._unary("exp")

    def softplus(self) -> "Term":
        return self._unary("softplus")

    def sqrt(self) -> "Term":
        return self._unary("sqrt")

    def log(self) -> "Term":
        return self._unary("log")

    def floor(self) -> "Term":
        return self._unary("floor")

    def _unary(self, kind: Kind) -> "Term":
        return Term(self._steps, ElementwiseStep(kind, self._index))

    def _binary(self, kind: Kind, other: "Term | float") -> "Term":
        if not isinstance(other, Term):
            other = Term(self._steps, ElementwiseStep("constant", low=float(other)))
        return Term(self._steps, ElementwiseStep(kind, self._index, other._index))
