"""Images over HTTP, with the official clients, and the tower's own process."""

import json
import os
import signal
import socket
import sys
import threading
from pathlib import Path

import anthropic
import openai
import pytest
import torch
import transformers
from PIL import Image as Pillow
from PIL import ImageDraw

from playhead import Image, SamplingParams
from playhead.frontend.media.encoder import UnwantedError
from playhead.frontend.workers import Lane
from playhead.models.vision.base import Size
from tests.support import vision
from tests.support.engines import bits, open_engine, wait_until
from tests.support.servers import launched, serving
from tests.support.vision import as_file, chat, messages, part, picture

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 6}
PLAIN = SamplingParams(max_tokens=6, temperature=0, top_logprobs=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vision.save_vision(tmp_path_factory.mktemp("vision"), "gemma3")


@pytest.fixture(scope="module")
def seeing(model):
    with vision.tower_in_process():
        context = serving(model)
        server = context.__enter__()
    yield server
    context.__exit__(None, None, None)


def ask(server, *content):
    return server.client.chat.completions.create(
        messages=messages(*content), logprobs=True, **GREEDY
    )


def test_the_three_apis_see_the_same_image(seeing):
    reply, url = ask(seeing, picture(0), "what?"), part(picture(0))["image_url"]["url"]
    text, tokens = reply.choices[0].message.content, reply.usage.prompt_tokens
    assert reply.choices != ask(seeing, picture(1), "what?").choices

    content = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "what?"}]
    response = seeing.client.responses.create(
        model="tiny",
        input=[{"role": "user", "content": content}],
        temperature=0,
        max_output_tokens=6,
    )
    assert (response.output_text, response.usage.input_tokens) == (text, tokens)

    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    content = [{"type": "image", "source": source}, {"type": "text", "text": "what?"}]
    body = {"model": "tiny", "messages": [{"role": "user", "content": content}]}
    client = anthropic.Anthropic(base_url=seeing.url, api_key="unused").messages
    assert (
        client.create(**body, max_tokens=6, extra_body={"temperature": 0}).content[0].text == text
    )
    assert client.count_tokens(**body).input_tokens == tokens

    counted = seeing.post("/tokenize", messages=messages(picture(0), "what?")).json()
    assert counted["count"] == tokens
    assert seeing.http.get("/model_info").json()["has_image_understanding"]


def test_an_image_in_a_tools_result_reaches_the_model(seeing):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}

    def logprob(image):
        turns = [*messages("so?"), {"role": "assistant", "tool_calls": [call]}]
        turns.append({"role": "tool", "tool_call_id": "1", "content": [part(image)]})
        tools = [{"type": "function", "function": {"name": "look"}}]
        reply = seeing.client.chat.completions.create(
            messages=turns, tools=tools, logprobs=True, **GREEDY
        )
        return reply.choices[0].logprobs.content[0].logprob

    assert logprob(picture(0)) != logprob(picture(1))


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (part(as_file(picture(0))[:400]), "truncated"),
        (part("http://127.0.0.1:1/a.png"), "--allowed-media-domains"),
        ({"type": "image_url", "image_url": {}}, "needs image_url.url"),
        ({"type": "video_url", "video_url": {"url": "data:,"}}, "video is not served"),
    ],
    ids=["cut", "url", "empty", "video"],
)
def test_a_bad_image_gets_400_even_in_a_stream(seeing, bad, words):
    with pytest.raises(openai.BadRequestError, match=words):
        seeing.client.chat.completions.create(
            messages=[{"role": "user", "content": [bad]}], stream=True, **GREEDY
        )


def test_others_are_served_while_an_image_is_encoded_and_a_hang_up_stops_it(seeing):
    known = ask(seeing, picture(0)).choices
    tower = seeing.engine.core.model.encoder.tower
    layers = tower._tower.vision_tower.encoder.layers
    inside, may_go_on, reached = threading.Event(), threading.Event(), []
    wait = layers[0].register_forward_hook(lambda *_: inside.set() or (may_go_on.wait(30) and None))
    note = layers[1].register_forward_hook(lambda *_: reached.append(True))
    body = json.dumps({"messages": messages(picture(2)), **GREEDY})
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    with wait, note:
        with socket.create_connection(("127.0.0.1", int(seeing.url.rpartition(":")[2]))) as client:
            client.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            assert inside.wait(30)
            assert ask(seeing, "words alone").usage.completion_tokens
            assert ask(seeing, picture(0)).choices == known
        wait_until(lambda: not seeing.engine._workers._queues[Lane.ENCODER].is_full)
        may_go_on.set()
        ask(seeing, picture(3))
    assert reached == [True]  # For the last image alone.


@pytest.mark.slow
def test_the_towers_process_gives_the_same_bits_stops_when_told_and_is_replaced(model):
    with vision.tower_in_process(), open_engine(model) as engine:
        expected = bits(engine.generate(chat(picture(1)), PLAIN))
    with open_engine(model) as engine:
        tower = engine.core.model.encoder.tower
        layout = engine.core.model.spec.model.vision.lay_out(Size(37, 23))
        with pytest.raises(UnwantedError):
            tower.run(as_file(picture(0)), layout, None, lambda: True)
        os.kill((first := tower._child[0]).pid, signal.SIGKILL)
        first.wait()
        assert bits(engine.generate(chat(picture(1)), PLAIN)) == expected
        second = tower._child[0]
    assert second.poll() is not None


@pytest.mark.slow
def test_front_end_processes_give_the_same_reply_and_no_server_imports_pytorch(model, seeing):
    flags = ["--api-server-count=2", "--dtype=float32", "--served-model-name=tiny"]
    with launched(model, *flags, "--max-total-tokens=4096") as server:
        assert ask(server, picture(0), "so").choices == ask(seeing, picture(0), "so").choices
        if sys.platform == "linux":
            assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


@pytest.mark.slow
def test_smolvlm_reads_a_photo_as_transformers_does():
    upright = Pillow.new("RGB", (400, 300), "white")
    ImageDraw.Draw(upright).text((200, 150), "STOP", "red", anchor="mm", font_size=110)
    exif = Pillow.Exif()
    exif[0x0112] = 6
    photo = as_file(upright.rotate(90, expand=True), exif=exif)
    turn = messages(photo, "What does it say?", form=lambda f: {"type": "image", "image": Image(f)})
    one_tile = {"size": {"longest_edge": 512}}
    with (
        vision.tower_in_process(),
        open_engine(SMOLVLM, mm_processor_kwargs=one_tile, kv_cache_dtype="float32") as engine,
    ):
        reply = engine.chat(turn, SamplingParams(max_tokens=8, temperature=0))
    assert "stop" in reply.text.lower()

    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, **one_tile)
    reference = transformers.AutoModelForImageTextToText.from_pretrained(
        SMOLVLM, dtype=torch.float32
    )
    text = processor.apply_chat_template(turn, add_generation_prompt=True)
    inputs = processor(images=[[upright]], text=[text], return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == reply.prompt_ids
    [choice] = reply.choices
    with torch.no_grad():
        ids = torch.tensor([[*reply.prompt_ids, *choice.token_ids]])
        logits = reference(ids, pixel_values=inputs["pixel_values"]).logits[0]
    expected = logits[len(reply.prompt_ids) - 1 :].log_softmax(-1)
    for row, token in zip(expected, choice.tokens, strict=False):
        assert token.logprob == pytest.approx(row[token.id].item(), abs=1e-3)
