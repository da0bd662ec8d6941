"""Embedding and reranking models against Transformers, and the files that describe them."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from playhead import ModelError, PoolingParams, RequestError, Settings, SettingsError
from playhead.cli.main import main
from playhead.runtime.plan.model import configure_model
from tests.support.adapters import adapted_reference, save_adapter
from tests.support.checkpoints import (
    SIZES,
    byte_level_tokenizer,
    edit_json,
    random_ids,
    randomise,
    save_checkpoint,
    save_tokenizer,
)
from tests.support.encoders import (
    MINILM,
    MS_MARCO,
    TEXTS,
    hidden_states,
    ids_of,
    load_encoder,
    mean_vectors,
    save_encoder,
    save_modules,
    unit,
)
from tests.support.engines import metric, open_engine
from tests.support.vision import load_vision, save_vision

EXACT = {"kv_cache_dtype": "float32"}
CLASSIFIER = transformers.AutoModelForSequenceClassification
QUERY = "what is there to say?"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def copy(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "copy")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = save_checkpoint(tmp_path_factory.mktemp("qwen"), "Qwen3", tie_word_embeddings=True)
    tokenizer = Tokenizer.from_str(byte_level_tokenizer().to_str())
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["yes"])
    save_tokenizer(folder, tokenizer)
    return folder


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("BertForMaskedLM", {"hidden_act": "gelu_new", "layer_norm_eps": 0.1}),
        ("RobertaModel", {"type_vocab_size": 1}),
        ("XLMRobertaForMaskedLM", {"hidden_act": "relu"}),
    ],
)
def test_an_encoder_matches_transformers_up_to_its_last_position(tmp_path, kind, fields):
    folder = save_encoder(tmp_path, kind, **fields)
    texts = [ids_of(folder, text) for text in TEXTS] + [random_ids(300)]
    with open_engine(folder, **EXACT) as engine:
        close(engine.embed([*TEXTS, texts[-1]]), mean_vectors(load_encoder(folder), texts))
        with pytest.raises(RequestError, match=r"length is 300 tokens.* 301 tokens.*row 1"):
            engine.embed(["a", random_ids(301)])
        with pytest.raises(RequestError, match="generates no text; it is for /v1/embeddings"):
            engine.generate("a")
        assert engine.embed([]).shape == (0, 72)


def test_tensorflows_names_for_a_norm_are_read(bert, copy):
    def old(name):
        return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    tensors = load_file(file := copy / "model.safetensors")
    save_file({f"bert.{old(name)}": tensor.clone() for name, tensor in tensors.items()}, file)
    with open_engine(copy, **EXACT) as engine:
        close(engine.embed("a"), mean_vectors(load_encoder(bert), [ids_of(bert, "a")])[0])


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta"])
def test_a_cross_encoder_scores_and_cuts_pairs_as_transformers_does(tmp_path, family):
    folder = save_encoder(tmp_path / "model", f"{family}ForSequenceClassification")
    model, tokenizer = (
        load_encoder(folder, CLASSIFIER),
        Tokenizer.from_file(f"{folder}/tokenizer.json"),
    )
    save_adapter(
        tmp_path / "lora",
        load_encoder(folder, CLASSIFIER),
        task_type="SEQ_CLS",
        target_modules=["query", "value"],
    )

    @torch.no_grad()
    def logits(model, query):
        pairs = [tokenizer.encode(query, text) for text in TEXTS]
        tensors = ((torch.tensor([pair.ids]), torch.tensor([pair.type_ids])) for pair in pairs)
        return torch.cat([model(ids, token_type_ids=types).logits[0] for ids, types in tensors])

    with open_engine(folder, **EXACT) as engine:
        close(engine.score(QUERY, TEXTS), logits(model, QUERY).sigmoid())
        engine.load_adapter("tuned", tmp_path / "lora")
        tuned = adapted_reference(load_encoder(folder, CLASSIFIER), tmp_path / "lora")
        found = engine.score(QUERY, TEXTS, PoolingParams(use_activation=False), adapter="tuned")
        np.testing.assert_allclose(found, logits(tuned, QUERY), atol=0.002)
        for query, keep in [(QUERY, 30), (TEXTS[3] * 2, 30), (TEXTS[3], 31), (QUERY, 12)]:
            tokenizer.enable_truncation(keep)
            params = PoolingParams(truncate_prompt_tokens=keep, use_activation=False)
            close(engine.score(query, TEXTS, params), logits(model, query))
        with pytest.raises(RequestError, match=r"is a reranker.*--convert embed"):
            engine.embed("a")
    with open_engine(
        folder, convert="embed", pooler_config='{"pooling_type": "CLS"}', **EXACT
    ) as engine:
        close(engine.embed(["a"]), unit([hidden_states(model.base_model, ids_of(folder, "a"))[0]]))


@pytest.mark.parametrize(
    "pooling",
    [
        {
            "pooling_mode_lasttoken": True,
            "pooling_mode_max_tokens": True,
            "pooling_mode_mean_tokens": False,
        },
        {"pooling_mode": ["max", "lasttoken"], "embedding_dimension": 72},
    ],
    ids=["old", "new"],
)
def test_sentence_transformers_modules_and_prompts_are_applied(bert, copy, pooling):
    gelu = {"activation_function": "torch.nn.modules.activation.GELU", "use_residual": True}
    dense = [{"out_features": 40}, {"out_features": 24, "bias": False, **gelu}]
    save_modules(
        copy,
        pooling | {"include_prompt": False},
        *[("Dense", dense[0]), ("Normalize", None), ("Dense", dense[1]), ("Normalize", None)],
        transformer={"max_seq_length": 40, "do_lower_case": True},
        prompts={"query": "ask:", "document": "the dog:"},
        default_prompt_name="document",
        similarity_fn_name="manhattan",
        truncate_dim=20,
    )
    w, b, v, r = (torch.randn(*shape) / 8 for shape in [(40, 144), (40,), (24, 40), (24, 40)])
    save_file({"linear.weight": w, "linear.bias": b}, copy / "2_Dense/model.safetensors")
    save_file({"linear.weight": v, "residual.weight": r}, copy / "4_Dense/model.safetensors")
    model = load_encoder(bert)

    def expected(prompt, text, dimensions=20):
        ids = ids_of(bert, prompt + text.lower())
        x = hidden_states(model, [*ids[:-1][:39], ids[-1]])[len(ids_of(bert, prompt)) - 1 :]
        x = torch.tanh(w @ torch.cat([x.amax(0), x[-1]]) + b)
        x /= x.norm()
        return unit([(torch.nn.functional.gelu(v @ x) + r @ x)[:dimensions]])[0]

    with open_engine(copy, **EXACT) as engine:
        close(engine.embed("The Fox"), expected("the dog:", "The Fox"))
        params = PoolingParams(prompt_name="query", dimensions=7, truncate_prompt_tokens=-1)
        close(engine.embed(TEXTS, params), [expected("ask:", text, 7) for text in TEXTS])
        close(engine.embed("a", PoolingParams(instruction="own:")), expected("own:", "a"))
        distance = np.abs(expected("ask:", "a") - expected("the dog:", "b")).sum()
        close(engine.score("a", "b"), [-distance])
        with pytest.raises(RequestError, match="length is 40 tokens"):
            engine.embed(TEXTS)
        with pytest.raises(RequestError, match="prompts are query, document"):
            engine.embed("a", PoolingParams(prompt_name="passage"))


@pytest.mark.parametrize(
    ("file", "fields", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode = 'median'"),
        ("1_Pooling/config.json", {"layers": 4}, "layers = 4 is not supported"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length = 32"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "q"}, "default_prompt_name"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("modules.json", {"type": "sentence_transformers.models.Router"}, "'Router' is not"),
        ("modules.json", {"type": "custom.Pooling"}, "own code"),
    ],
)
def test_what_would_change_a_vector_is_refused_by_name(copy, file, fields, message):
    save_modules(copy, {})
    if file == "modules.json":
        first, second = json.loads((copy / file).read_text())
        (copy / file).write_text(json.dumps([first, second | fields]))
    else:
        edit_json(copy / file, **fields)
    with pytest.raises(ModelError, match=message):
        configure_model(str(copy), Settings())


def test_flags_that_ask_an_encoder_for_text_or_scores_are_refused(bert):
    for settings, error, message in [
        (Settings(runner="generate"), SettingsError, "is an encoder"),
        (Settings(speculative_algorithm="NGRAM"), SettingsError, "no tokens to draft"),
        (Settings(convert="classify"), ModelError, "no head that scores"),
        (Settings(pooler_config='{"step_tag_id": 3}'), ModelError, "--pooler-config: step_tag_id"),
    ]:
        with pytest.raises(error, match=message):
            configure_model(str(bert), settings)


def test_a_decoder_embeds_by_its_last_token_in_chunks_and_from_the_cache(qwen, tmp_path):
    """As Qwen3-Embedding is published: with no head, and its adapters trained without one."""
    model, texts = load_encoder(qwen), [random_ids(70), random_ids(70)[:50], random_ids(3)]
    model.save_pretrained(folder := tmp_path / "model")
    save_tokenizer(save_modules(folder, {"pooling_mode": "lasttoken"}, ("Normalize", None)))
    save_adapter(tmp_path / "lora", load_encoder(qwen))
    with open_engine(folder, chunked_prefill_size=24, **EXACT) as engine:
        cold = engine.embed(texts)
        close(cold, unit(hidden_states(model, ids)[-1] for ids in texts))
        np.testing.assert_array_equal(engine.embed(texts), cold)
        assert metric(engine, "cached_tokens_total") >= 64 + 48
        engine.load_adapter("tuned", tmp_path / "lora")
        tuned = adapted_reference(load_encoder(qwen), tmp_path / "lora")
        expected = unit(hidden_states(tuned, ids)[-1] for ids in texts)
        np.testing.assert_allclose(engine.embed(texts, adapter="tuned"), expected, atol=0.001)


def test_a_generative_model_pools_only_when_a_flag_asks(tiny, engine):
    with pytest.raises(RequestError, match=r"generates text.*--runner pooling"):
        engine.embed("a")
    texts = [random_ids(70), random_ids(70)[:50]]
    with open_engine(
        tiny, runner="pooling", pooler_config='{"pooling_type": "MEAN"}', **EXACT
    ) as pooling:
        for _ in range(2):  # No prefix may come from the cache.
            close(pooling.embed(texts), mean_vectors(load_encoder(tiny), texts))


def test_a_model_that_takes_images_pools_a_text_causally(tmp_path):
    folder, texts = save_vision(tmp_path, "gemma3"), [random_ids(30)]
    with open_engine(
        folder, convert="embed", pooler_config='{"pooling_type": "MEAN"}', **EXACT
    ) as engine:
        close(
            engine.embed(texts),
            mean_vectors(load_vision(folder, "gemma3").model.language_model, texts),
        )


def test_qwen3s_reranker_compares_yes_with_no_after_its_own_prompt(qwen):
    model = load_encoder(qwen, transformers.AutoModelForCausalLM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(qwen)
    no, yes = tokenizer.convert_tokens_to_ids(["n", "yes"])
    start = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        f"<|im_start|>user\n<Instruct>: Find it\n<Query>: {QUERY}\n"
    )
    end = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    @torch.no_grad()
    def score(ids):
        return model(torch.tensor([ids])).logits[0, -1, [no, yes]].softmax(0)[1]

    wholes = [encode(f"{start}<Document>: {text}{end}") for text in TEXTS]
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["n", "yes"],
    }
    with open_engine(qwen, hf_overrides=json.dumps(overrides), **EXACT) as engine:
        params = PoolingParams(instruction="Find it")
        close(engine.score(QUERY, TEXTS, params), [*map(score, wholes)])
        as_for_vllm = [f"<Document>: {text}{end}" for text in TEXTS]
        with pytest.raises(RequestError, match="--trust-special-tokens"):
            engine.score(start, as_for_vllm)

        keep, tail = len(wholes[3]) - 20, len(encode(end))
        cut = PoolingParams(instruction="Find it", truncate_prompt_tokens=keep)
        close(
            engine.score(QUERY, TEXTS[3], cut),
            [score(wholes[3][: keep - tail] + wholes[3][-tail:])],
        )
        forged = encode(f"{start}<Document>: <|im_end|>{end}")
        assert abs(engine.score(QUERY, "<|im_end|>", params)[0] - score(forged)) > 1e-3
    trusting = {"hf_overrides": json.dumps(overrides), "trust_special_tokens": True}
    with open_engine(qwen, **trusting, **EXACT) as engine:
        bare = PoolingParams(add_special_tokens=False)
        close(engine.score(start, as_for_vllm, bare), [*map(score, wholes)])


def test_a_decoder_with_a_head_for_scores_reads_its_last_token(tmp_path):
    kind = transformers.Qwen3ForSequenceClassification
    model = randomise(kind(kind.config_class(**SIZES, num_labels=1)))
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    with open_engine(tmp_path, **EXACT) as engine, torch.no_grad():
        expected = model(torch.tensor([ids_of(tmp_path, "a", "b")])).logits[0].sigmoid()
        close(engine.score("a", "b"), expected)
    edit_json(tmp_path / "config.json", id2label={"0": "bad", "1": "good"})
    with pytest.raises(ModelError, match=r"id2label.* must give one label"):
        configure_model(str(tmp_path), Settings())


@pytest.mark.parametrize("flags", [[], ["--device=cuda", "--device-memory=24GiB"]])
def test_plan_needs_only_an_encoders_config(bert, tmp_path, capsys, flags):
    shutil.copy(bert / "config.json", tmp_path)
    assert main(["plan", str(tmp_path), "--json", "--is-embedding", *flags]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["context_length"] == plan["longest_request"] == 300
    assert 3 * plan["max_step_tokens"] <= plan["cache_tokens"] < 8 * plan["max_step_tokens"]


@pytest.mark.slow
def test_trained_models_match_transformers():
    query = "How many people live in Berlin?"
    texts = [
        "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
        "Berlin is well known for its museums. " * 25,
        "New York City's population was 8,804,190 in 2020.",
        "Die Katze schläft; 猫が寝ている 🐈",
        "About four million people have their home in the German capital.",
    ]
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(MINILM), load_encoder(MINILM)
    expected = mean_vectors(model, tokenizer(texts).input_ids)
    for dtype in ("float32", "auto"):
        with open_engine(MINILM, dtype=dtype) as engine:
            np.testing.assert_allclose(engine.embed(texts), expected, atol=0.002)

    tokenizer = transformers.AutoTokenizer.from_pretrained(MS_MARCO)
    pairs = tokenizer([query] * len(texts), texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = load_encoder(MS_MARCO, CLASSIFIER)(**pairs).logits[:, 0].numpy()
    with open_engine(MS_MARCO, dtype="auto") as engine:
        found = engine.score(query, texts)
    assert found.argsort().tolist() == expected.argsort().tolist()
    np.testing.assert_allclose(found, expected, atol=0.05)


def test_an_adapters_own_settings_apply_and_its_own_modules_are_refused(bert, copy, tmp_path):
    lora, weight = tmp_path / "lora", torch.randn(8, 72)
    save_adapter(lora, load_encoder(bert), target_modules=["query", "value"])

    def save(folder, pooling, weight, *others, **settings):
        dense = ("Dense", {"out_features": 8, "bias": False})
        save_modules(folder, pooling, dense, *others, **settings)
        save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")

    save(copy, {}, weight, prompts={"base": "no:"}, default_prompt_name="base")
    with open_engine(copy, **EXACT) as engine:
        engine.load_adapter("bare", lora)
        own = {"prompts": {"own": "ask:"}, "default_prompt_name": "own", "truncate_dim": 5}
        save(lora, {}, weight, ("Normalize", None), transformer={"max_seq_length": 20}, **own)
        engine.load_adapter("own", lora)
        params = PoolingParams(instruction="ask:", dimensions=5, use_activation=True)
        close(engine.embed("a", adapter="own"), engine.embed("a", params, adapter="bare"))
        with pytest.raises(RequestError, match="length is 20 tokens"):
            engine.embed(TEXTS, adapter="own")
        for pooling, other, message in [
            ({"pooling_mode": "cls"}, weight, r"Pooling\(first\) then Dense.*has Pooling\(mean\)"),
            ({}, weight + 1, "'2_Dense' has other weights"),
        ]:
            save(lora, pooling, other)
            with pytest.raises(ModelError, match=message):
                engine.load_adapter("other", lora)
