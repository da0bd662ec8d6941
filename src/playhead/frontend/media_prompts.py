"""Encodes a prompt that may hold audio, with a placeholder token for each embedding to come."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import NamedTuple

from playhead.errors import RequestError
from playhead.frontend.core_client import CoreClient, OpenedMedia
from playhead.frontend.media.encoder import Part
from playhead.frontend.prompts import Prompt, prompt_field
from playhead.frontend.served_model import ServedModel
from playhead.frontend.text.template import Chat, Message


class PlacedMedia(NamedTuple):
    """A part of a prompt, with the position of its first token."""

    start: int
    part: OpenedMedia


def has_media(prompt: Prompt, part_types: Container[str]) -> bool:
    if not isinstance(prompt, Chat):
        return False
    return any(_media_of(message, part_types) for message in prompt.messages)


def encode_with_media(
    prompt: Prompt, model: ServedModel, core: CoreClient, context: int
) -> tuple[list[int], list[PlacedMedia]]:
    """Returns the prompt's token ids, and where its parts lie among them. No encoder runs yet."""
    info = core.info
    assert info.media
    placeholder = info.media.placeholder
    mark = model.tokenizer.token_name(placeholder)
    parts: list[Part] = []
    if isinstance(prompt, Chat):
        for message in prompt.messages:
            parts += _media_of(message, info.part_types)
        messages = [_with_marks(message, mark, info.part_types) for message in prompt.messages]
        prompt = replace(prompt, messages=messages)

    marked_ids = model.encode(prompt, context)
    marks = marked_ids.count(placeholder)
    if marks != len(parts):
        problem = f"its text has {mark} {marks} times, for {len(parts)} parts of audio"
        raise RequestError(prompt_field(prompt), problem)
    if not parts:
        return marked_ids, []

    ids: list[int] = []
    placed = []
    opened = iter(core.open_media(parts))
    for id in marked_ids:
        if id == placeholder:
            part = next(opened)
            placed.append(PlacedMedia(len(ids), part))
            ids += [id] * part.tokens
        else:
            ids.append(id)
    return ids, placed


def _is_media(part: object, part_types: Container[str]) -> bool:
    return isinstance(part, Mapping) and part.get("type") in part_types


def _media_of(message: Message, part_types: Container[str]) -> list[Part]:
    content = message.get("content") if isinstance(message, Mapping) else None
    if not isinstance(content, list | tuple):
        return []
    return [part for part in content if _is_media(part, part_types)]


def _with_marks(message: Message, mark: str, part_types: Container[str]) -> Message:
    """Puts `mark` where each part of media was, unless the message's own text has the marks."""
    if not _media_of(message, part_types):
        return message
    parts = message["content"]
    texts = [part.get("text") if isinstance(part, Mapping) else None for part in parts]
    has_own_marks = any(mark in str(text) for text in texts)
    content = ""
    after_text = False
    for part, text in zip(parts, texts, strict=True):
        if _is_media(part, part_types):
            content += "" if has_own_marks else mark
            after_text = False
        elif isinstance(text, str) and part.get("type") == "text":
            content += f"\n{text}" if after_text else text
            after_text = True
        else:
            raise RequestError("messages", "content must be made of text and audio parts")
    return {**message, "content": content}
