"""Token healing: takes a prompt's last tokens back, for the model to write as the whole text would.

A prompt that stops in " Fran" is encoded as " Fr", "an", which no text about " France" ever is. So
those tokens are taken off, and the reply is held to the ways in which the tokenizer would really
spell a text that starts with them. The front end then leaves the repeated characters out.
"""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from playhead.frontend.params import SamplingParams
from playhead.frontend.prompts import Infill, Prompt
from playhead.frontend.served_model import ServedModel
from playhead.frontend.text.continuation import encode_continuation
from playhead.frontend.text.grammar import Grammar
from playhead.frontend.text.template import Chat
from playhead.frontend.text.tokenizer import Tokenizer
from playhead.frontend.truncation import common_start
from playhead.messages import Spellings

_MOST_TOKENS = 8  # Of a prompt's end, that are looked at.
_MOST_BYTES = 64  # From the start of a token that is cut to the prompt's end.
_SAMPLES = 8  # Of the tokens that could start at one place, the commonest are tried.
# What comes next can also move a boundary with no token across the cut: GPT-2 has a token for
# two line breaks, and splits them before a word.
_NEXT_TEXTS = ("a", "1", "(", " a", "\n")


class Healing(NamedTuple):
    """A prompt without its last tokens, and how the reply must begin to make up for them."""

    ids: list[int]
    taken: str = ""
    spellings: Spellings | None = None

    @property
    def most_repeated(self) -> int:
        """The most tokens that a reply can spend on the taken text."""
        return max(map(len, self.spellings)) + 1 if self.spellings else 0

    def before(self, grammar: Grammar | None) -> Grammar | None:
        """Returns a grammar for the taken text and then the reply."""
        if not (grammar and self.taken):
            return grammar
        first, *others = grammar.parts
        start = {"lark_grammar": f"start: {json.dumps(self.taken, ensure_ascii=False)} @healed"}
        return Grammar(grammar.field, [start, {**first, "name": "healed"}, *others])


def heal(prompt: Prompt, ids: list[int], params: SamplingParams, model: ServedModel) -> Healing:
    """Heals an encoded prompt, if `params` asks and its last token could go on."""
    is_closed = isinstance(prompt, Chat) and not prompt.continue_final_message
    if not params.token_healing or params.max_tokens == 0 or is_closed:
        return Healing(ids)
    end = len(ids)
    stops = model.end_ids.union(params.stop_token_ids)
    if isinstance(prompt, Infill):
        end = model.infill_format.prefix_end(ids)
        stops |= model.infill_format.marks
    speller = _speller(model.tokenizer, model.vocab)
    window = speller.window(ids[max(1, end - _MOST_TOKENS) : end], stops)
    kept, spellings = speller.spellings(window, stops)
    taken = speller.text(window[kept:]).decode()
    if not taken:
        return Healing(ids)
    return Healing(ids[: end - len(window) + kept] + ids[end:], taken, spellings)


class _Speller:
    """Finds the ways in which one tokenizer spells the texts that start with some bytes."""

    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens.items()
        self._markup = tokenizer.special_ids | {
            id for id, t in added if t.content.strip("▁ \t\r\n")
        }
        size = min(vocab, tokenizer.pipeline.get_vocab_size())
        pieces = tokenizer.all_token_bytes(size)
        ids = sorted((id for id in range(size) if id not in self._markup), key=pieces.__getitem__)
        self._pieces = [pieces[id] for id in ids]
        self._ids = np.array(ids, np.uint32)

    def text(self, ids: Sequence[int]) -> bytes:
        return b"".join(map(self._tokenizer.token_bytes, ids))

    def window(self, ids: list[int], stops: Container[int]) -> list[int]:
        """Returns the longest end of `ids` that is plain text, and is encoded alone as it is."""
        for start in range(len(ids)):
            window = ids[start:]
            is_plain = not any(id in stops or id in self._markup for id in window)
            if is_plain and self._encode(self.text(window)) == window:
                return window
        return []

    def spellings(self, window: list[int], stops: Container[int]) -> tuple[int, Spellings]:
        """Returns how many of a window's tokens all spellings share, and how they go on."""
        text = self.text(window)
        paths = {tuple(window)}  # Tokens that spell all of the text.
        # Tokens that spell some, and leave the rest to one that reaches beyond it.
        stems: set[tuple[int, ...]] = set()
        for longer in self._longer_texts(text):
            path, length = [], 0
            for id in self._encode(longer):
                length += len(self._tokenizer.token_bytes(id))
                if length > len(text):
                    break
                path.append(id)
            spelt = self.text(path)
            if text.startswith(spelt) and not any(id in stops or id in self._markup for id in path):
                (paths if spelt == text else stems).add(tuple(path))
        stems = {stem for stem in stems if len(self._beyond(text[len(self.text(stem)) :]))}

        kept = min(common_start(window, each) for each in paths | stems)
        while not _starts_character(self.text(window[kept:])):
            kept -= 1
        allowed: defaultdict[tuple[int, ...], list[NDArray[np.uint32]]] = defaultdict(list)
        for each in paths | stems:
            for place in range(kept, len(each)):
                allowed[each[kept:place]].append(np.array([each[place]], np.uint32))
        for stem in stems:
            allowed[stem[kept:]].append(self._beyond(text[len(self.text(stem)) :]))
        return kept, {path: np.concatenate(parts) for path, parts in allowed.items()}

    def _longer_texts(self, text: bytes) -> Iterator[bytes]:
        """Yields ways for a text to go on that between them move each boundary that can move."""
        yield from (text + each.encode() for each in _NEXT_TEXTS)
        for start in range(max(0, len(text) - _MOST_BYTES), len(text)):
            # BPE numbers its tokens in the order of their merges, so the commonest come first.
            for id in np.sort(self._beyond(text[start:]))[:_SAMPLES].tolist():
                yield text[:start] + self._tokenizer.token_bytes(id)

    def _beyond(self, text: bytes) -> NDArray[np.uint32]:
        """Returns the tokens that start with `text`, and are longer."""
        first = bisect_left(self._pieces, text + b"\0")
        return self._ids[first : bisect_left(self._pieces, text + b"\xff\xff")]

    def _encode(self, text: bytes) -> list[int]:
        encode = partial(self._tokenizer.encode, add_special_tokens=False)
        return encode_continuation(self._tokenizer, text.decode(errors="replace"), encode)


_speller = lru_cache(maxsize=4)(_Speller)  # Most adapters have the model's tokenizer.


def _starts_character(text: bytes) -> bool:
    return not text or text[0] & 0xC0 != 0x80
