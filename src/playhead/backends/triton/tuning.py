"""Measures the candidate tiles of a model's products on the device, and picks the fastest."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby, product
from typing import NamedTuple

from triton.runtime.errors import OutOfResources

from playhead.backends.contract import Layout
from playhead.backends.device.compile_cache import compile_cache
from playhead.backends.device.runtime import Runtime, torch_dtype
from playhead.backends.triton.compiling import compile_all
from playhead.backends.triton.kernels.common import INTERPRETED
from playhead.backends.triton.launches import Workspace
from playhead.backends.triton.table import Choice, Problem, Tile, TileTable
from playhead.backends.triton.target import RELEASE, current_target
from playhead.backends.triton.tiles import Scratch, power_of_two
from playhead.backends.triton.trials import ProductTrial, Shape, random_matrices
from playhead.errors import EngineError
from playhead.graph import ops
from playhead.progress import progress_bar
from playhead.step import ceil_div

_WORTH_A_CHANGE = 0.97  # Of the default's time. A smaller gain may be noise.
_MOST_UNROUNDED_ROWS = 64  # Up to here a product is bound by its weights, so inputs stay 16-bit.
_TOLERANCE = 0.1  # Of the largest output. Rounding the inputs to FP8 costs about a third of it.


class Finding(NamedTuple):
    """The fastest choice for one product, and its time beside the default's."""

    problem: Problem
    choice: Choice
    seconds: float
    default_seconds: float


def tune(runtime: Runtime, layout: Layout, threads: int, show_progress: bool) -> Iterator[Finding]:
    dtype, table, shapes = torch_dtype(layout.dtype), TileTable(current_target()), _shapes(layout)
    space = Workspace.of(runtime, Scratch.of(layout, deterministic=False), dtype)
    with progress_bar("Tuning", sum(map(len, shapes.values())), show_progress) as advance:
        for shape, buckets in shapes.items():
            matrices = random_matrices(shape, dtype, runtime.device)
            trials = [ProductTrial(shape, matrices, rows, dtype, space) for rows in buckets]
            choices = [candidates(trial.problem, table) for trial in trials]
            with compile_cache(RELEASE):
                if not INTERPRETED:
                    pairs = zip(trials, choices, strict=True)
                    listed = (trial.launches(each) for trial, some in pairs for each in some)
                    compile_all(runtime, chain.from_iterable(listed), threads)
                for trial, some in zip(trials, choices, strict=True):
                    yield _fastest(runtime, trial, some)
                    advance(1)


def candidates(problem: Problem, table: TileTable) -> list[Choice]:
    """Returns the choices to time, the default first."""
    is_stack, own = problem.matrices > 1, table.own(problem)
    choices: list[Choice] = [own]
    if not is_stack:
        choices = [table.linear(problem), own, "mm"]
        if problem.kind == "fp8" and problem.rows > _MOST_UNROUNDED_ROWS:
            choices.append("scaled_mm")
    if problem.rows <= 64:
        sides = product([problem.rows], (64, 128), (64, 128, 256))
    else:
        sides = product((64, 128, 256), (128, 256), [64])
    fills = (0,) if is_stack or problem.rows > 512 else (0, 1, 2, 4)
    for (rows, outputs, depth), stages, fill in product(sides, (3, 4), fills):
        if rows <= problem.rows and rows * outputs <= 128 * 256 and problem.dtype != "float32":
            choices.append(Tile(rows, outputs, depth, min(8, outputs // 16), stages, fill))
    return [*dict.fromkeys(choices)]


def _fastest(runtime: Runtime, trial: ProductTrial, choices: list[Choice]) -> Finding:
    default, times = choices[0], {}
    expected = trial.result(default)
    with trial.timer(runtime) as seconds:
        for choice in choices:
            with suppress(OutOfResources):
                error = (trial.result(choice) - expected).abs().max() / expected.abs().max()
                if not error <= _TOLERANCE:
                    raise EngineError(f"{choice} and {default} disagree on {trial.problem}")
                times[choice] = seconds(choice)
    best = min(times, key=times.__getitem__)
    if times[best] > _WORTH_A_CHANGE * times[default]:
        best = default
    return Finding(trial.problem, best, times[best], times[default])


def _shapes(layout: Layout) -> dict[Shape, list[int]]:
    """Returns each distinct product, with the largest bucket of each power of two of rows."""
    capacity, shapes = layout.capacity, dict[Shape, dict[int, int]]()
    for graph in layout.graphs:
        for listed, buckets in ((graph.body, capacity.buckets), (graph.head, capacity.row_buckets)):
            for shape in chain.from_iterable(map(_shapes_of, listed)):
                by_rows = shapes.setdefault(shape, {})
                for bucket in buckets:
                    rows = power_of_two(ceil_div(bucket * shape.uses, shape.matrices), 16)
                    by_rows[rows] = max(bucket, by_rows.get(rows, 0))
    return {shape: sorted(by_rows.values()) for shape, by_rows in shapes.items()}


def _shapes_of(op: ops.Op) -> Iterator[Shape]:
    def form(module: ops.Module) -> ops.Weight:
        return ops.Weight("", module.weight.shape, module.weight.dtype, module.weight.packing)

    if isinstance(op, ops.Grouped):
        weight = form(op.modules[0])
        shares_input = op.inputs[0].width == weight.shape[1]
        yield Shape(weight, op.choices, op.uses, shares_input, is_routed=len(op.inputs) > 1)
    elif isinstance(op, ops.Linear) and not isinstance(op, ops.RouterLinear):
        has_bias = any(module.bias for module in op.modules)
        for _, alike in groupby(map(form, op.modules), lambda each: (each.dtype, each.packing)):
            first, *others = alike
            outputs = sum(each.shape[0] for each in (first, *others))
            yield Shape(replace(first, shape=(outputs, first.shape[1])), has_bias=has_bias)
