"""After an update an engine gives the bits of a new one on that folder, and else the old bits."""

import gc
import shutil
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from playhead import Audio, Chat, ModelError, SamplingParams
from playhead.runtime import reloading
from tests.support import speech, vision
from tests.support.adapters import save_adapter
from tests.support.checkpoints import MLA, edit_json, random_ids, save_checkpoint
from tests.support.encoders import save_encoder
from tests.support.engines import assert_nothing_held, bits, metric, open_engine, wait_until
from tests.support.families import save_family
from tests.support.hardware import is_interpreted
from tests.support.quantised import save_quantised
from tests.support.updates import save_edited, save_trained

SCORED = SamplingParams(max_tokens=6, seed=1, ignore_eos=True, score_prompt=True, top_logprobs=2)
PLAIN = replace(SCORED, score_prompt=False)
PROMPT = random_ids(40)
QUERY, NORM = "model.layers.1.self_attn.q_proj.weight", "model.norm.weight"
slow = pytest.mark.slow


def replies(engine, prompt=PROMPT, adapters=(None,)):
    return [bits(engine.generate(prompt, SCORED, adapter=name)) for name in adapters]


def assert_updates(old, new, ask=replies, adapters=(), **settings):
    """Goes to `new` and back."""

    def opened(folder):
        engine = open_engine(folder, **settings)
        for adapter in adapters:
            engine.load_adapter(adapter.name, adapter)
        return engine

    with opened(new) as engine:
        expected = ask(engine)
    with opened(old) as engine:
        before, program = ask(engine), engine.core.model.runner.program
        assert before != expected
        for folder, wanted in ((new, expected), (old, before)):
            engine.update_weights_from_disk(folder)
            assert ask(engine) == wanted
        assert engine.core.model.runner.program is program
        assert metric(engine, "eager_steps_total") == 0
        assert_nothing_held(engine)


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    return save_trained(tiny, tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="module")
def dependent(tiny, tmp_path_factory):
    """Adapters whose patches follow from the model's weights, and a plain one."""
    root = tmp_path_factory.mktemp("adapters")
    return [
        save_adapter(root / "dora", tiny, use_dora=True),
        save_adapter(root / "tables", tiny, save={"save_embedding_layers": True}),
        save_adapter(root / "plain", tiny),
    ]


def with_adapters(engine):
    return replies(engine, adapters=[None, *engine.adapters])


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "auto", "max_loras_per_batch": 1, "max_loaded_loras": 1},
        {"quantization": "int4"},
        {"backend": "torch"},
        pytest.param({"backend": "torch", "quantization": "int8"}, marks=slow),
        pytest.param({"tp_size": 2}, marks=slow),
        pytest.param({"pp_size": 2, "dtype": "auto"}, marks=slow),
    ],
    ids=str,
)
def test_an_update_gives_a_new_engines_bits_with_adapters(tiny, trained, dependent, settings):
    assert_updates(tiny, trained, with_adapters, dependent, **settings)


@pytest.mark.on_device
@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("backend", ["triton"])
def test_recorded_kernels_read_the_new_weights_and_what_is_derived_from_them(tmp_path, backend):
    """Its biases are merged when its launches are made, and its head is tied."""
    old = save_checkpoint(tmp_path / "old", "Qwen2", num_hidden_layers=1, tie_word_embeddings=True)
    prompt, params = PROMPT[: 3 if is_interpreted(backend) else 40], replace(PLAIN, max_tokens=1)
    new = save_trained(old, tmp_path / "new")
    assert_updates(old, new, lambda engine: bits(engine.generate(prompt, params)), backend=backend)


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("nemotron_h", "cpu"),
        ("gpt_oss", "cpu"),
        pytest.param("deepseek_v4", "cpu", marks=slow),
        pytest.param("glm5_next", "cpu", marks=slow),
        pytest.param("glm5_next", "torch", marks=slow),
        pytest.param("gpt_oss", "torch", marks=slow),
    ],
)
def test_every_kind_of_op_gets_its_new_weights(tmp_path, family, backend):
    old = save_family(tmp_path / "old", family)
    assert_updates(old, save_trained(old, tmp_path / "new"), backend=backend, max_images=0)


def test_a_matrix_may_gain_and_lose_its_input_scales(tiny, tmp_path):
    """With one weak input, a rotated matrix no longer shares its siblings' rounded inputs."""
    new = save_edited(tiny, tmp_path / "new", lambda tensors: tensors[QUERY][:, 3].mul_(1e-3))
    assert_updates(tiny, new, dtype="auto")


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_quantised_folder_brings_its_own_scales_for_the_cache(tiny, trained, tmp_path, backend):
    def quantised(source, name, scale):
        scales = {f"model.layers.{i}.self_attn.k_scale": torch.tensor(scale) for i in (0, 1)}
        packed = save_quantised(source, tmp_path / f"{name} packed", "int8")
        return save_edited(packed, tmp_path / name, lambda tensors: tensors.update(scales))

    old, new = quantised(tiny, "old", 0.02), quantised(trained, "new", 0.03)
    assert_updates(old, new, backend=backend, kv_cache_dtype="fp8_e4m3")


