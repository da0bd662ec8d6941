"""Answers a request for a route that does not exist with the name of the nearest one."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.routing import APIRoute

from playhead.server.http.errors import ApiError

_LONGEST = 100  # Of a path, that is compared and quoted.
_ALIKE = 0.75  # By difflib's measure.
# Other servers' routes whose names are not like Playhead's for the same job.
_EQUIVALENTS = {
    "/v1": "/v1/models",
    "/api/chat": "/v1/chat/completions",
    "/api/generate": "/v1/completions",
    "/api/tags": "/v1/models",
    "/api/embed": "/v1/embeddings",
    "/chat": "/v1/chat/completions",
    **dict.fromkeys(("/docs", "/index.html"), "/"),
}


def suggest_routes(app: FastAPI, routers: Sequence[APIRouter]) -> None:
    """Makes an app's 404 name the nearest of these routes, and its 405 the route's methods."""
    methods: dict[str, list[str]] = {}
    for route in (route for router in routers for route in router.routes):
        if isinstance(route, APIRoute):
            methods.setdefault(route.path_format, []).extend(sorted(route.methods or ()))

    async def not_found(request: Request, error: Exception) -> Response:
        path = request.scope["path"][:_LONGEST]
        hint = "the API is under /v1, and GET /v1/models lists its models"
        if nearest := nearest_route(path, methods):
            hint = f"the nearest is {methods[nearest][0]} {nearest}"
            if nearest == f"/v1{path}" and nearest.endswith(("completions", "responses")):
                hint += ", so end the client's base URL with /v1"
        return ApiError(404, f"there is no route {path}; {hint}").response()

    async def wrong_method(request: Request, error: Exception) -> Response:
        path, headers = request.scope["path"][:_LONGEST], getattr(error, "headers", None) or {}
        message = f"{path} takes {headers.get('Allow')}, not {request.method}"
        return ApiError(405, message, headers=headers).response()

    app.add_exception_handler(404, not_found)
    app.add_exception_handler(405, wrong_method)


def nearest_route(path: str, routes: Collection[str]) -> str | None:
    """Finds the route that was meant: by its spelling, and then past a prefix that is wrong."""
    # Without /v1, or that alone would make any two alike. A route that has it wins.
    bare = {route.removeprefix("/v1"): route for route in sorted(routes, key=len)}
    bare |= {other: own for other, own in _EQUIVALENTS.items() if own in routes}
    parts = [part for part in path.strip().lower().split("/") if part]
    for start in range(len(parts)):
        ending = "/" + "/".join(parts[start:])
        if close := get_close_matches(ending.removeprefix("/v1") or ending, bare, 1, _ALIKE):
            return bare[close[0]]
    return None
