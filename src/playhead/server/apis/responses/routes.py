"""The routes under `/v1/responses`, and their use of the store."""

import secrets
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from playhead.errors import RequestError, UnsupportedFieldError
from playhead.frontend.workers import yield_point
from playhead.server.apis.openai_base import submit
from playhead.server.apis.responses.items import as_listed, referred_id
from playhead.server.apis.responses.reply import ResponseReply, echoed_fields
from playhead.server.apis.responses.request import ResponseRequest
from playhead.server.apis.translation import count_tokens
from playhead.server.http.client_routes import client_router, load_json, parse_json
from playhead.server.http.encoding import Json, encode, encode_smoothly, json_response
from playhead.server.http.errors import ApiError
from playhead.server.http.framing import RESPONSES_PATH
from playhead.server.http.guard import Call
from playhead.server.http.limits import MAX_BODY_BYTES, SMALL_BODY_BYTES
from playhead.server.response_store import StoredResponse, conversation_tag
from playhead.server.service import Service

_WHY_ABSENT = "may have been deleted, made with store: false or another key, or pushed out"


def response_routes(service: Service) -> APIRouter:
    router = client_router(RESPONSES_PATH)

    async def find(id: str, http: Request) -> StoredResponse:
        if stored := await service.responses.get(http.scope["call"].key.name, id):
            return stored
        raise _not_found(id)

    @router.post("")
    async def create_response(request: ResponseRequest, http: Request) -> Response:
        reply = await start_response(service, request, http.scope["call"])
        return reply.response()

    @router.post("/input_tokens")
    async def count_input_tokens(request: ResponseRequest, http: Request) -> Response:
        await _recall(service, request, http.scope["call"])
        count = await count_tokens(service, request)
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    @router.get("/{id}")
    async def retrieve_response(id: str, http: Request, stream: bool = False) -> Response:
        if stream:
            raise UnsupportedFieldError("stream", "a stored response comes whole; leave it out")
        return Response((await find(id, http)).body, media_type="application/json")

    @router.delete("/{id}")
    async def delete_response(id: str, http: Request) -> Response:
        if not await service.responses.delete(http.scope["call"].key.name, id):
            raise _not_found(id)
        return json_response({"id": id, "object": "response", "deleted": True})

    @router.get("/{id}/input_items")
    async def list_input_items(
        id: str,
        http: Request,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        stored = await find(id, http)
        async with service.engine.reserve(1):  # No rate counts a GET.
            return await service.engine.off_loop(partial(_page, stored, after, limit, order))

    return router


def _page(stored: StoredResponse, after: str | None, limit: int, order: str) -> Response:
    """Lists some of a response's input items. It is for `off_loop`."""
    items = []
    for place, item in enumerate(load_json(stored.input)):
        yield_point()
        items.append(as_listed(item, place))
    if order == "desc":
        items.reverse()
    if after is not None:
        # The last, since an item may be there twice and a client must get past it.
        places = {str(item["id"]): place for place, item in enumerate(items)}
        if after not in places:
            raise RequestError("after", "is not the id of one of this response's input items")
        items = items[places[after] + 1 :]
    page = items[:limit]
    first, last = (page[0]["id"], page[-1]["id"]) if page else ("", "")
    ends = {"first_id": first, "last_id": last, "has_more": len(items) > limit}
    return json_response({"object": "list", "data": page, **ends})


async def start_response(
    service: Service, request: ResponseRequest, call: Call, *, default_seed: int | None = None
) -> ResponseReply:
    """Submits a request, with the items that it takes from the store, to the engine."""
    await _recall(service, request, call)
    for field, value in echoed_fields(request).items():
        _encoded(field, value)
    items = _encoded("input", request.items) if request.store else b""
    # Not the request's id, which a client may choose, and which the log shows.
    id = f"resp_{conversation_tag(request.previous_response_id, call.id)}{secrets.token_hex(16)}"

    async def keep(response: Json) -> None:
        if request.store:
            encoded = partial(encode_smoothly, off_loop=service.engine.off_loop)
            output = {item["id"]: await encoded(item) for item in response["output"]}
            stored = StoredResponse(await encoded(response), items, output)
            await service.responses.put(call.key.name, id, stored)

    stream = await submit(service, request, call, default_seed, holds_reply=True)
    service.running[stream] = call.id, id
    return ResponseReply(stream, request, id, request.model or service.names[0], keep)


async def _recall(service: Service, request: ResponseRequest, call: Call) -> None:
    """Gives a request the items of its previous response, and those that it refers to."""
    owner, earlier, output = call.key.name, b"[]", list[bytes]()
    if previous := request.previous_response_id:
        if not (stored := await service.responses.get(owner, previous)):
            raise _not_found(previous, "previous_response_id", "previous_response_not_found")
        earlier, output = stored.input, [*stored.output.values()]
    ids = {i: id for i, item in enumerate(request.items) if (id := referred_id(item)) is not None}
    found = await service.responses.items(owner, [*ids.values()]) if ids else {}
    for place, id in ids.items():
        if id not in found:
            message = f"input[{place}]: no item {id[:100]!r} is stored; its response {_WHY_ABSENT}"
            raise ApiError(404, message, "input")
        output.append(found[id])

    # What is recalled has the limits that it would have had in the body.
    if len(earlier) + sum(map(len, output)) > MAX_BODY_BYTES:
        problem = f"the stored items that it needs are over {MAX_BODY_BYTES >> 20} MiB"
        raise ApiError(413, f"input: {problem}; send a shorter conversation in full", "input")
    recalled = b"[%b]" % b",".join([earlier, *output])
    call.is_large |= len(recalled) > SMALL_BODY_BYTES
    items, *others = await parse_json(recalled, service.engine.off_loop)
    referred = dict(zip(ids, others[len(others) - len(ids) :], strict=True))
    items += others[: len(others) - len(ids)]
    request.recall(items + [referred.get(i, item) for i, item in enumerate(request.items)])


def _encoded(field: str, value: object) -> bytes:
    try:
        return encode(value)
    except ValueError:
        raise RequestError(field, "holds half of a surrogate pair") from None


def _not_found(id: str, param: str | None = None, code: str | None = None) -> ApiError:
    return ApiError(404, f"no response {id[:100]!r} is stored; it {_WHY_ABSENT}", param, code)
