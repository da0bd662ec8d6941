"""Checks one op of each shape in each form that its launches take, and remembers a pass."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from playhead.adapters.patch import Adapter, Patch
from playhead.backends.contract import Layout
from playhead.backends.device.compile_cache import cache_root
from playhead.backends.device.runtime import Runtime
from playhead.backends.device.weights import DeviceWeights
from playhead.backends.triton.bucketed import Bucketed, Variant
from playhead.backends.triton.launches import Frame, KernelLaunch, Launch
from playhead.backends.triton.lists import WorkLists
from playhead.backends.triton.self_check.references import compare
from playhead.backends.triton.self_check.step import ADAPTER_SLOT, TrialStep
from playhead.backends.triton.self_check.trial import Trial
from playhead.backends.triton.target import RELEASE
from playhead.checkpoint.drafters import PREFIX
from playhead.checkpoint.tensors import Floats
from playhead.errors import SettingsError
from playhead.graph import ops
from playhead.graph.ops import Op, signature
from playhead.progress import progress_bar
from playhead.step_buffers import StepBuffers

_ENOUGH_ROWS = 512  # Several of the tallest tile. A larger bucket is run only for a new form.
_RANK = 8
# A near tie between two experts or two tokens may fall either way, but not with each of 3 seeds.
_TRIES_WITH_TIES = 3


@dataclass(frozen=True)
class SelfCheck:
    """The check of the Triton kernels against PyTorch at start.

    It must run while the step buffers are all zeros, which is how it leaves them.
    """

    runtime: Runtime
    layout: Layout
    frame: Frame
    weights: DeviceWeights
    make_lists: Callable[[StepBuffers], WorkLists]
    parts: Sequence[Bucketed]

    def run(self, show_progress: bool) -> None:
        """Raises a `SettingsError` at the first mismatch. Every kernel must have been compiled."""
        record = self._record_of_pass()
        with suppress(OSError):
            if record and record.exists():
                return
        cases = [*self._cases()]
        with progress_bar("Checking kernels", len(cases), show_progress) as advance:
            for case in cases:
                self._check(*case)
                advance(1)
        for tensor in self.frame.buffers.values():
            tensor.zero_()
        self.runtime.release_spare_memory()
        with suppress(OSError):  # Compiling has already warned of a cache that cannot be kept.
            if record:
                record.parent.mkdir(parents=True, exist_ok=True)
                record.touch()

    def _distinct_ops(self) -> Iterator[tuple[Bucketed, int]]:
        for part in self.parts:
            for index in sorted(part.distinct):
                if not isinstance(part.ops[index], ops.Collective):
                    yield part, index

    def _cases(self) -> Iterator[tuple[Bucketed, int, Variant]]:
        """Yields the variants in which an op has a launch that none before has had."""

        def preference(variant: Variant) -> tuple[bool, bool, int]:
            bucket, adapted = variant
            return adapted, bucket > _ENOUGH_ROWS, abs(bucket - _ENOUGH_ROWS)

        seen: dict[Hashable, set[Hashable]] = {}
        for part, index in self._distinct_ops():
            own = seen.setdefault(signature([part.ops[index]]), set())
            for variant in sorted(part.variants, key=preference):
                forms = {*map(_form, part.launches(variant, [index]))}
                if forms - own:
                    own |= forms
                    yield part, index, variant

    def _check(self, part: Bucketed, index: int, variant: Variant) -> None:
        op, (bucket, adapted) = part.ops[index], variant
        pool = self.frame.pool
        if adapted:
            pool.set(ADAPTER_SLOT, pool.prepare(_random_adapter(op, self.layout.graph.vocab)))
        for seed in range(_TRIES_WITH_TIES if isinstance(op, ops.Route | ops.Sample) else 1):
            comparisons = compare(self._trial(part, op, variant, seed))
            if not (mismatch := next(filter(None, (c.mismatch() for c in comparisons)), None)):
                pool.set(ADAPTER_SLOT, None)
                return
        named = f" of {op.modules[0].name}" if op.modules else ""
        raise SettingsError(
            f"Triton's {type(op).__name__}{named} does not match PyTorch's on "
            f"{self.runtime.description}, with {bucket} rows{' and an adapter' * adapted}: "
            f"{mismatch}; use --backend torch"
        )

    def _trial(self, part: Bucketed, op: Op, variant: Variant, seed: int) -> Trial:
        (bucket, adapted), in_head = variant, isinstance(part.ops[-1], ops.Sample | ops.Emit)
        frame = replace(self.frame, rows=bucket, adapted=adapted)
        step = TrialStep(self.layout, op, bucket, in_head, adapted, seed)
        lists = self.make_lists(step.buffers)
        lists.update()
        step.copy_to(frame.buffers, lists.arrays)

        def launch(wanted: Op) -> None:
            for each in part.launches(variant, [part.ops.index(wanted)]):
                each()

        return Trial(
            op=op,
            frame=frame,
            step=step,
            lists=lists.arrays,
            adapted=lists.runs["head" if in_head else "body"],
            weights=self.weights,
            launch=launch,
            maker=lambda value: next(each for each in part.ops if value in each.outputs),
            generator=torch.Generator(self.runtime.device).manual_seed(seed),
        )

    def _record_of_pass(self) -> Path | None:
        """Returns the file that says that this code has passed with these shapes on this device."""
        layout, checked = self.layout, [part.ops[i] for part, i in self._distinct_ops()]
        weights = (op.modules[0].weight for op in checked if op.modules)
        matrices = [self.weights.matrix(weight) for weight in weights if weight.packing]
        facts = (
            (self.runtime.description, torch.__version__, self.frame.table),
            (
                layout.dtype,
                layout.cache_dtype,
                replace(layout.capacity, blocks=0, adapter_bytes=0, state_reserve=0),
            ),
            [signature([op]) for op in checked],
            [(matrix.order is None, matrix.input_scales is None) for matrix in matrices],
        )
        digest = hashlib.sha256(repr(facts).encode())
        for source in sorted(Path(__file__).parents[2].rglob("*.py")):
            digest.update(source.read_bytes())
        try:
            return cache_root() / RELEASE / "checked" / digest.hexdigest()
        except RuntimeError:  # The user has no home.
            return None


def _form(launch: Launch) -> Hashable:
    """Returns what selects the compiled code: a kernel with its constants, or a library's call."""
    if not isinstance(launch, KernelLaunch):
        return launch.func if isinstance(launch, partial) else None
    return launch.kernel.fn, *(
        (name, value)
        for name, value in launch.arguments.items()
        if value is None or name.isupper() or name.startswith("num_")
    )


