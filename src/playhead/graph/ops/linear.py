"""The ops that read matrices: the embedding and the linears."""

import math
from dataclasses import dataclass, replace
from typing import Self

from playhead.graph.ops.base import Op
from playhead.graph.ops.cost import Cost, Load
from playhead.graph.ops.rank import Claims, Rank


@dataclass(frozen=True, kw_only=True)
class Embed(Op):
    """Looks up each token's row of the module's [vocabulary, width] table."""

    alias: tuple[int, int] | None = None  # An id, and the one whose row it takes.

    takes_adapters = True

    def output_widths(self) -> tuple[int, ...]:
        return (self.modules[0].weight.shape[1],)

    @property
    def needs_body(self) -> bool:
        return True

    def shard(self, rank: Rank) -> Self:
        """Cuts the table along its width, so that every rank knows every id."""
        columns = rank.even(self.outputs[0].width)
        return replace(self, modules=(self.modules[0].of_inputs(columns, with_bias=False),))


@dataclass(frozen=True)
class MatrixOp(Op):
    """The base of the ops that multiply their first input by their modules' matrices."""

    takes_adapters = True

    def gives_partial_sums(self, rank: Rank) -> bool:
        return self.inputs[0] in rank.columns and self.outputs[0] not in rank.columns

    def shard(self, rank: Rank) -> Self:
        """Keeps the rows that make a rank's columns, or else the columns that read them.

        Of several experts' results side by side, the first one's columns stand for all.
        """
        outputs, inputs = self.modules[0].weight.shape
        modules = self.modules
        if (rows := rank.columns.get(self.outputs[0])) is not None:
            modules = tuple(module.of_outputs(rows[rows < outputs]) for module in modules)
        elif (own := rank.columns.get(self.inputs[0])) is not None:
            modules = tuple(m.of_inputs(own[own < inputs], rank.index == 0) for m in modules)
        return replace(self, modules=modules)

    def cost(self, load: Load) -> Cost:
        return load.products(self.modules)

    def matrix_outputs(self) -> tuple[int, ...]:
        """Returns each matrix's outputs, once it is found to fit the first input."""
        for module in self.modules:
            inputs = module.weight.shape[1]
            self.require(inputs == self.inputs[0].width, f"{module.name} takes {inputs} inputs")
        return tuple(module.weight.shape[0] for module in self.modules)


@dataclass(frozen=True)
class Linear(MatrixOp):
    """Projects the first input by each module, to one output each. A second input is added."""

    def output_widths(self) -> tuple[int, ...]:
        widths = self.matrix_outputs()
        for residual in self.inputs[1:]:
            self.require(widths == (residual.width,), "the residual does not match the output")
        return widths


@dataclass(frozen=True)
class RouterLinear(Linear):
    """Gives the `Route` after it logits in float32, whatever the type of the activations.

    Rounded to 16 bits, close ones would tie or change places, and other experts would be chosen.
    """


@dataclass(frozen=True, kw_only=True)
class GatedLinear(MatrixOp):
    """`Gated` over the projections of one input by two modules."""

    gelu: bool = False
    limit: float = math.inf

    def output_widths(self) -> tuple[int, ...]:
        gate, up = self.matrix_outputs()
        self.require(gate == up, "the two modules differ in shape")
        return (gate,)


@dataclass(frozen=True)
class GeluLinear(MatrixOp):
    """The exact GELU of the input's projection by one module."""

    def output_widths(self) -> tuple[int, ...]:
        return self.matrix_outputs()


@dataclass(frozen=True, kw_only=True)
class Grouped(MatrixOp):
    """Projects a row by several of the modules, and lays the results side by side.

    A second input, from `Route`, says which; without one it is all of them, one for each head. Each
    takes the whole first input if it is as wide as their weights, and else its own run of it.

    With expert parallelism its modules are only some of the experts. The result of any other is
    zeros if it `clears`, and else may be anything, since no product reads it.
    """

    first: int = 0  # The id of its first module.
    others: int = 0  # The number of experts that it does not hold.
    clears: bool = False

    @property
    def choices(self) -> int:
        """The number of matrices that a row chooses among, on all ranks together."""
        return len(self.modules) + self.others

    @property
    def is_routed(self) -> bool:
        return len(self.inputs) > 1

    @property
    def uses(self) -> int:
        return self.inputs[1].width // 2 if self.is_routed else len(self.modules)

    def output_widths(self) -> tuple[int, ...]:
        outputs, inputs = shape = self.modules[0].weight.shape
        self.require(all(m.weight.shape == shape for m in self.modules), "the matrices differ")
        fits = self.inputs[0].width in (inputs, self.uses * inputs)
        self.require(fits, f"each of its {self.uses} uses takes {inputs} inputs")
        return (self.uses * outputs,)

    def claim(self, rank: Rank) -> Claims:
        if self.is_routed:
            return {}
        return {value: rank.even(value.width) for value in (*self.inputs, *self.outputs)}

    def shard(self, rank: Rank) -> Self:
        count = len(self.modules)
        if not self.is_routed:
            return replace(self, modules=tuple(self.modules[i] for i in rank.even(count)))
        held, sharer = rank.experts(count), rank.in_expert_group
        own = replace(
            self,
            modules=self.modules[held.start : held.stop],
            first=held.start,
            others=count - len(held),
            clears=len(held) < count and self.gives_partial_sums(rank),
        )
        return MatrixOp.shard(own, sharer) if sharer.count > 1 else own

    def cost(self, load: Load) -> Cost:
        return load.products(self.modules, used=self.uses / self.choices)
