"""A6: every PEFT option gives PEFT's logprobs, or is refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from playhead import ModelError, RequestError, SamplingParams
from playhead.backends.cpu import _native
from tests.support.adapters import LINEARS, adapted_reference, save_adapter
from tests.support.checkpoints import VOCAB, edit_json, random_ids, save_checkpoint
from tests.support.engines import bits, gated, open_engine
from tests.support.quantised import held_weights
from tests.support.reference import (
    errors,
    largest_error,
    load_reference,
    reference_logprobs,
    scored_reply,
)

TABLES = ["embed_tokens", "lm_head"]
GROWN = VOCAB + 9
NEW = list(range(VOCAB, GROWN))

OPTIONS = {
    "plain": {},
    "rank-1": {"r": 1, "lora_alpha": 4},
    "rank-256": {"r": 256, "lora_alpha": 64},
    "rslora": {"use_rslora": True, "r": 24, "lora_alpha": 5},
    "patterns": {
        "rank_pattern": {"layers.0.self_attn.q_proj": 3, r"[qk]_proj": 17, "^model.*up_proj": 5},
        "alpha_pattern": {r"1\.mlp\.(?!up)\w+": 40, "proj": 1000, "v_proj": 2.5},
    },
    "regex-targets": {"target_modules": r".*\.1\.(self_attn\.[vo]|mlp\.(up|down))_proj"},
    "some-layers": {"layers_to_transform": [0], "exclude_modules": ["k_proj"]},
    "parameters": {
        "target_modules": [],
        "target_parameters": ["v_proj.weight", "up_proj.weight"],
        "alpha_pattern": {"v_proj.weight": 64, "up_proj": 1},
    },
    "negative": {"lora_alpha": -16},
    "dora": {"use_dora": True},
    "dora-tables": {"use_dora": True, "target_modules": TABLES},
    "lora-bias": {"lora_bias": True},
    "all-biases": {"bias": "all", "target_modules": ["q_proj"]},
    "lora-only-biases": {"bias": "lora_only", "lora_bias": True},
    "tables": {"target_modules": TABLES},
    "tables-unsaved": {"target_modules": TABLES, "save": {"save_embedding_layers": False}},
    "tables-tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "all-linear": {"target_modules": "all-linear"},
    "look-around": {"target_modules": r"^(?!.*vision)model(?=\.).*\.(q|k|v|o|gate|up|down)_proj$"},
    "layers-pattern": {"layers_to_transform": 1, "layers_pattern": "layers"},
    "velora": {"velora_config": {"num_groups": 4}},
    "monteclora": {"monteclora_config": {"num_samples": 2}},
    "saved-tables": {"modules_to_save": TABLES},
    "saved-embedding": {"modules_to_save": ["embed_tokens"]},
    "saved-head": {"modules_to_save": ["lm_head"]},
    "saved-tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "saved-norms": {"modules_to_save": ["input_layernorm", "k_norm", "model.norm"]},
    "saved-block": {"target_modules": ["up_proj"], "modules_to_save": ["self_attn"]},
    "tokens": {"trainable_token_indices": [200, *random_ids(1), 7]},
    "tokens-by-table": {"trainable_token_indices": {"embed_tokens": [9, 4], "lm_head": [9, 4]}},
    "tokens-of-head": {"trainable_token_indices": {"lm_head": [*random_ids(1), 4]}},
    "grown": {"vocab": GROWN},
    "grown-saved": {"vocab": GROWN, "modules_to_save": TABLES},
    "grown-saved-embedding": {"vocab": GROWN, "modules_to_save": ["embed_tokens"]},
    "grown-lora": {"vocab": GROWN, "target_modules": [*LINEARS, *TABLES], "use_dora": True},
    "grown-tokens": {"vocab": GROWN, "trainable_token_indices": NEW},
    "grown-to-the-limit": {"vocab": VOCAB + 1024, "modules_to_save": TABLES},
    "shrunk": {"vocab": 321},
}


@pytest.fixture(scope="module", params=["untied", "tied"])
def base(request, tmp_path_factory):
    fields = {"attention_bias": True, "tie_word_embeddings": request.param == "tied"}
    return save_checkpoint(tmp_path_factory.mktemp("base"), "Qwen3", **fields)


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {name: save_adapter(root / name, base, **options) for name, options in OPTIONS.items()}


@pytest.fixture(scope="module")
def engines(base, saved):
    kinds = [*({"cpu_kernels": name} for name in _native.runnable_kernels()), {"backend": "torch"}]
    engines = [open_engine(base, **settings) for settings in kinds]
    for engine in engines:
        for name, folder in saved.items():
            engine.load_adapter(name, folder)
    yield engines
    for engine in engines:
        engine.close()


def prompt(name):
    last = OPTIONS[name].get("vocab", VOCAB) - 1
    return [*random_ids(40), last, 200, 9, last - 3, 4, 7]


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.sampled
def test_each_option_matches_peft(base, saved, engines, name):
    reference = adapted_reference(base, saved[name], OPTIONS[name].get("vocab"))
    for engine in engines:
        assert largest_error(reference, scored_reply(engine, prompt(name), adapter=name)) < 0.03
    ids = random_ids(40)
    unadapted = reference_logprobs(load_reference(base), ids)[:, :300]
    assert (reference_logprobs(reference, ids)[:, :300] - unadapted).abs().max() > 0.3


def test_each_option_has_the_same_bits_alone_and_among_all_the_others(engines):
    params = SamplingParams(max_tokens=9, seed=1, ignore_eos=True, score_prompt=True)
    prompts = {None: random_ids(33)} | {name: prompt(name) for name in OPTIONS}
    for engine in engines[:-1]:
        with gated(engine) as gate:
            streams = {a: engine.stream(ids, params, adapter=a) for a, ids in prompts.items()}
            gate.open()
            crowded = {name: list(stream) for name, stream in streams.items()}
        assert max(len({span.adapter for span in step}) for step in gate.steps) > 20
        engine.core.loop.flush_cache()  # Or the scores would come from there.
        for name, ids in prompts.items():
            assert list(engine.stream(ids, params, adapter=name)) == crowded[name], name


@pytest.mark.parametrize("name", ["dora", "dora-tables", "tokens"])
@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_options_apply_to_the_quantised_weights(base, tmp_path, name, kind):
    with open_engine(base, quantization=kind) as engine:

        def dequantised():
            model = load_reference(base)
            model.load_state_dict(held_weights(engine), strict=False)
            return model

        engine.load_adapter(name, save_adapter(tmp_path, dequantised(), **OPTIONS[name]))
        reply = scored_reply(engine, prompt(name), adapter=name)
        assert errors(adapted_reference(dequantised(), tmp_path), reply).mean() < 0.02


@pytest.mark.parametrize("kind", ["auto", "int4"])
def test_of_a_saved_table_only_the_new_rows_are_kept(base, saved, kind):
    with open_engine(base, quantization=kind) as engine:
        engine.load_adapter("grown", saved["grown"])
        registry = engine.core.registry
        patch = registry.version(registry.find("grown").weights).spooled.read().patches["lm_head"]
    assert (patch.weight, patch.row_ids.tolist()) == (None, NEW)


def test_added_ids_belong_to_their_adapter_alone(engines):
    favour = SamplingParams(max_tokens=3, logit_bias={GROWN - 1: 100})
    for engine in engines:
        reply = engine.generate([GROWN - 1], favour, adapter="grown")
        assert reply.choices[0].token_ids == [GROWN - 1] * 3
        hot = SamplingParams(max_tokens=30, temperature=100, ignore_eos=True, n=8)
        for name, vocab in [(None, VOCAB), ("plain", VOCAB), ("shrunk", 321)]:
            choices = engine.generate([5], hot, adapter=name).choices
            assert max(id for choice in choices for id in choice.token_ids) < vocab
            with pytest.raises(RequestError, match=f"from 0 to {vocab - 1}"):
                engine.generate([vocab], adapter=name)


def test_tokens_added_to_an_untied_embedding_alone_are_read_and_never_written(
    engine, tiny, tmp_path
):
    unsaved = {"save_embedding_layers": False}
    save_adapter(tmp_path, tiny, vocab=GROWN, trainable_token_indices=NEW, save=unsaved)
    engine.load_adapter("reads", tmp_path)
    params = SamplingParams(max_tokens=20, logit_bias=dict.fromkeys(NEW, 100), ignore_eos=True)
    assert max(engine.generate(NEW, params, adapter="reads").choices[0].token_ids) < VOCAB
    engine.unload_adapter("reads")


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("plain"), tiny)


@pytest.fixture
def copy(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("alora_invocation_tokens", [5, 6]),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("use_qalora", True),
        ("use_bdlora", {"nblocks": 2}),
        *(
            ("init_lora_weights", init)
            for init in ("pissa", "pissa_niter_4", "olora", "corda", "loftq")
        ),
        ("arrow_config", {"top_k": 3}),
        ("kasa_config", {"beta": 0.1}),
        ("use_something_new", True),
        ("target_modules", "(?=m)(.*.*)*x"),
        ("exclude_modules", "("),
        ("layers_to_transform", "0"),
        ("peft_type", "IA3"),
        ("lora_alpha", "16"),
        ("rank_pattern", {"(": 4}),
        ("rank_pattern", {"(?=m)(.*.*)*x": 4}),
    ],
    ids=str,
)
def test_another_computation_is_refused_by_name(engine, copy, field, value):
    edit_json(copy / "adapter_config.json", **{field: value})
    with pytest.raises(ModelError, match=f"adapter_config.json: {field}"):
        engine.load_adapter("x", copy)


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("fields", "tensors", "problem"),
    [
        ({}, {f"{Q}.lora_E": torch.ones(8)}, "lora_E' is not a part of LoRA"),
        ({}, {"base_model.model.score.weight": torch.ones(2, 72)}, "score.* this model lacks"),
        ({}, {f"{Q}.lora_magnitude_vector": torch.ones(120)}, "magnitude_vector' has no place"),
        ({}, {f"{Q}.bias": torch.ones(120)}, "q_proj.bias' has no place"),
        ({}, {f"{Q}.lora_B.weight": None}, "lacks its partner"),
        ({"use_dora": True}, {}, "lacks its partner"),
        ({"r": 4}, {}, r"imply \(4, 72\)"),
        ({"r": 257}, {}, "the largest served is 256"),
        ({}, {"model.embed_tokens.weight": torch.ones(VOCAB + 1025, 72)}, "to 1355 token ids"),
        ({}, {"lm_head.weight": torch.ones(VOCAB + 1, 72)}, "save both"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_refused_by_name(engine, copy, fields, tensors, problem):
    edit_json(copy / "adapter_config.json", **fields)
    edited = load_file(copy / "adapter_model.safetensors") | tensors
    kept = {key: tensor for key, tensor in edited.items() if tensor is not None}
    save_file(kept, copy / "adapter_model.safetensors")
    with pytest.raises(ModelError, match=problem):
        engine.load_adapter("x", copy)


def test_the_digest_follows_the_computation_and_not_the_files(engine, plain, copy):
    def digest(folder):
        info = engine.load_adapter("x", folder)
        reply = bits(scored_reply(engine, random_ids(20), adapter="x"))
        engine.unload_adapter("x")
        return info.digest, reply

    expected = digest(plain)
    weights, config = copy / "adapter_model.safetensors", copy / "adapter_config.json"
    named = {key.replace(".weight", ".default.weight"): t for key, t in load_file(weights).items()}
    save_file(named, weights, {"saved": "again"})
    oldest = {"peft_type": "LORA", "r": 8, "lora_alpha": 16.0, "enable_lora": None, "later": False}
    oldest["alpha_pattern"] = {"(.*.*)*x": 1}  # Python's own engine would never finish this.
    config.write_text("\ufeff" + json.dumps(oldest, indent=1), newline="\r\n")
    assert digest(copy) == expected
    config.write_text(json.dumps(oldest | {"lora_alpha": 17}))
    assert digest(copy)[0] != expected[0]
