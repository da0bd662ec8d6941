"""Translates and tries each new grammar in a child process.

llguidance overflows its stack on a long enough chain of rules or references, and has no limit on
its time. In the server, either would cost every other request.
"""

import json
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Mapping
from multiprocessing import Pipe
from pathlib import Path
from typing import NamedTuple

from playhead.frontend.workers import POLL_SECONDS, yield_point

MAX_SECONDS = 10  # Of CPU time, so a busy or paused machine refuses no grammar.

_MOST_IDLE = 2

# The package's own __init__ is skipped, since it imports far more than the child needs.
_START = """
import sys, types
sys.modules["playhead"] = package = types.ModuleType("playhead")
package.__path__ = sys.argv[1:]
from playhead.frontend.text.grammar_worker import main
main()
"""


class Verdict(NamedTuple):
    """What the child process has made of a grammar."""

    source: str  # With every part in Lark.
    problem: str  # Empty if it compiles.
    part: int | None = None  # The one at fault, where that is known.
    is_late: bool = False  # It has run out of time.


class GrammarSandbox:
    """A pool of child processes that try grammars. They end with it, or with this process."""

    def __init__(self) -> None:
        self._idle: list[_Child] = []
        weakref.finalize(self, _end_all, self._idle)

    def run(
        self, source: str, special: Mapping[int, str], ids: int, seconds: float | None = None
    ) -> Verdict:
        """Translates and tries a grammar, for a vocabulary of `ids` with these special tokens."""
        child, seconds = self._take(), seconds or MAX_SECONDS
        try:
            child.pipe.send_bytes(json.dumps([source, special, ids, seconds]).encode())
            while not child.pipe.poll(POLL_SECONDS):
                yield_point()
            answer = child.pipe.recv_bytes()
        except (OSError, EOFError):
            child.pipe.close()
            problem = f"it is nested too deeply, or takes more than {seconds:g} s or 2 GiB"
            return Verdict("", problem, is_late=child.has_run_out_of_time())
        except BaseException:
            child.end()
            raise
        if len(self._idle) < _MOST_IDLE:
            self._idle.append(child)
        else:
            child.end()
        return Verdict(*json.loads(answer))

    def _take(self) -> "_Child":
        while True:
            try:
                child = self._idle.pop()
            except IndexError:
                return _Child()
            if child.is_usable():
                return child
            child.end()


class _Child:
    """One process that runs `grammar_worker.py`, with its pipe."""

    def __init__(self) -> None:
        self.pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, Path(__file__).parents[2]],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the server.
            )
        self._parent = os.getpid()
        _children.add(self)

    def is_usable(self) -> bool:
        return not self.pipe.closed and self._process.poll() is None

    def has_run_out_of_time(self) -> bool:
        """Waits for a child that has closed its pipe, and says whether its timer ended it."""
        return self._process.wait() == -signal.SIGPROF

    def end(self) -> None:
        self.pipe.close()
        if os.getpid() == self._parent:
            self._process.kill()
            self._process.wait()


def _end_all(children: list[_Child]) -> None:
    for child in children:
        child.end()


_children: weakref.WeakSet[_Child] = weakref.WeakSet()


def _leave_to_parent() -> None:
    """Closes the pipes in a fork, which could take the parent's answers or keep its children."""
    for child in _children:
        child.pipe.close()


os.register_at_fork(after_in_child=_leave_to_parent)
