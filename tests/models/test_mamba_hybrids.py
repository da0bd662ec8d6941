"""What `test_newer_families.py` leaves of Nemotron-H and Granite 4.0, against Transformers."""

import copy
import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from playhead import ModelError
from playhead.checkpoint.config import Config
from playhead.graph.ops import Attention, Mamba2
from playhead.graph.sharding import shard
from playhead.models import build_model
from tests.core.speculation.test_mtp import PROMPT, assert_drafts_match
from tests.support.adapters import adapted_reference, save_adapter
from tests.support.checkpoints import SIZES, edit_json, random_ids, randomise, save_tokenizer
from tests.support.engines import open_engine
from tests.support.families import FAMILIES, load_family, random_family
from tests.support.reference import largest_error, scored_reply
from tests.support.speculation import always_draft, speculating

EXACT = {"dtype": "float32", "kv_cache_dtype": "float32", "max_running_requests": 4}
NANO = {"moe_latent_size": None, "use_bias": False, "mlp_bias": False, "use_conv_bias": False}
VARIANTS = {
    "Nemotron 3 Nano": ("nemotron_h", NANO),
    "dense, in groups": ("granitemoehybrid", {"num_local_experts": 0, "mamba_n_groups": 2}),
    "only Mamba": (
        "granitemoehybrid",
        {"layer_types": None, "mamba_proj_bias": True, "use_cache": False},
    ),
    "only attention": (
        "granitemoehybrid",
        {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
        | {"attention_bias": True},
    ),
}


def save(folder, family, **changes):
    model = random_family(family, **changes)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def model_of(family, **changes):
    architecture, fields, _ = FAMILIES[family]
    return build_model(Config(SIZES | fields | changes | {"architectures": [architecture]}, "x"))


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_matches_transformers(tmp_path, name):
    family, changes = VARIANTS[name]
    model = save(tmp_path, family, **changes)
    with open_engine(tmp_path, chunked_prefill_size=13, **EXACT) as engine:
        assert largest_error(model, scored_reply(engine, random_ids(40), 3)) < 0.002


@pytest.mark.slow
def test_more_ranks_than_groups_match_transformers(tmp_path):
    model = save(tmp_path, "nemotron_h", mamba_num_heads=4, num_attention_heads=4)
    with open_engine(tmp_path, tp_size=4, **EXACT) as engine:
        assert largest_error(model, scored_reply(engine, PROMPT, 3)) < 0.002


def test_a_rank_holds_its_heads_their_group_and_its_share_of_each_mlp():
    held = {m.name: m.weight for m in shard(model_of("nemotron_h").graph, 4, 6).modules()}
    # Of six heads of 10 and two groups of 12: z, x, B, C and dt.
    runs = range(40, 50), range(100, 110), range(132, 144), range(156, 168), range(172, 173)
    assert held["model.layers.0.mixer.in_proj"].shard.runs == runs
    assert held["model.layers.3.mixer.up_proj"].shape == (25, 72)
    assert held["model.layers.1.mixer.experts.7.down_proj"].shape == (26, 3)


@pytest.mark.parametrize(
    ("fields", "limits"),
    [
        ({}, (0, math.inf)),
        ({"time_step_limit": [0.1, {"__float__": "Infinity"}]}, (0.1, math.inf)),
        ({"time_step_limit": [0.1, math.inf]}, (0.1, math.inf)),
        ({"time_step_limit": [0, 9], "mamba_dt_limit": [1, 2]}, (1, 2)),
    ],
)
def test_the_limits_of_a_step_are_read_in_each_spelling(fields, limits):
    body = model_of("nemotron_h", **fields).graph.body
    assert {op.step_limits for op in body if isinstance(op, Mamba2)} == {limits}


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("nemotron_h", "hybrid_override_pattern", "M+"),
        ("nemotron_h", "hybrid_override_pattern", "-E"),
        ("nemotron_h", "layers_block_type", ["mamba", "conv"]),
        ("nemotron_h", "mlp_hidden_act", "silu"),
        ("nemotron_h", "sliding_window", 8),
        ("nemotron_h", "n_shared_experts", 2),
        ("nemotron_h", "n_groups", 4),
        ("nemotron_h", "intermediate_size", [8, 16]),
        ("nemotron_h", "time_step_limit", [2, 1]),
        ("granitemoehybrid", "position_embedding_type", "alibi"),
        ("granitemoehybrid", "normalization_function", "layernorm"),
        ("granitemoehybrid", "mamba_d_head", 5),
        ("granitemoehybrid", "layer_types", ["mamba"]),
    ],
    ids=str,
)
def test_what_is_not_applied_is_refused_by_name(family, field, value):
    with pytest.raises(ModelError, match=field):
        model_of(family, **{field: value})


