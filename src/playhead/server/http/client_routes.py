"""The routes of clients: a hang-up stops their work, and a large body is parsed off the event loop.

Admin routes are plain ones, since a change that has begun must not be left half made.
"""

import asyncio
import json
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from playhead.frontend.workers import yield_point
from playhead.server.http.delivery import CLIENT_LEFT, off_loop_of, wait_for_disconnect
from playhead.server.http.encoding import OffLoop
from playhead.server.http.errors import ApiError, invalid_body
from playhead.server.http.limits import MAX_KEYS_OF_OBJECT, SMALL_BODY_BYTES, check_structure

T = TypeVar("T")


def client_router(prefix: str = "") -> APIRouter:
    return APIRouter(prefix=prefix, route_class=ClientRoute)


class ClientRoute(APIRoute):
    """A route that is cancelled if its client hangs up before it has made its response."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()
        model: Any = self.body_field.field_info.annotation if self.body_field else None

        async def handle(request: Request, body: bytes) -> Response:
            if model and len(body) > SMALL_BODY_BYTES:
                request.scope["call"].is_large = True
                parsed = await off_loop_of(request.scope)(partial(_parse, model, body))
                request = _ParsedRequest(request, parsed)
            return await handler(request)

        async def handle_while_connected(request: Request) -> Response:
            body = await request.body()  # From here on, all that can come is the client's leaving.
            try:
                async with asyncio.timeout(None) as scope:
                    watching = asyncio.ensure_future(_expire_on_disconnect(request, scope))
                    try:
                        return await handle(request, body)
                    finally:
                        watching.cancel()
            except TimeoutError:
                if not scope.expired():
                    raise
            request.scope["call"].outcome = CLIENT_LEFT
            return Response(status_code=499)  # For the log.

        return handle_while_connected


async def _expire_on_disconnect(request: Request, scope: asyncio.Timeout) -> None:
    await wait_for_disconnect(request.receive)
    scope.reschedule(0)


class _ParsedRequest(Request):
    """Gives FastAPI a body that has been validated, which pydantic then takes as it is."""

    def __init__(self, request: Request, parsed: BaseModel) -> None:
        super().__init__(request.scope, request.receive)
        self._request = request
        self._parsed = parsed

    async def body(self) -> bytes:
        return await self._request.body()

    async def json(self) -> BaseModel:
        return self._parsed


async def parse_json(text: bytes, off_loop: OffLoop) -> Any:
    """Parses JSON that no guard has seen, under the limits of a body."""

    def parse() -> Any:
        check_structure(text)
        return load_json(text)

    return await off_loop(parse) if len(text) > SMALL_BODY_BYTES else parse()


def _parse(model: type[BaseModel], body: bytes) -> BaseModel:
    try:
        fields = load_json(body)
    except ValueError as error:
        problem = error.msg if isinstance(error, json.JSONDecodeError) else f"{error!s:.200}"
        raise ApiError(400, f"the body is not valid JSON: {problem}") from None
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
    raise invalid_body(first)


def load_json(text: bytes) -> Any:
    """Parses JSON with a yield point at each number and object. In between it keeps the GIL."""
    return json.loads(
        text,
        parse_int=partial(_after_yield, int),
        parse_float=partial(_after_yield, float),
        object_hook=_checked_object,
    )


def _checked_object(fields: dict[str, Any]) -> dict[str, Any]:
    yield_point()
    if len(fields) > MAX_KEYS_OF_OBJECT:
        raise ApiError(400, f"the body's JSON has an object of over {MAX_KEYS_OF_OBJECT:,} keys")
    return fields


def _after_yield(convert: Callable[[Any], T], value: object) -> T:
    yield_point()
    return convert(value)
