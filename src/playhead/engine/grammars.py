"""Compiles a front end's grammars into the core's matchers, which know only ids and masks.

llguidance and cachetools are imported only when a grammar is asked for, so that an engine runs on
a GPU image that has just PyTorch, Triton and Transformers.
"""

from __future__ import annotations

import json
import re
import threading
from collections import OrderedDict
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from playhead.core.matchers import Matcher, first_line
from playhead.engine.vocabularies import Vocabulary
from playhead.errors import RequestError
from playhead.frontend.served_model import ServedModel
from playhead.frontend.text.grammar import Grammar, check_length
from playhead.frontend.text.grammar_sandbox import GrammarSandbox
from playhead.frontend.workers import Lane, in_lane

if TYPE_CHECKING:
    from cachetools import LRUCache

# Of CPU time. A grammar that needs more starts again among the slow ones, so the rest never wait.
QUICK_SECONDS = 0.5

_CACHED_GRAMMARS = 32
_MOST_INDEXES = 4  # For adapters that cannot use the base model's.
_FORBIDS_ROLLBACK = re.compile(r"\b(stop|max_tokens)\b[\s\\nrt]*=")


class _Index:
    """llguidance's index of a vocabulary, with the latest grammars that were compiled for it.

    It takes tens of megabytes, and the GIL is held while it is built.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        from cachetools import LRUCache
        from llguidance import LLTokenizer, TokenizerWrapper

        self.vocabulary = vocabulary
        self.inner = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=sorted(vocabulary.end_ids))
        # By cache salt, end tokens and source.
        self.compiled: LRUCache[object, Matcher] = LRUCache(_CACHED_GRAMMARS)


class _Shared:
    """What all of an engine's compilers share: the child processes, and the latest indexes."""

    def __init__(self, most_indexes: int) -> None:
        self.sandbox = GrammarSandbox()
        self.lock = threading.Lock()  # For the caches.
        self.building = threading.Lock()
        self.indexes: OrderedDict[bytes, _Index] = OrderedDict()  # Of adapters, the latest last.
        self.most_indexes = most_indexes


class GrammarCompiler:
    """Compiles for one tokenizer and its end tokens. Any thread may call it; it frees the GIL."""

    def __init__(self, model: ServedModel, shared: _Shared, base: GrammarCompiler | None) -> None:
        """An adapter's compiler uses the index of the `base` model's wherever it can."""
        self._tokenizer = model.tokenizer
        self._mask_bits = model.largest_vocab
        self._end_ids = frozenset(id for id in model.end_ids if 0 <= id < self._mask_bits)
        self._key = model.tokenizer.files.digest + repr(sorted(self._end_ids)).encode()
        self._shared = shared
        self._base = base
        self._kept: _Index | None = None  # The base model's index is never dropped.

    def prepare(self) -> None:
        """Builds the index now. That holds the GIL, so a server does it at start."""
        if self._end_ids:
            self._own_index()

    def compile(self, grammar: Grammar, salt: str | None = None) -> Matcher:
        """Returns a matcher that requests with the same salt share. Advance only copies of it."""
        if schemas := [part["schema"] for part in grammar.parts if "schema" in part]:
            check_length(grammar.field, *schemas)
        source = json.dumps(grammar.parts)
        if not self._end_ids:
            raise RequestError(grammar.field, "needs a model that has an end token")
        try:
            index = self._index_for(source)
        except ImportError:
            problem = "needs llguidance; run pip install llguidance"
            raise RequestError(grammar.field, problem) from None
        key = salt, self._end_ids, source
        for lane, seconds in ((Lane.GRAMMARS, QUICK_SECONDS), (Lane.SLOW_GRAMMARS, None)):
            if matcher := self._cached(index, key):
                return matcher
            with in_lane(lane):
                # Another request may have compiled it while this one waited.
                matcher = self._cached(index, key) or self._compile(grammar, index, seconds)
                if matcher:
                    with self._shared.lock:
                        index.compiled[key] = matcher
                    break
        assert matcher
        return matcher

    def _cached(self, index: _Index, key: object) -> Matcher | None:
        with self._shared.lock:
            return index.compiled.get(key)

    def _compile(self, grammar: Grammar, index: _Index, seconds: float | None) -> Matcher | None:
        """Returns None if it takes more than `seconds`. Without those, the full limit applies."""
        from llguidance import LLMatcher

        from playhead.frontend.text.grammar_worker import LIMITS

        field, tokenizer, size = grammar.field, self._tokenizer, self._mask_bits
        special_ids = sorted(self._end_ids | tokenizer.special_ids)
        special = {id: tokenizer.token_name(id) for id in special_ids if id < size}
        verdict = self._shared.sandbox.run(json.dumps(grammar.parts), special, size, seconds)
        if verdict.is_late and seconds:
            return None
        if verdict.problem:
            at_fault = {} if verdict.part is None else grammar.parts[verdict.part]
            about = f"the parameters of {at_fault['about']} " if "about" in at_fault else ""
            problem = f"{about}cannot be compiled: {first_line(verdict.problem)}"
            raise RequestError(at_fault.get("field", field), problem)
        inner = LLMatcher(index.inner, verdict.source, log_level=0, limits=LIMITS)
        rolls_back = not _FORBIDS_ROLLBACK.search(verdict.source)
        matcher = Matcher(inner, index.vocabulary.endings(self._end_ids), rolls_back)
        if inner.is_error():  # Its first mask shows if nothing is allowed.
            raise RequestError(field, f"cannot be compiled: {first_line(inner.get_error())}")
        return matcher

    def _index_for(self, source: str) -> _Index:
        """Returns the base model's index, unless the grammar needs what that has otherwise."""
        if self._base and self._base._end_ids:
            names = self._unlike_base
            if names is not None and not any(json.dumps(name)[1:-1] in source for name in names):
                return self._base._own_index()
        return self._own_index()

    @cached_property
    def _unlike_base(self) -> set[str] | None:
        assert self._base
        return self._base._own_index().vocabulary.differences(self._tokenizer, self._end_ids)

    def _own_index(self) -> _Index:
        if index := self._built_index():
            return index
        vocabulary = Vocabulary(self._tokenizer, self._end_ids, self._mask_bits)
        shared = self._shared
        with in_lane(Lane.GRAMMARS), shared.building:
            if index := self._built_index():
                return index
            index = _Index(vocabulary)
            if not self._base:
                self._kept = index
                return index
            with shared.lock:
                shared.indexes[self._key] = index
                if len(shared.indexes) > shared.most_indexes:
                    shared.indexes.popitem(last=False)
        return index

    def _built_index(self) -> _Index | None:
        shared = self._shared
        with shared.lock:
            if self._key not in shared.indexes:
                return self._kept
            shared.indexes.move_to_end(self._key)
            return shared.indexes[self._key]


class CompilerCache:
    """One compiler for each tokenizer and set of end tokens in use. Most adapters share one."""

    def __init__(self, base: ServedModel, resident_adapters: int) -> None:
        self._shared = _Shared(min(resident_adapters, _MOST_INDEXES))
        self.base = GrammarCompiler(base, self._shared, None)
        self._compilers: WeakValueDictionary[object, GrammarCompiler] = WeakValueDictionary()
        self._compilers[base.tokenizer, base.end_ids] = self.base

    def get(self, model: ServedModel) -> GrammarCompiler:
        fresh = GrammarCompiler(model, self._shared, self.base)
        return self._compilers.setdefault((model.tokenizer, model.end_ids), fresh)
