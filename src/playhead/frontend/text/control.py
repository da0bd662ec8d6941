"""Encodes a chat so that only its template writes control tokens, and a message's text stays text.

Control tokens are the special tokens, and the other added tokens that start or end a turn.
"""

import re
import secrets
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import tokenizers

from playhead.errors import RequestError
from playhead.frontend.text.lengths import check_length, lane_for
from playhead.frontend.text.marks import Marker, WrittenToken
from playhead.frontend.text.template import Chat, ChatTemplate, Rendering
from playhead.frontend.text.tokenizer import Tokenizer
from playhead.frontend.workers import yield_point

# Clients send back the tags of reasoning and of calls, and begin replies with them.
_WRITTEN_BY_CLIENTS = re.compile("think|thought|reason|call", re.IGNORECASE)
_BRACKETED = re.compile(r"[<\[].+[>\]]")
_BARRED = re.compile("<[|\uff5c].+[|\uff5c]>")
_EXCHANGES = (("user", "assistant", "user"), ("system", "user"))


class ImageMark(NamedTuple):
    """The control token that a chat template writes for an image."""

    id: int
    margin: str  # Text for both its sides, which is encoded with the text around it.


class ChatEncoder:
    """Turns one template's renderings into one tokenizer's ids. Any thread may call it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        end_ids: Collection[int],
        placeholder: int | None,
        more_control: Collection[int] = (),
        image_mark: ImageMark | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        control = _control_ids(tokenizer, template, end_ids).union(more_control) - {placeholder}
        self._mark, self._margin = "", ""
        if image_mark and image_mark.id in tokenizer.added_tokens:
            control.add(image_mark.id)
            self._mark, self._margin = tokenizer.token_name(image_mark.id), image_mark.margin
        self.control_ids = frozenset(control)
        self._texts = {id: tokenizer.token_name(id) for id in control}
        self._marker = Marker(self._texts.values())

    def encode(self, rendering: Rendering, add_special_tokens: bool, most: int) -> list[int]:
        """Returns the chat's ids. Raises `TooManyTokensError` if they are well over `most`."""
        check_length(self._tokenizer.pipeline, rendering.text, most)
        text, written = rendering.text, self._marker.written(rendering)
        if self._margin:
            text, written = self._with_written_margins(text, written)
        return self._encode_written(text, written, add_special_tokens, most)

    def encode_pieces(self, pieces: Sequence[tuple[str, bool]], most: int) -> list[int]:
        """Returns the ids of a plain prompt, with control tokens only from its trusted pieces."""
        written, start = [], 0
        for piece, is_trusted in pieces:
            if is_trusted:
                written += [WrittenToken(start + at, each) for at, each in self._marker.find(piece)]
            start += len(piece)
        return self._encode_written("".join(piece for piece, _ in pieces), written, True, most)

    def _encode_written(
        self, text: str, written: Sequence[WrittenToken], add_special_tokens: bool, most: int
    ) -> list[int]:
        ids = self._tokenizer.encode(text, False)
        if not self._are_all_written(text, ids, written):
            own = self._matched(text, written)
            if len(own) != sum(id in self._texts for id in ids):
                ids = self._encode_apart(text, own, most)
        return self._with_special_tokens(ids) if add_special_tokens else ids

    def with_margins(self, text: str) -> str:
        """Gives every image's mark its margins, in a text whose control tokens are all trusted."""
        return text.replace(self._mark, self._margin + self._mark + self._margin)

    def _with_written_margins(
        self, text: str, written: Sequence[WrittenToken]
    ) -> tuple[str, list[WrittenToken]]:
        """Gives margins to the marks that the template wrote, and moves its tokens along."""
        pieces, moved, end, added = [], [], 0, 0
        for start, token in written:
            margin = self._margin if token == self._mark else ""
            pieces += [text[end:start], margin, token, margin]
            moved.append(WrittenToken(start + added + len(margin), token))
            end, added = start + len(token), added + 2 * len(margin)
        return "".join([*pieces, text[end:]]), moved

    def encode_text(self, text: str, most: int) -> list[int]:
        """Returns the ids of a text that no template wrote, with no control token among them."""
        ids = self._tokenizer.encode(text, False, most)
        return ids if self._texts.keys().isdisjoint(ids) else self._encode_apart(text, [], most)

    def _are_all_written(
        self, text: str, ids: Sequence[int], written: Sequence[WrittenToken]
    ) -> bool:
        """Returns whether the template wrote every control token in the text.

        That is true of nearly every chat, which then needs no offsets and no second encoding.
        """
        tokens = [each.token for each in written]
        if [self._texts[id] for id in ids if id in self._texts] != tokens:
            return False
        return all(text.count(token) == count for token, count in Counter(tokens).items())

    def _encode_apart(self, text: str, own: Sequence[WrittenToken], most: int) -> list[int]:
        """Gives the template's tokens their aliases, and encodes with a tokenizer of aliases."""
        aliased = self._aliased
        pieces, end = [], 0
        for start, token in own:
            pieces += [text[end:start], aliased.aliases[token]]
            end = start + len(token)
        text = "".join([*pieces, text[end:]])

        check_length(aliased.pipeline, text, most)  # As text, a control token is several.
        with lane_for(text):
            [encoding] = aliased.pipeline.encode_batch([text], add_special_tokens=False)
        ids: list[int] = []
        for place, id in enumerate(encoding.ids):
            if id in aliased.original_ids:
                ids.append(aliased.original_ids[id])
            elif id in self._texts:  # The model's own vocabulary has it too.
                yield_point()
                start, end = _span(encoding, place)
                ids += self._spelled(id, text[start:end])
            else:
                ids.append(id)
        if sum(id in aliased.alias_ids for id in encoding.ids) != len(own):
            # Some tokenizers match a token only beside certain text, which has now changed.
            raise RequestError("messages", "remove the text of the special token that they hold")
        return ids

    def _matched(self, text: str, written: Sequence[WrittenToken]) -> list[WrittenToken]:
        """Returns the written tokens that the tokenizer matches, which may depend on context."""
        with lane_for(text):
            [encoding] = self._tokenizer.pipeline.encode_batch([text], add_special_tokens=False)
        matched, by_start = [], dict(written)
        for place, id in enumerate(encoding.ids):
            if token := self._texts.get(id):
                yield_point()
                start = text.find(token, *_span(encoding, place))
                if by_start.get(start) == token:
                    matched.append(WrittenToken(start, token))
        return matched

    def _spelled(self, id: int, source: str) -> list[int]:
        """Spells a control token letter by letter, unless it stands for an unknown character."""
        pipeline, token = self._tokenizer.pipeline, self._texts[id]
        normal = pipeline.normalizer.normalize_str(source) if pipeline.normalizer else source
        unknown = [each.id for each in pipeline.model.tokenize("\U0010ffff")]
        if id in unknown and token not in normal:
            return [id]
        ids = []
        for char in token:
            spelling = [pipeline.model.token_to_id(char)]
            if spelling[0] is None or spelling[0] in self._texts:
                spelling = [pipeline.token_to_id(f"<0x{byte:02X}>") for byte in char.encode()]
            if None in spelling:
                problem = f"they hold the special token {token!r}, which has no spelling as text"
                raise RequestError("messages", problem)
            ids += spelling
        return ids

    def _with_special_tokens(self, ids: list[int]) -> list[int]:
        """Adds what the tokenizer puts before and after any text."""
        sample = self._tokenizer.pipeline.encode("a", add_special_tokens=True)
        places = [place for place, each in enumerate(sample.sequence_ids) if each is not None]
        return [*sample.ids[: places[0]], *ids, *sample.ids[places[-1] + 1 :]]

    @cached_property
    def _aliased(self) -> "_AliasedTokenizer":
        return _AliasedTokenizer(self._tokenizer, self._texts)


