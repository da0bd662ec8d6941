"""DeepSeek-V3.2 and GLM-5 against Transformers, in what the test of every family does not reach."""

import re
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from playhead import EngineError, ModelError, SamplingParams, Settings, SettingsError
from playhead.backends import Choices, make_backend
from playhead.backends.platforms import PLATFORMS
from playhead.checkpoint.config import Config
from playhead.graph import ops
from playhead.models import build_model
from playhead.runtime.plan.plan import lay_out
from playhead.step import Capacity
from tests.core.speculation.test_mtp import PROMPT, assert_drafts_match
from tests.support.checkpoints import VOCAB, edit_json, random_ids, randomise, save_tokenizer
from tests.support.engines import bits, open_engine
from tests.support.families import load_family, random_family, save_family
from tests.support.hardware import cpu_kernel_tables
from tests.support.mtp import Mtp, add_mtp
from tests.support.reference import errors, largest_error, scored_reply
from tests.support.releases import DEEPSEEK_V32, GLM_5_2
from tests.support.speculation import always_draft, speculating

EXACT = {"dtype": "float32", "kv_cache_dtype": "float32", "max_running_requests": 4}
ONE_LAYER = {"num_hidden_layers": 1}
BACKENDS = ["cpu", "torch", pytest.param("triton", marks=pytest.mark.slow)]
ATTENTION = "model.layers.0.self_attn"

pytestmark = pytest.mark.usefixtures("small_device")


def saved(folder, model):
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def break_ties_by_position(monkeypatch, model):
    """Transformers can, but by default promises no order."""
    module = sys.modules[type(model).__module__]
    stable = partial(module.select_topk_indices, deterministic=True)
    monkeypatch.setattr(module, "select_topk_indices", stable)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """It has more heads and selected keys than one task of the CPU takes."""
    heads = {"num_attention_heads": 70, "num_key_value_heads": 70}
    model = random_family("deepseek_v32", index_topk=131, **ONE_LAYER, **heads)
    return saved(tmp_path_factory.mktemp("wide"), model), model


def test_a_context_of_many_tasks_and_waves_matches_transformers(tmp_path):
    model = random_family("deepseek_v32", max_position_embeddings=2048, **ONE_LAYER)
    with open_engine(saved(tmp_path, model), chunked_prefill_size=2048, **EXACT) as engine:
        assert largest_error(model, scored_reply(engine, [*random_ids(1600)], 2)) < 0.002


@pytest.mark.parametrize("table", cpu_kernel_tables())
def test_many_heads_and_keys_match_transformers(wide, table):
    folder, model = wide
    with open_engine(folder, cpu_kernels=table, **EXACT) as engine:
        assert largest_error(model, scored_reply(engine, random_ids(160), 3)) < 0.002


@pytest.mark.parametrize("cache", ["bfloat16", "float16", "fp8_e4m3"])
def test_no_chunk_or_thread_changes_a_bit_under_the_fast_arithmetic(wide, cache):
    (folder, model), replies = wide, []
    for threads, chunk in ((1, 256), (3, 1), (2, 37)):
        settings = {"threads": threads, "chunked_prefill_size": chunk, "kv_cache_dtype": cache}
        with open_engine(folder, dtype="auto", **settings) as engine:
            replies.append(scored_reply(engine, random_ids(160), 3))
    assert bits(replies[0]) == bits(replies[1]) == bits(replies[2])
    assert errors(model, replies[0]).mean() < (0.02 if cache == "fp8_e4m3" else 0.004)


@pytest.mark.on_device
@pytest.mark.parametrize(
    ("backend", "spread_rows"),
    [
        ("cpu", 0),
        ("torch", 0),
        *(pytest.param("triton", rows, marks=pytest.mark.slow) for rows in (0, 256)),
    ],
)
def test_of_equal_scores_the_earlier_key_wins(tmp_path, monkeypatch, backend, spread_rows):
    """With two heads, a quarter of the scores are zero. Triton's list of 32 candidates refills."""
    monkeypatch.setattr("playhead.backends.triton.sparse_sizes.CHUNK", 16)
    monkeypatch.setattr("playhead.backends.triton.sparse_sizes.MOST_SPREAD_ROWS", spread_rows)
    model = random_family("deepseek_v32", index_n_heads=2, index_topk=5, **ONE_LAYER)
    break_ties_by_position(monkeypatch, model)
    with open_engine(saved(tmp_path, model), backend=backend, **EXACT) as engine:
        assert largest_error(model, scored_reply(engine, random_ids(39), 1)) < 0.002


