"""EAGLE-3's and DFlash's drafts themselves, in which a fault would show in no reply."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from playhead import SamplingParams
from playhead.core.speculation.policy import Policy
from tests.support.adapters import save_adapter
from tests.support.checkpoints import HYBRID, VOCAB, random_ids, randomise, save_checkpoint
from tests.support.drafters import (
    DRAFT_VOCAB,
    LAYER,
    MASK,
    SECOND,
    DFlash,
    Eagle3,
    specforge_eagle3,
    zlab_dflash2,
)
from tests.support.engines import assert_nothing_held, bits, gated, metric, open_engine
from tests.support.families import FAMILIES, load_family, save_family
from tests.support.quantised import save_quantised
from tests.support.reference import load_reference
from tests.support.speculation import always_draft, speculating

PROMPT = random_ids(37)
EXACT = {"dtype": "float32", "kv_cache_dtype": "float32", "max_running_requests": 4}
LAYERS = 6  # So that the usual choices of layers differ from each other.
_ONE_LAYER = LAYER | {"num_hidden_layers": 1}
_QWEN = LAYER | {"architectures": ["DFlashDraftModel"], "num_hidden_layers": 2}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}

# Each trainer's way to write a config, beside the maths that it stands for.
DRAFTERS = {
    "EAGLE-3 by SpecForge": specforge_eagle3(layers=(0, 2, 4)),
    "EAGLE-3 by its authors": Eagle3(
        _ONE_LAYER | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": DRAFT_VOCAB},
        taps=[2, 3, 3],
    ),
    "EAGLE-3 by speculators": Eagle3(
        {
            "architectures": ["Eagle3Speculator"],
            "speculators_model_type": "eagle3",
            "draft_vocab_size": DRAFT_VOCAB,
            "eagle_aux_hidden_state_layer_ids": [1, 4],
            "target_hidden_size": None,
            "norm_before_fc": True,
            "transformer_layer_config": _ONE_LAYER | {"model_type": "qwen3"},
        },
        taps=[1, 4],
        layer="layers.0",
        maths=["norm_before_residual", "norm_before_fc", "head norms", "own embedding"],
    ),
    "EAGLE-3 by NVIDIA": Eagle3(
        _ONE_LAYER
        | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": VOCAB}
        | {"fc_norm": True, "norm_output": True}
        | {"layer_types": ["sliding_attention"], "sliding_window": 7}
        | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3], "norm_before_fc": True}},
        taps=[2, 3, 4],
        layer="layers.0",
        maths=["fc_norm", "norm_output", "norm_before_fc", "target's head"],
        window=7,
    ),
    "DFlash at first": DFlash(
        _QWEN | {"block_size": 4, "mask_token_id": MASK, "num_target_layers": LAYERS},
        taps=[2, 4],
        layers=[(None, False)] * 2,
    ),
    "DFlash for Gemma": DFlash(
        _QWEN
        | _MIXED
        | {"attention_bias": True, "final_logit_softcapping": 2.0, "block_size": 9}
        | {
            "dflash_config": {"mask_token_id": MASK, "target_layer_ids": [3, 0, 1], "block_size": 4}
            | {"input_embedding_scale": 3.0, "output_multiplier": 1.5}
        },
        taps=[4, 1, 2],
        layers=[(9, True), (None, False)],
        scale=3,
        logits=lambda x: 2 * (x * 1.5 / 2).tanh(),
        bias=True,
    ),
    "DFlash2 by z-lab": zlab_dflash2(),
    "DFlash2 by speculators": DFlash(
        SECOND
        | {"architectures": ["DFlash2DraftModel"], "speculators_model_type": "dflash2"}
        | {"aux_hidden_state_layer_ids": [1, 5], "mask_token_id": MASK, "block_size": 4}
        | {"conv_kernel_size": 3, "draft_vocab_size": DRAFT_VOCAB}
        | {"transformer_layer_config": _QWEN | _MIXED},
        taps=[1, 5],
        layers=[(9, False), (None, False)],
        second=SECOND | {"conv_kernel_size": 3},
    ),
}


def drafting_with(drafter, folder, **settings):
    method = "EAGLE3" if isinstance(drafter, Eagle3) else "DFLASH"
    return speculating(method, drafter.save(folder), **settings)


def both(layers=(0, 1)):
    return {"EAGLE3": specforge_eagle3(layers), "DFLASH": zlab_dflash2(layers)}


either_method = pytest.mark.parametrize("method", ["EAGLE3", "DFLASH"])


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Gives a Llama's folder, by its number of layers, and the model in Transformers."""

    @cache
    def save(layers):
        folder = save_checkpoint(tmp_path_factory.mktemp("target"), num_hidden_layers=layers)
        return folder, load_reference(folder)

    return save


