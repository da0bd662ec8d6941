"""Encodes a prompt that may hold images or audio, with a placeholder for each embedding to come."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import NamedTuple

from playhead.errors import RequestError
from playhead.frontend.core_client import CoreClient, OpenedMedia
from playhead.frontend.media.audio import AUDIO_PARTS
from playhead.frontend.media.encoder import Part
from playhead.frontend.media.image import IMAGE_PARTS
from playhead.frontend.prompts import Prompt, prompt_field
from playhead.frontend.served_model import ServedModel
from playhead.frontend.text.messages import IMAGE_PART
from playhead.frontend.text.template import Chat, Message
from playhead.messages import AdapterRef


class PlacedMedia(NamedTuple):
    """A part of a prompt, with the position of its first token."""

    start: int
    part: OpenedMedia


def has_media(prompt: Prompt) -> bool:
    return bool(_parts_of(prompt, (*AUDIO_PARTS, *IMAGE_PARTS)))


def without_media(chat: Chat) -> Chat:
    """Returns a chat with only the text of its messages."""
    kinds, messages = (*AUDIO_PARTS, *IMAGE_PARTS), []
    for message in chat.messages:
        if _media_of(message, kinds):
            parts = [part for part in message["content"] if not _is_media(part, kinds)]
            message = {**message, "content": parts or ""}
        messages.append(message)
    return replace(chat, messages=messages)


class MediaPrompts:
    """Lays out a job's prompts. No encoder runs, and each part is read once, however often."""

    def __init__(self, core: CoreClient, model: ServedModel, adapter: AdapterRef | None) -> None:
        self._core = core
        self._model = model
        self._adapter = adapter
        self._opened: dict[int, OpenedMedia] = {}  # By the part's `id`, which the job keeps alive.

    def encode(self, prompt: Prompt, context: int) -> tuple[list[int], list[PlacedMedia]]:
        """Returns the prompt's token ids, and where its parts lie among them."""
        if images := _parts_of(prompt, IMAGE_PARTS):
            assert isinstance(prompt, Chat)
            return self._with_images(prompt, images, context)
        if audio := self._core.info.media:
            return self._with_audio(prompt, audio.placeholder, context)
        return self._model.encode(prompt, context), []

    def _with_images(
        self, chat: Chat, images: list[Part], context: int
    ) -> tuple[list[int], list[PlacedMedia]]:
        info, mark = self._core.info, self._model.image_mark
        if not mark:
            raise RequestError("messages", info.why_no_images)
        if len(images) > (most := info.settings.max_images):
            raise RequestError("messages", f"hold {len(images)} images; --max-images allows {most}")
        messages = [_with_image_parts(message) for message in chat.messages]
        marked = self._model.encode(replace(chat, messages=messages), context)
        if (marks := marked.count(mark.id)) != len(images):
            raise RequestError(
                "messages",
                f"the chat template gives {marks} places for {len(images)} images; send them in "
                "messages of the role 'user', or start the server with --chat-template",
            )
        return self._expanded(marked, mark.id, images)

    def _with_audio(
        self, prompt: Prompt, placeholder: int, context: int
    ) -> tuple[list[int], list[PlacedMedia]]:
        mark, clips = self._model.tokenizer.token_name(placeholder), _parts_of(prompt, AUDIO_PARTS)
        if isinstance(prompt, Chat):
            messages = [_with_audio_marks(message, mark) for message in prompt.messages]
            prompt = replace(prompt, messages=messages)
        marked = self._model.encode(prompt, context)
        if (marks := marked.count(placeholder)) != len(clips):
            problem = f"its text has {mark} {marks} times, for {len(clips)} parts of audio"
            raise RequestError(prompt_field(prompt), problem)
        return self._expanded(marked, placeholder, clips) if clips else (marked, [])

    def _expanded(
        self, marked: list[int], mark: int, parts: list[Part]
    ) -> tuple[list[int], list[PlacedMedia]]:
        """Puts each part's own tokens in the place of its mark."""
        if any(id(part) not in self._opened for part in parts):
            opened = self._core.open_media(parts, self._adapter)
            self._opened.update(zip(map(id, parts), opened, strict=True))
        ids: list[int] = []
        placed: list[PlacedMedia] = []
        for token in marked:
            if token == mark:
                part = self._opened[id(parts[len(placed)])]
                placed.append(PlacedMedia(len(ids), part))
                ids += part.ids
            else:
                ids.append(token)
        return ids, placed


def _is_media(part: object, part_types: Container[str]) -> bool:
    return isinstance(part, Mapping) and part.get("type") in part_types


def _parts_of(prompt: Prompt, part_types: Container[str]) -> list[Part]:
    messages = prompt.messages if isinstance(prompt, Chat) else ()
    return [part for message in messages for part in _media_of(message, part_types)]


def _media_of(message: Message, part_types: Container[str]) -> list[Part]:
    content = message.get("content") if isinstance(message, Mapping) else None
    if not isinstance(content, list | tuple):
        return []
    return [part for part in content if _is_media(part, part_types)]


def _with_image_parts(message: Message) -> Message:
    if not _media_of(message, IMAGE_PARTS):
        return message
    parts = [IMAGE_PART if _is_media(part, IMAGE_PARTS) else part for part in message["content"]]
    return {**message, "content": parts}


def _with_audio_marks(message: Message, mark: str) -> Message:
    """Puts `mark` where each clip was, unless the message's own text has the marks."""
    if not _media_of(message, AUDIO_PARTS):
        return message
    parts = message["content"]
    texts = [part.get("text") if isinstance(part, Mapping) else None for part in parts]
    has_own_marks = any(mark in str(text) for text in texts)
    content = ""
    after_text = False
    for part, text in zip(parts, texts, strict=True):
        if _is_media(part, AUDIO_PARTS):
            content += "" if has_own_marks else mark
            after_text = False
        elif isinstance(text, str) and part.get("type") == "text":
            content += f"\n{text}" if after_text else text
            after_text = True
        else:
            raise RequestError("messages", "content must be made of text and audio parts")
    return {**message, "content": content}
