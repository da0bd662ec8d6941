"""Times each distinct op of a model against its roofline and against plain PyTorch.

An op is run where it stands in a real step, so its inputs, pages and experts are real ones.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from triton.compiler import CompiledKernel

from gpu_checks.checkpoints import RANK
from gpu_checks.forms import Case
from gpu_checks.loads import GREEDY, HeldStep, PlacedOp, fill_cache, held_step, settings_for
from gpu_checks.repeated import FEW_LAYERS, RepeatedModel
from gpu_checks.results import Result, attempted, failure
from gpu_checks.start import release_memory
from gpu_checks.timing import Ceilings, ColdTimer, cold_timer, measure_ceilings
from gpu_checks.torch_ops import TorchOps
from gpu_checks.workers import Turn
from playhead import Engine, SamplingParams
from playhead.graph import ops
from playhead.graph.ops import Op, Value, signature

# Random weights give flat logits. At this temperature a few hundred tokens hold most of the mass.
_SAMPLERS = {
    "top-k and top-p": replace(GREEDY, temperature=0.25, top_k=50, top_p=0.9),
    "top-p": replace(GREEDY, temperature=0.25, top_p=0.9),
}
_NUMBER_BYTES = 2  # Of activations and of adapters.

Row = dict[str, Any]


def measure_kernels(case: Case, folder: Path) -> Iterator[Result | Turn]:
    case = replace(case, layers=case.layers or min(FEW_LAYERS, case.config()["num_hidden_layers"]))
    model = RepeatedModel(case, folder)
    model.write_adapters()
    engine = model.open(settings_for(case), case.layers)
    if (backend := engine.core.model.backend.name) != "triton":
        raise ValueError(f"--kernels measures the triton backend, and this device has {backend}")
    fill_cache(engine)
    passes = list(_passes(case, engine, model.load_adapters(engine)))
    for each in passes:
        each.warm_up()
    release_memory(case)

    yield Turn()
    ceilings = measure_ceilings(case)
    yield ceilings.result()
    table: dict[str, dict[str, Row]] = defaultdict(dict)
    for each in passes:
        for result in attempted(each.load + each.suffix, partial(each.measure, ceilings)):
            yield result
            if result.passed is None:
                table[result.details["op"]][each.load] = result.details
    yield _table(table, case.loads)


@dataclass(frozen=True)
class _Pass:
    """One load with one choice of adapters and sampling, and the ops that it is run for."""

    case: Case
    engine: Engine
    load: str
    suffix: str = ""
    is_wanted: Callable[[Op], bool] = lambda op: True
    adapters: Sequence[str] = ()
    params: SamplingParams = GREEDY

    @property
    def _torch(self) -> TorchOps:
        load = self.case.load(self.load)
        return TorchOps(self.case, load, self.params, min(load.streams, len(self.adapters)))

    def warm_up(self) -> None:
        """PyTorch's libraries load and plan at first use, which need not wait for a turn."""
        graph, load = self.engine.core.model.plan.layout.graph, self.case.load(self.load)
        listed = graph.ops if load.tokens == 1 else graph.body
        for op in {signature([op]): op for op in listed if self.is_wanted(op)}.values():
            with suppress(Exception):  # It is reported when it is measured.
                if work := self._torch.work_for(op, load.streams * load.tokens):
                    work()

    def measure(self, ceilings: Ceilings) -> Iterator[Result]:
        """Yields a result for each distinct op. Every op is run, to give the next its inputs."""
        load, seen = self.case.load(self.load), set()
        repeats = 1 if self.case.tiny else 8 if load.tokens == 1 else 2
        with (
            held_step(self.engine, load, adapters=self.adapters, params=self.params) as step,
            cold_timer(self.case, repeats) as timer,
        ):
            experts = step.experts_in_use()
            for placed in step.ops():
                kernels = _launch_and_list_kernels(placed)
                # A prompt's head has one row, which decode measures.
                is_skipped = load.tokens > 1 and placed.recording is step.program.head
                if isinstance(placed.op, ops.ExpandedAttention):  # It takes only long spans.
                    is_skipped = not step.cost(placed, experts).flops
                key = signature([placed.op])
                if self.is_wanted(placed.op) and not is_skipped and key not in seen:
                    seen.add(key)
                    name = f"{self.load}, {_label(placed.op)}{self.suffix}"
                    try:
                        row = self._row(step, placed, experts, timer, ceilings)
                        yield Result(name, None, "", row | {"kernels": kernels})
                    except Exception as error:
                        yield failure(name, error)

    def _row(
        self,
        step: HeldStep,
        placed: PlacedOp,
        experts: dict[Value, int],
        timer: ColdTimer,
        ceilings: Ceilings,
    ) -> Row:
        op, cost = placed.op, step.cost(placed, experts)
        # Where `ExpandedAttention` takes the span, this op only copies its latents to the cache.
        only_stores = isinstance(op, ops.LatentAttention) and not cost.flops
        values = 2 * op.inputs[1:3] if only_stores else (*op.inputs, *op.outputs)
        numbers = placed.rows * sum(value.width for value in values)
        patched = RANK * sum(sum(m.weight.shape) for m in op.modules) if step.adapters else 0
        moved = cost.bytes + _NUMBER_BYTES * (numbers + step.adapters * patched)
        flops = cost.flops + cost.integer_ops + 2 * placed.rows * patched
        roofline = max(moved / ceilings.bytes_per_second, flops / ceilings.flops_per_second)
        row = {
            "op": _label(op) + self.suffix,
            "load": self.load,
            "modules": [module.name for module in op.modules[:3]],
            "rows": placed.rows,
            "seconds": timer.seconds(placed.launch),
            "roofline_seconds": roofline,
            "torch_seconds": None,
            "bytes": moved,
            "flops": flops,
        }
        try:
            if not only_stores and (theirs := self._torch.work_for(op, placed.rows)):
                row["torch_seconds"] = timer.seconds(theirs)
        except Exception as error:  # PyTorch may have no kernel for these sizes.
            row["torch_error"] = f"{error!r:.400}"
        return row


