"""Real ranks that shard the KV cache by position, against Transformers and PEFT."""

import asyncio
import json

import numpy as np
import pytest

from playhead import SamplingParams, Settings, SettingsError
from playhead.cli.main import main
from playhead.graph.context_parallel import is_context_sharded
from tests.core.speculation.test_mtp import PROMPT, assert_drafts_match
from tests.models.test_sparse_attention import saved
from tests.support.adapters import adapted_reference, save_adapter
from tests.support.checkpoints import MLA, random_ids, save_checkpoint
from tests.support.engines import assert_same_bits_crowded_and_cached, bits, metric, open_engine
from tests.support.families import load_family, random_family
from tests.support.mtp import save_with_mtp
from tests.support.reference import errors, largest_error, load_reference, scored_reply
from tests.support.releases import DEEPSEEK_V32, GLM_TEXT
from tests.support.speculation import always_draft, speculating
from tests.support.streams import GlmMtp, V4Mtp, edit_text_config

SHARDED = {"tp_size": 2, "decode_context_parallel_size": 2, "kv_cache_dtype": "float32"}
DRAFTING = speculating("NEXTN", speculative_num_steps=2, chunked_prefill_size=12)
PARAMS = SamplingParams(max_tokens=6, seed=3, top_logprobs=2)
FEW_EXPERTS = {"n_routed_experts": 8, "quantization_config": None}
slow = pytest.mark.slow


def assert_same_bits(engine, adapter=None):
    """Alone, in a crowd that is cut into other chunks, and from the prefix cache."""
    jobs = [(random_ids(n, n), PARAMS, adapter if n > 5 else None) for n in (1, 5, 14, 29)]
    alone = [bits(engine.generate(prompt, own, adapter=name)) for prompt, own, name in jobs]
    asyncio.run(engine.core.flush_cache())
    assert_same_bits_crowded_and_cached(engine, jobs, alone)
    assert metric(engine, "eager_steps_total") == 0


@pytest.mark.parametrize("backend", ["cpu", pytest.param("torch", marks=slow)])
def test_mla_with_an_adapter_and_mtp_in_half_the_cache(tmp_path, monkeypatch, backend):
    always_draft(monkeypatch)
    model, mtp = save_with_mtp(base := tmp_path / "base")
    save_adapter(tmp_path / "x", base, target_modules=["kv_b_proj", "kv_a_proj_with_mqa"])
    with open_engine(base, backend=backend, **SHARDED, **DRAFTING) as engine:
        engine.load_adapter("x", tmp_path / "x")
        assert_drafts_match(engine, model, mtp, PROMPT, 6)
        reply = scored_reply(engine, random_ids(300), 3, "x")  # Each rank's list has two parts.
        assert largest_error(adapted_reference(base, tmp_path / "x"), reply) < 0.03
        if backend == "cpu":
            assert_same_bits(engine, "x")
        # Three layers, of a latent and its tail, for half of a page's positions.
        assert engine.core.model.plan.layout.blocks.size == 3 * (36 + 6) * 4 * 8


@pytest.mark.parametrize(
    "family",
    ["glm5_next", *(pytest.param(name, marks=slow) for name in ("glm_moe_dsa", "deepseek_v4"))],
)
def test_sparse_attention_selects_and_reads_the_keys_that_transformers_does(
    tmp_path, monkeypatch, family
):
    always_draft(monkeypatch)
    wide = {"linear_head_dim": 32} if family == "glm5_next" else {}  # So that its states are cut.
    model = load_family(saved(tmp_path, random_family(family, **wide)), family)
    settings, mtp = {"pp_size": 3, "chunked_prefill_size": 12}, None
    if family != "glm_moe_dsa":  # Whose first stage selects for the second.
        settings, mtp = DRAFTING, V4Mtp(model) if family == "deepseek_v4" else GlmMtp(model, True)
        mtp.add_to(tmp_path)
    if family == "glm5_next":
        edit_text_config(tmp_path, num_nextn_predict_layers=1, index_share_for_mtp_iteration=True)
    with open_engine(tmp_path, max_running_requests=4, **SHARDED, **settings) as engine:
        if mtp:
            assert_drafts_match(engine, mtp.target, mtp, PROMPT, 6)
        assert largest_error(model, scored_reply(engine, random_ids(60), 4)) < 0.002
        assert_same_bits(engine)


