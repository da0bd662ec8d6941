"""granite-speech, against Transformers and PEFT."""

import base64
import re
import shutil
import tomllib
from dataclasses import replace

import numpy as np
import openai
import pytest

from playhead import Audio, Chat, ModelError, SamplingParams
from playhead.engine.loading import SPEECH_PACKAGES
from tests.support.devices import StandIn
from tests.support.engines import assert_nothing_held, bits, gated, metric, open_engine
from tests.support.reference import largest_error
from tests.support.servers import serving
from tests.support.speculation import always_draft, speculating
from tests.support.speech import (
    MARK,
    MARK_ID,
    Reference,
    as_file,
    part,
    save_speech,
    tone,
)

NO_MARK = {MARK_ID: -100}
SCORED = SamplingParams(
    max_tokens=4, seed=1, ignore_eos=True, score_prompt=True, top_logprobs=3, logit_bias=NO_MARK
)
PLAIN = replace(SCORED, score_prompt=False)
SYSTEM = {"role": "system", "content": "say what the other dog said: 0123456789"}


def chat(*clips):
    parts = [{"type": "audio", "audio": Audio(clip, 16000)} for clip in clips]
    return Chat(
        [SYSTEM, {"role": "user", "content": [*parts, {"type": "text", "text": "the fox"}]}]
    )


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    return save_speech(tmp_path_factory.mktemp("speech"))


@pytest.fixture(scope="module")
def hearing(speech):
    with serving(speech / "model", max_audio_seconds=4) as server:
        yield server


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("backend", ["cpu", "torch", "triton", "compiled with no device graphs"])
def test_a_batch_with_and_without_audio_matches_transformers(speech, monkeypatch, backend):
    settings = {"chunked_prefill_size": 40, "kv_cache_dtype": "float32"}
    if backend.startswith("compiled"):
        StandIn(monkeypatch, graphs=False)
        settings |= {"device": "xpu", "dtype": "float32", "enable_torch_compile": True}
        backend = "torch"
    cases = [([tone(0)], None), ([], None), ([tone(1, 0.35), tone(2, 0.5)], "named"), ([], "named")]
    cases = cases[:2] if backend == "triton" else cases
    with open_engine(speech / "model", backend=backend, **settings) as engine:
        engine.load_adapter("named", speech / "named")
        with gated(engine) as gate:
            streams = [engine._submit([chat(*clips)], SCORED, False, name) for clips, name in cases]
            gate.open()
            replies = [stream.job.completions(list(stream))[0] for stream in streams]
        assert metric(engine, "eager_steps_total") == 0
        assert ("compiled" in engine.summary["Graph"]) == ("device" in settings)
    assert max(len({span.adapter for span in step}) for step in gate.steps) > 1
    assert len({reply.system_fingerprint for reply in replies}) == len(cases)
    for (clips, name), reply in zip(cases, replies, strict=True):
        adapters = ["own"] * bool(clips) + ["named"] * bool(name)
        assert largest_error(Reference(speech, clips, adapters), reply) < 0.03
        others = adapters[1:] if clips else ["own", *adapters]
        assert largest_error(Reference(speech, clips, others), reply) > 0.3
    assert largest_error(Reference(speech, [tone(5)], ["own"]), replies[0]) > 0.3


def test_two_clips_with_one_text_share_only_what_comes_before_them(speech):
    with open_engine(speech / "model", disable_radix_cache=True) as cold:
        expected = [cold.generate(chat(tone(seed, 4)), PLAIN) for seed in (0, 1)]
    with open_engine(speech / "model") as engine:
        replies = [engine.generate(chat(tone(seed, 4)), PLAIN) for seed in (0, 1, 0)]
        silent = engine.generate(chat(), PLAIN)
    ids = replies[0].prompt_ids
    assert ids == replies[1].prompt_ids
    assert bits(expected[0]) != bits(expected[1])
    assert [*map(bits, replies)] == [*map(bits, (*expected, expected[0]))]
    before, whole = ids.index(MARK_ID) // 16 * 16, (len(ids) - 1) // 16 * 16
    assert [reply.cached_tokens for reply in (*replies, silent)] == [0, before, whole, 0]
    assert 0 < before < whole


