"""Turns the texts and pairs of an embedding or reranking model into token ids that fit it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle, groupby
from typing import NamedTuple

from playhead.errors import ContextLengthError, RequestError
from playhead.frontend.core_client import ModelInfo
from playhead.frontend.params import SamplingParams
from playhead.frontend.prompts import naming_row
from playhead.frontend.served_model import ServedModel
from playhead.frontend.text.template import Chat, built_in_chat_template
from playhead.frontend.truncation import cut_ids, most_uncut_tokens
from playhead.frontend.workers import yield_point
from playhead.models.model import Pooling
from playhead.step import TextParts

Text = str | Sequence[int]

_PAIR_ROLE = re.compile(r"""["']document["']""")
_STAND_IN = "\N{HORIZONTAL ELLIPSIS}"
_ADVICE = "Please shorten the text, or set truncate_prompt_tokens to -1 to have it cut"
_BATCH_TEXTS = 64  # That are encoded in one call, on the tokenizer's own threads.
_BATCHED_LENGTH = 1 << 12  # In characters. A longer text is encoded alone, within its limit.


class Encoded(NamedTuple):
    """A text or a pair, as the model takes it."""

    ids: list[int]
    parts: TextParts
    truncated: int  # The tokens that were cut from it.


def with_pair_template(model: ServedModel, pooling: Pooling, model_type: str) -> ServedModel:
    """Gives a Qwen3 reranker the prompt that it was trained with, unless it has one for pairs."""
    if not (pooling.answers_yes_or_no and model_type.startswith("qwen3")) or _takes_pairs(model):
        return model
    template = built_in_chat_template("qwen3_reranker", model.tokenizer)
    assert template
    return replace(model, template=template)


def with_template_for_pairs(adapter: ServedModel, base: ServedModel) -> ServedModel:
    """Keeps the model's template for pairs, if a trainer has copied one for chats to an adapter."""
    is_for_chats = _takes_pairs(base) and not _takes_pairs(adapter)
    return replace(adapter, template=base.template) if is_for_chats else adapter


def _takes_pairs(model: ServedModel) -> bool:
    return bool(_PAIR_ROLE.search(model.template.source or ""))


class TextEncoder:
    """Encodes one call's texts. It cuts one that is too long only if `params` asks for that."""

    def __init__(
        self, model: ServedModel, info: ModelInfo, params: SamplingParams, add_special_tokens: bool
    ) -> None:
        assert info.pooling
        self._model, self._pooling = model, model.own_pooling or info.pooling
        self._limit = info.longest_request
        if self._pooling.max_length != info.pooling.max_length:  # An adapter's own.
            self._limit = min(self._limit, self._pooling.max_length or self._limit)
        self._adds_special, self._side = add_special_tokens, params.truncation_side
        asked = params.truncate_prompt_tokens
        self._keep = asked and (self._limit if asked < 0 else min(asked, self._limit))
        self._most_uncut = most_uncut_tokens(info)
        self._most = self._most_uncut if asked else self._limit

    def shortened(self, documents: Sequence[Text], keep: int) -> tuple[list[Text], list[int]]:
        """Returns the first `keep` tokens of each document, and how many more it had."""
        kept, lost = [], []
        for row, text in enumerate(documents):
            yield_point()
            ids = self._encode_one("documents", documents, row, False, self._most_uncut)
            if len(ids) > keep and isinstance(text, str):
                [encoding] = self._model.tokenizer.pipeline.encode_batch(
                    [text], add_special_tokens=False
                )
                text = text[: encoding.offsets[keep][0]]
            elif len(ids) > keep:
                text = ids[:keep]
            kept.append(text)
            lost.append(max(0, len(ids) - keep))
        return kept, lost

    def texts(self, field: str, texts: Sequence[Text], prompt: str) -> list[Encoded]:
        if prompt and not all(isinstance(text, str) for text in texts):
            raise RequestError(
                field, "token ids take no prompt; send text, or an empty instruction"
            )
        if self._pooling.takes_chats and all(isinstance(text, str) for text in texts):
            return self._chats(field, [{"user": text} for text in texts], prompt)
        tokenizer = self._model.tokenizer
        added = tokenizer.encode("", self._adds_special)
        skipped = 0
        if prompt and not self._pooling.pools_prompt:
            [ids] = self._encode(field, [prompt], self._adds_special)
            skipped = len(ids) - bool(ids and ids[-1] in tokenizer.special_ids)
        prompted = [prompt + text if isinstance(text, str) else text for text in texts]
        encoded = []
        for row, whole in enumerate(self._encode(field, prompted, self._adds_special)):
            ids = self._cut(whole, added)
            self._check_length(field, ids, row, len(texts))
            encoded.append(Encoded(ids, TextParts(0, skipped), len(whole) - len(ids)))
        return encoded

    def pairs(
        self, queries: Sequence[Text], documents: Sequence[Text], prompt: str
    ) -> list[Encoded]:
        """Encodes each document after its query. One query may serve them all."""
        if self._uses_template(queries, documents):
            chats = [{"query": q, "document": d} for q, d in zip(cycle(queries), documents)]
            return self._chats("documents", chats, prompt)
        before, between, after, second = self._pair_frame()
        room = self._room_beside(before + between + after) if self._keep else None
        prompted = [prompt + text if isinstance(text, str) else text for text in queries]
        firsts, encoded = [*self._encode("query", prompted, False)], []
        seconds = self._encode("documents", documents, False)
        for row, (a, b) in enumerate(zip(cycle(firsts), seconds)):
            cut = len(a) + len(b)
            if room is not None and cut > room:
                kept = _longest_first(len(a), len(b), room)
                a, b = cut_ids(a, kept, self._side), cut_ids(b, room - kept, self._side)
            ids = [*before, *a, *between, *b, *after]
            self._check_length("documents", ids, row, len(documents))
            parts = TextParts(0 if second is None else len(before) + len(a) + second)
            encoded.append(Encoded(ids, parts, cut - len(a) - len(b)))
        return encoded

    def _uses_template(self, queries: Sequence[Text], documents: Sequence[Text]) -> bool:
        """Whether pairs go through the chat template. vLLM's clients may have applied it."""
        if not (self._pooling.takes_chats or _takes_pairs(self._model)):
            return False
        if not all(isinstance(text, str) for text in (*queries, *documents)):
            return False
        sample = self._model.template.render(self._chat({"query": "\0", "document": "\0"}, ""))
        opening = "\n".join(sample.partition("\0")[0].split("\n")[:2])
        if not (opening.count("\n") and all(str(q).startswith(opening) for q in queries)):
            return True
        if not self._model.settings.trust_special_tokens:
            raise RequestError(
                "query",
                "starts with the model's template, which the server applies itself; send the plain "
                "query and documents, or start the server with --trust-special-tokens",
            )
        return False

    def _pair_frame(self) -> tuple[list[int], list[int], list[int], int | None]:
        """Returns the tokens before, between and after a pair, and the first of type 1, if any.

        That one is counted from the end of the first text.
        """
        sample = self._model.tokenizer.pipeline.encode(
            "a", "b", add_special_tokens=self._adds_special
        )
        first, second = (
            [i for i, n in enumerate(sample.sequence_ids) if n == text] for text in (0, 1)
        )
        ids, end = sample.ids, first[-1] + 1
        typed = sample.type_ids.index(1) - end if 1 in sample.type_ids else None
        return ids[: first[0]], ids[end : second[0]], ids[second[-1] + 1 :], typed

    def _chats(self, field: str, chats: Sequence[dict[str, Text]], prompt: str) -> list[Encoded]:
        """Encodes texts by their roles. A cut spares the template, and if it can the query."""

        def encode(texts: dict[str, Text]) -> list[int]:
            with self._about(field):
                return self._model.tokenize(self._chat(texts, prompt), self._most, False)

        encoded = []
        for row, texts in enumerate(chats):
            yield_point()
            with naming_row(row, len(chats)):
                ids = whole = encode(texts)
                if self._keep and len(whole) > self._keep:
                    around = encode(texts | {[*texts][-1]: _STAND_IN})
                    if len(around) >= self._keep:
                        around = encode(dict.fromkeys(texts, _STAND_IN))
                    ids = self._cut(whole, around)
            self._check_length(field, ids, row, len(chats))
            encoded.append(Encoded(ids, TextParts(), len(whole) - len(ids)))
        return encoded

    def _cut(self, ids: list[int], around: Sequence[int]) -> list[int]:
        """Cuts the text within the tokens `around` it, if that is asked for."""
        if not self._keep or len(ids) <= self._keep:
            return ids
        self._room_beside(around)
        return cut_ids(ids, self._keep, self._side, around)

    def _room_beside(self, around: Sequence[int]) -> int:
        """Returns how many tokens a cut leaves of the text, or raises if it leaves none."""
        if (room := (self._keep or 0) - len(around)) < 1:
            problem = (
                f"leaves no text beside the {len(around)} tokens that the model puts around it"
            )
            raise RequestError("truncate_prompt_tokens", problem)
        return room

    def _chat(self, texts: dict[str, Text], prompt: str) -> Chat:
        by_role = {"system": prompt, **texts} if prompt else texts
        messages = [{"role": role, "content": text} for role, text in by_role.items()]
        return Chat(messages, add_generation_prompt=self._pooling.add_generation_prompt)

    def _encode(self, field: str, texts: Sequence[Text], adds_special: bool) -> Iterator[list[int]]:
        """Yields each text's ids. It is lazy, so a text that is refused ends the work."""
        if self._pooling.lower_case:
            texts = [text.lower() if isinstance(text, str) else text for text in texts]
        encode_batch = self._model.tokenizer.pipeline.encode_batch_fast
        for first in range(0, len(texts), _BATCH_TEXTS):
            yield_point()
            rows = range(first, min(len(texts), first + _BATCH_TEXTS))
            for is_plain, run in groupby(rows, lambda row: _is_plain(texts[row])):
                if is_plain:
                    batch = encode_batch(
                        [texts[row] for row in run], add_special_tokens=adds_special
                    )
                    yield from (encoding.ids for encoding in batch)
                else:
                    yield from (
                        self._encode_one(field, texts, row, adds_special, self._most) for row in run
                    )

    def _encode_one(
        self, field: str, texts: Sequence[Text], row: int, adds_special: bool, most: int
    ) -> list[int]:
        text = texts[row]
        with naming_row(row, len(texts)), self._about(field):
            if isinstance(text, str):
                return self._model.tokenize(text, most, adds_special)
            return self._model.check_ids(field, text)

    @contextmanager
    def _about(self, field: str) -> Iterator[None]:
        """Gives the tokenizer's errors the caller's field, and says how a text can be cut."""
        try:
            yield
        except ContextLengthError as error:
            advice = "" if self._keep else f". {_ADVICE}"
            raise ContextLengthError(field, error.problem + advice) from None
        except RequestError as error:
            raise error.about(field) from None

    def _check_length(self, field: str, ids: Sequence[int], row: int, rows: int) -> None:
        if 0 < len(ids) <= self._limit:
            return
        with naming_row(row, rows):
            if not ids:
                raise RequestError(field, "must not be empty")
            # In OpenAI's words, by which clients know this error.
            raise ContextLengthError(
                field,
                f"This model's maximum context length is {self._limit} tokens. However, you "
                f"requested {len(ids)} tokens. {_ADVICE}",
            )


def _is_plain(text: Text) -> bool:
    """Whether it is a short string that the tokenizer is sure to take."""
    if not isinstance(text, str) or len(text) > _BATCHED_LENGTH:
        return False
    return text.isascii() or text.encode(errors="ignore").decode() == text


def _longest_first(first: int, second: int, room: int) -> int:
    """Returns what the first of a pair keeps of `room` tokens, as Transformers cuts them."""
    shorter = min(first, second, room // 2)
    return shorter if first <= second else room - shorter
