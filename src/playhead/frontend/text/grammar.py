"""Grammars, compiled by llguidance, which is imported only when one is asked for."""

from __future__ import annotations

import json
import re
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from playhead.errors import RequestError
from playhead.frontend.text.grammar_sandbox import GrammarSandbox
from playhead.frontend.text.matching import Matcher, first_line
from playhead.frontend.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_GRAMMAR_LENGTH = 256 << 10

_KEPT_GRAMMARS = 32
_FORBIDS_ROLLBACK = re.compile(r"\b(stop|max_tokens)\b[\s\\nrt]*=")
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)

# A schema, a regex, or a grammar in GBNF or Lark. It may have a "name" by which the first part
# refers to it, and for errors, a "field" of its own and the name of the tool that it is "about".
Part = Mapping[str, Any]


@dataclass(frozen=True)
class Grammar:
    field: str  # Of the request, for errors.
    parts: Sequence[Part]


def schema_part(schema: Mapping[str, Any], strict: bool | None, is_object: bool = False) -> Part:
    """What cannot be enforced is passed over if `strict` is false, and is else an error."""
    return {"schema": dict(schema), "strict": strict, "is_object": is_object}


def read_grammar(field: str, value: Any) -> Grammar:
    """From the field of `SamplingParams` that has this name."""
    try:
        _check_length(field, value if isinstance(value, str) else json.dumps(value))
        return Grammar(field, [_part(field, value)])
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise RequestError(field, f"is not valid: {error!s:.300}") from error


def _part(field: str, value: Any) -> Part:
    match field, value:
        case "json_schema", str():
            return _part(field, dict(json.loads(value).items()))
        case "json_schema", Mapping():
            return schema_part(value, strict=None)
        case "regex", str():
            value.encode()  # Half of a surrogate pair is an error.
            return {"regex": value}
        case "grammar", str():
            return {"gbnf" if _GBNF_RULE.search(value) else "lark_grammar": value}
        case "choice", [_, *_] if all(isinstance(option, str) for option in value):
            return {"lark_grammar": "start: TEXT\nTEXT: " + " | ".join(map(json.dumps, value))}
    kinds = {"json_schema": "a JSON object", "choice": "a list of one or more strings"}
    raise RequestError(field, f"must be {kinds.get(field, 'a string')}")


def _check_length(field: str, source: str) -> None:
    if len(source) > MAX_GRAMMAR_LENGTH:
        raise RequestError(field, f"is longer than {MAX_GRAMMAR_LENGTH:,} characters")


class UncompiledError(Exception):
    """The caller should come back on a thread that can wait."""


class Compiler:
    """For one tokenizer and its end tokens. Any thread may call it, and it lets go of the GIL."""

    def __init__(self, tokenizer: Tokenizer, end_ids: frozenset[int], ids: int) -> None:
        """A mask has room for `ids`."""
        self._tokenizer = tokenizer
        self._end_ids = frozenset(id for id in end_ids if 0 <= id < ids)
        self._ids = ids
        self._lock = threading.Lock()
        self._trials = GrammarSandbox()
        self._index: LLTokenizer | None = None
        self._recent: OrderedDict[tuple[str | None, str], Matcher] = OrderedDict()

    def prepare(self) -> LLTokenizer | None:
        """Indexes the vocabulary. That holds the GIL, so a server does it before it listens."""
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if not self._index and self._end_ids:
                words = _Vocabulary(self._tokenizer, self._end_ids, self._ids)
                self._index = LLTokenizer(TokenizerWrapper(words), eos_token=sorted(self._end_ids))
        return self._index

    def compile(
        self, grammar: Grammar, only_known: bool = False, salt: str | None = None
    ) -> Matcher:
        """The result is shared among requests with the same salt: follow a copy of it."""
        source = json.dumps(grammar.parts)
        _check_length(grammar.field, source)
        key = salt, source
        with self._lock:
            if matcher := self._recent.get(key):
                self._recent.move_to_end(key)
                return matcher
        if only_known:
            raise UncompiledError
        matcher = self._compile(grammar, source)
        with self._lock:
            self._recent[key] = matcher
            if len(self._recent) > _KEPT_GRAMMARS:
                self._recent.popitem(last=False)
        return matcher

    def _compile(self, grammar: Grammar, source: str) -> Matcher:
        field = grammar.field
        try:
            from llguidance import LLMatcher

            from playhead.frontend.text.grammar_worker import LIMITS
        except ImportError:
            raise RequestError(field, "needs llguidance; run pip install llguidance") from None
        if not (index := self.prepare()):
            raise RequestError(field, "needs a model that has an end token")
        ids = self._end_ids | self._tokenizer.special_ids
        special = {id: self._tokenizer.token_name(id) for id in sorted(ids) if id < self._ids}
        source, problem, part = self._trials.run(source, special, self._ids)
        if problem:
            at_fault = {} if part is None else grammar.parts[part]
            about = f"the parameters of {at_fault['about']} " if "about" in at_fault else ""
            problem = f"{about}cannot be compiled: {first_line(problem)}"
            raise RequestError(at_fault.get("field", field), problem)
        inner = LLMatcher(index, source, log_level=0, limits=LIMITS)
        inner.compute_bitmask()  # The first is the slowest, and shows if nothing is allowed.
        if inner.is_error():
            raise RequestError(field, f"cannot be compiled: {first_line(inner.get_error())}")
        return Matcher(inner, self._end_ids, not _FORBIDS_ROLLBACK.search(source))


class _Vocabulary:
    """The tokenizer as llguidance takes it, with the very bytes that a reply's text is made of."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, end_ids: frozenset[int], ids: int) -> None:
        self._tokenizer = tokenizer
        self._special = tokenizer.special_ids | end_ids
        self.eos_token_id = min(end_ids)
        self.special_token_ids = sorted(id for id in self._special if id < ids)
        self.tokens = tokenizer.all_token_bytes(ids)
        self._of_byte = {
            piece[0]: id
            for id, piece in enumerate(self.tokens)
            if len(piece) == 1 and id not in self._special
        }

    def __call__(self, text: bytes) -> list[int]:
        """The ids of text that a grammar forces. They must spell exactly that."""
        for before in ("", "\n"):  # Some tokenizers put a space before the start of a text.
            ids = self._tokenizer.encode(before + text.decode(errors="replace"), False)
            start = len(text)
            for place in reversed(range(len(ids))):
                if ids[place] in self._special or ids[place] >= len(self.tokens):
                    break
                if not text.endswith(piece := self.tokens[ids[place]], 0, start):
                    break
                if not (start := start - len(piece)):
                    return ids[place:]
        return [self._of_byte[byte] for byte in text if byte in self._of_byte]
