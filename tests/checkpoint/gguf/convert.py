"""Remakes converted/: tiny models and adapters from llama.cpp's converters, and their logprobs.

    python -m tests.checkpoint.gguf.convert LLAMA_CPP_TREE [NAME ...]

The logprobs are those of Transformers and PEFT on the originals. The tests need only the results.
"""

import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.models.test_mamba_hybrids import NemotronMtp
from tests.support.adapters import LINEARS, adapted_reference, save_adapter
from tests.support.checkpoints import SIZES, VOCAB, edit_json, randomise, save_tokenizer
from tests.support.families import FAMILIES
from tests.support.gguf import CONVERTED, PROMPT, checksum
from tests.support.mtp import Mtp, add_mtp
from tests.support.reference import load_reference, reference_logprobs

_SIZES = SIZES | {"hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 4}
_SIZES |= {"head_dim": 8, "tie_word_embeddings": True}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 6}
_GROUPS = _EXPERTS | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
_GROUPS |= {"first_k_dense_replace": 1, "routed_scaling_factor": 2.5}
_MLA = _GROUPS | {"num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 10, "head_dim": 4}
_MLA |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 8}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 4,
}
_HYBRID_MOE = _HYBRID | _EXPERTS | {"num_experts": 3, "shared_expert_intermediate_size": 10}
_GEMMA3 = {"num_hidden_layers": 6, "sliding_window": 9, "query_pre_attn_scalar": 8}
_GEMMA3["rope_parameters"] = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
_SPARSE = _MLA | {"index_n_heads": 16, "index_head_dim": 6, "index_topk": 11}
_GRANITE = {"head_dim": 4, "attention_multiplier": 0.9, "embedding_multiplier": 3.0}
_GRANITE |= {"residual_multiplier": 0.7, "logits_scaling": 2.0}
_GRANITE4 = _GRANITE | {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 6}
_GRANITE4 |= {"shared_intermediate_size": 12, "num_local_experts": 0, "num_experts_per_tok": 0}
_NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 6}
_NEMOTRON |= {"num_hidden_layers": 3, "tie_word_embeddings": False, "layer_norm_epsilon": 0.01}
_FUSED = ("--fuse-qkv", "--fuse-gate-up-exps")


def _rope(kind, **fields):
    usual = {"rope_type": kind, "rope_theta": 100.0, "original_max_position_embeddings": 16}
    return {"rope_parameters": usual | fields}


def _family(name, **changes):
    return FAMILIES[name][1] | changes


