"""Random weights in a real model's shape, and their speed against the machine and llama.cpp."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from statistics import median
from typing import Any

import torch
from launch import Server, launch
from llama_cpp import LlamaCpp
from rich.console import Console
from safetensors.torch import save_file

from playhead import Settings
from playhead.backends.cpu.backend import CpuBackend
from playhead.backends.cpu.ceilings import measure_ceilings
from playhead.cli.bench.measure import compare
from playhead.cli.bench.report import as_table
from playhead.cli.bench.workloads import WORKLOADS, Workload
from playhead.graph.ops import Weight
from playhead.progress import progress_bar
from playhead.runtime.plan.host import read_host
from playhead.runtime.plan.model import configure_model

COMPARED = ("prefill", "single", "batch")
Tensors = dict[str, torch.Tensor]


def random_weight(weight: Weight) -> torch.Tensor:
    noise = torch.randn(weight.shape)
    if len(weight.shape) > 1:
        noise /= weight.shape[-1] ** 0.5
    elif weight.name.endswith("A_log"):
        noise -= 3  # So that states fade over tens of tokens, and not at once.
    else:
        noise = 0.1 * noise + (0 if weight.name.endswith("_proj.bias") else 1 - weight.offset)
    return noise.bfloat16()


def random_tensors(weights: Sequence[Weight]) -> Tensors:
    return {weight.name: random_weight(weight) for weight in weights}


def write_model(
    llama: LlamaCpp,
    config: dict[str, Any],
    vocabulary: str,
    make_tensors: Callable[[Sequence[Weight]], Tensors] = random_tensors,
) -> str:
    """Writes a checkpoint in `llama.model`, unless one is there, and returns that folder's name."""
    folder = llama.model
    if not (folder / "model.safetensors").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        llama.write_tokenizer(vocabulary)
        torch.manual_seed(0)
        weights = configure_model(str(folder), Settings()).model.graph.weights()
        save_file(make_tensors([*weights]), folder / "model.safetensors")
    return str(folder)


def report_speed(
    commands: Mapping[str, Sequence[str]],
    workloads: list[Workload],
    runs: int,
    words: int,
    token_bytes: Mapping[str, int],
) -> None:
    """Compares the first server with the others, on prompts of ids below `words`.

    `token_bytes` has what Playhead reads for each token that it decodes, by name.
    """
    ours, *peers = commands
    requests = len(commands) * runs * sum(workload.requests for workload in workloads)
    with ExitStack() as stack:
        servers = [stack.enter_context(launch(*named)) for named in commands.items()]
        with progress_bar(ours, requests) as advance:
            results = compare([each.target for each in servers], workloads, runs, words, advance)
        Console(width=110).print(as_table(results))
        _report_bandwidth(servers[0], token_bytes, runs)
    rates = {(result.server, result.workload): result.tokens_per_second for result in results}
    for peer in peers:
        ratios = (f"{w.name} {rates[ours, w.name] / rates[peer, w.name]:.2f}x" for w in workloads)
        print(f"{ours} against {peer}: {', '.join(ratios)}")


def _report_bandwidth(server: Server, token_bytes: Mapping[str, int], runs: int) -> None:
    """Measures the bandwidth before each run, since a shared machine's keeps changing."""
    device = CpuBackend(read_host().cores, None).device
    pairs = [
        (measure_ceilings(device).bytes_per_second, server.rate(WORKLOADS["single"]))
        for _ in range(runs)
    ]
    bandwidth, rate = map(median, zip(*pairs, strict=True))
    share = median(tokens * sum(token_bytes.values()) / ceiling for ceiling, tokens in pairs)
    read = " and ".join(f"{size / 1e6:,.0f} MB of {name}" for name, size in token_bytes.items())
    print(
        f"decode reads {read} {rate:.1f} times a second: "
        f"{share:.0%} of the read bandwidth, {bandwidth / 1e9:.1f} GB/s"
    )