def _passes(case: Case, engine: Engine, adapters: Sequence[str]) -> Iterator[_Pass]:
    for load in case.loads:
        yield _Pass(case, engine, load)
    for load in case.loads if adapters else ():
        yield _Pass(case, engine, load, " with adapters", _is_adapted, adapters)
    for name, params in _SAMPLERS.items():
        for load in case.loads:
            if case.load(load).tokens == 1:
                yield _Pass(case, engine, load, f" {name}", _is_sampler, params=params)


def _is_adapted(op: Op) -> bool:
    return any(module.name.endswith("_proj") for module in op.modules)


def _is_sampler(op: Op) -> bool:
    return isinstance(op, ops.Sample)


def _launch_and_list_kernels(placed: PlacedOp) -> list[dict[str, Any]]:
    """Runs an op, and returns what each of its Triton kernels takes. The interpreter has none."""
    # Triton calls this method at every launch.
    with patch.object(CompiledKernel, "launch_metadata", autospec=True) as seen:
        seen.return_value = None
        placed.launch()
    return [
        {
            "name": kernel.name,
            "grid": list(grid),
            "registers": kernel.n_regs,
            "spills": kernel.n_spills,
            "shared_bytes": kernel.metadata.shared,
            "warps": kernel.metadata.num_warps,
            "stages": kernel.metadata.num_stages,
        }
        for kernel, grid, *_ in (call.args for call in seen.call_args_list)
    ]


def _label(op: Op) -> str:
    """Names an op by its kind and its sizes: a matrix's outputs by its inputs, or else widths."""
    kind, matrices = type(op).__name__, [m.weight for m in op.modules if len(m.weight.shape) == 2]
    if not matrices or isinstance(op, ops.Attention):
        window = f" in {op.window}" if isinstance(op, ops.Attention) and op.window else ""
        return f"{kind} {'+'.join(str(value.width) for value in op.inputs)}{window}"
    first = matrices[0]
    stored = f" {first.dtype}" if first.packing else ""
    if isinstance(op, ops.Grouped):
        return f"{kind} {op.uses}/{len(matrices)} {first.shape[0]}x{first.shape[1]}{stored}"
    return f"{kind} {sum(each.shape[0] for each in matrices)}x{first.shape[1]}{stored}"


def _table(table: dict[str, dict[str, Row]], loads: Sequence[str]) -> Result:
    def cell(row: Row | None) -> str:
        if not row:
            return "-"
        seconds, theirs = row["seconds"], row["torch_seconds"]
        text = f"{1e6 * seconds:.{int(seconds < 1e-4)}f} {row['roofline_seconds'] / seconds:.0%}"
        text += f" {theirs / seconds:.2f}x" if theirs else ""
        return text + " spills" * any(kernel["spills"] for kernel in row["kernels"])

    lines = [f"microseconds, share of the roofline, speed against PyTorch: {' | '.join(loads)}"]
    for label, rows in table.items():
        lines.append(f"  {label:<30} {' | '.join(f'{cell(rows.get(load)):<15}' for load in loads)}")
    return Result("ops", None, "\n".join(line.rstrip() for line in lines), {})
