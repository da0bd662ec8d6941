"""The server in front of the replicas: it checks each request, and passes it on."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace

from fastapi import APIRouter, FastAPI, Request, Response
from ray.exceptions import RayError

from playhead.server.apis.adapters import AdapterHost, adapter_routes
from playhead.server.apis.control import CONTROL_PATHS
from playhead.server.apis.weights import weight_routes
from playhead.server.app import assemble
from playhead.server.http.access import PROBES, Access, Caller
from playhead.server.http.encoding import encode, json_response
from playhead.server.http.errors import ApiError
from playhead.server.http.exposition import metrics_response
from playhead.server.http.framing import RESPONSES_PATH
from playhead.server.http.guard import Call, Traffic, is_form
from playhead.server.http.limits import SMALL_BODY_BYTES
from playhead.server.http.meter import Work
from playhead.server.http.routes import RouteNames
from playhead.server.http.tenancy import Tenancy
from playhead.server.replicas.adapters import SharedAdapters
from playhead.server.replicas.affinity import form_keys, prefix_keys
from playhead.server.replicas.broadcast import Handles, ask_all
from playhead.server.replicas.merging import merge_loads, merge_metrics
from playhead.server.replicas.messages import Answer, Forwarded, Head
from playhead.server.replicas.relay import Relay
from playhead.server.replicas.weights import SharedWeights

_WAIT_SECONDS = 30  # For a replica to take a request.
_ASK_SECONDS = 5
_METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]


class Ingress:
    """The routes of a server with replicas. Most go to one replica, and a few to all."""

    def __init__(
        self,
        handle: Handles,
        adapters: SharedAdapters,
        weights: SharedWeights,
        routes: RouteNames,
        names: Sequence[str],
        access: Access,
    ) -> None:
        self._handle = handle
        self._streaming = handle.serving.options(stream=True, method_name="stream")
        self._adapters = adapters
        self._weights = weights
        self._routes = routes
        self._names = names
        self._access = access
        self._traffic = Traffic()
        self._tenancy = Tenancy()

    def app(self, traffic: Traffic, adapters: AdapterHost, tenancy: Tenancy) -> FastAPI:
        self._traffic = traffic
        traffic.is_paused = self._weights.is_paused
        self._tenancy = tenancy
        shared, admin, rest = APIRouter(), APIRouter(), APIRouter()
        for path in {*PROBES} - {"/health_generate"}:
            shared.add_api_route(path, self._health, methods=["GET", "HEAD", "POST"])
        shared.add_api_route("/metrics", self._metrics)
        for path in ("/v1/loads", "/get_load", "/load"):
            shared.add_api_route(path, self._loads)
        for path in CONTROL_PATHS:
            admin.add_api_route(path, self._control, methods=["GET", "POST"])
        rest.add_api_route("/{path:path}", self._forward, methods=_METHODS)
        for_admins = [adapter_routes(adapters, self._names, self._access), admin]
        for_admins.append(weight_routes(self._weights.run_command, self._access))
        return assemble(
            for_admins, [shared, rest], self._access, traffic, tenancy, self._names[0], self._routes
        )

    async def _health(self) -> Response:
        serving = Handles(self._handle.serving)  # These can do without the prefill replicas.
        if None not in await ask_all(serving, "check_health", seconds=_ASK_SECONDS):
            raise ApiError(503, "no replica is healthy")
        return Response()

    async def _metrics(self, http: Request) -> Response:
        call = http.scope["call"]
        answers = await ask_all(self._handle, "metrics", call.sees_names, seconds=_ASK_SECONDS)
        families = merge_metrics(sorted(each for each in answers if isinstance(each, tuple)))
        return await metrics_response([*families, *await self._tenancy.metrics()], call)

    async def _loads(self, http: Request) -> Response:
        return json_response(merge_loads(await self._answers(http)))

    async def _control(self, http: Request) -> Response:
        if not (answers := await self._answers(http, from_all=True)):
            raise ApiError(503, "no replica is running")
        status, body = answers[0].status, answers[0].body
        if status == 200 and b'"aborted":' in body:
            total = sum(json.loads(each.body)["aborted"] for each in answers)
            body = encode({**json.loads(body), "aborted": total})
        media_type = "application/json" if body.startswith(b"{") else "text/plain"
        return Response(body, status, media_type=media_type)

    async def _answers(self, http: Request, from_all: bool = False) -> list[Answer]:
        """Sends a request to every replica. With `from_all`, one that is silent gives 503."""
        request = await self._read(http)
        # Only with this does a replica open its admin routes, so none can be reached by `_forward`.
        request = replace(request, headers=[*request.headers, (b"host", b"localhost")])
        outcomes = await ask_all(self._handle, "answer", request, seconds=_ASK_SECONDS)
        answers = sorted(each for each in outcomes if isinstance(each, Answer))
        if from_all and len(answers) < len(outcomes):
            raise ApiError(503, "a replica has not answered; try again")
        return answers

    async def _forward(self, http: Request) -> Response:
        if http.scope["path"].startswith("/v1/audio/"):
            self._access.check_form(http.headers)
        body, tenant = await http.body(), http.scope["call"].tenant
        new_id = http.scope["call"].id if http.scope["path"] == RESPONSES_PATH else None
        if is_form(http.headers):
            keys = form_keys(body, self._names)
        elif len(body) < SMALL_BODY_BYTES:
            keys = prefix_keys(body, self._names, tenant, new_id)
        else:
            keys = await asyncio.to_thread(prefix_keys, body, self._names, tenant, new_id)
        return Relay(self._pieces(await self._read(http, keys), http.scope["call"]))

    async def _read(self, http: Request, keys: Sequence[int] = ()) -> Forwarded:
        """Packs a request for a replica, with its caller's rights in place of the API key."""
        call = http.scope["call"]
        headers = [pair for pair in http.headers.raw if pair[0] == b"content-type"]
        headers += [(b"x-request-id", call.id.encode())]
        body, version = await http.body(), self._adapters.version
        caller = Caller(call.tenant, call.sees_names, call.key)
        path, query = http.scope["path"], http.scope["query_string"]
        serial = self._weights.record.serial
        return Forwarded(http.method, path, query, headers, body, caller, version, keys, serial)

    async def _pieces(self, request: Forwarded, call: Call) -> AsyncGenerator[Head | bytes, None]:
        """Yields a replica's reply. A request that a dying replica has not taken is sent again."""
        deadline, taken = time.monotonic() + _WAIT_SECONDS, False
        while not taken and time.monotonic() < deadline:
            response = self._streaming.remote(request)
            try:
                await asyncio.wait_for(anext(response), deadline - time.monotonic())
                taken = True
                async for piece in response:
                    if isinstance(piece, Head):
                        call.meter.missing = piece.missing
                    if isinstance(piece, Work):
                        call.work = piece
                    else:
                        yield piece
                return
            except (RayError, TimeoutError):
                await asyncio.sleep(0 if taken else 0.1)
            finally:
                response.cancel()
        if self._traffic.draining:
            raise ApiError(503, "the server is shutting down", headers={"Retry-After": "1"})
        if taken:
            raise ApiError(502, "the replica that had this request has gone")
        raise ApiError(503, "no replica is running", headers={"Retry-After": "5"})
