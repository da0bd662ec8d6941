"""Images through each vision family, against Transformers and PEFT, and beside other features."""

import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from playhead import Chat, Image, RequestError, SamplingParams, Settings
from playhead.checkpoint.config import Config
from playhead.frontend.media.towers import build_tower
from playhead.models.vision.base import Grid, Size
from playhead.models.vision.gemma3 import Gemma3Vision
from playhead.models.vision.gemma4 import Gemma4UnifiedVision, Gemma4Vision
from playhead.models.vision.idefics3 import Idefics3Vision
from playhead.models.vision.qwen3_5 import Qwen35Vision
from playhead.runtime.plan.model import configure_model
from tests.support import vision
from tests.support.adapters import adapted_reference, save_adapter
from tests.support.checkpoints import edit_json, randomise
from tests.support.drafters import specforge_eagle3, zlab_dflash2
from tests.support.engines import assert_nothing_held, bits, gated, metric, open_engine
from tests.support.hardware import BACKENDS, is_interpreted
from tests.support.mtp import Mtp, add_mtp
from tests.support.reference import (
    errors,
    largest_error,
    load_reference,
    reference_logprobs,
    scored_reply,
)
from tests.support.speculation import always_draft, speculating
from tests.support.vision import FAMILIES, SOFT_ID, chat, picture

WIDE, TALL = picture(0), picture(1, 19, 42)
TURN = (WIDE, "what is the fox", TALL, "\nand then?")
NO_IMAGE_TOKEN = {"logit_bias": {SOFT_ID: -100}}  # The reference would look for a third image.
GREEDY = SamplingParams(max_tokens=6, temperature=0, top_logprobs=2, ignore_eos=True)
TOLERANCE = 1e-4
MAIN = ["smolvlm", "gemma3", "qwen3_5", "gemma4"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    with vision.tower_in_process():
        yield cache(lambda name: vision.save_vision(tmp_path_factory.mktemp("vision"), name))


def error_of(engine, model, name, turn=TURN, adapter=None):
    ids, inputs = vision.reference_inputs(name, *turn)
    reply = scored_reply(engine, chat(*turn), 4, adapter, **NO_IMAGE_TOKEN)
    assert reply.prompt_ids == ids
    return largest_error(vision.seeing(model, name, inputs), reply)


def cases():
    for name in FAMILIES:
        yield pytest.param(name, "cpu", marks=() if name in MAIN else pytest.mark.slow)
    for backend in sorted(set(BACKENDS) - {"cpu"}):
        for name in ("gemma3", "qwen3_5", "gemma4"):
            yield pytest.param(name, backend, marks=pytest.mark.slow)


@pytest.mark.parametrize(("name", "backend"), list(cases()))
def test_logprobs_match_transformers(saved, name, backend, request):
    turn = TURN
    if is_interpreted(backend):
        request.getfixturevalue("small_device")
        turn = (WIDE, "a")
    exact = {"kv_cache_dtype": "float32", "chunked_prefill_size": 24, "max_running_requests": 2}
    with open_engine(saved(name), backend=backend, **exact) as engine:
        assert error_of(engine, vision.load_vision(saved(name), name), name, turn) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MAIN, "gemma4_unified"])
def test_bfloat16_is_about_as_close_as_in_transformers(saved, name):
    ids, inputs = vision.reference_inputs(name, *TURN)
    model = vision.seeing(vision.load_vision(saved(name), name), name, inputs)
    with open_engine(saved(name), backend="torch", dtype="bfloat16") as engine:
        reply = scored_reply(engine, chat(*TURN), 4, **NO_IMAGE_TOKEN)
    assert reply.prompt_ids == ids
    rounded = vision.seeing(vision.load_vision(saved(name), name).bfloat16(), name, inputs)
    exact, theirs = (reference_logprobs(each, ids).float() for each in (model, rounded))
    assert errors(model, reply).mean() < 2 * (exact - theirs).abs().mean()


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_5", "gemma4"])
def test_any_size_is_laid_out_as_transformers_does(saved, name):
    own = configure_model(str(saved(name)), Settings()).model.vision
    processor = vision.image_processor(name)

    @settings(max_examples=40)
    @given(st.integers(4, 130), st.integers(4, 130))
    def check(width, height):
        layout = own.lay_out(Size(width, height))
        grids = [part for part in layout.parts if isinstance(part, Grid)]
        image = [picture(0, width, height)]
        if name == "smolvlm":
            assert len(grids) == len(processor([image])["pixel_values"][0])
        elif name == "qwen3_5":
            assert [1, *(2 * side for side in grids[0])] == list(processor(image).image_grid_thw[0])
        else:
            last = processor(image).image_position_ids[0].max(0)
            assert (2 * grids[0].columns, 2 * grids[0].rows) == tuple(last + 1)

    check()


