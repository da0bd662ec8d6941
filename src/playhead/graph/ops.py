"""A model's step as a value: two flat lists of coarse ops over symbolic rows of floats."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from math import prod
from typing import Self

BLOCK_INPUTS = 32  # Integer kernels round their inputs in blocks of this many.
ID_BASE = 256  # An expert's id is two digits, which any type of float holds.

# RoPE's one set, or LongRoPE's short and long ones, between which a seat's `long_rope` chooses.
FrequencySets = tuple[tuple[float, ...], ...]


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
class Cut:
    """Some rows of a stored matrix. They are held as floats, however that is stored."""

    whole: "Weight"
    first: int
    transposed: bool


@dataclass(frozen=True)
class Shard:
    """One rank's rows or columns of a stored tensor."""

    whole: tuple[int, ...]  # Its shape.
    axis: int
    runs: tuple[range, ...]

    @property
    def indices(self) -> list[int]:
        return [index for run in self.runs for index in run]


@dataclass(frozen=True)
class Weight:
    """A tensor by name. `Weights.bind` fills in how it is stored."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    packing: Packing | None = None  # With the types "int4", "int8" and "fp8".
    offset: float = 0  # Added to what is stored.
    rounds: bool = True  # Whether it may be quantised at load.
    cut: Cut | None = None
    shard: Shard | None = None

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        """Any other weight is small, and every backend holds it as float32."""
        return len(self.shape) == 2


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
        names = [module.name for module in self.modules]
        operands = [*map(str, self.inputs), *(names if len(names) < 4 else [names[0], "..."])]
        call = f"{type(self).__name__}({', '.join(operands)})"
        results = ", ".join(f"{value}[{value.width}]" for value in self.outputs)
        return f"{results} = {call}" if results else call


@dataclass(frozen=True)
class Embed(Op):
    """Looks up each token's row of the module's [vocabulary, width] table."""


@dataclass(frozen=True)
class InputEmbeddings(Op):
    """The input, but for the tokens whose embeddings the step supplies."""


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
class RouterLinear(Linear):
    """Gives the `Route` after it logits in float32, whatever the type of the activations.

    Rounded to 16 bits, close ones would tie or change places, and other experts would be chosen.
    """


@dataclass(frozen=True)
class Grouped(Op):
    """Projects a row by several of the modules, and lays the results side by side.

    A second input, from `Route`, says which; without one it is all of them. Each takes the whole
    first input if it is as wide as their weights, and else its own run of it.
    """

    @property
    def uses(self) -> int:
        return self.outputs[0].width // self.modules[0].weight.shape[0]


@dataclass(frozen=True)
class Routing:
    groups: int = 1
    kept_groups: int = 1
    sigmoid: bool = False  # Or softmax. A group's merit is then its best two, not its best one.
    normalises: bool = False
    scale: float = 1


@dataclass(frozen=True, kw_only=True)
class Route(Op):
    """Chooses experts by their scores plus the module's weight, among the best groups of them.

    It gives their scores, and their ids as all the low digits and then all the high ones.
    """

    routing: Routing


@dataclass(frozen=True)
class Combine(Op):
    """Adds up the runs of the first input, weighted by the second."""


@dataclass(frozen=True, kw_only=True)
class Gated(Op):
    """silu(gate) * up, or the same with the tanh form of GELU."""

    gelu: bool = False


@dataclass(frozen=True, kw_only=True)
class GatedLinear(Op):
    """`Gated` over the projections of one input by two modules."""

    gelu: bool = False


@dataclass(frozen=True, kw_only=True)
class Scale(Op):
    factor: float


@dataclass(frozen=True, kw_only=True)
class Split(Op):
    """Cuts each head of the input into a part for each output."""

    heads: int


@dataclass(frozen=True)
class Join(Op):
    pass


@dataclass(frozen=True, kw_only=True)
class SaveHidden(Op):
    """Saves the input at each sequence's last few positions, for a later `PreviousHidden`."""

    positions: int


@dataclass(frozen=True)
class PreviousHidden(Op):
    """The input at the position before each token, or what was kept of it. Zeros at position 0."""


@dataclass(frozen=True)
class Add(Op):
    pass


@dataclass(frozen=True, kw_only=True)
class Angles(Op):
    """scale * (cos | sin) of each token's position times each frequency."""

    frequencies: FrequencySets
    scale: float
    short_context: int = 0  # With two sets, the longest sequence that takes the first.


@dataclass(frozen=True, kw_only=True)
class Rope(Op):
    """Turns the start of each head by the second input's n angles, as the pairs (i, i + n).

    If `interleaved`, they are read from the places (2i, 2i + 1).
    """

    head_dim: int
    interleaved: bool


