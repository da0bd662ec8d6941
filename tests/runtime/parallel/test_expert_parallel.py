"""Ranks that hold whole experts, against Transformers and PEFT, or else one process."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from playhead import SamplingParams, Settings, SettingsError
from playhead.checkpoint.tensors import StoredTensor
from playhead.graph.ops import Collective, Route
from playhead.runtime.plan.model import configure_model
from tests.checkpoint.test_fp4 import EXPERTS, SIZES
from tests.models.test_newer_families import EXACT, save_lora
from tests.support.checkpoints import random_ids, save_checkpoint, save_tokenizer
from tests.support.engines import assert_same_bits_crowded_and_cached, bits, metric, open_engine
from tests.support.families import load_family, random_family, save_family
from tests.support.fp4 import save_compressed
from tests.support.gguf import CONVERTED, prompt_logprobs
from tests.support.quantised import AWQ, GPTQ, dequantised_reference, pack_with_auto_round
from tests.support.reference import largest_error, scored_reply
from tests.support.two_hosts import on_two_hosts
from tests.support.updates import save_trained

slow = pytest.mark.slow
PROMPT = random_ids(40)
PARAMS = SamplingParams(max_tokens=8, seed=3, top_logprobs=2)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """Gives a folder, its model and that with the folder's adapter. Five experts have biases."""
    folder = tmp_path_factory.mktemp("gpt-oss")
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 1}
    random_family("gpt_oss", **sizes).save_pretrained(folder / "base")
    save_tokenizer(folder / "base")
    adapted = save_lora(folder / "x", folder / "base", "gpt_oss")
    return folder, load_family(folder / "base", "gpt_oss"), adapted


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("backend", "tp_size"),
    [("cpu", 4), pytest.param("torch", 2, marks=slow), pytest.param("triton", 2, marks=slow)],
)
def test_experts_with_biases_and_an_adapter_match_peft(gpt_oss, backend, tp_size):
    """With four ranks, each pair holds slices of its own experts."""
    folder, model, adapted = gpt_oss
    prompt, new = (PROMPT[:4], 1) if backend == "triton" else (PROMPT, 3)
    settings = {"tp_size": tp_size, "ep_size": 2, "backend": backend, **EXACT}
    with open_engine(folder / "base", chunked_prefill_size=32, **settings) as engine:
        engine.load_adapter("x", folder / "x")
        assert largest_error(adapted, scored_reply(engine, prompt, new, adapter="x")) < 0.01
        assert metric(engine, "eager_steps_total") == 0
        if backend == "cpu":
            assert largest_error(model, scored_reply(engine, prompt, new)) < 0.002
            jobs = [(random_ids(3 + 7 * i, i), PARAMS, "x" if i % 2 else None) for i in range(4)]
            alone = [bits(engine.generate(p, own, adapter=name)) for p, own, name in jobs]
            engine.core.loop.flush_cache()
            assert_same_bits_crowded_and_cached(engine, jobs, alone)


@slow
@pytest.mark.parametrize(
    "family",
    [
        "deepseek_v4",  # Experts by token id, and a shared one.
        "gemma4",  # A factor for each expert, and a norm of their sum.
        "muse_spark",  # A norm of each expert's result.
        "nemotron_h",  # Experts with no gate, between projections with biases.
    ],
)
def test_each_kind_of_experts_matches_transformers(tmp_path, family):
    save_family(tmp_path, family)
    with open_engine(tmp_path, tp_size=2, ep_size=2, max_images=0, **EXACT) as engine:
        assert largest_error(load_family(tmp_path, family), scored_reply(engine, PROMPT, 3)) < 0.002


def test_a_norm_of_each_experts_result_needs_a_sum_first_only_with_slices(tmp_path):
    random_family("muse_spark").config.save_pretrained(tmp_path)
    sent = []
    for ep_size in (1, 2):
        spec = configure_model(str(tmp_path), Settings(tp_size=2, ep_size=ep_size, max_images=0))
        body = spec.bind(None).graph.body
        sent.append([op.inputs[0].width for op in body if isinstance(op, Collective)])
    uses = next(op.chosen for op in body if isinstance(op, Route))
    assert sent[0] == [*sent[1][:-1], uses * sent[1][-1]]