@pytest.mark.parametrize(("name", "room"), [("gemma3", 208), ("qwen3_5", 256)])
def test_the_same_bits_chunked_crowded_preempted_speculated_and_cached(
    saved, name, room, monkeypatch
):
    always_draft(monkeypatch)
    prompts = [chat(*TURN), "the quick brown fox", chat("and", TALL, WIDE), chat(TALL, "so")]
    params = SamplingParams(max_tokens=110, temperature=0, top_logprobs=2, ignore_eos=True)
    with open_engine(saved(name), disable_radix_cache=True) as engine:
        alone = [bits(engine.generate(prompt, params)) for prompt in prompts]
    tight = {"chunked_prefill_size": 7, "max_total_tokens": room, "speculative_algorithm": "NGRAM"}
    with open_engine(saved(name), **tight) as engine:
        assert list(map(bits, engine.generate_many(prompts, params))) == alone
        assert metric(engine, "preemptions_total") > 0 < metric(engine, "spec_draft_tokens_total")
        cold, cached = (engine.generate(prompts[0], params) for _ in range(2))
        assert bits(cold) == bits(cached) == alone[0]
        assert cached.cached_tokens > cached.prompt_ids.index(SOFT_ID)
        assert_nothing_held(engine)


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["NEXTN", "STANDALONE", "EAGLE3", "DFLASH"])
def test_a_trained_drafter_changes_no_bit(saved, tmp_path, drafter, monkeypatch):
    always_draft(monkeypatch)
    folder = shutil.copytree(saved("qwen3_5"), tmp_path / "model")
    text_model = load_reference(folder)
    add_mtp(folder, text_model, randomise(Mtp(text_model), seed=1))
    trained = {"EAGLE3": specforge_eagle3, "DFLASH": zlab_dflash2}.get(drafter)
    drafts = speculating(drafter, trained().save(tmp_path / "drafter") if trained else folder)
    with open_engine(folder) as plain, open_engine(folder, **drafts) as drafting:
        replies = [bits(engine.generate(chat(*TURN), GREEDY)) for engine in (plain, drafting)]
        assert metric(drafting, "spec_draft_tokens_total")
    assert replies[0] == replies[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_two_ranks_match_transformers(saved, name):
    with open_engine(saved(name), tp_size=2, kv_cache_dtype="float32") as engine:
        assert error_of(engine, vision.load_vision(saved(name), name), name) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("smolvlm", {"use_dora": True}),
        pytest.param("gemma3", {}, marks=pytest.mark.slow),
        pytest.param("gemma3", {"target_modules": ["fc1", "fc2"]}, marks=pytest.mark.slow),
        pytest.param("qwen3_5", {"target_modules": "all-linear"}, marks=pytest.mark.slow),
        pytest.param("gemma4", {"target_modules": "all-linear"}, marks=pytest.mark.slow),
    ],
)
def test_an_adapter_applies_in_the_tower_too_and_only_to_its_requests(
    saved, tmp_path, name, options
):
    folder = saved(name)
    save_adapter(tmp_path, vision.load_vision(folder, name), **options)
    with open_engine(folder, kv_cache_dtype="float32") as engine:
        before = bits(engine.generate(chat(*TURN), GREEDY))
        engine.load_adapter("tuned", tmp_path)
        reference = adapted_reference(vision.load_vision(folder, name), tmp_path)
        assert error_of(engine, reference, name, adapter="tuned") < 0.02  # Its weights are 16-bit.
        salted = replace(GREEDY, cache_salt="anew")
        assert bits(engine.generate(chat(*TURN), salted)) == before


