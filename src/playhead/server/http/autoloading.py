"""The middleware of `--lora-autoload`: it runs a request again once its adapter is loaded."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from playhead.server.http.errors import ApiError
from playhead.server.http.guard import Call, rewound
from playhead.server.http.tenancy import Autoload

MAX_LOADS = 64  # For one request, which may be a batch. Each has it checked again.


class Autoloading:
    """Takes the place of the 404 for an adapter that is not loaded, whichever route gives it.

    It runs inside `Guard`, which has read the body. A route starts no job before it has found all
    of its adapters, so nothing runs twice.
    """

    def __init__(self, app: ASGIApp, autoload: Autoload) -> None:
        self._app = app
        self._autoload = autoload

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        call: Call = scope["call"]
        body = (await receive())["body"]
        held: list[Message] = []

        async def send_or_hold(message: Message) -> None:
            if held or (message.get("status") == 404 and call.meter.missing):
                held.append(message)
            else:
                await send(message)

        for _ in range(MAX_LOADS + 1):
            await self._app(scope, rewound(body, receive), send_or_hold)
            if not (held and await self._autoload(call.meter.missing)):
                for message in held:
                    await send(message)
                return None
            held.clear()
            call.meter.missing = ()
        raise ApiError(400, f"one request may load at most {MAX_LOADS} adapters; send it again")
