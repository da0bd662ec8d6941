"""Compiles a front end's grammars into the core's matchers, which know only ids and masks.

llguidance and cachetools are imported only when a grammar is asked for, so that an engine runs on
a GPU image that has just PyTorch, Triton and Transformers.
"""

from __future__ import annotations

import json
import re
import threading
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from playhead.core.matchers import Matcher, first_line
from playhead.errors import RequestError
from playhead.frontend.served_model import ServedModel
from playhead.frontend.text.grammar import Grammar, check_length
from playhead.frontend.text.grammar_sandbox import GrammarSandbox
from playhead.frontend.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from cachetools import LRUCache
    from llguidance import LLTokenizer

_CACHED_GRAMMARS = 32
_FORBIDS_ROLLBACK = re.compile(r"\b(stop|max_tokens)\b[\s\\nrt]*=")


class GrammarCompiler:
    """Compiles for one tokenizer and its end tokens. Any thread may call it; it frees the GIL."""

    def __init__(self, tokenizer: Tokenizer, end_ids: frozenset[int], mask_bits: int) -> None:
        self._tokenizer = tokenizer
        self._end_ids = frozenset(id for id in end_ids if 0 <= id < mask_bits)
        self._mask_bits = mask_bits
        self._lock = threading.Lock()
        self._sandbox = GrammarSandbox()
        self._index: LLTokenizer | None = None

    @cached_property
    def _compiled(self) -> LRUCache[tuple[str | None, str], Matcher]:
        """The latest grammars, by cache salt and source."""
        from cachetools import LRUCache

        return LRUCache(_CACHED_GRAMMARS)

    def index_vocabulary(self) -> LLTokenizer | None:
        """Builds llguidance's index, once. That holds the GIL, so a server does it at start."""
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if not self._index and self._end_ids:
                words = _Vocabulary(self._tokenizer, self._end_ids, self._mask_bits)
                self._index = LLTokenizer(TokenizerWrapper(words), eos_token=sorted(self._end_ids))
        return self._index

    def cached(self, grammar: Grammar, salt: str | None = None) -> Matcher | None:
        """Returns what `compile` would, if that needs no compiling."""
        key = salt, _source(grammar)
        with self._lock:
            return self._compiled.get(key)

    def compile(self, grammar: Grammar, salt: str | None = None) -> Matcher:
        """Returns a matcher that requests with the same salt share. Advance only copies of it."""
        if matcher := self.cached(grammar, salt):
            return matcher
        source = _source(grammar)
        matcher = self._compile(grammar, source)
        with self._lock:
            self._compiled[salt, source] = matcher
        return matcher

    def _compile(self, grammar: Grammar, source: str) -> Matcher:
        field = grammar.field
        try:
            from llguidance import LLMatcher

            from playhead.frontend.text.grammar_worker import LIMITS
        except ImportError:
            raise RequestError(field, "needs llguidance; run pip install llguidance") from None
        index = self.index_vocabulary()
        if not index:
            raise RequestError(field, "needs a model that has an end token")
        special_ids = sorted(self._end_ids | self._tokenizer.special_ids)
        special = {id: self._tokenizer.token_name(id) for id in special_ids if id < self._mask_bits}
        source, problem, part = self._sandbox.run(source, special, self._mask_bits)
        if problem:
            at_fault = {} if part is None else grammar.parts[part]
            about = f"the parameters of {at_fault['about']} " if "about" in at_fault else ""
            problem = f"{about}cannot be compiled: {first_line(problem)}"
            raise RequestError(at_fault.get("field", field), problem)
        inner = LLMatcher(index, source, log_level=0, limits=LIMITS)
        inner.compute_bitmask()  # The first is the slowest, and shows if nothing is allowed.
        if inner.is_error():
            raise RequestError(field, f"cannot be compiled: {first_line(inner.get_error())}")
        return Matcher(inner, self._end_ids, rolls_back=not _FORBIDS_ROLLBACK.search(source))


class CompilerCache:
    """One compiler for each tokenizer and set of end tokens in use. Most adapters share one."""

    def __init__(self) -> None:
        self._compilers: WeakValueDictionary[object, GrammarCompiler] = WeakValueDictionary()

    def get(self, model: ServedModel) -> GrammarCompiler:
        fresh = GrammarCompiler(model.tokenizer, model.end_ids, model.largest_vocab)
        return self._compilers.setdefault((model.tokenizer, model.end_ids), fresh)


def _source(grammar: Grammar) -> str:
    source = json.dumps(grammar.parts)
    check_length(grammar.field, source)
    return source


class _Vocabulary:
    """The tokenizer as llguidance takes it, with the very bytes that a reply's text is made of."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, end_ids: frozenset[int], size: int) -> None:
        self._tokenizer = tokenizer
        self._special = tokenizer.special_ids | end_ids
        self.eos_token_id = min(end_ids)
        self.special_token_ids = sorted(id for id in self._special if id < size)
        self.tokens = tokenizer.all_token_bytes(size)
        self._id_of_byte = {
            piece[0]: id
            for id, piece in enumerate(self.tokens)
            if len(piece) == 1 and id not in self._special
        }

    def __call__(self, text: bytes) -> list[int]:
        """Returns ids that spell exactly `text`, which a grammar forces."""
        for before in ("", "\n"):  # Some tokenizers put a space before the start of a text.
            ids = self._tokenizer.encode(before + text.decode(errors="replace"), False)
            unspelt = len(text)
            for place in reversed(range(len(ids))):
                if ids[place] in self._special or ids[place] >= len(self.tokens):
                    break
                piece = self.tokens[ids[place]]
                if not text.endswith(piece, 0, unspelt):
                    break
                unspelt -= len(piece)
                if not unspelt:
                    return ids[place:]
        return [self._id_of_byte[byte] for byte in text if byte in self._id_of_byte]
