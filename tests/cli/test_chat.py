"""`playhead chat`, against a real server, from a pipe and in a pseudo-terminal."""

import io
import os
import pty
import select
import subprocess
import sys

import pytest

from playhead import SamplingParams
from playhead.cli.main import main
from playhead.progress import printable
from tests.support.engines import assert_nothing_held, gated
from tests.support.servers import playhead, serving

# The child must own its terminal, for Ctrl-C to become a signal. A background job ignores that.
TAKE_TERMINAL = (
    "import os, signal, sys; os.login_tty(0); signal.signal(signal.SIGINT, signal.SIG_DFL); "
    "os.execv(sys.argv[1], sys.argv[1:])"
)


class Terminal:
    def __init__(self, *arguments):
        self._screen, child = pty.openpty()
        command = [sys.executable, "-c", TAKE_TERMINAL, *playhead(*arguments)]
        self.process = subprocess.Popen(command, stdin=child, env=os.environ | {"TERM": "xterm"})
        os.close(child)
        self._unread = b""

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def wait_for(self, text):
        while text.encode() not in self._unread:
            assert select.select([self._screen], [], [], 60)[0], self._unread
            self._unread += os.read(self._screen, 1 << 16)
        self._unread = self._unread.partition(text.encode())[2]

    def wait_for_prompt(self):
        self.wait_for("\x1b[?2004h")  # It asks the terminal to mark pastes.

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)


@pytest.fixture
def asked(server, monkeypatch):
    """The texts of each chat that the server gets."""
    chats, submit = [], server.engine.submit

    def record(prompts, *arguments, **options):
        chats.append([message["content"] for message in prompts[0].messages])
        return submit(prompts, *arguments, **options)

    monkeypatch.setattr(server.engine, "submit", record)
    return chats


@pytest.fixture
def chat(monkeypatch, capsys):
    def run(*arguments, input=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(input))
        return main(["chat", *map(str, arguments)]), *capsys.readouterr()

    return run


def test_a_paste_is_one_message_and_ctrl_c_stops_only_the_reply(server, asked, request):
    terminal = Terminal("chat", "--url", server.url, "--max-tokens", 5, "--temperature", 0)
    request.addfinalizer(terminal.close)
    for keys, message in (
        ("\x1b[200~  a\r\r\tb\r\x1b[201~\r", "  a\n\n\tb"),
        ("unmarked\r\n\tpaste\r\n", "unmarked\n\tpaste"),
        ("typed\x1b\rlines\r", "typed\nlines"),
    ):
        terminal.wait_for_prompt()
        terminal.type(keys)
        terminal.wait_for(" a second")
        assert asked[-1][-1] == message
    assert len(asked) == 3

    terminal.wait_for_prompt()
    terminal.type("never sent\x03")
    terminal.wait_for("/exit leaves")
    terminal.wait_for_prompt()
    with gated(server.engine) as gate:
        terminal.type("go on\r")
        assert gate.waiting.wait(60)
        terminal.type("\x03")
        terminal.wait_for("stopped)")
    assert_nothing_held(server.engine)

    terminal.wait_for_prompt()
    terminal.type("again\r")
    terminal.wait_for_prompt()
    assert asked[-1][-3:] == ["go on", "", "again"]
    terminal.type("\x04")
    assert terminal.process.wait(60) == 0


def test_a_server_gives_the_replies_of_the_model_itself(server, engine, chat):
    messages = [{"role": "user", "content": "one"}]
    text = engine.chat(messages, SamplingParams(max_tokens=4, seed=8)).text
    code, out, _ = chat("--url", f"{server.url}/v1", "--max-tokens", 4, "--seed", 8, input="one\n")
    assert (code, out) == (0, printable(text.replace("\r", ""), keep_lines=True) + "\n")


def test_a_full_context_drops_the_oldest_turns_and_says_so(server, tiny, asked, chat):
    lines = "".join(f"{number} {'x' * 400}\n" for number in range(4))
    for where in (["--url", server.url], [tiny, "--max-total-tokens", 1024]):
        code, _, notes = chat(*where, "--system", "rules", "--max-tokens", 2, input=lines)
        assert (code, notes.count("dropped the 2 oldest messages")) == (0, 2)
    assert [text[0] for text in (asked[-1][0], *asked[-1][1::2])] == ["r", "1", "2", "3"]


def test_a_mistake_about_the_server_is_one_line(tiny, chat, monkeypatch):
    with serving(tiny, api_key="secret") as server:
        for arguments, words in (
            ([], "--api-key KEY"),
            (["other", "--api-key", "secret"], "lists those that are: tiny"),
            (["--threads", 2], "--threads has no effect with --url"),
        ):
            code, _, error = chat(*arguments, "--url", server.url)
            assert (code, error.count("\n"), words in error) == (1, 1, True)
        monkeypatch.setenv("PLAYHEAD_API_KEY", "secret")
        assert chat("--url", server.url)[0] == 0
