"""A streaming client that does little, since it may share its cores with the server."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPResponse
from typing import Any

from playhead.cli.bench.workloads import Call
from playhead.cli.connection import ServerError, request, split_url


class KeyRefusedError(ServerError):
    """A server wants a key, or another key."""


@dataclass(frozen=True)
class Timing:
    """When a request was sent and its chunks came, and its counts of tokens."""

    sent: float
    arrivals: list[float]  # Of each chunk.
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int


class Target:
    """A server under test, with the model and the adapters that it lists."""

    def __init__(self, name: str, url: str, model: str | None, api_key: str | None) -> None:
        self.name = name
        self._url = split_url(url)
        self._api_key = api_key

        cards = self._get("/v1/models")["data"]
        bases = [card for card in cards if not card.get("parent")]
        if not bases:
            raise ServerError(f"{name}: /v1/models lists no model")
        self._base = {"model": model or bases[0]["id"]}
        # The fields that pick each adapter.
        self.adapters: list[dict[str, Any]]
        if bases[0].get("owned_by") == "llamacpp":
            ids = [entry["id"] for entry in self._get("/lora-adapters")]
            self.adapters = [{"lora": [{"id": id, "scale": 1}]} for id in ids]
            self._base["lora"] = [{"id": id, "scale": 0} for id in ids]
        else:
            self.adapters = [{"model": card["id"]} for card in cards if card.get("parent")]

    def complete(self, call: Call) -> Timing:
        """Sends one request and times its stream. Raises unless every token was written."""
        body = {
            **self._base,
            **({} if call.adapter is None else self.adapters[call.adapter]),
            "prompt": call.prompt,
            "max_tokens": call.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        sent = time.perf_counter()
        with self._request("/v1/completions", body) as response:
            lines = [(time.perf_counter(), line) for line in response if line.startswith(b"data:")]
            events = [(at, json.loads(line[5:])) for at, line in lines if b"{" in line]

        usage: dict[str, Any] = next(
            (event["usage"] for _, event in reversed(events) if event.get("usage")), {}
        )
        arrivals = [at for at, event in events if event.get("choices")][: call.output_tokens]
        written = usage.get("completion_tokens", len(arrivals))
        if written != call.output_tokens or not arrivals:
            last = events[-1][1].get("error", "it may not support ignore_eos") if events else ""
            raise ServerError(
                f"{self.name}: wrote {written} of {call.output_tokens} tokens: {last}"
            )
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return Timing(sent, arrivals, len(call.prompt), written, cached)

    def _get(self, path: str) -> Any:
        with self._request(path) as response:
            return json.load(response)

    @contextmanager
    def _request(self, path: str, body: object = None) -> Iterator[HTTPResponse]:
        with request(self.name, self._url, path, self._api_key, body) as response:
            if response.status == 401:
                raise KeyRefusedError(
                    f"{self.name}: {path}: 401; give its key as --api-key {self.name}=KEY"
                )
            if response.status != 200:  # A redirect too, which could lead the key elsewhere.
                raise ServerError(f"{self.name}: {path}: {response.status} {response.read(500)!r}")
            yield response
