"""Routes that flush the prefix cache and abort requests, as SGLang and vLLM each name them."""

from collections.abc import Awaitable, Callable, Set

from fastapi import APIRouter, Response

from playhead.errors import RequestError
from playhead.frontend.frontend import Frontend
from playhead.server.apis.fields import Texts, Wire
from playhead.server.http.encoding import Json

CONTROL_PATHS = ("/flush_cache", "/reset_prefix_cache", "/abort_request", "/abort_requests")

# Aborts the requests with these ids, or all for None, and says how many they were.
Abort = Callable[[Set[str] | None], Awaitable[int]]


class AbortRequest(Wire):
    rid: str = ""
    abort_all: bool = False


class AbortRequests(Wire):
    request_ids: Texts = []


def control_routes(engine: Frontend, abort: Abort) -> APIRouter:
    router = APIRouter()

    @router.get("/flush_cache", include_in_schema=False)
    @router.post("/flush_cache")
    async def flush_cache() -> Response:
        await engine.flush_cache()
        return Response("Cache flushed.\n", media_type="text/plain")

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Json:
        await engine.flush_cache()
        return {"success": True}

    @router.post("/abort_request")
    async def abort_request(request: AbortRequest) -> Json:
        request.refuse_unknown()
        if not (request.rid or request.abort_all):
            raise RequestError("rid", "give a request's id, or abort_all")
        return {"aborted": await abort(None if request.abort_all else {request.rid})}

    @router.post("/abort_requests")
    async def abort_requests(request: AbortRequests) -> Json:
        request.refuse_unknown()  # A misspelt field would abort them all.
        return {"status": "aborted", "aborted": await abort({*request.request_ids} or None)}

    return router
