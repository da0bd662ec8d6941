"""What a layout of ranks sends, and the smallest layout that holds a model."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from playhead.backends.contract import Backend, DeviceMemory, Layout
from playhead.checkpoint.weights import Weights
from playhead.errors import PlayheadError, SettingsError
from playhead.graph.context_parallel import copied_layers, has_latents
from playhead.graph.ops import ITEM_BYTES, AllToAll, Collective, Grouped, Op
from playhead.graph.sharding import check_ranks
from playhead.graph.stages import choose_cuts, count_layers
from playhead.models.model import Model
from playhead.runtime.plan.model import ModelSpec
from playhead.runtime.plan.plan import make_plan
from playhead.settings import Settings
from playhead.step import ceil_div

MOST_DEVICES = 64
_MOST_IN_A_STAGE = 8  # The devices that one machine's fast links usually join.
_EVEN = 1.01  # Slices that take no more than this over their share are as good as whole experts.


class Traffic(NamedTuple):
    """The bytes of activations that a stage's busiest rank sends."""

    within_stage: int
    to_next_stage: int


class Ranks(NamedTuple):
    """A layout of devices. Each field is the setting of the same name."""

    tp_size: int
    pp_size: int
    ep_size: int = 1
    decode_context_parallel_size: int = 1

    @property
    def devices(self) -> int:
        return self.tp_size * self.pp_size

    def __str__(self) -> str:
        flags = " ".join(
            f"--{name.replace('_', '-')} {size}"
            for name, size in self._asdict().items()
            if size > 1 or name not in self._field_defaults
        )
        return f"{flags}, on {self.devices} device{'s' * (self.devices > 1)}"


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
            on_cpu = backend.platform.name == "cpu"
            if isinstance(op, AllToAll):
                whole = op.outputs[0].width * item_bytes
                total += (settings.tp_size - 1) * whole if on_cpu else others * whole // op.ranks
            elif on_cpu:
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
    """Returns the fewest devices that hold the model and a whole context, in the fewest stages.

    It has expert or context parallelism only if that saves a device or a stage.
    """
    search = _Search(spec, weights, drafter, settings, backend, available)
    for tp_size in range(1, _MOST_IN_A_STAGE + 1):
        with suppress(PlayheadError):  # The model cannot be sharded so.
            search.try_stages_of(tp_size)
    return search.best


@dataclass
class _Search:
    """Tries stages of ever more ranks, from one. Each share and each plan takes seconds."""

    spec: ModelSpec
    weights: Weights | None
    drafter: Model | None
    settings: Settings
    backend: Backend
    available: DeviceMemory
    best: Ranks | None = None
    _whole_bytes: int = 1
    _whole_expert_bytes: int = 0

    def try_stages_of(self, tp_size: int) -> None:
        whole = self.spec.model
        for graph in filter(None, (whole.graph, whole.drafting)):
            check_ranks(graph, tp_size)
        if not self._stage_counts(tp_size, self._whole_bytes // tp_size):
            return
        plain = self._share(Ranks(tp_size, 1))
        if tp_size == 1:
            self._whole_bytes = self._bytes(plain.graph.ops)
            self._whole_expert_bytes = self._expert_bytes(plain)
        # Whole experts are smaller only than slices that are uneven, or padded to whole groups.
        wastes = tp_size * self._expert_bytes(plain) > _EVEN * self._whole_expert_bytes
        for ep_size in (1, tp_size) if wastes else (1,):
            size = self._bytes(plain.graph.ops) if ep_size == 1 else self._whole_bytes // tp_size
            for dcp_size in _context_sizes(whole, tp_size):
                ranks = Ranks(tp_size, 1, ep_size, dcp_size)
                if self._stage_counts(tp_size, size):
                    self._try(ranks, plain if ep_size == dcp_size == 1 else self._share(ranks))

    def _try(self, ranks: Ranks, share: Model) -> None:
        counts = self._stage_counts(ranks.tp_size, self._bytes(share.graph.ops))
        if pp_size := _first(counts, lambda n: self._fits(share, ranks._replace(pp_size=n))):
            self.best = ranks._replace(pp_size=pp_size)

    def _stage_counts(self, tp_size: int, weight_bytes: int) -> range:
        """Returns those that could hold a rank's share of the weights, and would beat the best."""
        whole, best = self.spec.model, self.best
        # With as many devices, only larger stages are better.
        devices = best.devices - (best.tp_size == tp_size) if best else MOST_DEVICES
        most = min(devices // tp_size, count_layers(whole.graph, whole.drafting))
        return range(max(1, ceil_div(weight_bytes, self.available.free)), most + 1)

    def _share(self, ranks: Ranks) -> Model:
        tp_size, _, ep_size, dcp_size = ranks
        spec = replace(self.spec, ranks=tp_size, ep_size=ep_size, dcp_size=dcp_size)
        return spec.bind(self.weights)

    def _fits(self, share: Model, ranks: Ranks) -> bool:
        whole, settings = self.spec.model, self.settings
        asked = replace(settings, **ranks._asdict(), nnodes=1, node_rank=0)
        staged = replace(share, cuts=choose_cuts(whole.graph, whole.drafting, ranks.pp_size))
        try:
            plan = make_plan(staged, asked, self.backend, self.available, self.drafter)
        except SettingsError:
            return False
        context = plan.layout.capacity.context
        return plan.longest_request >= min(context, settings.max_total_tokens or context)

    def _bytes(self, listed: Iterable[Op]) -> int:
        weights = {module.weight for op in listed for module in op.modules}
        return sum(map(self.backend.weight_bytes, weights))

    def _expert_bytes(self, share: Model) -> int:
        return self._bytes(op for op in share.graph.ops if isinstance(op, Grouped) and op.is_routed)


def _context_sizes(whole: Model, tp_size: int) -> Iterator[int]:
    """Yields 1, and then the largest `--decode-context-parallel-size` that shards any cache."""
    yield 1
    for size in range(tp_size, 1, -1):
        is_copied = copied_layers(whole.graph, whole.drafting, tp_size, size)
        if tp_size % size == 0 and (is_copied or has_latents(whole.graph)):
            yield size
            return


def _first(sizes: range, fits: Callable[[int], bool]) -> int | None:
    """Returns the first size that fits. It is most likely an early one, and each try is slow."""
    start, width = 0, 1
    while start < len(sizes):
        tried = sizes[start : start + width]
        if fits(tried[-1]):
            return tried[bisect_left(tried[:-1], True, key=fits)]
        start, width = start + width, max(1, start + width)
    return None
