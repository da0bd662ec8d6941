"""Writes a chat's reply as a response, whole or as events."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from itertools import count

from pydantic_core import from_json
from starlette.responses import Response

from playhead.errors import PlayheadError
from playhead.frontend.dispatcher import AsyncStream
from playhead.server.apis.blocks import Block, BlockReader, Change
from playhead.server.apis.logprobs import LogprobWriter
from playhead.server.apis.responses.items import Item, as_tools
from playhead.server.apis.responses.request import PACKED_REASONING, ResponseRequest
from playhead.server.apis.translation import pack_reasoning
from playhead.server.http.delivery import EventStreamResponse, WholeResponse
from playhead.server.http.encoding import Json, encode, mapped
from playhead.step import ScoredToken

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
# The start of the names of the events that carry a block's text.
_TEXT_EVENTS = {
    "reasoning": "response.reasoning_text",
    "content": "response.output_text",
    "call": "response.function_call_arguments",
}


def echoed_fields(request: ResponseRequest) -> Json:
    """Returns the fields of a request that its response repeats."""
    format = request.text.format
    verbosity = {"verbosity": request.text.verbosity} if request.text.verbosity else {}
    given: Item = {"type": "text"}
    if format:
        given = format.model_dump(by_alias=True, exclude_unset=True)
    if given["type"] == "json_schema":
        given = {"name": "response", **given.pop("json_schema", {}), **given}
    defaults = {"description": None, "parameters": None, "strict": False}
    as_given = (
        *("instructions", "previous_response_id", "store", "max_output_tokens", "max_tool_calls"),
        *("tool_choice", "parallel_tool_calls", "top_logprobs", "truncation", "metadata", "user"),
        *("presence_penalty", "frequency_penalty", "prompt_cache_key", "safety_identifier"),
    )
    return {
        **{name: getattr(request, name) for name in as_given},
        "tools": [defaults | t if t.get("type") == "function" else t for t in request.tools],
        "reasoning": {"effort": request.reasoning.effort, "summary": request.reasoning.summary},
        "text": {"format": given, **verbosity},
        "background": False,
        "service_tier": "default",
    }


class ResponseReply:
    """A running request's response. `keep` is given it once it has ended, before the client is."""

    def __init__(
        self,
        stream: AsyncStream,
        request: ResponseRequest,
        id: str,
        model: str,
        keep: Callable[[Json], Awaitable[None]],
    ) -> None:
        self.stream = stream
        self._request = request
        self._id = id
        self._keep = keep
        self._reader = BlockReader(stream, request.stream)
        self._names = {tool["function"]["name"]: name for tool, name in as_tools(request.tools)}
        self._output: list[Item] = []
        sampling = stream.job.requests[0].sampling
        self._begun = {
            "id": id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            **echoed_fields(request),
        }

    def response(self) -> Response:
        if self._request.stream:
            return EventStreamResponse([self.stream], self._numbered_events())
        return WholeResponse([self.stream], self._body)

    async def whole(self) -> Json:
        """Waits for the reply, and returns it as JSON values."""
        body: Json = from_json(encode(await self._body()))
        return body

    async def _body(self) -> Json:
        await self._reader.read_all()
        self._output = [self._item(block, is_done=True) for block in self._reader.blocks]
        return await self._finish()

    async def _numbered_events(self) -> AsyncIterator[Json]:
        numbers = count()
        async for event in self._events():
            yield {**event, "sequence_number": next(numbers)}

    async def _events(self) -> AsyncIterator[Json]:
        yield {"type": "response.created", "response": self._begun}
        yield {"type": "response.in_progress", "response": self._begun}
        try:
            async for change in self._reader.changes():
                for event in self._describe(change):
                    yield {**event, "output_index": change.block.index}
            ended = await self._finish()
        except PlayheadError as error:
            cause = {"code": "server_error", "message": str(error)}
            failed = {**self._begun, "status": "failed", "error": cause, "output": self._output}
            yield {"type": "response.failed", "response": failed}
            raise
        yield {"type": f"response.{ended['status']}", "response": ended}

    def _describe(self, change: Change) -> Iterator[Json]:
        block, name = change.block, _TEXT_EVENTS[change.block.kind]
        is_call = block.kind == "call"
        place = {"item_id": self._item_id(block), **({} if is_call else {"content_index": 0})}
        if change.stage == "start":
            yield {"type": "response.output_item.added", "item": self._item(block, is_done=False)}
            if not is_call:
                yield {"type": "response.content_part.added", **place, "part": self._part(block)}
        elif change.stage == "delta":
            scores = self._logprobs(block, change.tokens)
            if change.text or scores.get("logprobs"):
                yield {"type": f"{name}.delta", **place, "delta": change.text, **scores}
        else:
            item = self._item(block, is_done=True)
            self._output.append(item)
            if is_call:
                whole = {"name": item["name"], "arguments": item["arguments"]}
                yield {"type": f"{name}.done", **place, **whole}
            else:
                [part] = item["content"]
                scores = self._logprobs(block, block.tokens)
                yield {"type": f"{name}.done", **place, "text": part["text"], **scores}
                yield {"type": "response.content_part.done", **place, "part": part}
            yield {"type": "response.output_item.done", "item": item}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id.removeprefix('resp_')}_{block.index}"

    def _item(self, block: Block, is_done: bool) -> Item:
        status = ("incomplete" if block.is_cut else "completed") if is_done else "in_progress"
        item: Item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            name = self._names.get(block.name, {"name": block.name})
            call = {"call_id": block.call_id, **name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        item["content"] = [self._part(block)] if is_done else []
        if block.kind == "content":
            return {"type": "message", "role": "assistant", **item}
        if is_done and PACKED_REASONING in self._request.include:
            item["encrypted_content"] = pack_reasoning(block.text)
        return {"type": "reasoning", "summary": [], **item}

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        scores = self._logprobs(block, block.tokens)
        return {"type": "output_text", "text": block.text, "annotations": [], **scores}

    def _logprobs(self, block: Block, tokens: Sequence[ScoredToken]) -> Json:
        """Returns the field `logprobs`, which only content has."""
        if block.kind != "content":
            return {}
        tokenizer = self.stream.job.served_model.tokenizer
        wanted = tokens if self._request.wants_logprobs else ()
        return {"logprobs": mapped(LogprobWriter(tokenizer).chat_entry, wanted)}

    async def _finish(self) -> Json:
        reader = self._reader
        ending: Json = {"status": "completed", "completed_at": int(time.time())}
        if reader.finish_reason in ("length", "abort"):
            reason = "max_output_tokens" if reader.finish_reason == "length" else None
            ending = {"status": "incomplete", "incomplete_details": {"reason": reason}}
        cache = {"cached_tokens": reader.cached_tokens, "cache_write_tokens": 0}
        usage = {
            "input_tokens": reader.prompt_tokens,
            "input_tokens_details": {**cache, **self.stream.job.truncated},
            "output_tokens": reader.output_tokens,
            "output_tokens_details": {"reasoning_tokens": reader.reasoning_tokens},
            "total_tokens": reader.prompt_tokens + reader.output_tokens,
        }
        ended = {**self._begun, **ending, "output": self._output, "usage": usage}
        ended |= self.stream.job.updated
        await self._keep(ended)
        return ended
