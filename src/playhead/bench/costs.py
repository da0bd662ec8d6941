"""The least that an op must read and compute, from its shapes alone."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from playhead.backends.contract import Layout
from playhead.backends.device.sizes import ITEM_BYTES
from playhead.graph import ops
from playhead.graph.ops import Op, Weight
from playhead.step import Step


class Cost(NamedTuple):
    """Activations are left out of the bytes, because they stay in the CPU's caches."""

    bytes: float = 0
    flops: float = 0
    integer_ops: float = 0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(self, other, strict=True)))


def op_cost(
    op: Op, rows: int, step: Step, layout: Layout, weight_bytes: Callable[[Weight], int]
) -> Cost:
    cost = Cost()
    if isinstance(op, ops.Linear | ops.GatedLinear | ops.Grouped):
        used = op.uses / len(op.modules) if isinstance(op, ops.Grouped) else 1
        read = 1 - (1 - used) ** rows  # If experts are chosen at random.
        for weight in (module.weight for module in op.modules):
            work, integer = 2 * rows * used * weight.size, weight.dtype in ("int4", "int8")
            cost = cost.plus(
                Cost(read * weight_bytes(weight), work * (not integer), work * integer)
            )
    elif isinstance(op, ops.Attention):
        per_key = op.cached_per_token * ITEM_BYTES[layout.cache_dtype]
        for span in step:
            seen = np.arange(span.start + 1, span.end + 1).clip(max=op.window or span.end)
            keys = int(seen[0]) + len(seen) - 1
            cost = cost.plus(Cost(keys * per_key, 4 * op.inputs[0].width * int(seen.sum())))
    return cost
