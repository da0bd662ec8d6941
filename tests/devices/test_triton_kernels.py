"""The Triton kernels in the interpreter, against Transformers and the other backends."""

import numpy as np
import pytest
import torch

from playhead import EngineError, SamplingParams
from playhead.backends.triton import tiles
from playhead.backends.triton.lists import WorkLists
from tests.support.adapters import LINEARS, adapted_reference, save_adapter
from tests.support.checkpoints import MLA, VOCAB, random_ids, save_checkpoint
from tests.support.engines import gated, open_engine
from tests.support.quantised import held_weights
from tests.support.reference import errors, largest_error, load_reference, scored_reply

EXACT = {"backend": "triton", "kv_cache_dtype": "float32"}
ONE_LAYER = {"num_hidden_layers": 1}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}

SHAPES = {
    "head norms, biases, a window": ("Qwen3", {"attention_bias": True, **WINDOW}),
    "every layer windowed": ("Mistral", {"sliding_window": 20, "head_dim": 128, **ONE_LAYER}),
    "yarn, tied": ("Qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True, **ONE_LAYER}),
    "ungrouped": ("Llama", {"head_dim": 2, "num_key_value_heads": 6, **ONE_LAYER}),
    "a group above a tile": ("Llama", {"num_attention_heads": 36, "head_dim": 4, **ONE_LAYER}),
}


@pytest.mark.on_device
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
def test_logprobs_match_transformers(tmp_path, shape):
    architecture, fields = SHAPES[shape]
    folder = save_checkpoint(tmp_path, architecture, **fields)
    with open_engine(folder, chunked_prefill_size=40, **EXACT) as engine:
        reply = scored_reply(engine, random_ids(50), max_tokens=2)
    assert largest_error(load_reference(folder), reply) < 1e-4


@pytest.mark.on_device
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.003), ("bfloat16", 0.06)])
def test_16_bit_activations_match_transformers(tiny, tmp_path, dtype, tolerance):
    """The interpreter truncates to bfloat16, where a GPU rounds."""
    adapter = save_adapter(tmp_path, tiny)
    with open_engine(tiny, backend="triton", dtype=dtype) as engine:
        engine.load_adapter("x", adapter)
        reply = scored_reply(engine, random_ids(7), max_tokens=2, adapter="x")
    assert errors(adapted_reference(tiny, adapter), reply).mean() < tolerance


@pytest.mark.on_device
@pytest.mark.parametrize(
    "targets", [["o_proj"], pytest.param(["kv_b_proj"], marks=pytest.mark.slow)]
)
def test_mla_expands_long_spans_unless_an_adapter_changes_the_expansion(
    tmp_path, monkeypatch, targets
):
    monkeypatch.setattr(tiles, "ABSORBED_SPAN", 16)
    monkeypatch.setattr(tiles, "_EXPANDED_BYTES", 4 * 4 * 128 * 30)  # Four of the six heads.
    listed, expand = [], WorkLists._list_expanded
    monkeypatch.setattr(WorkLists, "_list_expanded", lambda *a: listed.append(a) or expand(*a))
    base = save_checkpoint(tmp_path / "base", "DeepseekV3", **MLA | ONE_LAYER)
    adapter = save_adapter(tmp_path / "x", base, target_modules=targets)
    with open_engine(base, chunked_prefill_size=24, context_length=128, **EXACT) as engine:
        engine.load_adapter("x", adapter)
        reply = scored_reply(engine, random_ids(44), max_tokens=2, adapter="x")
    assert len(listed) == (2 if targets == ["o_proj"] else 0)
    assert largest_error(adapted_reference(base, adapter), reply) < 0.005


@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_weights_rounded_at_load_are_those_of_the_cpu_backend(tmp_path, kind):
    folder = save_checkpoint(tmp_path, "Qwen2", tie_word_embeddings=True, **ONE_LAYER)
    with open_engine(folder, quantization=kind, **EXACT) as engine:
        held, reply = held_weights(engine), scored_reply(engine, random_ids(40), max_tokens=2)
    with open_engine(folder, quantization=kind, dtype="float32") as native:
        torch.testing.assert_close(held, held_weights(native), rtol=0, atol=0)
    reference = load_reference(folder)
    reference.load_state_dict(held, strict=False)
    assert largest_error(reference, reply) < 1e-4