@slow
def test_long_lists_give_the_same_bits_on_any_number_of_threads(tmp_path):
    """Three threads share out the parts of a decoding token's list."""
    model = random_family("deepseek_v32", num_hidden_layers=1, index_topk=300)
    folder, replies = saved(tmp_path, model), []
    for threads in (1, 3):
        with open_engine(folder, threads=threads, **SHARDED) as engine:
            replies.append(scored_reply(engine, random_ids(350), 3))
    assert bits(replies[0]) == bits(replies[1])
    assert np.median(errors(model, replies[0])) < 1e-4


@slow
def test_two_groups_each_share_out_the_kv_head_that_their_ranks_would_both_hold(tmp_path):
    layers = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
    save_checkpoint(tmp_path, "Ministral", num_attention_heads=8, **layers)
    with open_engine(tmp_path, chunked_prefill_size=12, **SHARDED | {"tp_size": 4}) as engine:
        assert is_context_sharded(engine.core.model.plan.layout.graph)
        assert largest_error(load_reference(tmp_path), scored_reply(engine, PROMPT)) < 0.002
        assert_same_bits(engine)


@slow
def test_a_prefix_on_disk_is_not_found_with_other_shards(tmp_path):
    """test_composition.py finds it with the same ones."""
    save_checkpoint(base := tmp_path / "base", "DeepseekV3", **MLA)
    for size in (2, 1):
        settings = SHARDED | {"decode_context_parallel_size": size, "hicache_dir": tmp_path}
        with open_engine(base, **settings) as engine:
            assert engine.generate(random_ids(40), PARAMS).cached_tokens == 0
    assert len({entry.parent for entry in tmp_path.glob("playhead-prefixes/*/*")}) == 2


def plan(folder, capsys, *flags):
    argv = ["plan", str(folder), "--device", "cuda", "--device-memory", "140GiB", "--json"]
    assert main([*argv, *flags]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_plan_of_a_release_has_an_eighth_of_the_bytes_for_each_token(tmp_path, capsys):
    """The indexer's keys are sharded too."""
    config = DEEPSEEK_V32 | {"num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    whole, sharded = (plan(tmp_path, capsys, "-tp", "8", "-dcp", size) for size in "18")
    assert whole["block_bytes"] == 2 * 16 * (512 + 64 + 128) * 2 == 8 * sharded["block_bytes"]
    assert sharded["cache_tokens"] > 7.5 * whole["cache_tokens"]
    assert not sharded["unneeded_flags"]


def test_a_hybrids_recurrent_state_does_not_keep_its_blocks_from_shrinking(tmp_path, capsys):
    kinds = dict.fromkeys(("mlp_layer_types", "indexer_types", "linear_attn_config"))
    kinds["layer_types"] = ["linear_attention", *["indexed_attention"] * 4]
    text = GLM_TEXT | FEW_EXPERTS | kinds | {"num_hidden_layers": 5, "architectures": []}
    (tmp_path / "config.json").write_text(json.dumps(text))
    whole, sharded = (plan(tmp_path, capsys, "-tp", "8", "-dcp", size) for size in "18")
    assert sharded["cache_tokens"] > 7 * whole["cache_tokens"]


def test_a_model_whose_ranks_hold_different_keys_is_told_that_there_is_nothing_to_shard(
    tiny, capsys
):
    whole, sharded = (plan(tiny, capsys, "--tp-size", "2", "--dcp-size", size) for size in "12")
    [note] = sharded["unneeded_flags"]
    assert note.startswith("--decode-context-parallel-size: there is nothing to shard")
    assert sharded["memory"] == whole["memory"]


@pytest.mark.parametrize("tp_size", [1, 3])
def test_a_size_that_does_not_divide_the_ranks_is_refused(tp_size):
    with pytest.raises(SettingsError, match=f"parallel-size 2 must divide --tp-size {tp_size}"):
        Settings(tp_size=tp_size, decode_context_parallel_size=2)
