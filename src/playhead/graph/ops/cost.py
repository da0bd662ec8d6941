"""The least that an op must read and compute, which a profile compares with what it took."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from playhead.graph.ops.values import Module, Weight


class Cost(NamedTuple):
    """Activations are left out of the bytes, because they stay in the CPU's caches."""

    bytes: float = 0
    flops: float = 0
    integer_ops: float = 0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(self, other, strict=True)))


@dataclass(frozen=True)
class Load:
    """The step that a cost is asked for, and how the backend holds what it reads."""

    rows: int  # Tokens in the body, or rows in the head.
    spans: Sequence[range]  # The positions of each sequence.
    weight_bytes: Callable[[Weight], int]
    cache_dtype: str
    longest_absorbed: int | None = None  # `ExpandedAttention` takes longer spans, if there is one.

    def is_expanded(self, span: range) -> bool:
        return self.longest_absorbed is not None and len(span) > self.longest_absorbed

    def products(self, modules: Sequence[Module], used: float = 1) -> Cost:
        """Returns the cost of matrices of which each row uses a share, chosen at random."""
        cost, read = Cost(), 1 - (1 - used) ** self.rows
        for weight in (module.weight for module in modules):
            size, work = read * self.weight_bytes(weight), 2 * self.rows * used * weight.size
            is_integer = weight.packing is not None and weight.dtype != "fp8"
            cost = cost.plus(Cost(size, integer_ops=work) if is_integer else Cost(size, work))
        return cost
