"""One replica: an engine and the ordinary routes, called through Ray and not through a socket."""

import asyncio
import gc
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray import serve
from ray.exceptions import RayActorError, RayError
from starlette.types import Message

from playhead.checkpoint.folder import Folder
from playhead.core.disaggregation.decode import DecodeRole
from playhead.core.disaggregation.order import Parcel
from playhead.core.disaggregation.prefill import PrefillRole
from playhead.engine.async_engine import AsyncEngine
from playhead.engine.weight_updates import StagedFolder
from playhead.errors import EngineError, PlayheadError
from playhead.frontend.weight_commands import ForgetMedia, Outcome, WeightCommand
from playhead.messages import MetricFamily
from playhead.server.apis.peer_metrics import PeerMetrics
from playhead.server.app import create_app
from playhead.server.config import ServerConfig
from playhead.server.http.access import Access
from playhead.server.http.guard import Call, Traffic
from playhead.server.http.meter import Work
from playhead.server.http.routes import RouteNames
from playhead.server.http.tenancy import Tenancy
from playhead.server.replicas.directory import DirectoryLedger
from playhead.server.replicas.messages import Answer, Entry, Forwarded, Head
from playhead.server.replicas.prefill import OrderFiller, PrefillReplicas, RoutedOrder
from playhead.server.replicas.ray_internals import keep_replica_on_loopback
from playhead.server.replicas.responses import ActorStore
from playhead.server.replicas.weights import ReplicaWeights

log = logging.getLogger(__name__)


