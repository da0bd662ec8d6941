"""Random weights in Qwen3.5-0.8B's shape: speed against the machine and llama.cpp, and memory."""

import argparse
import json
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from launch import Server, launch, playhead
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

CONFIG = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "tie_word_embeddings": True,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 262144,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    },
}
# A few layers show the same memory as all would, and read a long prompt sooner.
ONLY_RECURRENT = CONFIG | {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 4}
WORDS = 248000  # The ids of the prompts. Special tokens come after them.
# Playhead's name for each precision, its flag, and llama.cpp's types to compare it with.
PRECISIONS = {"bf16": ("auto", ["BF16", "F16"]), "int4": ("int4", ["Q4_0"])}
COMPARED = ("prefill", "single", "batch")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="its source tree, built in build/")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--workload", nargs="+", choices=COMPARED, default=COMPARED)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--context", type=int, default=2048, help="the shorter of two, for memory")
    parser.add_argument("--layers", type=int, default=24, help="fewer, to rehearse")
    parser.add_argument("--work", type=Path, default="build/hybrid", help="keeps the weights")
    return parser.parse_args()


def write_model(llama: LlamaCpp, config: dict[str, Any]) -> str:
    """Writes a checkpoint in `llama.model`, unless one is there, and returns that folder's name."""
    folder = llama.model
    if not (folder / "model.safetensors").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        llama.write_tokenizer("qwen35")
        torch.manual_seed(0)
        weights = configure_model(str(folder), Settings()).model.graph.weights()
        save_file({each.name: _random(each) for each in weights}, folder / "model.safetensors")
    return str(folder)


def _random(weight: Weight) -> torch.Tensor:
    noise = torch.randn(weight.shape)
    if len(weight.shape) > 1:
        noise /= weight.shape[-1] ** 0.5
    elif weight.name.endswith("A_log"):
        noise -= 3  # So that states fade over tens of tokens, and not at once.
    else:
        noise = 0.1 * noise + 1 - weight.offset
    return noise.bfloat16()


def weight_bytes(model: str, *flags: str) -> int:
    command = [sys.executable, "-m", "playhead", "plan", model, "--json", *flags]
    return int(json.loads(subprocess.check_output(command))["memory"]["weights"])


def report_bandwidth(server: Server, weights: int, runs: int) -> None:
    """Measures the bandwidth before each run, since a shared machine's keeps changing."""
    device = CpuBackend(read_host().cores, None).device
    pairs = [
        (measure_ceilings(device).bytes_per_second, server.rate(WORKLOADS["single"]))
        for _ in range(runs)
    ]
    bandwidth, rate = map(median, zip(*pairs, strict=True))
    share = median(tokens * weights / ceiling for ceiling, tokens in pairs)
    print(
        f"decode reads {weights / 1e6:,.0f} MB of weights {rate:.1f} times a second: "
        f"{share:.0%} of the read bandwidth, {bandwidth / 1e9:.1f} GB/s"
    )


def report_speed(llama: LlamaCpp, precision: str, workloads: list[Workload], runs: int) -> None:
    model, (flag, kinds) = str(llama.model), PRECISIONS[precision]
    commands = {f"Playhead {precision}": playhead(model, "--quantization", flag)}
    commands |= {f"llama.cpp {kind}": llama.server(kind, [], workloads) for kind in kinds}
    requests = len(commands) * runs * sum(workload.requests for workload in workloads)
    with ExitStack() as stack:
        servers = [stack.enter_context(launch(*named)) for named in commands.items()]
        with progress_bar(precision, requests) as advance:
            results = compare([each.target for each in servers], workloads, runs, WORDS, advance)
        Console(width=110).print(as_table(results))
        report_bandwidth(servers[0], weight_bytes(model, "--quantization", flag), runs)
    rates = {(result.server, result.workload): result.tokens_per_second for result in results}
    ours, *peers = commands
    for peer in peers:
        ratios = (f"{w.name} {rates[ours, w.name] / rates[peer, w.name]:.2f}x" for w in workloads)
        print(f"{ours} against {peer}: {', '.join(ratios)}")


def report_memory(model: str, context: int) -> None:
    with launch("Playhead", playhead(model)) as server:
        server.reset_peak_memory()  # That of loading would hide any growth.
        for tokens in (context, 10 * context):
            server.post("/flush_cache")  # Or the last request's snapshots would count as growth.
            server.measure(replace(WORKLOADS["single"], input_tokens=tokens, output_tokens=8))
            peak = server.memory("VmHWM")
            print(f"only recurrent layers, {tokens:,} tokens: peak resident {peak / 1e6:,.1f} MB")


def main() -> None:
    args = parse_arguments()
    work = args.work.resolve()
    hybrid, recurrent = (
        LlamaCpp(args.llama_cpp, work / name, work / name, convert_flags=("--no-mtp",))
        for name in (f"{args.layers}-layers", "only-recurrent")
    )
    write_model(hybrid, CONFIG | {"num_hidden_layers": args.layers})
    for precision in args.precision:
        report_speed(hybrid, precision, [WORKLOADS[name] for name in args.workload], args.runs)
    report_memory(write_model(recurrent, ONLY_RECURRENT), args.context)


if __name__ == "__main__":
    main()
