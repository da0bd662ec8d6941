"""GET /: a page to try the model in. It is one response, and may fetch only from this server."""

import base64
import hashlib
from importlib.resources import files
from string import Template

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

from playhead.server.http.access import PAGE_PATH
from playhead.server.service import Service

_SCRIPTS = ("server.js", "snippets.js", "tokens.js", "chat.js", "ranking.js", "start.js")


def page_routes(service: Service) -> APIRouter:
    """The page is the same on every server, so it tells a caller with no key nothing."""
    router = APIRouter()
    style, script = _read("page.css"), "\n".join(map(_read, _SCRIPTS))
    page = Template(_read("page.html")).substitute(style=style, script=script)
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    headers = {
        "Content-Security-Policy": policy,
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
        "Cache-Control": "no-cache",
    }

    @router.api_route(PAGE_PATH, methods=["GET", "HEAD"], include_in_schema=False)
    async def get_page() -> Response:
        return HTMLResponse(page, headers=headers)

    return router


def _read(name: str) -> str:
    return (files(__package__) / name).read_text("utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
