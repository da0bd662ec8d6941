"""`--api-server-count`: whichever process a connection reaches, the server acts as one."""

import asyncio
import json
import os
import signal
import socket
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import pytest
from starlette.responses import PlainTextResponse
from tokenizers import Tokenizer

from playhead import SettingsError
from playhead.cli.flags import read_settings
from playhead.cli.main import main, parse
from playhead.core.handles import HandleTable
from playhead.errors import RequestError
from playhead.frontend.workers import Owner, Workers
from playhead.server.frontends import channel as channels
from playhead.server.frontends.accepting import Share, SharingServer, make_counts
from playhead.server.frontends.channel import Channel, ChannelClosedError
from playhead.server.http.connections import ConnectionLimits
from tests.support.adapters import save_adapter
from tests.support.checkpoints import byte_level_tokenizer, save_tokenizer
from tests.support.engines import wait_until
from tests.support.servers import Server, launched, serving
from tests.support.speech import MARK_ID, as_file, part, save_speech, tone
from tests.support.tools import WEATHER, WRITTEN, template

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it finds processes in /proc")

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "naïve café 世界"}]
# With two seats, it runs for much longer than any test.
LONG = {"prompt": "a", "n": 128, "max_tokens": 1000, "ignore_eos": True, "stream": True}
SETTINGS = {
    "random_seed": 7,
    "max_running_requests": 2,
    "max_queued_requests": 127,
    "max_total_tokens": 8192,
    "speculative_algorithm": "NGRAM",
}


def children(server, module):
    pid = server.process.pid
    pids = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [int(each) for each in pids if module in Path(f"/proc/{each}/cmdline").read_bytes()]


def front_ends(server):
    return children(server, b"frontends")


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return "Z"


@contextmanager
def paused(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: all(state_of(pid) == "T" for pid in pids))
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def through_each(server):
    """For each front end, clients whose connections it has accepted."""
    pids, clients = front_ends(server), []
    for pid in pids:
        with paused(*(other for other in pids if other != pid)):
            clients.append(each := Server(server.url, key=server.key))
            assert each.http.get("/health").status_code == 200
            each.client.models.list()
    return clients


def figure(server, series):
    lines = server.http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"playhead_{series} "))


def wait_until_idle(server):
    wait_until(lambda: server.http.get("/load").json() == {"server_load": 0})
    assert figure(server, "cache_used_tokens") == 0


def stable(value):
    """Without the ids and times, and the cache hits, which depend on earlier tests."""
    if isinstance(value, list):
        return [*map(stable, value)]
    if not isinstance(value, dict):
        return value
    varying = ("id", "created", "e2e_latency", "cached_tokens")
    return {name: stable(item) for name, item in value.items() if name not in varying}


@pytest.fixture(scope="module")
def split(tiny):
    flags = [f"--{name}={value}".replace("_", "-") for name, value in SETTINGS.items()]
    flags += ["--api-key=key", "--admin-api-key=key", "--served-model-name=tiny"]
    with launched(tiny, "--api-server-count=2", *flags, drained=True) as server:
        yield Server(server.url, key="key", process=server.process)


@pytest.fixture(scope="module")
def whole(tiny):
    with serving(tiny, "key", dtype="auto", **SETTINGS) as server:
        yield server


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    """It has a token, and a template that calls tools, which the model lacks."""
    folder = save_adapter(tmp_path_factory.mktemp("own"), tiny, vocab=340)
    tokenizer = Tokenizer.from_str(byte_level_tokenizer().to_str())
    tokenizer.add_tokens(["naïve café"])
    save_tokenizer(folder, tokenizer, template(WRITTEN["hermes"][0]))
    return folder


def test_a_stored_response_is_found_from_every_front_end(split):
    one, other = (each.client.responses for each in through_each(split))
    # With a seed, so that it draws none from the sequence that a later test compares.
    greedy = {"model": "tiny", "temperature": 0, "max_output_tokens": 4, "extra_body": {"seed": 0}}
    first = one.create(input=HELLO, **greedy)
    assert other.retrieve(first.id) == first
    by_id = other.create(input=HELLO, previous_response_id=first.id, **greedy)
    by_item = other.create(input=[*HELLO, {"id": first.output[0].id}, *HELLO], **greedy)
    assert by_id.usage.input_tokens == by_item.usage.input_tokens > 2 * first.usage.input_tokens
    other.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        one.retrieve(first.id)


