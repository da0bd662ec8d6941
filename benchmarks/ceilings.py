"""Start-up time, resident memory, and speed as a share of what this machine can do."""

import argparse
import time

from launch import MODEL, VOCAB, launch, playhead

from playhead import Engine, Settings
from playhead.backends.cpu.backend import CpuBackend
from playhead.backends.cpu.blocks import MOST_HEADROOM
from playhead.backends.cpu.ceilings import measure_ceilings
from playhead.cli.bench.measure import compare
from playhead.cli.bench.workloads import WORKLOADS, Call
from playhead.graph.ops import Attention, GatedLinear, Graph, Linear
from playhead.runtime.plan.host import read_host


def prefill_flops(graph: Graph, tokens: int) -> float:
    """What the body must compute; the head runs for one row only."""
    linears = [op for op in graph.body if isinstance(op, Linear | GatedLinear)]
    weights = sum(module.weight.size for op in linears for module in op.modules)
    queries = sum(op.inputs[0].width for op in graph.body if isinstance(op, Attention))
    return 2.0 * tokens * weights + 4.0 * queries * tokens * (tokens + 1) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--cpu-kernels")
    args = parser.parse_args()
    flags = ["--cpu-kernels", args.cpu_kernels] if args.cpu_kernels else []

    with Engine(args.model, Settings(cpu_kernels=args.cpu_kernels), show_progress=True) as engine:
        plan = engine.core.model.plan
    del engine
    backend = CpuBackend(read_host().cores, args.cpu_kernels)

    launched = time.perf_counter()
    with launch("playhead", playhead(args.model, *flags)) as server:
        first_token = server.target.complete(Call([1000] * 16, 1, None)).arrivals[0] - launched
        ceilings = measure_ceilings(backend.device, plan.layout.weights())
        workloads = [WORKLOADS["single"], WORKLOADS["prefill"]]
        single, prefill = compare([server.target], workloads, 3, VOCAB, lambda done: None)
        touched = server.metric("cache_touched_tokens") / plan.cache_tokens * plan.memory.cache
        touched += min(touched, MOST_HEADROOM)
        resident = server.memory("VmHWM")

    tokens = WORKLOADS["prefill"].input_tokens
    read = single.tokens_per_second * sum(map(backend.bytes_read, plan.layout.weights()))
    flops = prefill.tokens_per_second / tokens * prefill_flops(plan.layout.graph, tokens)
    print(f"{args.model} on {backend.description}")
    print(f"launch to first token  {first_token:.2f} s")
    print(
        f"single                 {single.tokens_per_second:.1f} tokens/s, {read / 1e9:.1f} GB/s, "
        f"{read / ceilings.bytes_per_second:.0%} of {ceilings.bytes_per_second / 1e9:.1f}"
    )
    print(
        f"prefill                {prefill.tokens_per_second:.0f} tokens/s, "
        f"{flops / 1e9:.0f} GFLOP/s, "
        f"{flops / ceilings.flops_per_second:.0%} of {ceilings.flops_per_second / 1e9:.0f}"
    )
    print(
        f"peak resident memory   {resident / 1e6:.0f} MB = "
        f"{plan.memory.weights / 1e6:.0f} weights + "
        f"{touched / 1e6:.0f} cache + {(resident - plan.memory.weights - touched) / 1e6:.0f}"
    )


if __name__ == "__main__":
    main()