@pytest.fixture(scope="module")
def gemma(saved):
    with open_engine(saved("gemma3"), max_images=3) as engine:
        yield engine


@pytest.fixture
def runs(gemma, monkeypatch):
    """The files that reach the tower."""
    tower, files = gemma.core.model.encoder.tower, []
    run = tower.run
    monkeypatch.setattr(tower, "run", lambda file, *rest: files.append(file) or run(file, *rest))
    return files


def test_an_adapter_that_retrains_the_projector_serves_text_and_refuses_images(
    gemma, saved, tmp_path
):
    model = vision.load_vision(saved("gemma3"), "gemma3")
    save_adapter(tmp_path, model, modules_to_save=["mm_soft_emb_norm"])
    gemma.load_adapter("projector", tmp_path)
    assert gemma.generate("the fox", GREEDY, adapter="projector").text
    with pytest.raises(RequestError, match=r"mm_soft_emb_norm.* changes the vision tower"):
        gemma.generate(chat(WIDE), GREEDY, adapter="projector")


def test_caches_are_keyed_by_content(gemma, runs):
    first, second, words = picture(10), picture(11), "the quick brown fox jumps over it " * 3

    def ask(image, **fields):
        return gemma.generate(chat(image, words), replace(GREEDY, **fields))

    cold, other, again = ask(first), ask(second), ask(first)
    assert cold.prompt_ids == other.prompt_ids
    assert bits(cold) == bits(again) != bits(other)
    assert (other.cached_tokens, len(runs)) == (0, 2)
    assert again.cached_tokens >= 32
    as_webp = ask(vision.as_file(first, "WEBP", lossless=True))
    assert (bits(as_webp), as_webp.cached_tokens) == (bits(cold), again.cached_tokens)
    assert (ask(first, cache_salt="another").cached_tokens, len(runs)) == (0, 4)


def test_the_least_recently_used_embeddings_are_forgotten(gemma, runs, monkeypatch):
    monkeypatch.setattr(gemma.core.model.encoder, "cache_bytes", 2 * 25 * 72 * 4)
    for seed in (40, 41, 40, 42, 40, 41):
        gemma.generate(chat(picture(seed)), GREEDY)
    assert runs == [vision.as_file(picture(seed)) for seed in (40, 41, 42, 41)]


def test_an_image_is_one_step_even_where_a_chunk_is_smaller(saved):
    with open_engine(saved("gemma3"), chunked_prefill_size=4) as engine, gated(engine) as gate:
        gate.open()
        ids = engine.generate(chat("the quick brown fox", WIDE), GREEDY).prompt_ids
    start = ids.index(SOFT_ID)
    assert any(span.start <= start and start + 25 <= span.end for [span] in gate.steps)


def test_text_that_spells_the_tokens_of_an_image_stays_text(gemma):
    spelt = vision.START + vision.SOFT + vision.END
    for content in ([spelt], [spelt, WIDE, spelt]):
        ids = gemma.generate(chat(*content), GREEDY).prompt_ids
        images = len(content) // 3
        counts = [ids.count(id) for id in (vision.START_ID, SOFT_ID, vision.END_ID)]
        assert counts == [images, 25 * images, images]
        text = gemma.core.served_model.tokenizer.pipeline.decode(ids, skip_special_tokens=True)
        assert text.count(spelt) == len(content) - images
        assert f"\n\n{spelt}\n\n" not in text


def test_python_takes_a_path_bytes_a_picture_or_an_array(gemma, tmp_path):
    WIDE.save(path := tmp_path / "wide.png")
    expected = bits(gemma.generate(chat(WIDE), GREEDY))
    sources = (path, str(path), path.read_bytes(), WIDE, np.asarray(WIDE))
    for image in (*map(Image, sources), WIDE):
        turn = [{"role": "user", "content": [{"type": "image", "image": image}]}]
        assert bits(gemma.chat(turn, GREEDY)) == expected
    with pytest.raises(RequestError, match="must be a data: URL"):
        gemma.chat([{"role": "user", "content": [{"type": "image", "image": str(path)}]}])


