"""The input file: its lines, and the request that each one holds."""

import io
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from playhead.errors import RequestError, SettingsError
from playhead.server.apis.chat import ChatRequest
from playhead.server.apis.choose import ChooseRequest
from playhead.server.apis.completions import CompletionRequest
from playhead.server.apis.messages.request import MessageRequest
from playhead.server.apis.openai_base import GenerationRequest
from playhead.server.apis.pooling import (
    EmbeddingRequest,
    PoolingRequest,
    RerankRequest,
    ScoreRequest,
)
from playhead.server.apis.responses.request import ResponseRequest
from playhead.server.batch.files import file_errors
from playhead.server.http.errors import ApiError, invalid_body
from playhead.server.http.limits import MAX_BODY_BYTES, check_length, check_structure

LineRequest = GenerationRequest | PoolingRequest | ChooseRequest

# As OpenAI, Anthropic and Bedrock name them.
_ID_KEYS = ("custom_id", "id", "recordId")
_BODY_KEYS = ("body", "params", "modelInput")
_ROUTES: dict[str, type[LineRequest]] = {
    "/chat/completions": ChatRequest,
    "/completions": CompletionRequest,
    "/responses": ResponseRequest,
    "/messages": MessageRequest,
    "/choose": ChooseRequest,
    "/embeddings": EmbeddingRequest,
    "/rerank": RerankRequest,
    "/score": ScoreRequest,
}


class Line(NamedTuple):
    """A line of the input file."""

    number: int  # From 1.
    content: bytes  # In UTF-8. Of a line past the limit, only the start.
    length: int


def read_lines(path: Path) -> Iterator[Line]:
    """Yields the input file's non-blank lines."""
    with file_errors("--input", path), path.open("rb") as raw:
        file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "surrogateescape")
        for number, text in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES + 2), ""), 1):
            # Files that were joined have a byte order mark in the middle.
            content = text.strip().removeprefix("\ufeff").encode(errors="surrogateescape")
            length, rest = len(content), text
            while rest and not rest.endswith("\n"):
                rest = file.readline(MAX_BODY_BYTES)
                if rest.strip():
                    length = MAX_BODY_BYTES + 1
            if length:
                yield Line(number, content, length)


def check_is_jsonl(path: Path) -> None:
    """Refuses an indented JSON document, some of whose lines would pass for prompts."""
    first = next(read_lines(path), None)
    if first and first.content in (b"[", b"{", b"[{"):
        raise SettingsError(
            f"--input {path}: it is one JSON document over many lines; write each request on a "
            "line of its own, as jq -c '.[]' does for an array, or give --prompt to read a table"
        )


def parse_line(line: Line) -> tuple[Any, dict[str, Any]]:
    """Returns the line's own id, or None, and its other fields."""
    check_length(line.length)
    check_structure(line.content)
    try:
        fields = json.loads(line.content)
    except json.JSONDecodeError as error:
        raise ApiError(400, f"not valid JSON: {error.msg}: column {error.colno}") from error
    except ValueError as error:
        raise ApiError(400, f"not valid JSON in UTF-8: {error}") from error
    if isinstance(fields, str):
        return None, {"prompt": fields}
    if not isinstance(fields, dict):
        raise ApiError(400, "must be a string or an object; give each request a line of its own")
    ids = [fields.pop(key) for key in _ID_KEYS if key in fields]
    return (ids[0] if ids else None), fields


def read_request(
    fields: Mapping[str, Any], defaults: Mapping[str, Any], pools: bool = False
) -> LineRequest:
    """Makes a request of a line's fields.

    A provider's batch line means what its body would over HTTP, so it takes no `defaults`. For a
    model that `pools`, a line with no URL is texts to embed, or a query with its documents.
    """
    body = next((fields[key] for key in _BODY_KEYS if key in fields), None)
    if body is None and "url" not in fields and pools:
        body = {"input" if name == "prompt" else name: value for name, value in fields.items()}
        fields = {"url": "/rerank" if "documents" in body else "/embeddings"}
    elif body is None and "url" not in fields:
        body = {**defaults, **{name: value for name, value in fields.items() if value is not None}}
    if not isinstance(body, dict):
        raise RequestError("body", "must be an object")
    if "params" in fields or "modelInput" in fields:
        body = _from_anthropic(body)
    if str(fields.get("method") or "POST").upper() != "POST":
        raise RequestError("method", "must be POST")
    try:
        return _request_type(fields.get("url"), body).model_validate({**body, "stream": False})
    except ValidationError as error:
        raise invalid_body(error.errors()[0]) from error


def _from_anthropic(body: Mapping[str, Any]) -> dict[str, Any]:
    """Respells the fields that a chat has under other names. The rest are refused by name."""
    chat = {name: value for name, value in body.items() if name != "anthropic_version"}
    if "stop_sequences" in chat and "stop" not in chat:
        chat["stop"] = chat.pop("stop_sequences")
    if isinstance(chat.get("messages"), list) and (system := chat.pop("system", None)):
        chat["messages"] = [{"role": "system", "content": system}, *chat["messages"]]
    return chat


def _request_type(url: object, body: Mapping[str, Any]) -> type[LineRequest]:
    if url is None:
        return ChatRequest if "messages" in body else CompletionRequest
    # Providers differ on what comes before the route. Nothing is sent to a host named there.
    path = "/" + str(url).partition("?")[0].strip("/")
    for route, request_type in _ROUTES.items():
        if path.endswith(route):
            return request_type
    raise RequestError("url", f"must be one of {', '.join(f'/v1{route}' for route in _ROUTES)}")
