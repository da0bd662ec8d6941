"""GGML's block types, against the `gguf` package's dequantisers and Transformers' GGUF loader."""

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from playhead import ModelError, SamplingParams, SettingsError
from playhead.checkpoint.gguf import blocks
from playhead.checkpoint.gguf.header import BlockType
from tests.support.adapters import adapted_reference, save_adapter
from tests.support.drafters import WIDTH, specforge_eagle3
from tests.support.engines import bits, metric, open_engine
from tests.support.gguf import (
    CONVERTED,
    PROMPT,
    Type,
    prompt_logprobs,
    random_blocks,
    read_gguf,
    write_gguf,
)
from tests.support.reference import reference_logprobs
from tests.support.speculation import speculating

EXACT = {"dtype": "float32", "kv_cache_dtype": "float32", "max_total_tokens": 256}
# Neighbours differ in type, as they do in llama.cpp's mixtures.
MIXTURE = "Q6_K Q4_K Q5_0 Q8_0 Q4_1 Q4_0 IQ4_XS Q5_K Q3_K IQ4_NL MXFP4 Q5_1 Q2_K IQ3_S Q4_K Q6_K"


def widened(name, sizes, keys):
    """A converted model with each size replaced, and random blocks of each type in turn."""
    random, kinds = np.random.default_rng(0), [Type[kind] for kind in MIXTURE.split()] * 3
    own, tensors = read_gguf(CONVERTED / f"{name}.gguf")
    for key, (data, kind) in sorted(tensors.items()):
        shape = gguf.dequantize(data, kind).shape
        shape = sizes.get(key.split(".")[-2:][0], tuple(sizes.get(size, size) for size in shape))
        if kind == Type.BF16:
            tensors[key] = random_blocks(kinds.pop(0), shape, random)
        else:
            tensors[key] = np.resize(data, shape), kind
    architecture = own["general.architecture"]
    return own | {"general.name": "tiny"} | {
        f"{architecture}.{key}": value for key, value in keys.items()
    }, tensors


def heads(dim):
    lengths = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {"embedding_length": 256, **dict.fromkeys(lengths, dim)}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    keys = heads(64) | {"feed_forward_length": 512, "rope.scaling.type": None}
    keys |= {"rope.scaling.factor": None}
    sizes = {16: 256, 32: 256, 20: 512, "attn_k": (128, 256), "attn_v": (128, 256)}
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    return write_gguf(path, *widened("mistral", sizes, keys))


def transformers_model(path):
    return AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )


def scores(model):
    return reference_logprobs(model, PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]].numpy()


@pytest.fixture(scope="module")
def expected(llama):
    return scores(transformers_model(llama))