def _random_adapter(op: Op, vocab: int) -> Adapter:
    """Patches one op's modules, or its first and last experts, with updates of about unit size."""
    random, modules, patches = np.random.default_rng(0), op.modules, {}
    if isinstance(op, ops.Grouped):
        modules = (modules[0], modules[-1])

    def uniform(*shape: int) -> Floats:
        return 2 * random.random(shape, np.float32) - 1

    for module in modules:
        if module.name.startswith(PREFIX):  # No adapter changes a drafter's.
            continue
        outputs, *rest = module.weight.shape
        if not rest:
            patches[module.name] = Patch(output_scale=1 + uniform(outputs))
            continue
        if isinstance(op, ops.Embed):
            down, outputs, scale = uniform(outputs, _RANK), rest[0], 1.0
        else:
            down, scale = uniform(_RANK, rest[0]), rest[0] ** -0.5
        if isinstance(op, ops.Linear) and module is modules[-1]:  # With the logits' spare columns.
            others = sum(each.weight.shape[0] for each in modules[:-1])
            outputs = sum(value.width for value in op.outputs) - others
        patches[module.name] = Patch(
            down=down.astype(np.float16),
            up=uniform(outputs, _RANK).astype(np.float16),
            scale=scale,
            output_scale=1 + uniform(outputs),
        )
    return Adapter(vocab, patches)