@pytest.mark.on_device
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_key_that_is_not_selected_is_never_read(tmp_path, backend):
    """One token's key is cached as NaN, which no mask would hide. The first three are selected."""
    model = random_family("deepseek_v32", index_topk=3, **ONE_LAYER)
    attention = model.model.layers[0].self_attn
    model.model.embed_tokens.weight.data[:, 0] = 100 * (torch.arange(VOCAB) == 7)
    attention.kv_a_proj_with_mqa.weight.data[-1, 0] = 2**17
    attention.indexer.weights_proj.weight.data[:] = 0
    settings, one = EXACT | {"kv_cache_dtype": "float16"}, SamplingParams(max_tokens=1, seed=1)
    with open_engine(saved(tmp_path, model), backend=backend, **settings) as engine:
        unread, usual = (engine.generate([4, 5, 6, id, 9], one) for id in (7, 8))
        assert bits(unread) == bits(usual)
        with pytest.raises(EngineError, match="not finite"):
            engine.generate([4, 5, 7, 6, 9], one)


@pytest.mark.on_device
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_fp8_cache_rounds_the_latents_by_their_scale_and_spares_the_index_keys(
    tmp_path, monkeypatch, backend
):
    """At a scale of 1 these latents would all round to zero."""
    model, scale = random_family("deepseek_v32", **ONE_LAYER), 2.0**-20
    attention = model.model.layers[0].self_attn
    attention.kv_a_layernorm.weight.data *= 2.0**-14
    attention.kv_b_proj.weight.data *= 2.0**14
    tensors = load_file(file := saved(tmp_path, model) / "model.safetensors")
    save_file(tensors | {f"{ATTENTION}.k_scale": torch.tensor(scale)}, file)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8"})

    def rounded(x):
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    expand = attention.expand_kv
    monkeypatch.setattr(attention, "expand_kv", lambda *parts: expand(*map(rounded, parts)))
    settings = EXACT | {"kv_cache_dtype": "fp8_e4m3"}
    with open_engine(tmp_path, backend=backend, **settings) as engine:
        assert largest_error(model, scored_reply(engine, PROMPT[:20], 1)) < 0.002
        assert engine.core.model.plan.layout.blocks.size == 16 * ((18 + 6) + 2 * 10)


class SparseMtp(Mtp):
    def forward(self, model, ids, before):
        embedded = model.model.embed_tokens(ids)
        x = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(before)], -1))
        angles = model.model.rotary_emb(x, torch.arange(ids.shape[1])[None])
        counts = torch.arange(ids.shape[1] + 1)[None]  # The mask of Transformers' indexed layers.
        y = self.block(x, attention_mask=counts, position_embeddings=angles)
        return self.shared_head.norm(y[0] if isinstance(y, tuple) else y)


