"""The routes under `/v1/messages`, and the reply as a message, whole or as events."""

from collections.abc import AsyncIterator, Iterator

from fastapi import APIRouter, Request, Response
from pydantic_core import from_json

from playhead.errors import EngineError
from playhead.frontend.dispatcher import AsyncStream
from playhead.server.apis.blocks import Block, BlockReader, Change
from playhead.server.apis.messages.request import CountRequest, MessageRequest
from playhead.server.apis.openai_base import submit
from playhead.server.apis.translation import count_tokens, pack_reasoning
from playhead.server.http.client_routes import client_router
from playhead.server.http.delivery import EventStreamResponse, WholeResponse
from playhead.server.http.encoding import Json, json_response
from playhead.server.http.errors import MESSAGES_PATH
from playhead.server.http.guard import Call
from playhead.server.service import Service

# The type of each kind of block's deltas, and the field that has their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def message_routes(service: Service) -> APIRouter:
    router = client_router(MESSAGES_PATH)

    @router.post("")
    async def create_message(request: MessageRequest, http: Request) -> Response:
        reply = await start_message(service, request, http.scope["call"])
        return reply.response()

    @router.post("/count_tokens")
    async def count_message_tokens(request: CountRequest) -> Response:
        return json_response({"input_tokens": await count_tokens(service, request)})

    return router


async def start_message(
    service: Service, request: MessageRequest, call: Call, *, default_seed: int | None = None
) -> "MessageReply":
    """Submits a request to the engine. `default_seed` is used if the request has no seed."""
    stream = await submit(service, request, call, default_seed)
    id = request.rid or f"msg_{call.id}"
    service.running[stream] = call.id, id
    return MessageReply(stream, request, id, request.model or service.names[0])


class MessageReply:
    """A running request's message."""

    def __init__(self, stream: AsyncStream, request: MessageRequest, id: str, model: str) -> None:
        self.stream = stream
        self._request = request
        self._reader = BlockReader(stream, request.stream)
        self._shows_thought = request.thinking.display != "omitted"
        self._envelope = {"id": id, "type": "message", "role": "assistant", "model": model}

    def response(self) -> Response:
        if self._request.stream:
            return EventStreamResponse([self.stream], self._events())
        return WholeResponse([self.stream], self.whole)

    async def whole(self) -> Json:
        """Waits for the reply, and returns it as JSON values."""
        await self._reader.read_all()
        content = [self._block(block) for block in self._reader.blocks]
        envelope = self._envelope | self.stream.job.updated
        return {**envelope, "content": content, **self._ending(), "usage": self._usage()}

    async def _events(self) -> AsyncIterator[Json]:
        async for change in self._reader.changes():
            if change.stage == "start" and not change.block.index:
                # No sooner, since the first output says how much of the prompt was cached.
                blank: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
                message = {
                    **self._envelope,
                    **self.stream.job.updated,
                    **blank,
                    "usage": self._usage(),
                }
                yield {"type": "message_start", "message": message}
            for event in self._describe(change):
                yield {**event, "index": change.block.index}
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _describe(self, change: Change) -> Iterator[Json]:
        block = change.block
        is_thought = block.kind == "reasoning"
        if change.stage == "start":
            yield {"type": "content_block_start", "content_block": self._block(block)}
        elif change.stage == "stop":
            if is_thought:
                delta = {"type": "signature_delta", "signature": pack_reasoning(block.text)}
                yield {"type": "content_block_delta", "delta": delta}
            yield {"type": "content_block_stop"}
        elif change.text and (self._shows_thought or not is_thought):
            kind, field = _DELTAS[block.kind]
            yield {"type": "content_block_delta", "delta": {"type": kind, field: change.text}}

    def _block(self, block: Block) -> Json:
        """Returns a block with what it holds so far, which at its start is nothing."""
        text = block.text
        if block.kind == "content":
            return {"type": "text", "text": text}
        if block.kind == "reasoning":
            shown = text if self._shows_thought else ""
            return {
                "type": "thinking",
                "thinking": shown,
                "signature": text and pack_reasoning(text),
            }
        try:
            arguments = from_json(text or "{}")
        except ValueError as error:
            raise EngineError(f"the model's arguments cannot be sent as JSON: {error}") from error
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}

    def _ending(self) -> Json:
        reader, stop = self._reader, self.stream.job.choices[0].stop_string
        if reader.finish_reason == "tool_calls":
            reason, stop = "tool_use", ""
        elif reader.finish_reason == "stop":
            is_asked = stop in self.stream.job.params.stops  # The model may have stops of its own.
            reason, stop = ("stop_sequence", stop) if is_asked else ("end_turn", "")
        elif reader.finish_reason == "length" and reader.output_tokens < self._request.max_tokens:
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": stop or None}

    def _usage(self) -> Json:
        reader = self._reader
        return {
            "input_tokens": reader.prompt_tokens - reader.cached_tokens,
            "cache_read_input_tokens": reader.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": reader.output_tokens,
            **self.stream.job.truncated,
        }