# name: the class's prefix, its fields, and the converter's flags
MODELS = {
    "llama": (
        "Llama",
        _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=2.0)
        | {"tie_word_embeddings": False},
    ),
    "llama-fused": ("Llama", {"attention_bias": True, "mlp_bias": True}, *_FUSED),
    "mistral": ("Mistral", {"sliding_window": None} | _rope("linear", factor=4.0)),
    "mixtral": ("Mixtral", {"num_local_experts": 3, "num_experts_per_tok": 2}),
    "ministral3": ("Ministral3", _family("ministral3", sliding_window=None)),
    "smollm3": ("SmolLM3", {"num_hidden_layers": 4, "pad_token_id": 0}),
    "granite": ("Granite", _GRANITE),
    "phi3": (
        "Phi3",
        {"hidden_size": 32, "pad_token_id": 0, "original_max_position_embeddings": 16}
        | {"partial_rotary_factor": 0.75, "sliding_window": 20}
        | _rope("longrope", short_factor=[1.0, 1.5, 2.0], long_factor=[2.0, 5.0, 9.0]),
    ),
    "qwen2": ("Qwen2", _rope("yarn", factor=64.0)),
    "qwen3": ("Qwen3", {}),
    "qwen3moe": ("Qwen3Moe", _EXPERTS | {"num_experts": 3, "norm_topk_prob": True}),
    "qwen35": ("Qwen3_5", _HYBRID),
    "qwen35moe": ("Qwen3_5Moe", _HYBRID_MOE),
    "qwen35moe-fused": ("Qwen3_5Moe", _HYBRID_MOE, "--no-mtp", *_FUSED),
    "qwen3next": ("Qwen3Next", _HYBRID_MOE, "--no-mtp"),
    "gemma3": ("Gemma3", _GEMMA3),
    "gemma4": ("Gemma4", _family("gemma4", intermediate_size=10, hidden_size_per_layer_input=2)),
    "gemma4-experts": ("Gemma4", _family("gemma4 with experts", moe_intermediate_size=6)),
    "deepseek-v2": (
        "DeepseekV2",
        _MLA
        | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "norm_topk_prob": False}
        | _rope("yarn", factor=64.0, mscale=0.707, mscale_all_dim=0.707),
    ),
    "deepseek-v3": ("DeepseekV3", _MLA | _rope("yarn", factor=64.0, mscale=1, mscale_all_dim=1)),
    "glm4moe": ("Glm4Moe", _GROUPS | {"attention_bias": True, "use_qk_norm": True}),
    "minimax-m2": (
        "MiniMaxM2",
        {"num_local_experts": 3, "num_experts_per_tok": 2, "rotary_dim": 4},
    ),
    "deepseek-v32": ("DeepseekV32", _SPARSE, "--no-mtp"),
    "glm-dsa": ("GlmMoeDsa", _SPARSE | {"indexer_types": ["full", "shared"]}, "--no-mtp"),
    "granite4": (
        "GraniteMoeHybrid",
        _GRANITE4 | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    ),
    "granitehybrid": (
        "GraniteMoeHybrid",
        _GRANITE4
        | {"layer_types": ["attention", "mamba"], "hidden_size": 32, "head_dim": 8}
        | {"mamba_d_head": 16, "num_local_experts": 3, "num_experts_per_tok": 2},
    ),
    "nemotron-h": ("NemotronH", _NEMOTRON | {"hybrid_override_pattern": "*-M"}),
    "nemotron-h-moe": (
        "NemotronH",
        _NEMOTRON
        | _GROUPS
        | {"hybrid_override_pattern": "ME*", "moe_latent_size": 10}
        | {"moe_shared_expert_intermediate_size": 12},
    ),
    "muse-glimmer": (
        "MuseGlimmerForConditionalGeneration",
        _family("muse_glimmer", num_hidden_layers=4, post_norm_eps=1e-8, attention_bias=False),
    ),
    "lfm2": ("Lfm2", _family("lfm2", conv_bias=False)),
    "gpt-oss": ("GptOss", {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 9}),
}
WITH_MTP = ("qwen35", "qwen35moe", "glm4moe", "nemotron-h-moe")
_DELTA = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
ADAPTERS = {
    "llama": {
        "target_modules": [*LINEARS, "embed_tokens", "lm_head"],
        "rank_pattern": {"k_proj": 3},
    },
    "qwen35": {"target_modules": [*_DELTA, "q_proj"]},
}


def _run(tree, script, *arguments):
    """Runs a converter. It is told how the tiny tokenizer cuts words, which it would not know."""
    import conversion

    architecture = json.loads((arguments[-1] / "config.json").read_text())["architectures"][0]
    kind = conversion.get_model_class(architecture)
    configs = conversion.base.AutoConfig
    # Nemotron's releases bring their own config class, so the converter reads the plain file.
    read = OSError if "Nemotron" in architecture else configs.from_pretrained
    with (
        patch.object(configs, "from_pretrained", side_effect=read),
        patch.object(sys, "argv", [script, *map(str, arguments)]),
        patch.object(kind, "set_vocab", conversion.TextModel._set_vocab_gpt2),
        patch.object(conversion.TextModel, "get_vocab_base_pre", lambda *_: "gpt-2"),
    ):
        runpy.run_path(str(tree / script), run_name="__main__")


