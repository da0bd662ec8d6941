"""Turns each line into a record, with enough of them at once to fill every step."""

import asyncio
import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from playhead.batch.files import Ledger, Line
from playhead.errors import PlayheadError, RequestError
from playhead.progress import Advance
from playhead.server.chat import ChatRequest
from playhead.server.completions import CompletionRequest
from playhead.server.errors import ApiError, as_api_error, invalid_body
from playhead.server.guard import Call
from playhead.server.limits import check_length, check_structure
from playhead.server.reply import start_reply
from playhead.server.service import Service
from playhead.server.wire import GenerationRequest

_ROUTES: dict[str, type[GenerationRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
}


async def run_lines(
    service: Service,
    lines: Iterator[Line],
    defaults: Mapping[str, Any],
    ledger: Ledger,
    advance: Advance,
) -> None:
    async def work() -> None:
        for line in lines:
            ledger.add(line, await _record(service, line, defaults))
            advance(1)

    workers = 2 * service.engine.loaded.plan.layout.capacity.seats
    await asyncio.gather(*(work() for _ in range(workers)))


async def _record(service: Service, line: Line, defaults: Mapping[str, Any]) -> dict[str, Any]:
    custom_id = None
    try:
        fields = _parse(line.content)
        custom_id = _printable(fields.pop("custom_id", fields.pop("id", None)))
        reply = await start_reply(service, _request(fields, defaults), call := Call())
        with reply.stream:
            response = {"status_code": 200, "request_id": call.id, "body": await reply.whole()}
    except PlayheadError as error:
        service.engine.loop.door.check_open()  # Then the line is not at fault, and is left to do.
        failure = as_api_error(error)
        details = failure.body["error"]
        said = {
            **details,
            "code": details["code"] or details["type"],
            "message": f"line {line.number}: {failure}",
        }
        return {"custom_id": custom_id, "response": None, "error": _printable(said)}
    return {"custom_id": custom_id, "response": response, "error": None}


def _parse(content: bytes) -> dict[str, Any]:
    check_length(len(content))
    check_structure(content)
    try:
        fields = json.loads(content.decode())
    except ValueError as error:
        raise ApiError(400, f"not valid JSON in UTF-8: {error}") from error
    if not isinstance(fields, str | dict):
        raise ApiError(400, "must be a string or an object")
    return {"prompt": fields} if isinstance(fields, str) else fields


def _request(fields: dict[str, Any], defaults: Mapping[str, Any]) -> GenerationRequest:
    kind: type[GenerationRequest] = ChatRequest if "messages" in fields else CompletionRequest
    match fields:
        case {"body": dict(body), "url": str(url)} if url in _ROUTES:
            if fields.get("method", "POST") != "POST":
                raise RequestError("method", "must be POST")
            kind = _ROUTES[url]
        case {"body": _} | {"url": _}:
            raise RequestError("url", f"must be {' or '.join(_ROUTES)}, with an object as body")
        case _:
            body = {
                **defaults,
                **{name: value for name, value in fields.items() if value is not None},
            }
    try:
        return kind.model_validate({**body, "stream": False})
    except ValidationError as error:
        raise invalid_body(error.errors()[0]) from error


def _printable(value: Any) -> Any:
    """Without halves of surrogate pairs, which UTF-8 cannot hold."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
