"""Decode of an MLA model with experts, on random weights, as a share of the read bandwidth."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models

from playhead import Engine, SamplingParams, Settings
from playhead.backends.cpu.backend import CpuBackend
from playhead.backends.cpu.memory import Region
from playhead.graph.ops import Embed, Grouped
from playhead.runtime.plan.model import configure_model

# DeepSeek-V2-Lite's attention and routing, narrowed to a billion parameters.
CONFIG = {
    "architectures": ["DeepseekV2ForCausalLM"],
    "vocab_size": 32000,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 10,
    "first_k_dense_replace": 1,
    "num_attention_heads": 16,
    "q_lora_rank": None,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "n_routed_experts": 64,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 512,
}
TOKENS = 12


def write_model(folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(CONFIG))
    Tokenizer(models.BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))
    rng, tensors = np.random.default_rng(0), {}
    noise = rng.normal(0, 0.03, 1 << 26).astype(np.float16)
    for held in configure_model(str(folder), Settings()).model.graph.weights():
        weight = held.cut.whole if held.cut else held
        values = noise[rng.integers(1 << 24) :][: weight.size].reshape(weight.shape)
        tensors[weight.name] = values + 1 if len(weight.shape) == 1 else values
    save_file(tensors, folder / "model.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=41)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        engine = Engine(folder, Settings(max_total_tokens=4096))
    backend, graph = engine.core.model.backend, engine.core.model.plan.layout.graph
    assert isinstance(backend, CpuBackend)
    active = sum(
        backend.bytes_read(module.weight)
        * (op.uses / len(op.modules) if isinstance(op, Grouped) else 1)
        for op in graph.ops
        for module in op.modules
        if not isinstance(op, Embed)
    )
    memory, rates, shares = Region(768 << 20).bytes, [], []
    memory[:] = 1
    for run in range(args.runs):  # Short ones, since a shared machine's bandwidth keeps changing.
        started = time.perf_counter()
        bandwidth = backend.device.read_only(memory) / (time.perf_counter() - started)
        stream = engine.stream([*range(65)], SamplingParams(max_tokens=TOKENS + 1, seed=run))
        times = [time.perf_counter() for _ in stream]
        rates.append(TOKENS / (times[-1] - times[0]))
        shares.append(rates[-1] * active / bandwidth)
    parameters = sum(weight.size for weight in graph.weights())
    print(f"{parameters / 1e6:,.0f}M parameters, {active / 1e6:.0f} MB read for each token")
    print(f"{median(rates):.0f} tokens/s, {median(shares):.0%} of the read bandwidth")


if __name__ == "__main__":
    main()