@pytest.mark.parametrize("name", blocks.PACKED)
def test_a_block_type_is_described_without_loss(name):
    kind, shape = BlockType(name, *gguf.GGML_QUANT_SIZES[Type[name]]), (5, 768)
    stored, _ = random_blocks(Type[name], shape, np.random.default_rng(0))
    matrix = blocks.describe(kind, shape, lambda: stored.reshape(5, -1, kind.size))
    assert np.array_equal(matrix.floats(), gguf.dequantize(stored, Type[name]))
    outline = blocks.describe(kind, shape, None)
    assert outline.packing == matrix.packing
    for first in (96, 144):  # A rank's share may start anywhere in a block.
        share = range(first, 768)
        assert outline.take(share, 1).packing == matrix.take(share, 1).packing


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({}, 0.002),
        ({"dtype": "auto"}, 0.05),
        ({"backend": "torch"}, 0.002),
        pytest.param({"tp_size": 2}, 0.002, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_mixture_of_types_matches_transformers(llama, expected, settings, most, caplog):
    with open_engine(llama, **EXACT | settings) as engine:
        assert np.abs(prompt_logprobs(engine) - expected).mean() < most
    assert "of IQ3_S, Q2_K, Q3_K tensors have no kernel as they are stored, and take" in caplog.text


def test_an_adapter_applies_to_quantised_weights(llama, tmp_path):
    folder = save_adapter(tmp_path, transformers_model(llama), use_dora=True)
    expected = scores(adapted_reference(transformers_model(llama), folder))
    with open_engine(llama, **EXACT) as engine:
        engine.load_adapter("a", str(folder))
        assert np.abs(prompt_logprobs(engine, "a") - expected).mean() < 0.005


_DELTA = {"ssm.inner_size": 768, "ssm.state_size": 32, "feed_forward_length": 256}
_DELTA_SIZES = {16: 256, 20: 256, 24: 768, 48: 896, 72: 1664, 4: 4, "ssm_norm": (128,)}
_DELTA_SIZES |= {"attn_q": (512, 256), "attn_k": (128, 256), "attn_v": (128, 256), 64: 256}
_DELTA_SIZES |= {"attn_q_norm": (64,), "attn_k_norm": (64,), "eh_proj": (256, 512), 12: 12}
_MLA = {"embedding_length": 256, "feed_forward_length": 256, "expert_feed_forward_length": 256}
_MLA |= {"attention.q_lora_rank": 256, "attention.kv_lora_rank": 256}
_MLA |= {"attention.key_length_mla": 260, "attention.value_length_mla": 64}
_MLA_SIZES = {16: 256, 20: 256, 6: 256, 12: 256, 10: 256, 14: 260, 40: 1040, 32: 256}
_MLA_SIZES |= {"attn_v_b": (4, 64, 256)}


@pytest.mark.parametrize(
    ("name", "sizes", "keys"),
    [
        ("qwen35", _DELTA_SIZES, heads(64) | _DELTA),
        (
            "qwen3next",
            _DELTA_SIZES | {6: 256, 10: 256, "ssm_dt": (6,), "0": (6,), "2": (6,)},
            heads(64)
            | _DELTA
            | {f"expert{each}_feed_forward_length": 256 for each in ("", "_shared")},
        ),
        ("deepseek-v3", _MLA_SIZES, _MLA),
    ],
    ids=["reordered heads", "joined projections and experts", "kv_b"],
)
def test_the_converters_changes_are_undone_in_blocks_as_in_floats(tmp_path, name, sizes, keys):
    keys, tensors = widened(name, sizes, keys)
    floats = {key: (gguf.dequantize(*stored), Type.F32) for key, stored in tensors.items()}
    results = []
    for file, stored in (("blocks.gguf", tensors), ("floats.gguf", floats)):
        with open_engine(write_gguf(tmp_path / file, keys, stored), **EXACT) as engine:
            results.append(prompt_logprobs(engine))
    assert np.abs(results[0] - results[1]).mean() < 0.002


@pytest.mark.parametrize("kind", [Type.Q4_0, Type.Q4_K, Type.IQ3_S, Type.MXFP4], ids=str)
def test_a_damaged_scale_is_refused_by_its_tensors_name(llama, tmp_path, kind):
    keys, tensors = read_gguf(llama)
    name = next(name for name, stored in tensors.items() if stored[1] == kind)
    tensors[name][0][3, :2] = 0xFF
    with pytest.raises(ModelError, match=f"is damaged .tensor '{name}' has"):
        open_engine(write_gguf(tmp_path / "model.gguf", keys, tensors))


def test_a_trained_drafter_stands_beside_a_gguf_model(tmp_path):
    keys, tensors = read_gguf(CONVERTED / "qwen3.gguf")
    random = np.random.default_rng(0)
    for name, stored in tensors.items():
        shape = [{16: WIDTH}.get(size, size) for size in gguf.dequantize(*stored).shape]
        shape[0] = 16 if "attn_k." in name or "attn_v." in name else shape[0]
        floats = random.normal(0, 0.2, shape).astype(np.float32), Type.F32
        tensors[name] = random_blocks(Type.Q5_0, shape, random) if "attn_output" in name else floats
    path = write_gguf(tmp_path / "a.gguf", keys | {"qwen3.embedding_length": WIDTH}, tensors)
    params, replies = SamplingParams(max_tokens=9, seed=1, ignore_eos=True), []
    for settings in ({}, speculating("EAGLE3", specforge_eagle3().save(tmp_path / "drafter"))):
        with open_engine(path, **settings) as engine:
            replies.append(bits(engine.generate(PROMPT, params)))
    assert replies[0] == replies[1]
    assert metric(engine, "spec_draft_tokens_total") > 0


def test_only_a_file_of_floats_is_quantised_at_load(llama):
    with pytest.raises(SettingsError, match="is in gguf form"):
        open_engine(llama, quantization="int4")
    for kind, dtype in (("int8", "int8"), ("gguf", "bfloat16")):
        with open_engine(CONVERTED / "llama.gguf", quantization=kind) as engine:
            assert engine.core.model.whole_graph.projection.modules[0].weight.dtype == dtype


def test_an_update_maps_no_file_since_one_that_is_cut_short_would_crash_it(llama, monkeypatch):
    with open_engine(llama) as engine:
        before = prompt_logprobs(engine)
        monkeypatch.delattr("playhead.checkpoint.tensors.mmap")
        engine.update_weights_from_disk(llama)
        assert np.array_equal(prompt_logprobs(engine), before)
