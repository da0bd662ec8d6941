"""`playhead bench` does the work that it reports. No test here depends on a speed."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import pytest

from playhead.cli.bench import measure
from playhead.cli.bench.client import Timing
from playhead.cli.bench.workloads import WORKLOADS, Workload, make_calls
from playhead.cli.main import main
from tests.support.adapters import save_adapter
from tests.support.checkpoints import save_checkpoint
from tests.support.engines import metric
from tests.support.servers import serving


def bench(*arguments):
    return main(["bench", *map(str, arguments), "--vocab", "300"])


def test_two_servers_do_every_workload_and_are_compared(tmp_path, capsys):
    folder = save_checkpoint(tmp_path / "model", max_position_embeddings=4096)
    adapters = [save_adapter(tmp_path / str(i), folder, seed=i) for i in range(8)]
    results, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    with serving(folder) as a, serving(folder, quantization="int8") as b:
        for server in (a, b):
            for path in adapters:
                server.post("/load_lora_adapter", lora_name=path.name, lora_path=str(path))
        assert (
            bench(f"<a&[b]>={a.url}/v1", b.url, "--runs", 2, "--json", results, "--chart", chart)
            == 0
        )
        tokens = 96 + 1 + 16 * 64 + 32 * 32 + 16 * (1 + 64)
        assert metric(a.engine, "generation_tokens_total") == 4 + 2 * tokens
        assert metric(b.engine, "adapter_requests_total", adapter="7") == 2 * 4

    found = json.loads(results.read_text())["results"]
    assert [(r["workload"], r["server"]) for r in found] == [
        (workload, server) for workload in WORKLOADS for server in ("<a&[b]>", b.url)
    ]
    for first, last in zip(found[::2], found[1::2], strict=True):
        assert first["ratio"] == first["tokens_per_second"] / last["tokens_per_second"]
        cached = {"tenants": 24 * 256 / (32 * 272), "shared": 2048 / 2064}
        assert first["cached_share"] == cached.get(first["workload"], 0)
    assert "<a&[b]>" in capsys.readouterr().out
    texts = ["".join(node.itertext()) for node in ElementTree.parse(chart).iterfind(".//{*}text")]
    assert texts.count("<a&[b]>") == len(WORKLOADS)
    assert f"{found[0]['tokens_per_second']:,.0f}" in texts


def test_figures_follow_from_the_timings():
    class Scripted:
        name, adapters = "scripted", ()
        lengths = iter([1, 2, 2, 8, 8, 4, 4])

        def complete(self, call):
            length = next(self.lengths)
            return Timing(10, [11, 11 + length / 4, 11 + length], 5, 3, 0)

    [result] = measure.compare([Scripted()], [Workload("w", 1, 2, 5, 3)], 3, 100, lambda done: None)
    assert result.runs == [6 / 3, 6 / 9, 6 / 5]
    assert result.tokens_per_second == 6 / 5
    assert result.ttft_ms == {"p50": 1000, "p90": 1000, "p99": 1000}
    assert (result.inter_token_ms["p50"], result.inter_token_ms["p99"]) == (1750, 6000)


def test_tenants_share_a_prefix_with_their_own_adapter_only():
    calls = make_calls(WORKLOADS["tenants"], 1000, "seed")
    assert len({(call.adapter, tuple(call.prompt[:256])) for call in calls}) == 8
    assert len({tuple(call.prompt[:16]) for call in calls}) == 8
    assert len({tuple(call.prompt) for call in calls}) == 32


@contextmanager
def llama_server(bodies, shortfall=0, keys=None, refusal=None):
    """Answers as llama.cpp's server does, or with `refusal`: a status, and a Location."""
    pages = {
        "/v1/models": {"data": [{"id": "m.gguf", "owned_by": "llamacpp"}]},
        "/lora-adapters": [{"id": 0}, {"id": 1}],
    }

    class Handler(BaseHTTPRequestHandler):
        def reply(self, text):
            if keys is not None:
                keys.add(self.headers["Authorization"])
            status, location = refusal or (200, "")
            self.send_response(status)
            self.send_header("Location", location)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.reply(json.dumps(pages[self.path]))

        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            chunk = 'data: {"choices": [{"text": "a"}]}\n\n'
            self.reply(chunk * (bodies[-1]["max_tokens"] - shortfall) + "data: [DONE]\n\n")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_llama_cpp_is_asked_for_adapters_in_its_own_way():
    bodies = []
    with llama_server(bodies) as url:
        assert bench(url, "--requests", 2, "--adapters", 2, "--input-tokens", 7, "--runs", 1) == 0
    warm_up, *timed = bodies
    assert warm_up["lora"] == [{"id": 0, "scale": 0}, {"id": 1, "scale": 0}]
    assert sorted(body["lora"][0]["id"] for body in timed) == [0, 1]
    assert {(len(body["prompt"]), body["lora"][0]["scale"]) for body in timed} == {(7, 1)}


@pytest.mark.parametrize(
    ("workload", "shortfall", "problem"),
    [("single", 1, "wrote 3 of 4 tokens"), ("tenants", 0, "needs 8 adapters, but 2")],
)
def test_work_that_was_not_done_is_never_reported(capsys, workload, shortfall, problem):
    with llama_server([], shortfall) as url:
        assert bench(url, "--workload", workload) == 1
    assert problem in capsys.readouterr().err


SHORT = ("--output-tokens", 2, "--runs", 1)


def test_each_server_gets_only_its_own_key(tiny, monkeypatch):
    monkeypatch.setenv("PLAYHEAD_API_KEY", "ours=")
    seen = set()
    with serving(tiny, "ours=") as server, llama_server([], keys=seen) as peer:
        both = (f"my-own={server.url}", f"peer={peer}", *SHORT)
        assert bench(server.url, *SHORT) == bench(server.url, "--api-key", "ours=", *SHORT) == 0
        assert bench(f"peer={peer}", *SHORT) == bench(peer, *SHORT) == 0
        assert bench(*both) == bench(*both, "--api-key", "ours=") == 1
        assert bench(*both, "--api-key", "my-own=ours=") == 0
        assert bench(f"peer={peer}", *SHORT, "--api-key", "my-own=ours=") == 1
        assert seen == {None}
        monkeypatch.setenv("PLAYHEAD_API_KEY_MY_OWN", "ours=")
        assert bench(*both, "--api-key", "peer=theirs") == 0
        assert seen == {None, "Bearer theirs"}


def test_a_peer_gets_no_key_by_asking_or_by_a_redirect(monkeypatch, capsys):
    monkeypatch.setenv("PLAYHEAD_API_KEY", "ours")
    seen = set()
    with llama_server([], keys=seen, refusal=(401, "")) as peer:
        assert bench(f"peer={peer}", *SHORT) == 1
        assert "--api-key peer=KEY" in capsys.readouterr().err
        with llama_server([], refusal=(307, f"http://{peer}/v1/models")) as redirecting:
            assert bench(redirecting, "--api-key", "ours", *SHORT) == 1
    assert seen == {None}
