"""What `playhead chat` talks to: a model in its own process, or a running server."""

import json
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPResponse
from typing import Any, NamedTuple, Protocol

from playhead.cli.connection import ServerError, request, split_url
from playhead.engine.engine import Engine
from playhead.frontend.params import SamplingParams
from playhead.frontend.text.template import Chat, Message
from playhead.frontend.truncation import Cut
from playhead.server.http.hosts import is_loopback


class Piece(NamedTuple):
    """A reply's next text, and what is known of the reply so far."""

    text: str = ""
    tokens: int = 0
    finish_reason: str | None = None
    cut: Cut = Cut()


Pieces = Generator[Piece, None, None]


class Partner(Protocol):
    """What a conversation is held with."""

    def reply(self, messages: Sequence[Message], params: SamplingParams) -> Pieces:
        """Streams a reply. Closing the generator cancels it."""


class LocalModel:
    """An engine, with the one adapter that it may have."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def reply(self, messages: Sequence[Message], params: SamplingParams) -> Pieces:
        adapter = next(iter(self._engine.adapters), None)
        tokens = 0
        with self._engine.stream(Chat(messages), params, adapter=adapter) as stream:
            for output in stream:
                tokens += len(output.tokens)
                yield Piece(output.text, tokens, output.finish_reason, stream.job.cuts[0])


class RemoteModel:
    """A model or an adapter on a server. With no `name`, it is the first that the server lists."""

    def __init__(self, url: str, name: str | None, key: str | None) -> None:
        self._shown = url
        self._url = split_url(url)
        # That variable is the key of the user's own server, so no other may be sent it.
        is_own = is_loopback(self._url.hostname or "")
        self._key = key or (os.environ.get("PLAYHEAD_API_KEY") if is_own else None)
        with self._request("/v1/models") as response:
            match json.load(response):
                case {"data": [{"id": str(first)}, *_] as cards}:
                    self.name = name or first
                case _:
                    raise ServerError(f"{url}: /v1/models lists no model")
        if self.name not in (names := [card.get("id") for card in cards]):
            # It may still be one that the server loads when it is first asked for.
            self._check_name(", ".join(map(str, names[:20])))

    def reply(self, messages: Sequence[Message], params: SamplingParams) -> Pieces:
        with self._request("/v1/chat/completions", self._body(messages, params)) as response:
            piece = Piece()
            for line in response:
                if line.startswith(b"data: {"):
                    piece = self._next_piece(json.loads(line[5:]), piece)
                    yield piece
        if not piece.finish_reason:
            raise ServerError(f"{self._shown}: the server has broken off its reply")

    def _check_name(self, listed: str) -> None:
        body = self._body([{"role": "user", "content": "?"}], SamplingParams(max_tokens=0))
        try:
            with self._request("/v1/chat/completions", body):
                pass
        except ServerError as error:
            raise ServerError(f"{error}: {listed}") from None

    def _body(self, messages: Sequence[Message], params: SamplingParams) -> dict[str, Any]:
        chosen = ("temperature", "max_tokens", "seed", "truncation")
        return {
            **{name: value for name in chosen if (value := getattr(params, name)) is not None},
            "model": self.name,
            "messages": messages,
            "separate_reasoning": False,  # As a model in this process writes it.
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }

    def _next_piece(self, chunk: dict[str, Any], last: Piece) -> Piece:
        if "error" in chunk:
            raise ServerError(f"{self._shown}: {_message(chunk)}")
        [choice] = chunk.get("choices") or [{}]
        usage = chunk.get("usage") or {}
        details = usage.get("prompt_tokens_details") or {}
        return Piece(
            choice.get("delta", {}).get("content") or "",
            usage.get("completion_tokens", last.tokens + 1),
            choice.get("finish_reason") or last.finish_reason,
            Cut(details.get("truncated_tokens", 0), details.get("truncated_messages", 0)),
        )

    @contextmanager
    def _request(self, path: str, body: object = None) -> Iterator[HTTPResponse]:
        with request(self._shown, self._url, path, self._key, body) as response:
            if response.status == 401:
                raise ServerError(f"{self._shown}: give the server's key as --api-key KEY")
            if response.status != 200:
                is_json = response.headers.get_content_type() == "application/json"
                problem = _message(json.load(response)) if is_json else response.reason
                raise ServerError(f"{self._shown}: {response.status}: {problem}")
            yield response


def _message(body: object) -> str:
    match body:
        case {"error": {"message": message}}:
            return str(message)
    return str(body)[:500]