def test_replies_equal_those_of_one_process(split, whole):
    def chat(server, **fields):
        reply = server.client.chat.completions.create(model="tiny", messages=HELLO, **fields)
        chunks = [*reply] if fields.get("stream") else [reply]
        # A stream's chunks depend on the drafts, which depend on the time that steps take.
        choices = [choice.model_dump() for chunk in chunks for choice in chunk.choices]
        tokens = [t for c in choices for t in (c["logprobs"] or {"content": []})["content"]]
        texts = [(c.get("delta") or c["message"])["content"] or "" for c in choices]
        return tokens, "".join(texts), [c["finish_reason"] for c in choices if c["finish_reason"]]

    def posted(path, **body):
        return lambda server: stable(server.post(path, **body).json())

    schema = {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER}}
    token_fields = {"max_tokens": 4, "allowed_token_ids": [7, 8, 9], "logprob_token_ids": [9, 5]}
    token_fields |= {"return_token_ids": True, "prompt_logprobs": 2}
    tail_fields = {"return_logprob": True, "logprob_start_len": 20, "token_ids_logprob": [9, 5]}
    tail_fields |= {"sampling_params": {"max_new_tokens": 2}}
    asks = [
        lambda server: chat(server, max_tokens=40, n=3, logprobs=True, top_logprobs=2),
        lambda server: chat(server, max_tokens=200, logprobs=True, stop=["e", "th"], stream=True),
        lambda server: chat(server, max_tokens=80, n=2, response_format=schema),
        posted(COMPLETE, prompt=["a b", "a b a b a"], echo=True, logprobs=2, min_tokens=4),
        posted("/generate", text=["a", "b"], sampling_params={"stop": "e"}, return_logprob=True),
        posted("/v1/choose", messages=HELLO, choices=["the fox", "the dog", "</s>"]),
        posted(CHAT, messages=HELLO, n=2, logprobs=True, **token_fields),
        posted(COMPLETE, prompt="a b " * 30, logprobs=0, **token_fields),
        posted("/generate", text="a b " * 30, **tail_fields),
        posted("/tokenize", messages=HELLO),
        posted(COMPLETE, prompt="a", max_tokens=5000),
        posted(COMPLETE, prompt="a", regex="("),
        posted(COMPLETE, prompt=["a"] * 130),
        posted(COMPLETE, prompt="a", model="absent"),
    ]
    first, second = through_each(split)
    for ask in asks:  # None has a seed, so the two must draw from one sequence.
        assert [ask(first), ask(second)] == [ask(whole), ask(whole)]
    assert asks[0](first) != asks[0](second)
    [choice] = second.post(COMPLETE, prompt=[5, 6], logprobs=0, **token_fields).json()["choices"]
    assert set(choice["token_ids"]) <= {7, 8, 9}
    assert choice["prompt_token_ids"] == [5, 6]
    for each in (first, second):
        info, expected = (s.http.get("/server_info").json() for s in (each, whole))
        differing = {name for name in info if info[name] != expected[name]}
        assert differing <= {"max_queued_requests", "api_server_count"}
        assert each.http.get("/health_generate").status_code == 200
        assert each.http.get("/v1/models", headers={"Authorization": ""}).status_code == 401
    assert figure(first, "generation_tokens_total") == figure(second, "generation_tokens_total") > 0


