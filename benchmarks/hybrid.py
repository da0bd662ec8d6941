"""Random weights in a hybrid's shape: speed against the machine and llama.cpp, and memory."""

import argparse
import json
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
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

QWEN3_5_08B = {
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
GRANITE_4_H_350M = {
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "model_type": "granitemoehybrid",
    "dtype": "bfloat16",
    "vocab_size": 100352,
    "tie_word_embeddings": True,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "shared_intermediate_size": 2048,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "num_hidden_layers": 32,
    "layer_types": ["attention" if i in (10, 13, 17, 27) else "mamba" for i in range(32)],
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "position_embedding_type": "nope",
    "mamba_n_heads": 48,
    "mamba_d_head": 32,
    "mamba_d_state": 128,
    "mamba_n_groups": 1,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "embedding_multiplier": 12,
    "attention_multiplier": 0.015625,
    "residual_multiplier": 0.246,
    "logits_scaling": 3,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 32768,
}


@dataclass(frozen=True)
class Shape:
    config: dict[str, Any]
    vocabulary: str  # Among those in llama.cpp's source tree.
    words: int  # The ids of the prompts. Special tokens come after them.
    convert_flags: tuple[str, ...] = ()

    def first_layers(self, layers: int) -> dict[str, Any]:
        kinds = self.config.get("layer_types")
        cut = {"layer_types": kinds[:layers]} if kinds else {}
        return self.config | {"num_hidden_layers": layers} | cut


SHAPES = {
    "qwen3.5": Shape(QWEN3_5_08B, "qwen35", 248000, ("--no-mtp",)),
    "granite": Shape(GRANITE_4_H_350M, "gpt-2", 50000),
}
# A few layers show the same memory as all would, and read a long prompt sooner.
ONLY_RECURRENT = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 4}
# Playhead's name for each precision, its flag, and llama.cpp's types to compare it with.
PRECISIONS = {"bf16": ("auto", ["BF16", "F16"]), "int4": ("int4", ["Q4_0"])}
COMPARED = ("prefill", "single", "batch")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="its source tree, built in build/")
    parser.add_argument("--shape", choices=SHAPES, default="qwen3.5")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--workload", nargs="+", choices=COMPARED, default=COMPARED)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--context", type=int, default=2048, help="for memory; 0 skips that")
    parser.add_argument("--layers", type=int, help="fewer, to rehearse")
    parser.add_argument("--work", type=Path, default="build/hybrid", help="keeps the weights")
    return parser.parse_args()


def write_model(llama: LlamaCpp, config: dict[str, Any], vocabulary: str) -> str:
    """Writes a checkpoint in `llama.model`, unless one is there, and returns that folder's name."""
    folder = llama.model
    if not (folder / "model.safetensors").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        llama.write_tokenizer(vocabulary)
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


def decoded_bytes(model: str, *flags: str) -> tuple[int, int]:
    """Returns the bytes of the weights and of the recurrent state, which each token reads once."""
    command = [sys.executable, "-m", "playhead", "plan", model, "--json", *flags]
    plan = json.loads(subprocess.check_output(command))
    [state] = (group for group in plan["cache_groups"] if group["kind"] == "recurrent")
    return plan["memory"]["weights"], state["used_bytes"]


def report_bandwidth(server: Server, weights: int, state: int, runs: int) -> None:
    """Measures the bandwidth before each run, since a shared machine's keeps changing."""
    device = CpuBackend(read_host().cores, None).device
    pairs = [
        (measure_ceilings(device).bytes_per_second, server.rate(WORKLOADS["single"]))
        for _ in range(runs)
    ]
    bandwidth, rate = map(median, zip(*pairs, strict=True))
    share = median(tokens * (weights + state) / ceiling for ceiling, tokens in pairs)
    print(
        f"decode reads {weights / 1e6:,.0f} MB of weights and {state / 1e6:,.0f} MB of state "
        f"{rate:.1f} times a second: {share:.0%} of the read bandwidth, {bandwidth / 1e9:.1f} GB/s"
    )


def report_speed(
    llama: LlamaCpp, precision: str, workloads: list[Workload], runs: int, words: int
) -> None:
    model, (flag, kinds) = str(llama.model), PRECISIONS[precision]
    commands = {f"Playhead {precision}": playhead(model, "--quantization", flag)}
    commands |= {f"llama.cpp {kind}": llama.server(kind, [], workloads) for kind in kinds}
    requests = len(commands) * runs * sum(workload.requests for workload in workloads)
    with ExitStack() as stack:
        servers = [stack.enter_context(launch(*named)) for named in commands.items()]
        with progress_bar(precision, requests) as advance:
            results = compare([each.target for each in servers], workloads, runs, words, advance)
        Console(width=110).print(as_table(results))
        report_bandwidth(servers[0], *decoded_bytes(model, "--quantization", flag), runs)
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
    shape, workloads = SHAPES[args.shape], [WORKLOADS[name] for name in args.workload]
    work = args.work.resolve() / args.shape
    layers = args.layers or shape.config["num_hidden_layers"]
    hybrid, recurrent = (
        LlamaCpp(args.llama_cpp, work / name, work / name, shape.convert_flags)
        for name in (f"{layers}-layers", "only-recurrent")
    )
    write_model(hybrid, shape.first_layers(layers), shape.vocabulary)
    for precision in args.precision:
        report_speed(hybrid, precision, workloads, args.runs, shape.words)
    if args.context:
        model = write_model(recurrent, shape.config | ONLY_RECURRENT, shape.vocabulary)
        report_memory(model, args.context)


if __name__ == "__main__":
    main()
