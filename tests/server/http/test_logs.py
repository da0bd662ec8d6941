"""The log, when nobody reads it."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.servers import launched

FLOOD = """
import logging, sys
from playhead.server.http import logs
logs.MAX_UNWRITTEN_BYTES = 1 << 16
logs.start_logging(logs.LogSettings("info", None, sys.argv[1]))
for number in range(2000):
    logging.getLogger("playhead").info("line %d \\x1b\\n%s", number, "x" * 200)
print("a stray line", file=sys.stderr)
print("not blocked", flush=True)
sys.stdin.read()
"""


def flood(format):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", FLOOD, format], text=True, **pipes)


@pytest.mark.parametrize("format", ["text", "json"])
def test_a_full_pipe_blocks_nothing_and_each_lost_line_is_counted(format):
    with flood(format) as process:
        assert process.stdout.readline() == "not blocked\n"
        lines, dropped = [], []
        while len(lines) - len(dropped) + sum(dropped) < 2001:
            lines.append(process.stderr.readline())
            dropped += map(int, re.findall(r"(\d+) lines were dropped", lines[-1]))
        assert process.communicate() == ("", "")
    assert len(lines) - len(dropped) + sum(dropped) == 2001
    assert dropped
    assert all(line[:-1].isprintable() for line in lines)
    if format == "json":
        first, *_ = map(json.loads, lines)
        assert first["message"] == "line 0 \x1b\n" + "x" * 200


def test_a_full_pipe_does_not_keep_the_process_from_ending():
    with flood("text") as process:
        process.stdin.close()
        assert process.wait(60) == 0


@pytest.mark.slow
def test_a_server_whose_log_is_not_read_answers_and_stops(tiny):
    with launched(tiny, level="info") as server:
        for _ in range(300):  # Twice what a pipe holds.
            assert server.http.get("/" + "é" * 99, timeout=30).status_code == 404
        assert server.post("/v1/completions", prompt="a", max_tokens=1).status_code == 200
        server.process.terminate()
        assert server.process.wait(60) == 0