def test_an_adapter_and_its_own_text_side_reach_every_front_end(split, whole, adapter):
    first, second = through_each(split)
    for server in (first, whole):
        loaded = server.post("/load_lora_adapter", lora_name="own", lora_path=str(adapter)).json()
        assert loaded["loaded_adapters"] == {"own": str(adapter)}
    request = {"model": "own", "messages": HELLO, "seed": 1, "max_tokens": 400, "logprobs": True}
    nothing = {"type": "object", "properties": {}, "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "get_time", "parameters": nothing}}
    request |= {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    replies = [stable(s.post(CHAT, **request).json()) for s in (second, first, whole)]
    assert replies[0] == replies[1] == replies[2]
    [call] = replies[0]["choices"][0]["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("get_time", {})
    assert second.post("/tokenize", model="own", prompt="naïve café").json()["tokens"][-1] == 320
    assert figure(first, 'adapter_requests_total{adapter="own"}') == 2

    again = second.post("/load_lora_adapter", lora_name="own", lora_path=str(adapter))
    assert (again.status_code, again.json()["error"]["param"]) == (400, "lora_name")
    assert second.post("/unload_lora_adapter", lora_name="own").json()["loaded_adapters"] == {}
    assert [model.id for model in first.client.models.list()] == ["tiny"]
    with pytest.raises(openai.NotFoundError):
        first.client.completions.create(model="own", prompt="a")


def test_the_queue_the_cache_and_aborts_are_shared(split):
    first, second = through_each(split)
    cached = []
    for flushes in (False, False, True):
        if flushes:
            second.post("/flush_cache")
        reply = first.post(COMPLETE, prompt=[5] * 40, max_tokens=1).json()
        cached.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert cached == [0, 32, 0]

    with first.http.stream("POST", COMPLETE, json={**LONG, "rid": "long"}) as response:
        assert second.post(COMPLETE, prompt="a", n=100).status_code == 429
        assert second.post("/abort_request", rid="long").json() == {"aborted": 1}
        *_, last, done = filter(None, response.iter_lines())
    assert (json.loads(last[6:])["choices"][0]["finish_reason"], done) == ("abort", "data: [DONE]")

    cancelled = figure(second, 'requests_total{finish_reason="cancelled"}')
    with first.http.stream("POST", COMPLETE, json=LONG):
        pass
    wait_until_idle(second)
    assert figure(second, 'requests_total{finish_reason="cancelled"}') > cancelled


def test_a_front_end_that_is_stuck_holds_up_no_step_and_one_that_dies_is_replaced(split, adapter):
    (doomed, spared), (first, second) = front_ends(split), through_each(split)
    second.post("/load_lora_adapter", lora_name="kept", lora_path=str(adapter))
    request = {"prompt": "a", "model": "kept", "seed": 1, "logprobs": 1}
    before = second.post(COMPLETE, **request).json()["choices"]
    with first.http.stream("POST", COMPLETE, json={**LONG, "logprobs": 20}) as response:
        os.kill(doomed, signal.SIGSTOP)
        # Far more than a socket holds.
        enough = figure(second, "generation_tokens_total") + 4000
        wait_until(lambda: figure(second, "generation_tokens_total") > enough)
        os.kill(doomed, signal.SIGKILL)
        with pytest.raises(httpx.TransportError):
            response.read()
    wait_until_idle(second)
    assert figure(second, "generation_tokens_total") < enough + 100_000

    wait_until(lambda: len({*front_ends(split)} - {doomed, spared}) == 1)
    for each in through_each(split):
        assert each.post(COMPLETE, **request).json()["choices"] == before
    second.post("/unload_lora_adapter", lora_name="kept")


def test_a_kill_fails_the_streams_and_ends_the_front_ends_but_adapters_outlast_it(
    tiny, adapter, tmp_path
):
    flags = ["--tokenizer-worker-num", 1, "--state-dir", tmp_path, "--watchdog-timeout", 1]
    flags += ["--max-running-requests", 2]
    with launched(tiny, *flags) as server:
        server.post("/load_lora_adapter", lora_name="own", lora_path=str(adapter))
        [pid] = front_ends(server)
        with paused(server.process.pid):
            assert server.http.get("/health").status_code == 503
        with server.http.stream("POST", COMPLETE, json=LONG) as response:
            server.process.kill()
            *_, last, done = filter(None, response.iter_lines())
        error, gone = json.loads(last[6:])["error"], "the step loop's process has gone"
        assert (error["status"], error["message"], done) == (500, gone, "data: [DONE]")
        assert gone in server.process.stderr.read()
        with pytest.raises(httpx.ConnectError):
            server.http.get("/health")
    wait_until(lambda: state_of(pid) == "Z")
    with launched(tiny, *flags) as server:
        assert server.post(COMPLETE, prompt="a", model="own").status_code == 200
        [pid] = front_ends(server)
        server.process.send_signal(signal.SIGINT)
        assert (server.process.wait(30), server.process.stderr.read()) == (130, "")
    assert state_of(pid) == "Z"


def test_a_reply_outlasts_a_sigterm_to_every_process(tiny):
    request = {**LONG, "n": 4, "stream_options": {"include_usage": True}}
    flags = ["--api-server-count", 1, "--max-running-requests", 1, "--drain-timeout", 100]
    with launched(tiny, *flags) as server:
        [pid] = front_ends(server)
        with server.http.stream("POST", COMPLETE, json=request) as response:
            os.kill(pid, signal.SIGTERM)
            server.process.terminate()
            *_, last, _ = filter(None, response.iter_lines())
        assert json.loads(last[6:])["usage"]["completion_tokens"] == 4000
        assert (server.process.wait(30), state_of(pid)) == (0, "Z")
        assert "ERROR" not in server.process.stderr.read()


@pytest.mark.slow
def test_a_front_end_that_stays_silent_is_replaced(tiny):
    with launched(tiny, "--api-server-count", 1, "--watchdog-timeout", 5) as server:
        [pid] = front_ends(server)
        os.kill(pid, signal.SIGSTOP)
        assert server.post(COMPLETE, prompt="a").status_code == 200
        assert f"{pid} does not answer" in server.process.stderr.readline()
        assert state_of(pid) == "Z"


@pytest.mark.slow
def test_audio_and_ranks_with_no_pytorch_in_a_front_end_and_a_lost_rank_ends_it(tmp_path):
    speech, clip = save_speech(tmp_path), as_file(tone(0))
    messages = [{"role": "user", "content": [part(clip), {"type": "text", "text": "the fox"}]}]
    request = {"messages": messages, "seed": 1, "max_tokens": 6, "logit_bias": {MARK_ID: -100}}

    def replies(server):
        server.post("/load_lora_adapter", lora_name="named", lora_path=str(speech / "named"))
        chats = [server.post(CHAT, **request, model=m, logprobs=True) for m in ("tiny", "named")]
        heard = server.client.audio.transcriptions.create(
            model="tiny", file=clip, extra_body={"max_completion_tokens": 6}
        )
        damaged = server.post(CHAT, messages=[{"role": "user", "content": [part(b"RIFF")]}])
        assert [each.status_code for each in (*chats, damaged)] == [200, 200, 400]
        return stable([each.json() for each in (*chats, damaged)]), heard.text

    flags = ["--api-server-count=1", "--served-model-name=tiny", "--tp-size=2"]
    with launched(speech / "model", *flags) as server:
        found = replies(server)
        [pid] = front_ends(server)
        assert "libtorch" in Path(f"/proc/{server.process.pid}/maps").read_text()
        assert "libtorch" not in Path(f"/proc/{pid}/maps").read_text()
        os.kill(*children(server, b"follower"), signal.SIGKILL)
        assert (server.process.wait(60), state_of(pid)) == (1, "Z")
    with serving(speech / "model", tp_size=2, dtype="auto") as server:
        assert found == replies(server)


def test_a_front_end_that_cannot_start_stops_the_server(tiny, monkeypatch, capsys):
    monkeypatch.setattr("playhead.server.frontends.process._START", "raise SystemExit(3)")
    monkeypatch.setattr("playhead.cli.serving.start_logging", lambda *levels: None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    assert main(["serve", str(tiny), "--port=0", "--api-server-count=1"]) == 1
    assert "a front-end process could not start" in capsys.readouterr().err


def test_the_flags_of_both_engines(capsys):
    def count(*flags):
        return read_settings(parse(["serve", "m", *flags])).api_server_count

    assert count() == 0
    assert count("--tokenizer-worker-num", "3") == count("--api-server-count", "3") == 3
    assert count("--disable-frontend-multiprocessing") == 0
    assert not capsys.readouterr().err
    assert count("--api-server-count=2", "--dp-size=2") == 0
    assert "is ignored with replicas" in capsys.readouterr().err
    with pytest.raises(SettingsError, match="--api-server-count 8000: must be from 0 to 128"):
        count("--api-server-count=8000")


@pytest.mark.parametrize("absent", [0, 1])
def test_a_burst_of_connections_is_spread_evenly_even_if_a_front_end_is_absent(absent):
    async def ask(connection):
        reader, writer = await asyncio.open_connection(sock=connection)
        writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        await reader.readuntil(b"\r\n\r\n")
        return await reader.readexactly(1), writer

    async def run(listener, counts):
        burst = [socket.create_connection(listener.getsockname()) for _ in range(90)]
        servers = [
            SharingServer(
                PlainTextResponse(str(place)),
                None,
                ConnectionLimits(),
                Share(listener.dup(), counts.fileno(), place),
            )
            for place in range(3)
        ]
        running = [asyncio.create_task(server.serve_until_stopped()) for server in servers]
        answers = await asyncio.gather(*map(ask, burst))
        for _, writer in answers:
            writer.close()
        for server in servers:
            server.stop()
        await asyncio.gather(*running)
        return Counter(place for place, _ in answers)

    with socket.create_server(("127.0.0.1", 0)) as listener, make_counts(3 + absent) as counts:
        taken = asyncio.run(run(listener, counts))
    assert len(taken) == 3
    assert all(20 <= count <= 40 for count in taken.values()), taken


class Peer:
    def __init__(self):
        self.handles = HandleTable()
        self.calls = []

    def note(self, value):
        self.calls.append(value)

    async def note_and_fail(self, value):
        self.calls.append(value)
        raise RequestError("field", "is wrong")

    async def lend(self):
        return self.handles.add(self)

    async def is_self(self, handle):
        return bool(handle) and self.handles[handle] is self

    async def echo(self, value):
        return value

    async def hang(self):
        self.calls.append("begun")
        try:
            await asyncio.Future()
        finally:
            self.calls.append("ended")


def test_a_call_ends_in_the_other_process_when_its_worker_is_abandoned():
    async def run():
        near, far = socket.socketpair()
        ours, theirs, peer = Channel(near), Channel(far), Peer()
        await ours.open(None)
        await theirs.open(peer)
        task = asyncio.create_task(Workers().run(Owner(), lambda: ours.wait_for(Peer.hang)))
        await asyncio.to_thread(wait_until, lambda: peer.calls == ["begun"])
        task.cancel()
        await asyncio.to_thread(wait_until, lambda: peer.calls == ["begun", "ended"])
        assert await ours.ask(Peer.echo, 1) == 1
        ours.close()
        await theirs.closed.wait()

    asyncio.run(run())


def test_a_channel_keeps_order_lends_objects_and_cuts_off_a_peer_that_is_behind(monkeypatch):
    async def run():
        near, far = socket.socketpair()
        ours, theirs = Channel(near), Channel(far, owns_handles=True)
        peer = Peer()
        await ours.open(None)
        await theirs.open(peer)

        failing = asyncio.create_task(ours.ask(Peer.note_and_fail, 1))
        await asyncio.sleep(0)
        ours.tell(Peer.note, 2)
        with pytest.raises(RequestError, match="field: is wrong"):
            await failing
        handle = await ours.ask(Peer.lend)
        assert (await ours.ask(Peer.is_self, handle), peer.calls) == (True, [1, 2])
        copy = await ours.ask(Peer.echo, handle)
        del handle
        await asyncio.sleep(0)
        assert await ours.ask(Peer.is_self, copy)
        del copy
        await asyncio.sleep(0)
        assert not await ours.ask(Peer.is_self, None)
        assert len(peer.handles) == 0

        monkeypatch.setattr(channels, "MAX_UNSENT_BYTES", 1 << 20)
        theirs._transport.pause_reading()
        for _ in range(4):
            ours.tell(Peer.note, bytes(1 << 20))
        with pytest.raises(ChannelClosedError):
            await ours.ask(Peer.lend)
        theirs.close()

    asyncio.run(run())