def test_audio_gives_the_same_bits_chunked_preempted_and_speculated(speech, monkeypatch):
    always_draft(monkeypatch)
    prompts, params = (
        [chat(tone(seed, 2)) for seed in range(3)] + [chat()],
        replace(PLAIN, max_tokens=60),
    )
    with open_engine(speech / "model") as roomy:
        expected = [bits(roomy.generate(prompt, params)) for prompt in prompts]
    tight = speculating("NGRAM", chunked_prefill_size=7, max_total_tokens=176)
    with open_engine(speech / "model", **tight) as engine:
        assert [*map(bits, engine.generate_many(prompts, params))] == expected
        assert metric(engine, "preemptions_total") > 0 < metric(engine, "spec_draft_tokens_total")
        assert_nothing_held(engine)


def test_a_clip_is_encoded_once_for_each_cache_salt(speech):
    with open_engine(speech / "model") as engine:
        calls, projector = [], engine.core.model.encoder._modules["projector"]
        projector.register_forward_hook(lambda *_: calls.append(salt))
        for salt in "aaba":
            engine.generate(chat(tone(0)), replace(PLAIN, cache_salt=salt))
    assert calls == ["a", "b"]


def test_a_clip_is_encoded_for_a_thread_that_outlives_the_main_one(speech, monkeypatch):
    with open_engine(speech / "model") as engine:
        monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
        reply = engine.generate(chat(tone(0)), SCORED)
        assert reply.prompt == engine.tokenizer.decode(reply.prompt_ids)


def test_the_model_s_own_adapter_applies_once_when_it_is_named_too(speech):
    with open_engine(speech / "model", disable_radix_cache=True) as engine:
        engine.load_adapter("speech", speech / "model")
        named = engine.generate(chat(tone(0)), PLAIN, adapter="speech")
        assert bits(named) == bits(engine.generate(chat(tone(0)), PLAIN))


