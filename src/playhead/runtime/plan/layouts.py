"""What a layout of ranks sends, and the smallest layout that holds a model."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from playhead.backends.contract import Backend, DeviceMemory, Layout
from playhead.checkpoint.weights import Weights
from playhead.errors import PlayheadError, SettingsError
from playhead.graph.ops import ITEM_BYTES, Collective, Op
from playhead.graph.sharding import check_ranks
from playhead.graph.stages import choose_cuts, count_layers
from playhead.models.model import Model
from playhead.runtime.plan.model import ModelSpec
from playhead.runtime.plan.plan import make_plan
from playhead.settings import Settings
from playhead.step import ceil_div

MOST_DEVICES = 64
_MOST_IN_A_STAGE = 8  # The devices that one machine's fast links usually join.


class Traffic(NamedTuple):
    """The bytes of activations that a stage's busiest rank sends."""

    within_stage: int
    to_next_stage: int


class Ranks(NamedTuple):
    """A layout of devices."""

    tp_size: int
    pp_size: int

    def __str__(self) -> str:
        devices = self.tp_size * self.pp_size
        flags = f"--tp-size {self.tp_size} --pp-size {self.pp_size}"
        return f"{flags}, on {devices} device{'s' * (devices > 1)}"


def traffic(
    layout: Layout, tokens: int, rows: int, settings: Settings, backend: Backend
) -> Traffic:
    """Returns what is sent in a step of so many tokens, of which `rows` need logits."""
    graph, item_bytes = layout.graph, ITEM_BYTES[layout.dtype]

    def sent(listed: Sequence[Op]) -> int:
        """Returns the bytes for one row, as `SocketGroup` sends them, or NCCL in a ring."""
        total = 0
        for op in (op for op in listed if isinstance(op, Collective)):
            part, others = op.inputs[0].width * item_bytes, op.ranks - 1
            if backend.platform.name == "cpu":
                total += others * op.outputs[0].width * ITEM_BYTES["float32"]
            elif op.gathers or settings.enable_deterministic_inference:
                total += others * part
            else:
                total += 2 * others * part // op.ranks
        return total

    crossing = sum(value.width for value in graph.sent) * item_bytes
    return Traffic(tokens * sent(graph.body) + rows * sent(graph.head), tokens * crossing)


def smallest_layout(
    spec: ModelSpec,
    weights: Weights | None,
    drafter: Model | None,
    settings: Settings,
    backend: Backend,
    available: DeviceMemory,
) -> Ranks | None:
    """Returns the fewest devices that hold the model and a whole context, in the fewest stages."""
    whole, best = spec.model, None

    def fits(share: Model, tp_size: int, pp_size: int) -> bool:
        asked = replace(
            settings,
            tp_size=tp_size,
            pp_size=pp_size,
            nnodes=1,
            node_rank=0,
            decode_context_parallel_size=1,
        )
        cuts = choose_cuts(whole.graph, whole.drafting, pp_size)
        try:
            plan = make_plan(replace(share, cuts=cuts), asked, backend, available, drafter)
        except SettingsError:
            return False
        context = plan.layout.capacity.context
        return plan.longest_request >= min(context, settings.max_total_tokens or context)

    least = 1  # No layout with fewer devices holds the weights.
    for tp_size in range(1, _MOST_IN_A_STAGE + 1):
        devices = best.tp_size * best.pp_size if best else MOST_DEVICES
        if ceil_div(least, tp_size) * tp_size > devices:
            continue
        try:
            for graph in filter(None, (whole.graph, whole.drafting)):
                check_ranks(graph, tp_size)
            share = replace(spec, ranks=tp_size, dcp_size=1).bind(weights)
        except PlayheadError:  # The model cannot be sharded so.
            continue
        fewest = ceil_div(sum(map(backend.weight_bytes, share.graph.weights())), available.free)
        least = fewest if tp_size == 1 else least
        most = min(devices // tp_size, count_layers(whole.graph, whole.drafting))
        if pp_size := _first(range(fewest, most + 1), partial(fits, share, tp_size)):
            best = Ranks(tp_size, pp_size)
    return best


def _first(sizes: range, fits: Callable[[int], bool]) -> int | None:
    """Returns the first size that fits. It is most likely an early one, and each try is slow."""
    start, width = 0, 1
    while start < len(sizes):
        tried = sizes[start : start + width]
        if fits(tried[-1]):
            return tried[bisect_left(tried[:-1], True, key=fits)]
        start, width = start + width, max(1, start + width)
    return None