def _as_published(folder, fields):
    """Brings a config's layer kinds back to the spelling that the converter knows."""
    if "mamba_n_heads" in fields:
        edit_json(folder / "config.json", layer_types=fields["layer_types"])
    if pattern := fields.get("hybrid_override_pattern"):
        unused = ["layers_block_type", *([] if "E" in pattern else ["num_experts_per_tok"])]
        own = {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        edit_json(folder / "config.json", unused, **own)


def _nemotron_mtp(model):
    tensors = randomise(NemotronMtp(model), seed=1).bfloat16().state_dict(prefix="mtp.")
    experts = "mtp.layers.1.mixer.experts"
    for kind in ("up_proj", "down_proj"):
        for i, weight in enumerate(tensors.pop(f"{experts}.{kind}")):
            tensors[f"{experts}.{i}.{kind}.weight"] = weight.clone()
    return tensors


def _scores(model):
    logprobs = reference_logprobs(model, PROMPT)
    return [round(logprobs[i, id].item(), 5) for i, id in enumerate(PROMPT[1:])]


def convert(tree, name, folder):
    prefix, fields, *flags = MODELS[name]
    kind = getattr(transformers, prefix if "For" in prefix else f"{prefix}ForCausalLM")
    given = json.loads(json.dumps(_SIZES | fields))
    config = (
        kind.config_class(**FAMILIES["muse_glimmer"][2], text_config=given)
        if "For" in prefix
        else kind.config_class(**given)
    )
    model = randomise(kind(config))
    for i, (key, buffer) in enumerate(model.named_buffers()):
        if key.endswith("layer_scalar"):
            buffer.fill_(0.5 + 0.125 * (i % 5))
    model.to(torch.bfloat16).save_pretrained(folder)
    save_tokenizer(folder)
    model = kind.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager").eval()
    expected = {"logprobs": _scores(model)}
    if name in WITH_MTP:
        own = load_file(folder / "model.safetensors")
        if prefix == "NemotronH":
            save_file(own | _nemotron_mtp(model), folder / "model.safetensors")
            edit_json(folder / "config.json", num_nextn_predict_layers=1)
        else:
            add_mtp(folder, model, randomise(Mtp(model), seed=1).bfloat16())
        added = load_file(folder / "model.safetensors").items()
        expected["mtp"] = {n: checksum(t.float().numpy()) for n, t in added if n not in own}
    _as_published(folder, fields)
    if "gemma" in name:  # Its converter cuts the embedding to the size that this file implies.
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        vocab = tokenizer["model"]["vocab"]
        vocab |= {f"<{id}>": id for id in range(len(vocab), VOCAB)}
        edit_json(folder / "tokenizer.json", **tokenizer)
    target = ["--outfile", CONVERTED / f"{name}.gguf", "--model-name", name]
    _run(tree, "convert_hf_to_gguf.py", "--outtype", "bf16", *target, *flags, folder)
    if name in ADAPTERS:
        peft, kept = folder / "adapter", CONVERTED / f"{name}-adapter"
        save = {"save_embedding_layers": False}
        save_adapter(peft, load_reference(folder), r=2, lora_alpha=5, save=save, **ADAPTERS[name])
        edit_json(peft / "adapter_config.json", base_model_name_or_path=name)
        expected["adapted"] = _scores(adapted_reference(folder, peft))
        target = ["--outtype", "f32", "--outfile", kept.with_suffix(".gguf")]
        (peft / "README.md").unlink()
        _run(tree, "convert_lora_to_gguf.py", peft, *target, "--base", folder)
        shutil.copytree(peft, kept, dirs_exist_ok=True)
    return expected


def main(tree, *names):
    sys.path[:0] = [tree, f"{tree}/gguf-py"]
    for module in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[module]  # The converter needs its own tree's copy of the package.
    path = CONVERTED / "expected.json"
    expected = json.loads(path.read_text()) if path.exists() else {}
    for name in names or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            expected[name] = convert(Path(tree), name, Path(folder))
        lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in expected.items())
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
