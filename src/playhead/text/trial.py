"""Tries each new grammar in a child process.

llguidance overflows its stack on a long enough chain of rules or references, and has no limit on
its time. In the server, either would cost every other request.
"""

import json
import subprocess
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

MAX_SECONDS = 10

_CHILD = Path(__file__).with_name("trial_child.py")


class Trials:
    """Keeps its children for the next grammars. They end with it, or with the process."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[str]] = []
        weakref.finalize(self, lambda idle: [*map(_end, idle)], self._idle)

    def run(self, source: str, special: Mapping[int, str], ids: int) -> tuple[str, str]:
        """Returns the source with any GBNF or regex made Lark, and its error, if it has one."""
        child = self._take()
        assert child.stdin
        assert child.stdout
        with suppress(OSError):
            print(json.dumps([source, special, ids, MAX_SECONDS]), file=child.stdin, flush=True)
        if not (answer := child.stdout.readline()):
            _end(child)
            return "", f"it is nested too deeply, or takes more than {MAX_SECONDS} s or 2 GiB"
        self._idle.append(child)
        source, problem = json.loads(answer)
        return source, problem

    def _take(self) -> "subprocess.Popen[str]":
        with suppress(IndexError):
            while (child := self._idle.pop()).poll() is not None:
                _end(child)
            return child
        return subprocess.Popen(
            [sys.executable, "-P", _CHILD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Ctrl-C is for the server.
        )


def _end(child: "subprocess.Popen[str]") -> None:
    child.kill()
    with suppress(OSError, ValueError):
        child.communicate()