@pytest.mark.parametrize(("family", "backend"), [("deepseek_v32", "cpu"), ("glm_moe_dsa", "torch")])
def test_mtp_drafts_match_plain_pytorch_cold_and_cached(tmp_path, monkeypatch, family, backend):
    always_draft(monkeypatch)
    model = load_family(save_family(tmp_path, family), family)
    add_mtp(tmp_path, model, mtp := randomise(SparseMtp(model), seed=1))
    settings = speculating("NEXTN", speculative_num_steps=2, chunked_prefill_size=12)
    with open_engine(tmp_path, backend=backend, **settings, **EXACT) as engine:
        assert_drafts_match(engine, model, mtp, PROMPT, 6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_fp8_is_read_as_the_releases_store_it(tmp_path, backend):
    """The indexer's keys and queries are in FP8, beside weights for its heads that are not."""
    model = random_family("glm_moe_dsa", indexer_types=["full"], **ONE_LAYER)
    tensors = load_file(file := saved(tmp_path, model) / "model.safetensors")
    packed, is_fp8 = dict(tensors), re.compile(r"(?<!weights)(_proj|_mqa|wk|wq_b)\.weight").search
    for name in filter(is_fp8, tensors):
        scale = 2 ** (tensors[name].abs().max() / 448).log2().ceil()
        packed[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        packed[f"{name}_scale_inv"] = scale.view(1, 1)
        tensors[name] = packed[name].float() * scale
    assert f"{ATTENTION}.indexer.wk.weight_scale_inv" in packed
    save_file(tensors, file)
    model = load_family(tmp_path, "glm_moe_dsa")
    save_file(packed, file)
    skipped = {"modules_to_not_convert": [f"{ATTENTION}.indexers_proj"]}  # As GLM-5 misnames it.
    edit_json(
        tmp_path / "config.json", quantization_config=DEEPSEEK_V32["quantization_config"] | skipped
    )
    with open_engine(tmp_path, backend=backend, **EXACT) as engine:
        assert largest_error(model, scored_reply(engine, PROMPT[:14], 1)) < 0.005


def graph_of(released, **changes):
    few = {"num_hidden_layers": 8, "n_routed_experts": 0}
    return build_model(Config(released | few | changes, "config.json"))


@pytest.mark.parametrize(
    ("fields", "indexed"),
    [
        ({}, [0, 1, 2, 6]),
        ({"index_topk_pattern": "FSFSSSSF"}, [0, 2, 7]),
        ({"index_topk_pattern": "FSFSSSSF", "indexer_types": ["full", "shared"] * 4}, [0, 2, 4, 6]),
        ({"index_topk_freq": None, "index_skip_topk_offset": None}, [*range(8)]),
    ],
)
def test_each_way_to_share_selections_is_read(fields, indexed):
    selects = (op for op in graph_of(GLM_5_2, **fields).graph.body if isinstance(op, ops.Select))
    assert [int(op.keys.layer.split(".")[2]) for op in selects] == indexed


def test_deepseek_shares_selections_if_its_config_says_so():
    model = graph_of(DEEPSEEK_V32, index_topk_freq=4)
    selects = (op for op in model.graph.body if isinstance(op, ops.Select))
    assert [int(op.keys.layer.split(".")[2]) for op in selects] == [0, 1, 5]
    assert "model.layers.2.self_attn.indexer." in model.with_mtp(1).spare


def test_a_layer_that_shares_may_store_an_indexer(tmp_path):
    saved(tmp_path, random_family("glm_moe_dsa", indexer_types=["full"] * 3))
    edit_json(tmp_path / "config.json", indexer_types=["full", "shared", "full"])
    with open_engine(tmp_path, **EXACT) as engine:
        reply = scored_reply(engine, PROMPT, 1)
    assert largest_error(load_family(tmp_path, "glm_moe_dsa"), reply) < 0.002


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("indexer_types", ["shared"] + ["full"] * 7),
        ("indexer_types", ["full"]),
        ("index_topk_pattern", "FSFSSSSX"),
        ("index_skip_topk_offset", 0),
        ("index_topk", 1 << 21),
        ("index_head_dim", 32),
        ("index_kpool", 4),
        ("q_lora_rank", None),
        ("rope_interleave", False),
        ("layer_types", ["full_attention"] * 8),
    ],
    ids=str,
)
def test_what_is_not_applied_is_refused_by_name(field, value):
    with pytest.raises(ModelError, match=field):
        graph_of(GLM_5_2, **{field: value})


def scratch_on_triton(tokens, context, **changes):
    backend = make_backend("triton", PLATFORMS["cuda"], Choices(threads=1))
    capacity = Capacity(tokens, 64, seats=64, context=context, blocks=2)
    layout, _ = lay_out(graph_of(GLM_5_2, **changes), capacity, Settings(dtype="bfloat16"), backend)
    return backend.scratch_bytes(layout)


def test_a_long_chunk_at_a_long_context_does_not_take_their_product():
    assert scratch_on_triton(16384, 1 << 20) - scratch_on_triton(16384, 2048) < 192 << 20


def test_triton_is_refused_a_selection_that_it_cannot_sort():
    with pytest.raises(SettingsError, match="index_topk up to 4096; use --backend torch"):
        scratch_on_triton(64, 1 << 20, index_topk=5000)
