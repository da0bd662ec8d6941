"""The child process in which each new grammar is turned into Lark, and tried."""

import json
import resource
import signal
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark

from playhead.frontend.text.argument_grammar import arguments_to_lark
from playhead.frontend.text.gbnf import gbnf_to_lark
from playhead.frontend.text.grammar_sandbox import Verdict
from playhead.frontend.text.reply_formats import TOOL_FORMATS
from playhead.frontend.text.schema.compiler import schema_to_lark

# A grammar that reads free text by the character takes about one item for each token there is.
LIMITS = LLParserLimits(verbose_errors=False, step_max_items=250_000)

_MAX_BYTES = 2 << 30
_STACK_BYTES = 1 << 20  # Half of the least that the threads have which then use the grammar.
_MAX_CALL_DEPTH = 5000  # A schema takes several calls for each reference that it follows.


def main() -> None:
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MAX_BYTES)):
        with suppress(OSError, ValueError):
            resource.setrlimit(limit, (most, most))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    sys.setrecursionlimit(_MAX_CALL_DEPTH)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer, args=[Connection(sys.stdin.fileno())]).start()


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


def _answer(pipe: "Connection[Any, Any]") -> None:
    """Answers the parent's calls until the pipe is closed, or the timer ends the process."""
    known: Any = None
    while True:
        source, *vocabulary, seconds = json.loads(pipe.recv_bytes())
        if vocabulary != known:
            index = LLTokenizer(TokenizerWrapper(_Bytes(*vocabulary)), slices=[])
            known = vocabulary
        signal.setitimer(signal.ITIMER_PROF, seconds)
        verdict = _try(json.loads(source), index)
        signal.setitimer(signal.ITIMER_PROF, 0)
        pipe.send_bytes(json.dumps(verdict).encode())


def _try(parts: list[dict[str, Any]], index: LLTokenizer) -> Verdict:
    grammars = []
    for i, part in enumerate(parts):
        try:
            grammars.append({"name": part.get("name"), "lark_grammar": _in_lark(part)})
        except ValueError as error:
            return Verdict("", str(error), i)
        except RecursionError:
            return Verdict("", "it is nested too deeply", i)
    source = json.dumps({"grammars": grammars})
    matcher = LLMatcher(index, source, log_level=0, limits=LIMITS)
    problem = matcher.get_error()
    matcher.compute_bitmask()
    return Verdict(source, problem)


def _in_lark(part: dict[str, Any]) -> str:
    if "format" in part and (syntax := TOOL_FORMATS[part["format"]].arguments):
        return arguments_to_lark(part["schema"], part["strict"], syntax, part["special"])
    if "schema" in part:
        return schema_to_lark(part["schema"], part["strict"], part["is_object"])
    if "regex" in part:
        # As in a JSON schema, \d and \w are ASCII.
        return f"start: /{regex_to_lark(part['regex'], 'dw')}/"
    if "gbnf" in part:
        return gbnf_to_lark(part["gbnf"])
    return str(part["lark_grammar"])