def test_an_fp8_cache_finds_nemotrons_scales(tmp_path):
    save(tmp_path, "nemotron_h")
    tensors = load_file(file := tmp_path / "model.safetensors")
    for kind, scale in ("k", 0.5), ("v", 0.25):
        tensors[f"backbone.layers.2.mixer.{kind}_proj.{kind}_scale"] = torch.tensor(scale)
    save_file(tensors, file)
    fields = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(fields))
    with open_engine(tmp_path, **EXACT | {"kv_cache_dtype": "fp8"}) as engine:
        [op] = (op for op in engine.core.model.plan.layout.ops if isinstance(op, Attention))
    assert op.cache_scales == (0.5, 0.5, 0.25, 0.25)


def test_an_adapter_with_nemotrons_published_names_is_read(tmp_path):
    """PEFT writes these for the release's own code, which has a module for each expert."""
    model, tensors = save(base := tmp_path / "base", "nemotron_h"), {}
    mamba, sparse = (layer.mixer for layer in model.model.layers[:2])
    weights = {"0.mixer.in_proj": mamba.in_proj.weight, "0.mixer.out_proj": mamba.out_proj.weight}
    weights |= {f"1.mixer.experts.{i}.up_proj": w for i, w in enumerate(sparse.experts.up_proj)}
    torch.manual_seed(0)
    for name, weight in weights.items():
        down, up = torch.randn(4, weight.shape[1]) / 8, torch.randn(weight.shape[0], 4) / 8
        weight.data += up @ down
        key = f"base_model.model.backbone.layers.{name}"
        tensors |= {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    targets = r"backbone\..*\.(in_proj|out_proj|up_proj)"
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": targets}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with open_engine(base, **EXACT) as engine:
        engine.load_adapter("x", tmp_path)
        assert largest_error(model, scored_reply(engine, PROMPT, 3, adapter="x")) < 0.01


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("granitemoehybrid", {"target_modules": "all-linear", "modules_to_save": ["mamba.norm"]}),
        ("nemotron_h", {"target_modules": ["embeddings"], "modules_to_save": ["norm_f"]}),
    ],
)
def test_adapters_beyond_the_projections_match_peft(tmp_path, family, options):
    save(base := tmp_path / "base", family)
    save_adapter(tmp_path, load_family(base, family), strength=0.1, **options)
    adapted = adapted_reference(load_family(base, family), tmp_path)
    with open_engine(base, **EXACT) as engine:
        engine.load_adapter("x", tmp_path)
        assert largest_error(adapted, scored_reply(engine, PROMPT, 3, adapter="x")) < 0.01


class NemotronMtp(nn.Module):
    """vLLM's definition, around Transformers' own blocks: one that attends, and one of experts."""

    def __init__(self, model):
        super().__init__()
        width, norm = model.config.hidden_size, model.model.norm_f
        self.layers = nn.ModuleList(copy.deepcopy(model.model.layers[i]) for i in (2, 1))
        first, last = self.layers
        first.enorm, first.hnorm, last.final_layernorm = (copy.deepcopy(norm) for _ in range(3))
        first.eh_proj = nn.Linear(2 * width, width, bias=False)

    def forward(self, model, ids, before):
        first, last = self.layers
        embedded = first.enorm(model.model.embeddings(ids))
        x = first.eh_proj(torch.cat([embedded, first.hnorm(before)], -1))
        causal = torch.full((ids.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        return last.final_layernorm(last(first(x, attention_mask=causal)))


def test_nemotrons_mtp_drafts_match_plain_pytorch_cold_and_cached(tmp_path, monkeypatch):
    always_draft(monkeypatch)
    model = save(tmp_path, "nemotron_h")
    mtp = randomise(NemotronMtp(model), seed=1)
    tensors = load_file(file := tmp_path / "model.safetensors")
    save_file(tensors | mtp.state_dict(prefix="mtp."), file)
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=1)
    settings = speculating("NEXTN", speculative_num_steps=2, chunked_prefill_size=12)
    with open_engine(tmp_path, **settings, **EXACT) as engine:
        assert_drafts_match(engine, model, mtp, PROMPT, 6)
