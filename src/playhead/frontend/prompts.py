"""From a prompt to token ids, and to the embeddings that take the places of some."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from playhead.errors import RequestError
from playhead.frontend.media.encoder import Encoder, Opened, Part
from playhead.frontend.served import Prompt, ServedModel, prompt_field
from playhead.frontend.text.template import Chat, Message
from playhead.step import Supplied


@dataclass(frozen=True)
class Read:
    ids: list[int]
    media: Sequence[tuple[int, Opened]] = ()  # Each with the position of its first token.

    def supplied(self, salt: str | None) -> list[Supplied]:
        """Runs the encoder."""
        return [Supplied(start, each.digest, each.encode(salt)) for start, each in self.media]


class PromptReader:
    def __init__(self, context: int, encoder: Encoder | None, placeholder: int | None) -> None:
        self._context = context
        self._encoder = encoder
        self._placeholder = placeholder

    def has_media(self, prompt: Prompt) -> bool:
        return isinstance(prompt, Chat) and any(map(self._media_of, prompt.messages))

    def read(self, prompt: Prompt, served: ServedModel) -> Read:
        if not self._encoder or self._placeholder is None:
            return Read(served.encode(prompt, self._context))
        mark, parts = served.tokenizer.token_name(self._placeholder), []
        if isinstance(prompt, Chat):
            parts = [part for message in prompt.messages for part in self._media_of(message)]
            prompt = replace(prompt, messages=[self._marked(m, mark) for m in prompt.messages])
        marked = served.encode(prompt, self._context)
        if (marks := marked.count(self._placeholder)) != len(parts):
            problem = f"its text has {mark} {marks} times, for {len(parts)} parts of audio"
            raise RequestError(prompt_field(prompt), problem)
        ids: list[int] = []
        media, opened = [], iter(self._encoder.open(parts))
        for id in marked:
            if id == self._placeholder:
                media.append((len(ids), part := next(opened)))
                ids += [id] * part.tokens
            else:
                ids.append(id)
        return Read(ids, media)

    def _is_media(self, part: object) -> bool:
        types = self._encoder.part_types if self._encoder else ()
        return isinstance(part, Mapping) and part.get("type") in types

    def _media_of(self, message: Message) -> list[Part]:
        content = message.get("content") if isinstance(message, Mapping) else None
        return [*filter(self._is_media, content)] if isinstance(content, list | tuple) else []

    def _marked(self, message: Message, mark: str) -> Message:
        """The mark stands where each part was, unless the message's own text has the marks."""
        if not self._media_of(message):
            return message
        parts: list[Any] = message["content"]
        texts = [each.get("text") if isinstance(each, Mapping) else None for each in parts]
        is_marked, content, after_text = any(mark in str(text) for text in texts), "", False
        for part, text in zip(parts, texts, strict=True):
            if self._is_media(part):
                content, after_text = content + ("" if is_marked else mark), False
            elif isinstance(text, str) and part.get("type") == "text":
                content, after_text = content + "\n" * after_text + text, True
            else:
                raise RequestError("messages", "content must be made of text and audio parts")
        return {**message, "content": content}