def test_chat_and_transcriptions_give_what_the_python_api_does(hearing, speech, tmp_path):
    (path := tmp_path / "a.flac").write_bytes(content := as_file(tone(4, 1, 44100), 44100, "FLAC"))
    words = {"type": "text", "text": "can you transcribe the speech into a written format?"}
    with open_engine(speech / "model") as engine:
        message = {"role": "user", "content": [{"type": "audio", "audio": Audio(path)}, words]}
        expected = engine.chat([message], SamplingParams(temperature=0, max_tokens=9))
    assert expected.prompt_ids.count(MARK_ID) == 12

    url = {
        "type": "audio_url",
        "audio_url": {"url": f"data:audio/flac;base64,{base64.b64encode(content).decode()}"},
    }
    for parts in (
        [part(content), words],
        [url, words],
        [{**words, "text": MARK + words["text"]}, url],
    ):
        reply = hearing.client.chat.completions.create(
            model="tiny", messages=[{"role": "user", "content": parts}], temperature=0, max_tokens=9
        )
        assert reply.choices[0].message.content == expected.text

    create = hearing.client.audio.transcriptions.create
    request = {
        "model": "tiny",
        "file": path,
        "language": "en",
        "languages": ["en", "cy"],
        "chunking_strategy": {"type": "server_vad"},
        "timestamp_granularities": ["segment"],
        "extra_body": {"max_completion_tokens": 9},
    }
    whole, (*deltas, done) = create(**request), create(**request, stream=True)
    assert whole.text == done.text == "".join(event.delta for event in deltas) == expected.text
    assert create(**request, response_format="text") == expected.text
    assert whole.usage.input_tokens == len(expected.prompt_ids)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([part(b"RIFF, but no more")], "not valid WAV"),
        ([part(as_file(tone(0), format="AIFF"))], "another format"),
        ([part(as_file(tone(0))[:9000])], "cut short"),
        ([part(as_file(tone(0, 0.01)))], "shorter"),
        ([part(as_file(tone(0, 2.5)))] * 2, "--max-audio-seconds"),
        ([part(as_file(tone(0) * np.nan))], "not finite"),
        ([{"type": "input_audio", "input_audio": {"data": "%%"}}], "not valid"),
        (
            [{"type": "audio_url", "audio_url": {"url": "http://127.0.0.1:1/a.wav"}}],
            "fetches no URLs",
        ),
        ([{"type": "audio", "audio": __file__}], "base64"),
        ([{"type": "text", "text": MARK}], "for 0 parts"),
        ([part(as_file(tone(0))), {"type": "file"}], "text and audio"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_audio_gets_400(hearing, parts, words):
    with pytest.raises(openai.BadRequestError, match=words):
        hearing.client.chat.completions.create(
            model="tiny", messages=[{"role": "user", "content": parts}]
        )


def test_a_bad_form_gets_an_error_that_names_its_field(hearing, server):
    def send(to=hearing, content=b"", **options):
        response = to.http.post(
            "/v1/audio/transcriptions", **{"files": {"file": content}, **options}
        )
        return response.status_code, response.json()["error"]["param"]

    good = as_file(tone(0))
    assert send(content=b"noise") == send(files=None, json={}) == (400, "file")
    assert send(content=good, data={"response_format": "srt"}) == (400, "response_format")
    assert send(content=good, data={"model": "other"}) == (404, "model")
    assert send(content=good, headers={"Origin": "https://a.example"}) == (403, None)
    assert send(server, good) == (400, "model")
    broken = {"Content-Type": "multipart/form-data; boundary=a"}
    assert (
        hearing.http.post("/v1/audio/transcriptions", content=b"--b", headers=broken).status_code
        == 400
    )


def test_keywords_reach_the_prompt_and_what_cannot_be_given_is_refused(hearing):
    def transcribe(**fields):
        return hearing.client.audio.transcriptions.create(
            model="tiny", file=as_file(tone(0)), extra_body={"max_completion_tokens": 6}, **fields
        )

    assert transcribe(keywords=["fox", "dog"]) == transcribe(prompt="Keywords: fox, dog")
    assert transcribe(keywords=["fox"]).usage.input_tokens > transcribe().usage.input_tokens
    for fields in ({"timestamp_granularities": ["word"]}, {"include": ["logprobs"]}):
        with pytest.raises(openai.BadRequestError, match=next(iter(fields))):
            transcribe(**fields)


@pytest.mark.parametrize("stream", [False, True])
def test_a_transcription_that_fills_the_context_is_an_error(speech, stream):
    request = {"model": "tiny", "file": as_file(tone(0)), "stream": stream}
    with serving(speech / "model", context_length=96) as server:
        with pytest.raises(openai.APIError, match="does not fit the context") as raised:
            list(server.client.audio.transcriptions.create(**request))
        assert raised.value.code == "context_length_exceeded"


def test_a_checkpoint_without_its_adapter_or_its_whole_encoder_is_refused(speech, tmp_path):
    with pytest.raises(ModelError, match=r"adapter_config\.json is missing"):
        open_engine(speech / "plain")
    config = shutil.copytree(speech / "model", tmp_path / "model") / "config.json"
    config.write_text(config.read_text().replace('"num_layers": 2', '"num_layers": 1'))
    with pytest.raises(ModelError, match=r"encoder\.layers\.1"):
        open_engine(config.parent)


def test_the_speech_extra_brings_just_what_the_encoder_looks_for(pytestconfig):
    extra = tomllib.loads(pytestconfig.inipath.read_text())["project"]["optional-dependencies"]
    assert {re.split("[<>=]", each)[0].replace("-", "_") for each in extra["speech"]} == {
        *SPEECH_PACKAGES
    }
