import json

import pytest

from playhead.cli.main import main
from tests.support.encoders import save_encoder


def test_every_launch_of_a_replay_is_timed_and_costed(tiny, engine, tmp_path, capsys):
    trace = tmp_path / "trace.json"
    step = ["--requests", "3", "--tokens", "5", "--cached", "20", "--repeats", "2"]
    assert main(["profile", str(tiny), *step, "--trace", str(trace)]) == 0
    out = capsys.readouterr().out
    assert all(text in out for text in ("GB/s read", "GatedLinear gate, up", "Attention", "Sample"))

    events = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    ops = engine.core.model.plan.layout.graph.ops
    assert [event["args"]["op"] for event in events] == 2 * [*map(str, ops)]
    assert [event["ts"] for event in events] == sorted(event["ts"] for event in events)
    first = {event["name"]: event["args"] for event in reversed(events)}
    assert first["GatedLinear gate, up"]["flops"] == 2 * 15 * 2 * 72 * 150
    assert first["Linear lm_head"]["flops"] == 2 * 3 * 72 * 331
    assert first["Attention"]["flops"] == 3 * 4 * 120 * (21 + 22 + 23 + 24 + 25)
    assert first["Attention"]["bytes"] == 3 * 25 * 2 * 40 * 2


@pytest.mark.parametrize(
    ("step", "flag"),
    [
        ("--tokens 9999", "--chunked-prefill-size"),
        ("--cached 1024", "--context-length"),
        ("--speculative-algorithm NGRAM", "the flags for speculation"),
    ],
)
def test_a_step_that_cannot_be_timed_is_refused(tiny, capsys, step, flag):
    assert main(["profile", str(tiny), *step.split()]) == 1
    assert flag in capsys.readouterr().err


def test_an_encoder_is_timed_on_whole_texts(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("playhead.backends.cpu.ceilings._rate", lambda work: 1e9)
    monkeypatch.setattr("playhead.backends.cpu.ceilings._READ_BYTES", 1 << 20)
    assert main(["profile", str(save_encoder(tmp_path)), "--repeats", "1"]) == 0
    out = capsys.readouterr().out
    assert all(text in out for text in ("GeluLinear", "PoolRows", "64 tokens, 9 requests"))
