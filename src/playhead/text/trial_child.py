"""The child process in which each new grammar is tried. It is run as a script."""

import json
import resource
import signal
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

LIMITS = LLParserLimits(verbose_errors=False)

_MAX_BYTES = 2 << 30
_STACK_BYTES = 1 << 20  # Half of the least that the threads have which then use the grammar.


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
    for part in (each for each in whole["grammars"] if "regex" in each):
        # As in a JSON schema, \d and \w are ASCII.
        part["lark_grammar"] = f"start: /{regex_to_lark(part.pop('regex'), 'dw')}/"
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
