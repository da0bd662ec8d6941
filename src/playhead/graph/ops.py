"""A model's step as a value: two flat lists of coarse ops over symbolic rows of floats."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Self

BLOCK_INPUTS = 32  # Integer kernels round their inputs in blocks of this many.


@dataclass(frozen=True)
class Value:
    """One row of `width` floats for each token of the body, or for each row of the head."""

    index: int
    width: int

    def __str__(self) -> str:
        return f"%{self.index}"


@dataclass(frozen=True)
class Packing:
    """How a quantised matrix is held."""

    group: int  # Inputs that share a scale.
    depth: int  # Inputs, with their padding.
    has_zeros: bool = False
    wide_scales: bool = False  # float32, because float16 would change them.


@dataclass(frozen=True)
class Weight:
    """A tensor by name. `Weights.bind` fills in how it is stored."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    packing: Packing | None = None  # With the types "int4", "int8" and "fp8".

    @property
    def size(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True)
class Module:
    """The weights of one module of the checkpoint, under the name that adapters know it by."""

    name: str
    weight: Weight
    bias: Weight | None = None


@dataclass(frozen=True)
class Op:
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    modules: tuple[Module, ...] = ()

    def __str__(self) -> str:
        operands = [*map(str, self.inputs), *(module.name for module in self.modules)]
        call = f"{type(self).__name__}({', '.join(operands)})"
        results = ", ".join(f"{value}[{value.width}]" for value in self.outputs)
        return f"{results} = {call}" if results else call


@dataclass(frozen=True)
class Embed(Op):
    """Looks up each token's row of the module's [vocabulary, width] table."""


@dataclass(frozen=True, kw_only=True)
class RmsNorm(Op):
    """Normalises each run of the input that is as long as the weight.

    A second input is added to the first beforehand, and their sum is a second output.
    """

    eps: float


@dataclass(frozen=True)
class Linear(Op):
    """Projects the first input by each module, to one output each. A second input is added."""


@dataclass(frozen=True)
class Gated(Op):
    """silu(gate) * up."""


@dataclass(frozen=True)
class GatedLinear(Op):
    """`Gated` over the projections of one input by two modules."""


@dataclass(frozen=True)
class Add(Op):
    pass


@dataclass(frozen=True, kw_only=True)
class Angles(Op):
    """scale * (cos | sin) of each token's position times each frequency."""

    frequencies: tuple[float, ...]
    scale: float


@dataclass(frozen=True)
class Rope(Op):
    """Turns each head's pairs (i, i + dim / 2) of the first input by the second's angles."""


@dataclass(frozen=True, kw_only=True)
class Attention(Op):
    """Writes keys and values to this op's own pages, then attends over each token's past."""

    key_heads: int
    scale: float
    window: int  # The keys that a token sees, its own included; 0 for all.

    @property
    def head_dim(self) -> int:
        return self.inputs[1].width // self.key_heads

    @property
    def cached_per_token(self) -> int:
        return self.inputs[1].width + self.inputs[2].width


@dataclass(frozen=True, kw_only=True)
class RotaryAttention(Attention):
    """First applies its two modules' norms, if it has any, and `Rope` to the queries and keys.

    It may overwrite the queries.
    """

    frequencies: tuple[float, ...]
    magnitude: float
    eps: float


@dataclass(frozen=True)
class TakeRows(Op):
    """Brings the tokens that need logits from the body into the head."""


@dataclass(frozen=True)
class Sample(Op):
    """Scores or draws the next token of each row."""


def signature(ops: Sequence[Op]) -> Hashable:
    """Equal for runs of ops that differ only in the names of their values and weights."""
    values: dict[Value, Value] = {}

    def renumbered(listed: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(values.setdefault(value, Value(len(values), value.width)) for value in listed)

    def unnamed(module: Module) -> Module:
        bias = module.bias and replace(module.bias, name="")
        return Module("", replace(module.weight, name=""), bias)

    return tuple(
        replace(
            op,
            inputs=renumbered(op.inputs),
            outputs=renumbered(op.outputs),
            modules=tuple(map(unnamed, op.modules)),
        )
        for op in ops
    )


@dataclass(frozen=True)
class Graph:
    body: tuple[Op, ...]
    head: tuple[Op, ...]

    @property
    def ops(self) -> tuple[Op, ...]:
        return self.body + self.head

    @property
    def vocab(self) -> int:
        return next(op for op in self.body if isinstance(op, Embed)).modules[0].weight.shape[0]

    @property
    def largest_vocab(self) -> int:
        """The width of the logits."""
        return self.head[-1].inputs[0].width

    @property
    def cached_per_token(self) -> int:
        return sum(op.cached_per_token for op in self.body if isinstance(op, Attention))

    def modules(self) -> Iterator[Module]:
        for op in self.ops:
            yield from op.modules

    def weights(self) -> list[Weight]:
        """Each weight once, however many modules share it."""
        found = (weight for module in self.modules() for weight in (module.weight, module.bias))
        return list(dict.fromkeys(weight for weight in found if weight))

    def map_modules(self, change: Callable[[Module], Module]) -> Self:
        def changed(ops: tuple[Op, ...]) -> tuple[Op, ...]:
            return tuple(replace(op, modules=tuple(map(change, op.modules))) for op in ops)

        return replace(self, body=changed(self.body), head=changed(self.head))

    def __str__(self) -> str:
        body, head = ("".join(f"  {op}\n" for op in ops) for ops in (self.body, self.head))
        return f"body:\n{body}head:\n{head}"