class _AliasedTokenizer:
    """Shares a tokenizer's steps and vocabulary, and knows control tokens only by secret names."""

    def __init__(self, tokenizer: Tokenizer, control: Collection[int]) -> None:
        original, secret = tokenizer.pipeline, secrets.token_hex(12)
        self.pipeline = tokenizers.Tokenizer(original.model)
        self.pipeline.normalizer = original.normalizer
        self.pipeline.pre_tokenizer = original.pre_tokenizer
        self.pipeline.encode_special_tokens = original.encode_special_tokens
        self.aliases = {tokenizer.token_name(id): f"<{secret}{id}>" for id in control}
        tokens = {
            id: tokenizers.AddedToken(
                self.aliases.get(token.content, token.content),
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
                special=token.special,
            )
            for id, token in tokenizer.added_tokens.items()
        }
        self.pipeline.add_tokens(list(tokens.values()))
        self.original_ids = {self.pipeline.token_to_id(t.content): id for id, t in tokens.items()}
        self.alias_ids = {self.pipeline.token_to_id(alias) for alias in self.aliases.values()}


def _span(encoding: tokenizers.Encoding, place: int) -> tuple[int, int]:
    """Returns a token's place in the text. `Encoding.offsets` would make a tuple for each token."""
    span = encoding.token_to_chars(place)
    assert span is not None
    return span


def _control_ids(
    tokenizer: Tokenizer, template: ChatTemplate, end_ids: Collection[int]
) -> set[int]:
    """Lists the special tokens, and those that delimit turns and are not marked, as in DeepSeek."""
    exchanges = ""
    for roles in _EXCHANGES:
        with suppress(RequestError):
            exchanges += template.render(Chat([{"role": role, "content": "a"} for role in roles]))
    sources = f"{template.source}{template.for_tools}"

    def delimits_turns(id: int, text: str) -> bool:
        if _WRITTEN_BY_CLIENTS.search(text) or not _BRACKETED.fullmatch(text):
            return False
        is_barred = _BARRED.fullmatch(text) and text in sources
        return bool(id in end_ids or text in exchanges or is_barred)

    control = set()
    for id, token in tokenizer.added_tokens.items():
        text = token.content
        if text.isspace() or (len(text) == 1 and text.isascii()):
            continue  # Ordinary text has no other spelling, even if a config names it as padding.
        is_declared = id in tokenizer.special_ids or text in tokenizer.declared_control_tokens
        if is_declared or delimits_turns(id, text):
            control.add(id)
    return control
