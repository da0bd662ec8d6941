"""Models with 16-bit activations and real sizes of head, which alone reach a GPU's tensor cores."""

from typing import NamedTuple

import pytest
import torch

from playhead import SamplingParams
from tests.support.adapters import adapted_reference, save_adapter
from tests.support.checkpoints import MLA, random_ids, save_checkpoint
from tests.support.engines import open_engine
from tests.support.hardware import is_interpreted
from tests.support.quantised import dequantised_reference, save_quantised
from tests.support.reference import errors, load_reference

DENSE = {"hidden_size": 256, "intermediate_size": 640, "num_hidden_layers": 1}
DENSE |= {"num_attention_heads": 8, "head_dim": 128}
WIDE = DENSE | {"num_attention_heads": 4, "head_dim": 256, "sliding_window": 100}
# Every expert is chosen, since rounding can tip a near tie between two.
LATENT = MLA | DENSE | {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 64}
LATENT |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
LATENT |= {"q_lora_rank": 128, "first_k_dense_replace": 0, "moe_intermediate_size": 128}
LATENT |= {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}


class Case(NamedTuple):
    architecture: str
    fields: dict
    dtype: str
    quantised: str | None = None


CASES = {
    "latent": Case("DeepseekV3", LATENT, "bfloat16"),
    "latent-int4": Case("DeepseekV3", LATENT, "float16", "int4"),
    "dense": Case("Qwen3", DENSE, "bfloat16"),
    "int4": Case("Qwen2", DENSE, "float16", "int4"),
    "int4-bfloat16": Case("Qwen3", DENSE, "bfloat16", "int4"),
    "int8": Case("Qwen2", DENSE, "float16", "int8"),
    "fp8": Case("Qwen3", DENSE, "bfloat16", "fp8"),
    "wide heads": Case("Mistral", WIDE, "bfloat16"),
}
# Of the worst logprob. The `torch` backend's error on a CPU is about a third of this.
TOLERANCES = {"float16": 0.02, "bfloat16": 0.15}
BUCKETS = {"cuda_graph_bs": (4, 64), "cuda_graph_bs_prefill": (512,)}


@pytest.mark.slow
@pytest.mark.on_device
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("name", CASES)
def test_each_size_of_step_matches_transformers_among_nan(tmp_path, name, backend):
    architecture, fields, dtype, quantised = CASES[name]
    folder = plain = save_checkpoint(tmp_path / "a", architecture, getattr(torch, dtype), **fields)
    if quantised:
        folder = save_quantised(plain, tmp_path / "b", quantised, group=128)

    def base():
        return dequantised_reference(plain, folder) if quantised else load_reference(plain)

    targets = ["kv_b_proj", "o_proj"] if fields is LATENT else ["q_proj", "v_proj", "down_proj"]
    adapter = save_adapter(tmp_path / "x", plain, target_modules=targets, r=16)
    references = {None: base(), "x": adapted_reference(base(), adapter)}
    # A chunked prompt whose keys are then split, short prompts together, and a wide decode.
    batches = [[5]] if is_interpreted(backend) else [[700], [30, 17, 1], [3] * 40]
    params = SamplingParams(max_tokens=3, seed=1, ignore_eos=True, score_prompt=True)
    settings = {"dtype": dtype, "kv_cache_dtype": dtype, "disable_radix_cache": True, **BUCKETS}
    with open_engine(folder, backend=backend, **settings) as engine:
        engine.load_adapter("x", adapter)
        program = engine.core.model.runner.program
        program.arena.fill_(torch.nan)
        program.cache.fill_(torch.nan)
        for asked, reference in references.items():
            for lengths in batches:
                prompts = [random_ids(length, seed) for seed, length in enumerate(lengths)]
                for reply in engine.generate_many(prompts, params, adapter=asked):
                    assert errors(reference, reply).max() < TOLERANCES[dtype], (asked, lengths)