def test_limits_are_checked_before_any_image_is_decoded(gemma, runs):
    with pytest.raises(RequestError, match="hold 4 images; --max-images allows 3"):
        gemma.generate(chat(*[picture(20)] * 4))
    with pytest.raises(RequestError, match="maximum context length"):
        gemma.generate(chat(picture(20)), SamplingParams(max_tokens=1000))
    with pytest.raises(RequestError, match=r"is not JPEG.*\(image 2 of 2\)"):
        gemma.generate(chat(picture(20), b"<svg/>"))
    assert not runs


def test_truncation_encodes_only_the_images_that_it_keeps(gemma, runs):
    turns = [*vision.messages(picture(30)), {"role": "assistant", "content": "a"}]
    last = vision.messages(picture(31))
    params = replace(GREEDY, truncate_prompt_tokens=50)
    assert bits(gemma.chat([*turns, *last], params)) == bits(gemma.chat(last, GREEDY))
    assert runs == [vision.as_file(picture(31))]


def test_a_template_that_has_no_place_for_an_image_says_so(saved):
    template = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    with (
        open_engine(saved("smolvlm"), chat_template=template) as engine,
        pytest.raises(RequestError, match="gives 0 places for 1 images"),
    ):
        engine.generate(chat("the fox", WIDE))


def test_the_processors_fields_can_be_replaced(saved):
    with open_engine(saved("smolvlm"), mm_processor_kwargs={"do_image_splitting": False}) as engine:
        assert engine.generate(chat(WIDE), GREEDY).prompt_ids.count(SOFT_ID) == 4


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no extra", "install Playhead with its 'vision' extra"),
        ("turned off", "--max-images 0"),
        ("no processor", "preprocessor_config.json is missing"),
        ("pan and scan", "do_pan_and_scan = True is not supported"),
        ("deeper tower", r"its vision tower: .*Missing key.*layers\.2"),
    ],
)
def test_text_is_served_whatever_keeps_images_from_it(
    gemma, saved, tmp_path, monkeypatch, fault, message
):
    folder = shutil.copytree(saved("gemma3"), tmp_path / "model")
    if fault == "no extra":
        monkeypatch.setattr("playhead.runtime.plan.images.VISION_PACKAGES", ["not_installed"])
    elif fault == "no processor":
        (folder / "preprocessor_config.json").unlink()
    elif fault == "pan and scan":
        edit_json(folder / "preprocessor_config.json", do_pan_and_scan=True)
    elif fault == "deeper tower":
        tower = FAMILIES["gemma3"].tower | {"num_hidden_layers": 3}
        edit_json(folder / "config.json", vision_config=tower)
    text = Chat([{"role": "user", "content": "the fox"}])
    with open_engine(folder, max_images=int(fault != "turned off")) as engine:
        with pytest.raises(RequestError, match=message):
            engine.generate(chat(WIDE), GREEDY)
        assert bits(engine.generate(text, GREEDY)) == bits(gemma.generate(text, GREEDY))
        assert bool(engine.core.model.plan.memory.vision_tower) == (fault == "deeper tower")


@pytest.mark.parametrize(
    "kind", [Idefics3Vision, Gemma3Vision, Qwen35Vision, Gemma4Vision, Gemma4UnifiedVision]
)
def test_the_plan_counts_a_full_size_towers_weights(kind):
    text = {"hidden_size": 2304, "num_hidden_layers": 2}
    tower = {"out_hidden_size": 2304} if kind is Qwen35Vision else {"vision_use_head": False}
    config = Config({"text_config": text, "vision_config": tower}, "config.json")
    processor = Config({"max_image_size": {"longest_edge": 256}}, "processor")
    own = kind(config.with_fields({"mm_tokens_per_image": 49}), processor, text_width=2304)
    with torch.device("meta"):
        weights = sum(each.numel() for each in build_tower(own).parameters())
    assert own.tower.weights == pytest.approx(weights, rel=0.02)
