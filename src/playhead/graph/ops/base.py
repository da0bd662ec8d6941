"""The base class of ops, with all that an op declares."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from playhead.errors import ModelError, SettingsError
from playhead.graph.ops.cost import Cost, Load
from playhead.graph.ops.rank import Claims, Rank
from playhead.graph.ops.values import Module, Value
from playhead.graph.state import State


@dataclass(frozen=True)
class Op:
    """A coarse operation. Passes ask these methods what it is, and do not test its class."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...] = ()  # The recorder makes them, from `output_widths`.
    modules: tuple[Module, ...] = ()

    takes_adapters: ClassVar[bool] = False  # Whether its kernels apply patches to its modules.

    def output_widths(self) -> tuple[int, ...]:
        """Returns the width of each output, once `require` has checked the inputs."""
        raise NotImplementedError(f"{type(self).__name__} does not declare its output widths")

    @property
    def state(self) -> State | None:
        """What it keeps for a sequence between steps. An op that keeps any has a `layer` name."""
        return None

    @property
    def needs_body(self) -> bool:
        """Whether it must run over the step's tokens, and not only the rows that need logits."""
        return self.state is not None

    @property
    def head_counts(self) -> tuple[int, int] | None:
        """Its heads and key heads, if the ranks share those out."""
        return None

    def claim(self, rank: Rank) -> Claims:
        """Returns the columns of its values that a rank holds, given those in `rank.columns`.

        It is asked again whenever more are known. A value that no op claims is whole on each rank.
        """
        return {}

    def gives_partial_sums(self, rank: Rank) -> bool:
        """Whether the ranks' results add up to its own. If so, its inputs are not summed first."""
        return False

    def needs_gathering(self, rank: Rank) -> bool:
        """Whether it must have its one input whole, though a rank holds only some columns of it."""
        return False

    def shard(self, rank: Rank) -> Self:
        """Returns it with a rank's share of its weights and heads. The pass narrows its values."""
        raise SettingsError(
            f"--tp-size {rank.count}: the op {type(self).__name__} has no rule for sharding; "
            "use --tp-size 1"
        )

    def cost(self, load: Load) -> Cost:
        """Returns its bytes and operations. Those of an op on activations alone count as none."""
        return Cost()

    def require(self, holds: bool, otherwise: str) -> None:
        if not holds:
            widths = ", ".join(str(value.width) for value in self.inputs)
            named = f" {self.modules[0].name}" if self.modules else ""
            raise ModelError(f"{type(self).__name__}{named} on widths [{widths}]: {otherwise}")

    def common_width(self) -> int:
        """Returns the width that all its inputs must have."""
        self.require(len({value.width for value in self.inputs}) == 1, "the widths differ")
        return self.inputs[0].width

    def __str__(self) -> str:
        names = [module.name for module in self.modules]
        operands = [*map(str, self.inputs), *(names if len(names) < 4 else [names[0], "..."])]
        call = f"{type(self).__name__}({', '.join(operands)})"
        results = ", ".join(f"{value}[{value.width}]" for value in self.outputs)
        return f"{results} = {call}" if results else call


@dataclass(frozen=True)
class ReplicatedOp(Op):
    """An op that every rank runs alike, on whole values."""

    def shard(self, rank: Rank) -> Self:
        is_split = any(value in rank.columns for value in (*self.inputs, *self.outputs))
        self.require(not is_split, "it needs whole rows")
        return self


def signature(ops: Sequence[Op]) -> Hashable:
    """Returns a key that is equal for runs of ops that differ only in their names."""
    values: dict[Value, Value] = {}

    def renumbered(listed: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(values.setdefault(value, Value(len(values), value.width)) for value in listed)

    def unnamed(module: Module) -> Module:
        bias = module.bias and replace(module.bias, name="")
        return Module("", replace(module.weight, name="", cut=None), bias)

    return tuple(
        replace(
            op,
            inputs=renumbered(op.inputs),
            outputs=renumbered(op.outputs),
            modules=tuple(map(unnamed, op.modules)),
        )
        for op in ops
    )
