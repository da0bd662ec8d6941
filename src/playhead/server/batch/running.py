"""Turns each line into a record, with enough of them at once to fill every step."""

import asyncio
import json
from collections.abc import Mapping
from random import Random
from typing import Any

from playhead.errors import PlayheadError
from playhead.progress import Advance
from playhead.server.apis.choose import ChooseRequest, ChoosingReply, start_choosing
from playhead.server.apis.messages.request import MessageRequest
from playhead.server.apis.messages.routes import MessageReply, start_message
from playhead.server.apis.openai_base import Reply, start_reply
from playhead.server.apis.pooling import PoolingReply, PoolingRequest, start_pooling
from playhead.server.apis.responses.reply import ResponseReply
from playhead.server.apis.responses.request import ResponseRequest
from playhead.server.apis.responses.routes import start_response
from playhead.server.batch.lines import Line, LineRequest, parse_line, read_request
from playhead.server.batch.output import OutputFile
from playhead.server.http.errors import as_api_error
from playhead.server.http.guard import Call
from playhead.server.service import Service


async def run_lines(
    service: Service, output: OutputFile, defaults: Mapping[str, Any], advance: Advance
) -> None:
    """Answers every line that has no record yet, and adds its record to `output`."""
    lines = output.lines_left()

    async def work() -> None:
        for line in lines:
            output.add(line, await _record(service, line, defaults))
            advance(1)

    workers = 2 * service.engine.info.max_running_requests
    await asyncio.gather(*(work() for _ in range(workers)))


async def _record(service: Service, line: Line, defaults: Mapping[str, Any]) -> dict[str, Any]:
    custom_id, call, pools = None, Call(), bool(service.engine.info.pooling)
    try:
        own_id, fields = parse_line(line)
        custom_id, request = _as_utf8(own_id), read_request(fields, defaults, pools)
        seed = _line_seed(service.engine.settings.random_seed, line)
        reply = await _start(service, request, call, seed)
        with reply.stream:
            response = {"status_code": 200, "request_id": call.id, "body": await reply.whole()}
    except PlayheadError as error:
        if closed := (await service.engine.status()).closed:
            raise closed from error  # The line is not at fault, and is left to do.
        failure = as_api_error(error)
        details = failure.body["error"]
        said = {
            **details,
            "code": details["code"] or details["type"],
            "message": f"line {line.number}: {failure}",
        }
        return {"custom_id": custom_id, "response": None, "error": _as_utf8(said)}
    return {"custom_id": custom_id, "response": response, "error": None}


async def _start(
    service: Service, request: LineRequest, call: Call, seed: int | None
) -> Reply | ResponseReply | MessageReply | PoolingReply | ChoosingReply:
    if isinstance(request, ChooseRequest):
        return await start_choosing(service, request, call)
    if isinstance(request, PoolingRequest):
        return await start_pooling(service, request, call)
    if isinstance(request, ResponseRequest):
        request.store = False  # No line could know its id.
        return await start_response(service, request, call, default_seed=seed)
    if isinstance(request, MessageRequest):
        return await start_message(service, request, call, default_seed=seed)
    return await start_reply(service, request, call, default_seed=seed)


def _line_seed(run_seed: int | None, line: Line) -> int | None:
    """Derives a line's seed from its number, since lines start in another order in each run."""
    return None if run_seed is None else Random(f"{run_seed}/{line.number}").getrandbits(63)


def _as_utf8(value: Any) -> Any:
    """Replaces halves of surrogate pairs, which UTF-8 cannot hold."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