@pytest.fixture(scope="module")
def fp4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp4")
    source = save_checkpoint(folder / "source", "Qwen3Moe", **SIZES, **EXPERTS)
    return source, save_compressed(source, folder / "nvfp4", "FP8", "NVFP4A16")


@slow
def test_fp4_experts_in_stages_match_transformers(fp4):
    with open_engine(fp4[1], tp_size=2, ep_size=2, pp_size=2, **EXACT) as engine:
        assert largest_error(dequantised_reference(*fp4), scored_reply(engine, PROMPT, 3)) < 0.005


@slow
@pytest.mark.parametrize("config", [AWQ, GPTQ | {"desc_act": True}], ids=["awq", "gptq"])
def test_experts_of_4_bit_integers_match_transformers_after_an_update(fp4, tmp_path, config):
    source, new = fp4[0], tmp_path / "new"
    pack_with_auto_round([(source, new, config)])
    with open_engine(save_trained(new, tmp_path / "old"), tp_size=2, ep_size=2, **EXACT) as engine:
        reference = dequantised_reference(source, new)
        assert largest_error(reference, scored_reply(engine, PROMPT, 3)) > 0.05
        engine.update_weights_from_disk(new)
        assert largest_error(reference, scored_reply(engine, PROMPT, 3)) < 0.005


@slow
def test_a_gguf_files_whole_experts_match_their_slices_under_another_identity():
    found, identities = [], set()
    for size in (1, 2):
        with open_engine(CONVERTED / "qwen35moe.gguf", tp_size=2, ep_size=size, **EXACT) as engine:
            found.append(prompt_logprobs(engine))
            identities.add(engine.core.model.identity)
    np.testing.assert_allclose(found[1], found[0], atol=1e-3)
    assert len(identities) == 2


def test_a_rank_reads_only_its_own_experts(fp4, monkeypatch):
    spec = replace(configure_model(str(fp4[1]), Settings(tp_size=2, ep_size=2)), rank=1)
    weights, read, starts = spec.open_weights(), StoredTensor.read, set()
    monkeypatch.setattr(StoredTensor, "read", lambda own: starts.add(own.start) or read(own))
    for weight in spec.bind(weights).graph.weights():
        assert ".experts." not in weight.name or not weight.shard
        weights.read(weight)
    names = " ".join(name for name, stored in weights._tensors.items() if stored.start in starts)
    assert set(re.findall(r"experts\.(\d+)", names)) == {"2"}  # Rank 0 has the other two.


def test_sizes_that_cannot_be_are_refused_with_the_way_out(gpt_oss, tmp_path):
    with pytest.raises(SettingsError, match="--ep-size 4 must divide --tp-size 6"):
        Settings(tp_size=6, ep_size=4)
    config = json.loads((gpt_oss[0] / "base/config.json").read_text()) | {"num_local_experts": 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SettingsError, match="--ep-size 4 is more than a layer's 3 experts"):
        configure_model(str(tmp_path), Settings(tp_size=4, ep_size=4)).bind(None)


@slow
def test_experts_and_a_sharded_cache_on_two_hosts_and_a_frozen_rank_on_the_second(gpt_oss):
    folder = gpt_oss[0]
    flags = "--tp=2", "--enable-expert-parallel", "--kv-cache-dtype=float32", "--watchdog-timeout=6"
    found = on_two_hosts(folder / "base", *flags, "-dcp=2", signal="SIGSTOP")
    with open_engine(folder / "base", **EXACT) as engine:
        alone = engine.generate("the fox", SamplingParams(max_tokens=16, temperature=0))
    assert found["logprobs"] == pytest.approx(
        [t.logprob for t in alone.choices[0].tokens], abs=1e-3
    )
    sizes = "ep_size", "dcp_size", "decode_context_parallel_size"
    assert [found["info"][name] for name in sizes] == [2, 2, 2]
    assert "rank 1 has gone: it has been silent for 4.5 s" in found["log"]
    assert (found["exits"], found["strays"]) == ([1, 1], [])
