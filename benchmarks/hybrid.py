"""Random weights in a hybrid's shape: speed against the machine and llama.cpp, and memory."""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from launch import launch, playhead
from llama_cpp import LlamaCpp
from random_models import COMPARED, report_speed, write_model

from playhead.cli.bench.workloads import WORKLOADS, Workload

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


def decoded_bytes(model: str, *flags: str) -> dict[str, int]:
    """Returns the bytes of the weights and of the recurrent state, which each token reads once."""
    command = [sys.executable, "-m", "playhead", "plan", model, "--json", *flags]
    command += ["--context-length", "16"]  # So that keys and values count for next to nothing.
    plan = json.loads(subprocess.check_output(command))
    [state] = (group for group in plan["cache_groups"] if group["kind"] == "recurrent")
    weights = plan["decode_cost"]["bytes"] - 2 * state["used_bytes"]  # That is read and written.
    return {"weights": weights, "state": state["used_bytes"]}


def report_precision(
    llama: LlamaCpp, precision: str, workloads: list[Workload], runs: int, words: int
) -> None:
    model, (flag, kinds) = str(llama.model), PRECISIONS[precision]
    commands = {f"Playhead {precision}": playhead(model, "--quantization", flag)}
    commands |= {f"llama.cpp {kind}": llama.server(kind, [], workloads) for kind in kinds}
    report_speed(commands, workloads, runs, words, decoded_bytes(model, "--quantization", flag))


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
        report_precision(hybrid, precision, workloads, args.runs, shape.words)
    if args.context:
        model = write_model(recurrent, shape.config | ONLY_RECURRENT, shape.vocabulary)
        report_memory(model, args.context)


if __name__ == "__main__":
    main()