def test_an_encoder_is_updated(tmp_path):
    old = save_encoder(tmp_path / "old")
    assert_updates(old, save_trained(old, tmp_path / "new"), lambda e: e.embed([PROMPT]).tolist())


def test_floats_of_another_type_are_rounded_as_pytorch_does(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("playhead.checkpoint.copies._NUMBERS_AT_A_TIME", 1001)

    def convert(dtype):
        return lambda tensors: tensors.update(
            {name: each.to(dtype) for name, each in tensors.items() if each.dim() == 2}
        )

    wide = save_trained(save_edited(tiny, tmp_path / "a", convert(torch.float32)), tmp_path / "b")
    edit_json(wide / "config.json", dtype="float32", use_cache=False, transformers_version="9")
    with open_engine(save_edited(wide, tmp_path / "c", convert(torch.bfloat16))) as engine:
        expected = replies(engine)
    for file in wide.glob("tokenizer*"):
        file.unlink()
    with open_engine(tiny) as engine:
        engine.update_weights_from_disk(wide)
        assert replies(engine) == expected


def test_the_tensors_say_whether_the_head_is_tied(tiny, trained, tmp_path):
    """Transformers may write a `tie_word_embeddings` that the published config lacks."""
    said = shutil.copytree(trained, tmp_path / "said")
    edit_json(said / "config.json", tie_word_embeddings=True)
    assert_updates(tiny, said)
    tied = save_edited(said, tmp_path / "tied", lambda tensors: tensors.pop("lm_head.weight"))
    for old, new, problem in ((tiny, tied, "lm_head.weight. is missing"), (tied, tiny, "is tied")):
        with open_engine(old) as engine, pytest.raises(ModelError, match=problem):
            engine.update_weights_from_disk(new)


def spoilt_folders(tiny, trained, root):
    """Yields folders that must be refused, each with a part of its message."""
    yield root / "nowhere", "no such folder"
    yield save_checkpoint(root / "wider", intermediate_size=160), "intermediate_size is 160"
    edit_json(shutil.copytree(trained, root / "eps") / "config.json", rms_norm_eps=0.1)
    yield root / "eps", "rms_norm_eps is 0.1"
    yield save_quantised(trained, root / "packed", "int8"), "are compressed-tensors"
    edits = {
        "is missing": lambda tensors: tensors.pop(NORM),
        "config.json implies": lambda tensors: tensors.update({NORM: tensors[NORM][1:].clone()}),
        "would go unused": lambda tensors: tensors.update(more=torch.zeros(1)),
        "NaN or infinity": lambda tensors: tensors["lm_head.weight"][5].fill_(torch.nan),
    }
    for problem, edit in edits.items():
        yield save_edited(trained, root / "edited", edit), problem
    file = shutil.copytree(trained, root / "cut") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    yield root / "cut", "damaged or incomplete"


def test_a_refused_folder_leaves_the_weights_and_their_cache(tiny, trained, tmp_path, monkeypatch):
    with open_engine(tiny) as engine:
        before = bits(engine.generate(PROMPT, PLAIN))

        def assert_refused(folder, problem):
            with pytest.raises(ModelError, match=problem):
                engine.update_weights_from_disk(folder, weight_version="bad")
            reply = engine.generate(PROMPT, PLAIN)
            assert (bits(reply), reply.cached_tokens) == (before, 32)
            assert reply.weight_version == engine.weight_version == "default"

        for folder, problem in spoilt_folders(tiny, trained, tmp_path):
            assert_refused(folder, problem)
        with monkeypatch.context() as patch:
            host = replace(reloading.read_host(), free_memory=1 << 20)
            patch.setattr(reloading, "read_host", lambda: host)
            assert_refused(trained, "not enough memory")

        version = engine.update_weights_from_disk(trained)
        reply = engine.generate(PROMPT, PLAIN)
        assert (reply.cached_tokens, reply.weight_version) == (0, version)
        assert reply.system_fingerprint == version != "default"


def test_a_file_that_is_cut_short_while_it_is_read_is_refused(tiny, folder, monkeypatch):
    def cut_and_check(*arguments):
        (folder / "model.safetensors").write_bytes(b"")
        return check(*arguments)

    check = reloading.check_finite
    with open_engine(tiny) as engine:
        before = replies(engine)
        monkeypatch.setattr(reloading, "check_finite", cut_and_check)
        with pytest.raises(ModelError, match="ends early"):
            engine.update_weights_from_disk(folder)
        assert replies(engine) == before


@slow
def test_ranks_update_together_from_a_folder_that_is_overwritten(folder, trained, dependent):
    def spoil_last_row(tensors):  # Only rank 1 holds it.
        tensors[QUERY][-1] = torch.inf

    with open_engine(trained, tp_size=2) as engine:
        engine.load_adapter("dora", dependent[0])
        expected = with_adapters(engine)
    with open_engine(folder, tp_size=2) as engine:
        before = replies(engine)
        with pytest.raises(ModelError, match=r"rank 1: .*infinity"):
            engine.update_weights_from_disk(save_edited(trained, folder, spoil_last_row))
        assert replies(engine) == before
        engine.update_weights_from_disk(shutil.copytree(trained, folder, dirs_exist_ok=True))
        engine.load_adapter("dora", dependent[0])
        assert with_adapters(engine) == expected


def test_the_tiers_follow_the_weights(tiny, trained, tmp_path):
    tiers = {"hicache_dir": tmp_path, "hicache_size": 0.01}
    with open_engine(tiny, **tiers) as engine:
        engine.generate(PROMPT, PLAIN)
        wait_until(lambda: metric(engine, "hicache_saved_bytes_total"))
        engine.update_weights_from_disk(trained)
        updated = engine.generate(PROMPT, PLAIN)
    with open_engine(trained, **tiers) as engine:
        restarted = engine.generate(PROMPT, PLAIN)
    with open_engine(trained) as engine:
        assert bits(updated) == bits(restarted) == bits(engine.generate(PROMPT, PLAIN))
    assert (updated.cached_tokens, restarted.cached_tokens) == (0, 32)


def test_old_matrices_and_refused_ones_are_freed_at_once(tiny, trained, tmp_path, monkeypatch):
    from playhead.backends.cpu import operands

    def watched(size):
        region = make(size)
        mappings.append((size, weakref.ref(region.bytes.base)))
        return region

    def are_mapped():
        return [ref() is not None for size, ref in mappings if size == mappings[first][0]]

    diverged = save_edited(trained, tmp_path, lambda tensors: tensors[NORM].fill_(torch.nan))
    make, mappings = operands.Region, []
    monkeypatch.setattr(operands, "Region", watched)
    with open_engine(tiny) as engine:
        first = len(mappings)
        gc.disable()
        try:
            engine.update_weights_from_disk(trained)
            wait_until(lambda: are_mapped() == [False, True])
            with pytest.raises(ModelError) as kept:  # As a notebook keeps its last error.
                engine.update_weights_from_disk(diverged)
            assert are_mapped() == [False, True, False], kept
        finally:
            gc.enable()


@slow
def test_images_go_through_the_new_tower_even_if_they_came_before_it(tmp_path):
    old = vision.save_vision(tmp_path / "old", "gemma3")
    new, chat = save_trained(old, tmp_path / "new"), vision.chat(vision.picture(0), "what?")
    with vision.tower_in_process(), open_engine(new) as fresh, open_engine(old) as engine:
        expected = fresh.generate(chat, PLAIN).choices[0].tokens
        assert engine.generate(chat, PLAIN).choices[0].tokens != expected
        engine.pause_generation()
        held = engine.stream(chat, PLAIN)
        engine.update_weights_from_disk(new)
        shutil.rmtree(new)
        engine.continue_generation()
        assert tuple(token for output in held for token in output.tokens) == expected
        assert engine.generate(chat, PLAIN).choices[0].tokens == expected


@slow
def test_audio_goes_through_the_new_encoder(tmp_path):
    old = speech.save_speech(tmp_path) / "model"
    chat = Chat(
        [{"role": "user", "content": [{"type": "audio", "audio": Audio(speech.tone(0), 16000)}]}]
    )
    params = replace(PLAIN, logit_bias={speech.MARK_ID: -100})
    new = save_trained(old, tmp_path / "new")
    assert_updates(old, new, lambda engine: bits(engine.generate(chat, params)))


@slow
def test_ranks_that_split_experts_and_the_context_are_updated(tmp_path):
    old = save_checkpoint(tmp_path / "old", "DeepseekV3", **MLA)
    ranks = {"tp_size": 2, "ep_size": 2, "decode_context_parallel_size": 2}
    assert_updates(old, save_trained(old, tmp_path / "new"), **ranks)


def test_a_gguf_file_is_read_again():
    file = Path(__file__).parents[1] / "checkpoint/gguf/converted/llama.gguf"
    with open_engine(file) as engine:
        before = replies(engine, [5, 6, 7])
        with pytest.raises(ModelError, match="another model"):
            engine.update_weights_from_disk(file.with_name("qwen3.gguf"))
        engine.update_weights_from_disk(file)
        assert replies(engine, [5, 6, 7]) == before
