"""`playhead profile`: times each op of a replay against this machine's ceilings."""

import argparse
from dataclasses import replace
from functools import reduce
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from playhead.backends.cpu.backend import CpuBackend
from playhead.backends.cpu.ceilings import CeilingMeter, Ceilings
from playhead.cli.bench.profile import Profiler, Row, Shape, as_trace, summarise
from playhead.cli.flags import (
    Commands,
    add_flag,
    add_model_flags,
    at_least,
    output_file,
    read_model,
    read_settings,
)
from playhead.engine.loading import load
from playhead.errors import SettingsError
from playhead.graph.ops import Cost
from playhead.progress import print_summary
from playhead.runtime.plan.host import read_host
from playhead.runtime.plan.plan import Plan
from playhead.step import pages_for


def add_command(commands: Commands) -> None:
    parser = commands.add_parser(
        "profile",
        help="time each op of a replay against this machine's ceilings",
        usage="playhead profile MODEL [options]",
    )
    add_model_flags(parser)
    step = parser.add_argument_group("the step (default: decode of 1 and of 16, and a prefill)")
    add_flag(step, "--requests", "default: 1", type=at_least(1))
    add_flag(step, "--tokens", "of each request (default: 1, a decode)", type=at_least(1))
    add_flag(step, "--cached", "tokens before those (default: 64)", type=at_least(0))
    add_flag(step, "--repeats", "the median counts (default: 9)", type=at_least(1), default=9)
    add_flag(step, "--trace", "write a Perfetto trace here", type=output_file, metavar="FILE")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    settings, host = read_settings(args), read_host()
    elsewhere = {settings.backend, settings.device} - {"auto", "cpu"}
    if elsewhere or settings.disable_cuda_graph or settings.ranks > 1:
        raise SettingsError("profile times replays of the cpu backend; leave out what changes that")
    if settings.speculation:
        raise SettingsError("profile times no drafting; leave out the flags for speculation")
    loaded = load(read_model(args), replace(settings, backend="cpu"), host, show_progress=True)
    shapes = _shapes(args, loaded.plan)
    assert isinstance(loaded.backend, CpuBackend)
    meter = CeilingMeter(loaded.backend.device, loaded.plan.layout.weights())
    print_summary(loaded.summary)

    console = Console(highlight=False)
    profiler = Profiler(loaded.runner.program, loaded.plan.layout, loaded.backend.bytes_read)
    profiles = {}
    for shape in shapes:
        profiles[shape] = profiler.run(shape, args.repeats, meter.sample)
        ceilings = meter.take_median()
        console.print(_table(shape, summarise(profiles[shape]), ceilings))
        console.print(
            f"Ceilings {ceilings.bytes_per_second / 1e9:.1f} GB/s read, "
            f"{ceilings.flops_per_second / 1e9:.0f} GFLOP/s, "
            f"{ceilings.integer_ops_per_second / 1e9:.0f} GOP/s on integers"
        )
    if args.trace:
        Path(args.trace).write_text(as_trace(profiles))
    return 0


def _shapes(args: argparse.Namespace, plan: Plan) -> list[Shape]:
    """Returns the steps to profile: the one that the flags describe, or the three defaults."""
    capacity = plan.layout.capacity
    shapes = [
        Shape(args.requests or 1, args.tokens or 1, 64 if args.cached is None else args.cached)
    ]
    if capacity.whole_texts:
        if args.cached:
            raise SettingsError("--cached: this model takes each text whole, and caches none")
        tokens = args.tokens or min(64, capacity.context - 1)
        shapes = [
            Shape(args.requests or min(capacity.seats, capacity.tokens // tokens) or 1, tokens, 0)
        ]
    elif (args.requests, args.tokens, args.cached) == (None, None, None):
        prefill = Shape(1, min(capacity.tokens, plan.longest_request - 1), 0)
        shapes += [replace(shapes[0], requests=min(16, capacity.seats)), prefill]
    for shape in shapes:
        end = shape.context + shape.tokens
        blocks = pages_for(end) * capacity.tables + capacity.state_blocks
        for flag, fits in {
            "--max-running-requests": shape.requests <= capacity.seats,
            "--chunked-prefill-size": shape.requests * shape.tokens <= capacity.tokens,
            "--context-length": end < capacity.context,
            "--max-total-tokens": shape.requests * blocks < capacity.blocks,
        }.items():
            if not fits:
                raise SettingsError(f"{shape}: this step is larger than {flag} allows")
    return shapes


def _table(shape: Shape, rows: list[Row], ceilings: Ceilings) -> Table:
    seconds, cost = sum(row.seconds for row in rows), reduce(Cost.plus, (row.cost for row in rows))
    title = f"\n{shape}: {shape.requests * shape.tokens / seconds:,.0f} tokens/s"
    table = Table(
        "Op",
        title=title,
        title_justify="left",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
    )
    for heading in ("Runs", "ms", "Share", "GB/s", "GFLOP/s", "Of ceiling"):
        table.add_column(heading, justify="right")
    for row in (*rows, Row("All", sum(row.launches for row in rows), seconds, cost)):
        work = row.cost.flops + row.cost.integer_ops
        reading = row.cost.bytes / ceilings.bytes_per_second
        computing = (
            row.cost.flops / ceilings.flops_per_second
            + row.cost.integer_ops / ceilings.integer_ops_per_second
        )
        rates = [f"{amount / row.seconds / 1e9:.1f}" for amount in (row.cost.bytes, work)]
        least, limit = max((reading, "read"), (computing, "math"))
        table.add_row(
            row.label,
            str(row.launches),
            f"{1000 * row.seconds:.2f}",
            f"{row.seconds / seconds:.1%}",
            *([*rates, f"{least / row.seconds:.0%} {limit}"] if work else []),
        )
    return table