@pytest.fixture(autouse=True)
def _always_draft(monkeypatch):
    always_draft(monkeypatch)


def watch_drafts(engine, prompt=PROMPT):
    """By the number of tokens that the request for `prompt` had, the rows that were drafted."""
    seen, runner = {}, engine.core.model.runner
    draft = runner.draft

    def watched(step):
        rows = draft(step)()
        tokens = {r.seat: r.request.tokens for r in engine.core.loop.scheduler.running.values()}
        seats = [span.seat for span in step for _ in range(span.rows)]
        for seat, row in zip(seats, rows, strict=True):
            if tokens[seat][:5] == prompt[:5]:
                seen.setdefault(len(tokens[seat]), []).append(row)
        return lambda: rows

    runner.draft = watched
    return seen


def params(count, **fields):
    few = dict.fromkeys(range(40, 43), 8.0)  # So that some drafts are right.
    return SamplingParams(
        max_tokens=count, seed=1, ignore_eos=True, top_logprobs=5, logit_bias=few, **fields
    )


def residuals(model, tokens):
    """What enters each layer, and what leaves the last. Several streams count as their mean."""
    layers, found = model.get_decoder().layers, []
    hooks = [
        layer.register_forward_hook(lambda _, given, out: found.append((given[0], out)))
        for layer in layers
    ]
    model(torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    last = found[-1][1][0] if isinstance(found[-1][1], tuple) else found[-1][1]
    states = [x[0] for x in (*(given for given, _ in found), last)]
    return torch.stack([x.mean(1) if x.dim() == 3 else x for x in states])


@torch.no_grad()
def assert_drafts_match(engine, model, expect, prompt=PROMPT, count=14, atol=0.002):
    """Compares every draft with the reference's: cold and greedy, then cached and sampled."""
    seen = watch_drafts(engine, prompt)
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    has_selector = type(engine.core.model.plan.layout.drafting.head[-1]).__name__ != "Sample"
    for cached in (False, True):
        seen.clear()
        reply = engine.generate(prompt, params(count, temperature=float(cached)))
        tokens = prompt + reply.choices[0].token_ids
        assert bool(reply.cached_tokens) == cached
        assert max(map(len, seen.values())) >= 2
        states = residuals(model, tokens)
        for length, rows in seen.items():
            drafts = [row.id for row in rows]
            expected = expect(table, head, states[:, : length - 1], tokens[:length], drafts)
            for row, logprobs in zip(rows, expected, strict=True):
                ids, found = zip(row[:2], *(() if has_selector else row.top), strict=True)
                np.testing.assert_allclose(found, logprobs[list(ids)], atol=atol, rtol=0)
                if has_selector and not cached:
                    assert row.logprob > logprobs.max() - 2 * atol


@pytest.mark.parametrize("backend", ["cpu", pytest.param("torch", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", DRAFTERS)
def test_drafts_match_plain_pytorch_cold_and_cached(target, tmp_path, name, backend):
    (folder, model), drafter = target(LAYERS), DRAFTERS[name]
    settings = drafting_with(drafter, tmp_path, backend=backend, chunked_prefill_size=12)
    with open_engine(folder, **EXACT, **settings) as engine:
        assert_drafts_match(engine, model, drafter.logprobs)


@pytest.mark.slow
@pytest.mark.usefixtures("small_device")
@either_method
def test_tritons_drafts_match_too(target, tmp_path, method):
    folder, model = target(1)
    drafter = specforge_eagle3([0]) if method == "EAGLE3" else zlab_dflash2([0], windows=[11])
    settings = drafting_with(drafter, tmp_path, backend="triton", chunked_prefill_size=20)
    with open_engine(folder, **EXACT, **settings) as engine:
        assert_drafts_match(engine, model, drafter.logprobs, PROMPT[:17], count=5)


def test_a_block_sees_all_of_itself_across_two_parts_of_attention(target, tmp_path):
    """The CPU splits keys at multiples of 256 positions, among its threads too."""
    (folder, model), drafter = target(2), zlab_dflash2()
    settings = drafting_with(drafter, tmp_path, threads=3, speculative_dflash_block_size=11)
    with open_engine(folder, **EXACT, **settings) as engine:
        assert_drafts_match(engine, model, drafter.logprobs, random_ids(243), count=24)


def test_muses_assistant_matches_transformers(target, tmp_path):
    folder, model = target(2)
    fields = {
        name: value for name, value in LAYER.items() if name not in ("vocab_size", "rope_theta")
    }
    fields |= {"num_hidden_layers": 2, "block_size": 4, "mask_token_id": MASK}
    config = transformers.MuseGlimmerAssistantConfig(
        **fields, target_layer_ids=[0, 1], sliding_window=9
    )
    assistant = randomise(transformers.MuseGlimmerAssistantModel(config))
    assistant.save_pretrained(tmp_path)
    # Its mask without a cache has one more key than DFlash's own code, SGLang's and vLLM's have.
    assistant.config.sliding_window -= 1

    def expect(table, head, states, tokens, drafts):
        block = table[[tokens[-1]] + [MASK] * len(drafts)]
        context = torch.cat([states[1], states[2]], -1)
        everything = torch.ones(1, len(context) + len(block))
        cache = transformers.cache_utils.DFlashCache(config=assistant.config)
        cache.set_previous_accepted_tokens(len(context))
        hidden = assistant(block[None], context[None], everything, cache=cache).last_hidden_state
        return (hidden[0, 1:] @ head.T).log_softmax(-1)

    with open_engine(folder, **EXACT, **speculating("DFLASH", tmp_path)) as engine:
        assert_drafts_match(engine, model, expect)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "method"),
    [
        *((family, "DFLASH") for family in (*FAMILIES, "qwen3_5")),
        # EAGLE-3's ring of hidden states joins each other kind of state.
        *((family, "EAGLE3") for family in ("glm5_next", "deepseek_v4", "gemma4", "qwen3_5")),
    ],
)
def test_any_family_gives_a_drafter_its_hidden_states(tmp_path, family, method):
    if family in FAMILIES:
        model = load_family(folder := save_family(tmp_path / "target", family), family)
    else:
        model = load_reference(folder := save_checkpoint(tmp_path / "target", "Qwen3_5", **HYBRID))
    drafter = both()[method]
    with open_engine(folder, **EXACT, **drafting_with(drafter, tmp_path / "drafter")) as engine:
        assert_drafts_match(engine, model, drafter.logprobs, count=6, atol=0.005)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("drafter", "is_tied"),
    [(DRAFTERS["EAGLE-3 by speculators"], False), (DRAFTERS["DFlash2 by z-lab"], True)],
)
def test_two_ranks_draft_as_one_does(tmp_path, drafter, is_tied):
    fields = {"num_hidden_layers": 4, "tie_word_embeddings": is_tied}
    folder = save_checkpoint(tmp_path / "target", **fields)
    settings = drafting_with(drafter, tmp_path / "drafter", tp_size=2)
    with open_engine(folder, **EXACT, **settings) as engine:
        assert_drafts_match(engine, load_reference(folder), drafter.logprobs)


def test_a_block_is_whole_however_few_of_its_drafts_are_checked(target, tmp_path, monkeypatch):
    monkeypatch.setattr(Policy, "choose", lambda self, tokens, chances, most: [min(2, *most)])
    (folder, model), drafter = target(2), zlab_dflash2()
    end = len(PROMPT) + 14 - 1

    def expect(table, head, states, tokens, drafts):
        size = min(7, 1 + end - len(tokens))
        return drafter.logprobs(table, head, states, tokens, drafts, size)

    settings = drafting_with(drafter, tmp_path, speculative_dflash_block_size=7)
    with open_engine(folder, **EXACT, **settings) as engine:
        assert_drafts_match(engine, model, expect)


@either_method
def test_drafts_have_the_same_bits_cold_cached_and_preempted_in_a_crowd(target, tmp_path, method):
    """A step has room for one block, and the head for fewer rows than a crowd's drafts."""
    settings = drafting_with(both()[method], tmp_path, chunked_prefill_size=9)
    runs = []
    with open_engine(target(2)[0], max_total_tokens=144, **settings) as engine:
        seen = watch_drafts(engine)
        for state in ("cold", "cached", "preempted"):
            with gated(engine):
                older = state == "preempted" and engine.stream(random_ids(20, 1), params(110))
                stream = engine.stream(PROMPT, params(90))
            assert bool(list(stream)[-1].cached_tokens) == (state != "cold")
            assert bool(metric(engine, "preemptions_total")) == bool(older)
            runs.append({length: [row[:2] for row in rows] for length, rows in seen.items()})
            seen.clear()
        assert_nothing_held(engine)
    cold, cached, preempted = runs
    shared = cold.keys() & preempted.keys()
    assert cold == cached
    assert len(shared) > 15
    assert max(shared) > 115
    assert all(preempted[length] == cold[length] for length in shared)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("name", ["EAGLE-3 by SpecForge", "DFlash at first", "DFlash2 by z-lab"])
def test_a_draft_takes_the_noise_that_the_model_will_draw_with(tmp_path, name, backend):
    """With heads of zeros every id is as likely, so only the same noise makes a draft right."""
    folder = save_checkpoint(tmp_path / "target", num_hidden_layers=LAYERS)
    settings = drafting_with(DRAFTERS[name], tmp_path / "drafter", backend=backend)
    for file in tmp_path.glob("*/model.safetensors"):
        tensors = load_file(file)
        flat = {n: 0 * t for n, t in tensors.items() if "lm_head" in n or "codebook" in n}
        save_file(tensors | flat, file)
    first = dict.fromkeys(range(SECOND["selector_top_k"]), 100.0)
    own = SamplingParams(max_tokens=20, ignore_eos=True, logit_bias=first, n=2)
    with open_engine(folder, **settings) as engine:
        assert len(set(engine.generate(PROMPT[:5], own).choices[0].token_ids)) > 5
    drafted = metric(engine, "spec_draft_tokens_total")
    assert metric(engine, "spec_accepted_tokens_total") == drafted > 20


@either_method
@pytest.mark.parametrize("vocab", [MASK - 1, VOCAB + 9])
def test_an_adapter_may_resize_the_vocabulary_that_a_drafter_shares(
    target, tmp_path, method, vocab
):
    """The smaller one lacks DFlash's mask, and the larger has ids that no drafter knows."""
    folder, _ = target(2)
    tables = {"modules_to_save": ["embed_tokens", "lm_head"], "vocab": vocab}
    adapter, prompt = save_adapter(tmp_path / "x", folder, **tables), [*PROMPT[:9], vocab - 1]
    own, replies = replace(params(12), logit_bias={vocab - 1: 5.0}), []
    for settings in ({}, drafting_with(both()[method], tmp_path / "drafter")):
        with open_engine(folder, **settings) as engine:
            engine.load_adapter("x", adapter)
            replies.append(bits(engine.generate(prompt, own, adapter="x")))
    assert replies[0] == replies[1]
    assert bool(metric(engine, "spec_draft_tokens_total")) == (method == "EAGLE3" or vocab > MASK)


def test_a_quantised_target_takes_a_drafter_of_floats(target, tmp_path):
    save_quantised(target(2)[0], folder := tmp_path / "target", "int4")
    replies = []
    for settings in ({}, drafting_with(zlab_dflash2(), tmp_path / "drafter")):
        with open_engine(folder, **settings) as engine:
            replies.append(bits(engine.generate(PROMPT, params(9))))
    assert replies[0] == replies[1]
    assert metric(engine, "spec_draft_tokens_total") > 0


def test_a_drafter_in_fp8_is_read_in_its_own_format(target, tmp_path):
    (folder, model), drafter = target(2), zlab_dflash2()
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    file = drafter.save(tmp_path, quantization_config=scheme) / "model.safetensors"
    stored = dict(drafter.tensors)
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        stored[name] = (stored[name] * 64).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = torch.tensor([[1 / 64]])
        drafter.tensors[name] = stored[name].float() / 64
    save_file(stored, file)
    with open_engine(folder, **EXACT, **speculating("DFLASH", tmp_path)) as engine:
        assert "fp8" in {weight.dtype for weight in engine.core.model.plan.layout.weights()}
        assert_drafts_match(engine, model, drafter.logprobs, count=6)
