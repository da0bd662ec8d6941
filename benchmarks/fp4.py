"""Random MXFP4 weights in gpt-oss-20b's shape: speed against the machine and llama.cpp."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from launch import playhead
from llama_cpp import LlamaCpp
from random_models import COMPARED, Tensors, random_tensors, report_speed, write_model

from playhead import Settings
from playhead.backends.cpu.backend import CpuBackend
from playhead.backends.cpu.matrices import bytes_read
from playhead.cli.bench.workloads import WORKLOADS
from playhead.graph.ops import Weight
from playhead.runtime.plan.model import configure_model

WIDTH, EXPERTS, USED = 2880, 32, 4
# Every layer is as published. There are 4 of the 24, and the vocabulary is a quarter of 201,088.
CONFIG = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "dtype": "bfloat16",
    "vocab_size": 50272,
    "tie_word_embeddings": False,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": USED,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "quantization_config": {"quant_method": "mxfp4"},
}
WORDS = 50000  # The ids of the prompts.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="its source tree, built in build/")
    parser.add_argument("--workload", nargs="+", choices=COMPARED, default=COMPARED)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--layers", type=int, default=4, help="each takes 0.48 GB in each server")
    parser.add_argument("--work", type=Path, default="build/fp4", help="keeps the weights")
    return parser.parse_args()


def as_published(weights: Sequence[Weight]) -> Tensors:
    """Makes each layer's experts as stacks of codes and scales, and all else in bfloat16."""
    tensors = random_tensors([weight for weight in weights if ".experts." not in weight.name])
    # The embedding leads, as otherwise every token would choose much the same experts.
    tensors["model.embed_tokens.weight"] *= 4 * WIDTH**0.5
    layers = {weight.name.split(".experts.")[0] for weight in weights if ".experts." in weight.name}
    for layer in sorted(layers):
        for name, outputs in (("gate_up_proj", 2 * WIDTH), ("down_proj", WIDTH)):
            stack, grid = f"{layer}.experts.{name}", (EXPERTS, outputs, WIDTH // 32)
            tensors[f"{stack}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
            tensors[f"{stack}_scales"] = torch.randint(118, 121, grid, dtype=torch.uint8)
            tensors[f"{stack}_bias"] = (torch.randn(EXPERTS, outputs) / 64).bfloat16()
    return tensors


def token_bytes(model: str) -> dict[str, int]:
    """Returns the bytes of the weights that a token reads: not the embedding, or idle experts."""
    device = CpuBackend(1, None).device
    experts = others = 0
    for weight in configure_model(model, Settings()).bind(None).graph.weights():
        if ".experts." in weight.name:
            experts += bytes_read(device, weight)
        elif "embed_tokens" not in weight.name:
            others += bytes_read(device, weight)
    return {"experts": experts * USED // EXPERTS, "other weights": others}


def main() -> None:
    args = parse_arguments()
    folder = args.work.resolve() / f"{args.layers}-layers"
    llama = LlamaCpp(args.llama_cpp, folder, folder)
    kinds = [("sliding_attention", "full_attention")[i % 2] for i in range(args.layers)]
    config = CONFIG | {"num_hidden_layers": args.layers, "layer_types": kinds}
    model = write_model(llama, config, "gpt-2", as_published)
    workloads = [WORKLOADS[name] for name in args.workload]
    # Its converter keeps the experts' codes as they are, and "BF16" is the type of the rest.
    commands = {"Playhead": playhead(model), "llama.cpp": llama.server("BF16", [], workloads)}
    report_speed(commands, workloads, args.runs, WORDS, token_bytes(model))


if __name__ == "__main__":
    main()