@dataclass(frozen=True, kw_only=True)
class FusedRope(Rope):
    """`Rope` with its `Angles` inside."""

    frequencies: FrequencySets
    magnitude: float


@dataclass(frozen=True, kw_only=True)
class Attention(Op):
    """Writes keys and values to its layer's part of the pages, then attends over the past."""

    layer: str = field(compare=False)
    scale: float
    key_heads: int = 1
    window: int = 0  # The keys that a token sees, its own included; 0 for all.
    first_key: int = 0

    @property
    def head_dim(self) -> int:
        return self.inputs[1].width // self.key_heads

    @property
    def heads(self) -> int:
        return self.inputs[0].width // self.head_dim

    @property
    def cached_per_token(self) -> int:
        return self.inputs[1].width + self.inputs[2].width


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """Takes queries, a latent, the rest of the key, and the rest of each query.

    Every head has the latent as its value, and as the start of its key.
    """


@dataclass(frozen=True, kw_only=True)
class ExpandedAttention(Op):
    """MLA without absorption, for the long spans that its `LatentAttention` then leaves out.

    It takes queries and their tails, expands the cached latents into each head's keys and values,
    and writes those spans' rows of its third input, in which the other spans have their results.
    """

    heads: int
    absorbed: LatentAttention = field(compare=False)
    keys: tuple[Weight, ...] = field(compare=False)  # For each head.
    values: tuple[Weight, ...] = field(compare=False)

    @property
    def key_dim(self) -> int:
        return self.inputs[0].width // self.heads

    @property
    def value_dim(self) -> int:
        return self.inputs[2].width // self.heads


@dataclass(frozen=True, kw_only=True)
class RotaryAttention(Attention):
    """First applies its two modules' norms, if it has any, and `Rope` to the queries and keys.

    It may overwrite the queries.
    """

    frequencies: FrequencySets
    magnitude: float
    eps: float


@dataclass(frozen=True, kw_only=True)
class Collective(Op):
    """The sum of every rank's input, or if it `gathers`, those inputs side by side."""

    gathers: bool


@dataclass(frozen=True)
class TakeRows(Op):
    """Brings the tokens that need logits from the body into the head."""


@dataclass(frozen=True)
class Sample(Op):
    """Scores or draws the next token of each row."""


# The ops that read or write what a sequence keeps between steps.
STATEFUL = Attention | ExpandedAttention | SaveHidden


def signature(ops: Sequence[Op]) -> Hashable:
    """Equal for runs of ops that differ only in the names of their values and weights."""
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
    def projection(self) -> Op:
        """The linear that makes the logits."""
        return next(op for op in reversed(self.head) if isinstance(op, Linear))

    @property
    def cached_per_token(self) -> int:
        return sum(op.cached_per_token for op in self.body if isinstance(op, Attention))

    @property
    def short_context(self) -> int:
        """LongRoPE's original length, or 0. Only a graph that is not yet lowered knows it."""
        return max((op.short_context for op in self.body if isinstance(op, Angles)), default=0)

    def cache_offsets(self) -> dict[str, int]:
        """Where each layer's numbers start, among those that are cached for a token."""
        layers = [op for op in self.body if isinstance(op, Attention)]
        starts = accumulate((op.cached_per_token for op in layers), initial=0)
        return {op.layer: start for op, start in zip(layers, starts, strict=False)}

    def modules(self) -> Iterator[Module]:
        for op in self.ops:
            yield from op.modules

    def weights(self) -> list[Weight]:
        """Each weight once, however many modules share it."""
        found = (weight for module in self.modules() for weight in (module.weight, module.bias))
        return list(dict.fromkeys(weight for weight in found if weight))

    def pruned(self) -> Self:
        """Without the ops that reach neither the head nor a later step."""
        kept, needed = [], {value for op in self.head for value in op.inputs}
        for op in reversed(self.body):
            if isinstance(op, STATEFUL) or needed.intersection(op.outputs):
                needed.update(op.inputs)
                kept.append(op)
        return replace(self, body=tuple(reversed(kept)))

    def map_modules(self, change: Callable[[Module], Module]) -> Self:
        def changed(ops: tuple[Op, ...]) -> tuple[Op, ...]:
            return tuple(replace(op, modules=tuple(map(change, op.modules))) for op in ops)

        return replace(self, body=changed(self.body), head=changed(self.head))

    def __str__(self) -> str:
        body, head = ("".join(f"  {op}\n" for op in ops) for ops in (self.body, self.head))
        return f"body:\n{body}head:\n{head}"