TABLES = ["embed_tokens", "lm_head"]
ADAPTERS = {
    None: {},
    "ranks": {"r": 40, "rank_pattern": {"k_proj": 3, "up_proj": 256}, "lora_bias": True},
    "dora": {"vocab": VOCAB + 9, "target_modules": [*LINEARS, *TABLES], "use_dora": True},
    "saved": {
        "target_modules": ["v_proj"],
        "modules_to_save": ["q_proj", "k_norm", "norm", *TABLES],
    },
    "tokens": {"vocab": VOCAB + 9, "trainable_token_indices": [7, VOCAB + 8]},
    "unwritten": {"vocab": VOCAB + 9, "modules_to_save": ["embed_tokens"]},
}


@pytest.mark.on_device
def test_every_kind_of_patch_matches_peft_in_one_step(tmp_path):
    base = save_checkpoint(tmp_path / "base", "Qwen3", attention_bias=True, **ONE_LAYER)
    params = SamplingParams(max_tokens=2, seed=1, ignore_eos=True, score_prompt=True)
    with open_engine(base, **EXACT) as engine:
        for name in filter(None, ADAPTERS):
            engine.load_adapter(name, save_adapter(tmp_path / name, base, **ADAPTERS[name]))
        with gated(engine) as gate:
            streams = {"ahead": engine.stream([5], params)}
            assert gate.waiting.wait(30)
            for name, options in ADAPTERS.items():
                prompt = [
                    *random_ids(17 if name == "ranks" else 2),
                    options.get("vocab", VOCAB) - 1,
                    7,
                ]
                streams[name] = engine.stream(prompt, params, adapter=name)
            gate.open()
            outputs = {name: list(stream) for name, stream in streams.items()}
            jobs = {name: stream.job for name, stream in streams.items()}
        assert max(len({span.adapter for span in step}) for step in gate.steps) == len(ADAPTERS)
    for name, options in ADAPTERS.items():
        reference = load_reference(base)
        if name:
            reference = adapted_reference(base, tmp_path / name, options.get("vocab"))
        first, last = outputs[name]
        [reply] = jobs[name].completions([first._replace(tokens=first.tokens + last.tokens)])
        assert largest_error(reference, reply) < 0.005, name


SAMPLING = [
    {"temperature": 0.7, "top_logprobs": 20},
    {"top_k": 7},
    {"top_p": 0.6},
    {"top_p": 0},
    {"min_p": 0.3},
    {"temperature": 1.5, "top_k": 50, "top_p": 0.9, "min_p": 0.05, "logit_bias": {9: 4, 3: -100}},
    {"temperature": 0, "presence_penalty": -1.5, "frequency_penalty": 0.9},
    {"temperature": 0.2, "repetition_penalty": 0.3},
]


def test_it_draws_the_cpu_backends_tokens(tmp_path):
    folder, drawn = save_checkpoint(tmp_path, vocab_size=4500, **ONE_LAYER), []
    for settings in (EXACT, {"kv_cache_dtype": "float32"}):
        with open_engine(folder, **settings) as engine:
            with gated(engine):
                streams = [
                    engine.stream([4, 5, 4], SamplingParams(max_tokens=6, seed=i, **fields))
                    for i, fields in enumerate(SAMPLING)
                ]
            tokens = [token for stream in streams for output in stream for token in output.tokens]
        drawn.append(np.array([pair for token in tokens for pair in (token[:2], *token.top)]))
    np.testing.assert_allclose(*drawn, atol=1e-4, rtol=0)


@pytest.mark.on_device
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_output_that_is_not_finite_fails_only_its_own_request(tiny, tmp_path, backend):
    adapter = save_adapter(tmp_path, tiny, target_modules=["k_proj"], lora_alpha=1e9)
    params = SamplingParams(max_tokens=2, seed=1, top_k=5, top_p=0.5, top_logprobs=2)
    with open_engine(tiny, backend=backend) as engine:
        engine.load_adapter("x", adapter)
        alone = engine.generate([4, 5, 6], params).choices[0].token_ids
        with gated(engine):
            bad, good = (engine.stream([4, 5, 6], params, adapter=name) for name in ("x", None))
        assert [id for output in good for id in output.token_ids] == alone
        with pytest.raises(EngineError, match="not finite"):
            list(bad)
