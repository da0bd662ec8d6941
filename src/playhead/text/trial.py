"""Tries each new grammar in a child process, which is this file run as a script.

llguidance overflows its stack on a long enough chain of rules or references, and has no limit on
its time. In the server, either would cost every other request.
"""

import json
import resource
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark

MAX_SECONDS = 10
LIMITS = LLParserLimits(verbose_errors=False)

_MAX_BYTES = 2 << 30
_STACK_BYTES = 1 << 20  # Half of the least that the threads have which then use the grammar.


class Trials:
    """Keeps its children for the next grammars. They end with it, or with the process."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[str]] = []
        weakref.finalize(self, lambda idle: [*map(_end, idle)], self._idle)

    def run(self, source: str, special: Mapping[int, str], ids: int) -> tuple[str, str]:
        """The source with any GBNF made Lark, and why it cannot be compiled, or nothing."""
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
            [sys.executable, "-P", __file__],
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


class _Bytes:
    """A vocabulary with the real special tokens, and after the real ids one for each byte."""

    bos_token_id = None

    def __init__(self, special: Mapping[str, str], ids: int) -> None:
        self._ids = ids
        self.special_token_ids = [*map(int, special)]
        self.eos_token_id = self.special_token_ids[0]
        self.tokens = [special.get(str(id), "").encode() for id in range(ids)]
        self.tokens += [bytes([byte]) for byte in range(256)]

    def __call__(self, text: bytes) -> list[int]:
        return [self._ids + byte for byte in text]


def _answer() -> None:
    known: Any = None
    for line in sys.stdin:
        source, *vocabulary, seconds = json.loads(line)
        if vocabulary != known:
            index, known = LLTokenizer(TokenizerWrapper(_Bytes(*vocabulary)), slices=[]), vocabulary
        signal.alarm(seconds)
        answer = _try(source, index)
        signal.alarm(0)
        print(json.dumps(answer), flush=True)


def _try(source: str, index: LLTokenizer) -> tuple[str, str]:
    whole = json.loads(source)
    try:
        for part in (each for each in whole["grammars"] if "gbnf" in each):
            part["lark_grammar"] = gbnf_to_lark(part.pop("gbnf"))
    except Exception as error:  # The reader of GBNF raises nothing more specific.
        return "", f"not valid GBNF: {error}"
    matcher = LLMatcher(index, source := json.dumps(whole), log_level=0, limits=LIMITS)
    problem = matcher.get_error()
    matcher.compute_bitmask()
    return source, problem


if __name__ == "__main__":
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MAX_BYTES)):
        with suppress(OSError, ValueError):
            resource.setrlimit(limit, (most, most))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer).start()
