import signal
import socket
import subprocess

import pytest

from playhead import SamplingParams
from playhead.progress import printable
from tests.support.servers import launched, playhead


def run(*arguments, input=""):
    return subprocess.run(playhead(*arguments), input=input, capture_output=True, text=True)


def test_serve_stays_on_loopback_and_says_what_it_runs_on(tiny):
    with launched(tiny) as server:
        assert [model.id for model in server.client.models.list()] == [str(tiny)]
    assert server.url.startswith("http://127.0.0.1:")
    for words in ("Loading weights", "kernels", "thread", "of weights"):
        assert words in server.log


@pytest.mark.parametrize(
    "flags",
    [
        "--context-length 300 --max-running-requests 13 --chunked-prefill-size 203",
        "--max-model-len 300 --max-num-seqs 13 --max-num-batched-tokens 203",
    ],
)
def test_both_spellings_set_the_limits(tiny, flags):
    others = "--served-model-name a/b:c --threads 1 --max-total-tokens 640 --disable-radix-cache"
    with launched(tiny, *flags.split(), *others.split()) as server:
        assert [model.id for model in server.client.models.list()] == ["a/b:c"]
        for _ in range(2):
            usage = server.client.completions.create(model="a/b:c", prompt=[5] * 40).usage
        assert usage.prompt_tokens_details.cached_tokens == 0
    assert "300 tokens of context, 13 requests and 203 tokens a step" in server.log
    assert "1 thread\n" in server.log
    assert "(640 tokens)" in server.log


def test_chat_keeps_the_conversation_until_it_is_cleared(folder, engine):
    params, messages, expected = SamplingParams(max_tokens=2, seed=8), [], []
    for line in ("one", "two"):
        messages.append({"role": "user", "content": line})
        expected.append(engine.chat(messages, params).text)
        messages.append({"role": "assistant", "content": expected[-1]})
    done = run("chat", folder, "--max-tokens", 2, "--seed", 8, input="one\ntwo\n/clear\none\n")
    shown = [printable(text.replace("\r", ""), keep_lines=True) + "\n" for text in expected]
    assert done.stdout == "".join([*shown, shown[0]])


def test_a_mistake_is_one_line_and_an_exit_code(tiny, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in [
            ((tmp_path / "absent", "--port", 0), "no such folder"),
            ((tiny, "--threads", 0), "--threads"),
            ((tiny, "--port", taken.getsockname()[1]), "cannot listen"),
            ((tiny, "--port", 70000), "--port"),
            ((tiny, "--api-key", "", "--port", 0), "empty"),
            ((), "name one model"),
        ]:
            done = run("serve", *arguments)
            assert done.returncode == 1
            assert message in done.stderr
            assert done.stderr.count("\n") == 1


def test_a_second_interrupt_ends_streams_with_an_error_event(tiny):
    body = {"prompt": "a", "n": 128, "max_tokens": 1000, "ignore_eos": True, "stream": True}
    with (
        launched(tiny, "--max-running-requests", 1) as server,
        server.http.stream("POST", "/v1/completions", json=body) as response,
    ):
        lines = filter(None, response.iter_lines())
        next(lines)
        server.process.send_signal(signal.SIGINT)
        assert "finishing" in server.process.stderr.readline()
        server.process.send_signal(signal.SIGINT)
        *_, error, done = lines
        assert ("the engine is closed" in error, done) == (True, "data: [DONE]")
        assert server.process.stderr.read() == ""