class Replica:
    """The class that Ray Serve deploys. Ray calls its public methods."""

    async def __init__(  # type: ignore[misc]
        self,
        config: ServerConfig,
        directory: Any,
        responses: Any,
        home: str | None,
        prefill: Any = None,
    ) -> None:
        """Loads the model. Ray awaits this, and sends no request before it has ended.

        `prefill` is the handle of the replicas that compute this one's prompts.
        """
        if home:  # The cluster is a private one.
            os.environ["HOME"] = home
            keep_replica_on_loopback()
        self._directory = directory
        self._watching = asyncio.ensure_future(self._end_with_ingress())
        self._version = -1
        self._due = 0, 0  # The weights' serial and the adapters' version that were last asked for.
        self._unmet: dict[str, Entry | None] = {}  # Changes that failed, to be tried again.
        self._failures: dict[str, PlayheadError] = {}
        self._syncing = asyncio.Lock()
        settings = config.settings
        is_last = config.prefill_replicas and settings.disaggregation_mode == "prefill"
        self._first_number = config.replicas - config.prefill_replicas if is_last else 0
        if port := settings.disaggregation_bootstrap_port:  # They may share a machine.
            settings = replace(settings, disaggregation_bootstrap_port=port + self._number())
        try:
            self._engine = await asyncio.to_thread(AsyncEngine, config.model, settings)
        except PlayheadError as error:
            await directory.note_failure.remote(str(error))
            raise
        self._engine.prepare_grammars()
        role = self._engine.role
        self._filler = OrderFiller(role) if isinstance(role, PrefillRole) else None
        if prefill and isinstance(role, DecodeRole):
            role.connect([PrefillReplicas(prefill, lambda: self._due)])
        tenancy = Tenancy(DirectoryLedger(directory))
        service = config.service(self._engine, Access(), tenancy, ActorStore(responses))
        self._app = create_app(service, Traffic())
        self._peers = PeerMetrics(service)
        self._weights = ReplicaWeights(self._engine.core, directory)
        await self._weights.catch_up()
        await self._catch_up(0)
        for failure in self._failures.values():
            raise failure
        gc.freeze()

    def _number(self) -> int:
        return self._first_number + int(serve.get_replica_context().rank.rank)

    async def _end_with_ingress(self) -> None:
        """Deletes the replicas if the ingress is killed, or they would hold their devices."""
        with suppress(RayActorError):
            await self._directory.outlive.remote()
        await asyncio.to_thread(serve.delete, serve.get_replica_context().app_name)

    async def check_health(self) -> None:
        if fault := (await self._engine.status()).fault:
            raise EngineError(fault)

    async def summary(self) -> dict[str, str]:
        return self._engine.summary

    async def routes(self) -> RouteNames:
        routes: RouteNames = self._app.state.routes
        return routes

    async def metrics(self, sees_names: bool) -> tuple[int, list[MetricFamily]]:
        """Returns this replica's number, and its engine's metrics."""
        return self._number(), await self._peers.read(sees_names)

    async def sync(self, version: int, name: str) -> PlayheadError | str:
        """Returns why `name` could not be loaded, or else its digest if it has one."""
        await self._catch_up(version)
        info = self._engine.adapter_table.info(name)
        return self._failures.get(name) or (info.digest if info else "")

    async def stage_weights(self, path: str) -> StagedFolder | PlayheadError:
        try:
            await self._sync_weights()  # It may have started after the last update's call.
            return await self._weights.stage(path)
        except PlayheadError as error:
            return error

    async def discard_weights(self) -> None:
        await self._weights.discard()

    async def sync_weights(self, command: WeightCommand) -> Outcome:
        """Follows a command that the ingress has written to the directory."""
        if isinstance(command, ForgetMedia):  # It leaves no state for a record to hold.
            await self._engine.run_command(command)
        return await self._sync_weights()

    async def _sync_weights(self) -> Outcome:
        try:
            return await asyncio.shield(self._weights.catch_up())
        except PlayheadError:
            log.exception("this replica cannot serve the weights that the others do")
            os._exit(1)

    async def _catch_up(self, version: int) -> None:
        """Applies the directory's changes, if this replica's adapters are older than `version`."""
        async with self._syncing:
            if self._version >= version:
                return
            latest, changes = await self._directory.changes.remote(self._version)
            wanted, self._failures = self._unmet | changes, {}
            for name, entry in wanted.items():
                if entry is None and self._engine.has_adapter(name):
                    await self._engine.unload_adapter(name)
            for name, entry in wanted.items():
                if entry is None:
                    continue
                try:
                    await asyncio.to_thread(self._load, name, entry, await entry.files)
                except PlayheadError as error:
                    self._failures[name] = error
                except (OSError, MemoryError, RayError) as error:
                    self._failures[name] = EngineError(f"a replica cannot load it: {error!r}")
            self._unmet = {name: wanted[name] for name in self._failures}
            self._version = latest

    async def answer(self, request: Forwarded) -> Answer:
        """Returns the whole reply to a request that went to every replica."""
        _, head, *pieces = [piece async for piece in self.stream(request)]
        assert isinstance(head, Head)
        body = b"".join(piece for piece in pieces if isinstance(piece, bytes))
        return Answer(self._number(), os.getpid(), head.status, body)

    async def stream(self, request: Forwarded) -> AsyncIterator[Head | Work | bytes | None]:
        """Yields None to say that it has the request, then the reply's head and its body.

        Chunks that are ready together go as one.
        """
        if self._engine.has_stopped():
            os._exit(1)  # Ray would send it requests until it had failed three health checks.
        yield None
        await self._make_up_for(request)
        sent: asyncio.Queue[Message | None] = asyncio.Queue()
        unread = [{"type": "http.request", "body": request.body}]

        async def receive() -> Message:
            return unread.pop() if unread else await asyncio.Future[Message]()

        scope: dict[str, Any] = {
            "type": "http",
            "method": request.method,
            "path": request.path,
            "query_string": request.query,
            "headers": request.headers,
            "caller": request.caller,
        }
        running = asyncio.ensure_future(self._app(scope, receive, sent.put))
        running.add_done_callback(lambda task: sent.put_nowait(None))
        try:
            while True:
                messages = [await sent.get()]
                while not sent.empty():
                    messages.append(sent.get_nowait())
                for piece in _pieces([message for message in messages if message], scope["call"]):
                    yield piece
                if messages[-1] is None:
                    return
        finally:
            running.cancel()

    async def fill(self, routed: RoutedOrder) -> AsyncIterator[Parcel | PlayheadError]:
        """Computes a prompt for a decode replica, and yields the blocks that it has ordered."""
        assert self._filler
        if self._engine.has_stopped():
            os._exit(1)
        await self._make_up_for(routed)
        async with aclosing(self._filler.fill(routed.order)) as parcels:
            async for parcel in parcels:
                yield parcel

    async def _make_up_for(self, call: Forwarded | RoutedOrder) -> None:
        """Applies any change that a call expects, and that came while this replica was starting."""
        self._due = call.weights_serial, call.adapters_version
        if self._weights.record.serial < call.weights_serial:
            await self._sync_weights()
        if self._version < call.adapters_version:
            await asyncio.shield(self._catch_up(call.adapters_version))

    def _load(self, name: str, entry: Entry, files: dict[str, bytes]) -> None:
        with tempfile.TemporaryDirectory() as root:
            for file, content in files.items():
                path = Path(root, file)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            folder = Folder(entry.path, Path(root))
            self._engine.adapter_table.load(name, folder, entry.pinned, replace=True)

    async def __del__(self) -> None:
        if hasattr(self, "_engine"):
            await asyncio.to_thread(self._engine.close)


def _pieces(messages: list[Message], call: Call) -> Iterator[Head | Work | bytes]:
    if messages and "status" in messages[0]:
        yield Head(messages[0]["status"], messages[0]["headers"], call.meter.missing)
    if call.work:  # Before the last of the body, after which the client may hang up.
        yield call.work
    if body := b"".join(message.get("body", b"") for message in messages):
        yield body
