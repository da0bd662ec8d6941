"""A front-end process: HTTP, templates, encoding and detokenising. It imports no PyTorch."""

import asyncio
import gc
import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import NoReturn

from playhead.errors import EngineError
from playhead.frontend.core_client import ModelInfo
from playhead.frontend.dispatcher import Dispatcher
from playhead.frontend.frontend import Frontend
from playhead.messages import Report
from playhead.server.app import create_app
from playhead.server.config import ServerConfig
from playhead.server.frontends.accepting import Share, SharingServer
from playhead.server.frontends.channel import Channel
from playhead.server.frontends.remote import RemoteCore, RemoteLedger, RemoteStore
from playhead.server.frontends.texts import PackedAdapter, Unpacker
from playhead.server.http.access import Access
from playhead.server.http.connections import ConnectionLimits
from playhead.server.http.guard import Traffic
from playhead.server.http.keys import KeyTable
from playhead.server.http.listening import Tls
from playhead.server.http.logs import LogSettings, start_logging
from playhead.server.http.shutdown import GOODBYE_SECONDS
from playhead.server.http.tenancy import Tenancy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerConfig:
    """A front end's settings. They come on its standard input, since they hold the API keys."""

    server: ServerConfig
    access: Access
    tls: Tls | None
    connections: ConnectionLimits
    log: LogSettings
    autoloads: bool


AdapterChanges = Mapping[str, PackedAdapter | None]  # None: it has been unloaded.


class Worker:
    """A front end's side of its channel: the calls that the supervisor makes, `start` first."""

    def __init__(
        self, config: WorkerConfig, texts: Unpacker, channel: Channel, share: Share
    ) -> None:
        self._config = config
        self._texts = texts
        self._channel = channel
        self._share = share
        self._traffic = Traffic()
        self._serving: asyncio.Task[None] | None = None

    async def start(self, info: ModelInfo, adapters: AdapterChanges) -> None:
        config = self._config
        self._core = RemoteCore(self._channel, info, self._texts.base)
        self._dispatcher = Dispatcher(self._core)
        await self.update_adapters(adapters)
        engine = Frontend(self._core, self._dispatcher)
        autoload = self._core.autoload if config.autoloads else None
        tenancy = Tenancy(RemoteLedger(self._channel), autoload)
        responses = RemoteStore(self._channel)
        self._service = config.server.service(engine, config.access, tenancy, responses)
        app = create_app(self._service, self._traffic, abort=self._core.abort)
        self._server = SharingServer(app, config.tls, config.connections, self._share)
        gc.freeze()  # Or each full collection would pause the streams to walk all of this.
        self._serving = asyncio.create_task(self._server.serve_until_stopped())
        self._serving.add_done_callback(lambda task: self._channel.close())

    def receive(self, report: Report) -> None:
        self._core.failure = report.failure
        self._dispatcher.receive(report)

    async def update_adapters(self, changes: AdapterChanges) -> None:
        for name, packed in changes.items():
            entry = self._texts.unpack_adapter(packed) if packed else None
            self._core.registry.assign(name, entry)

    def replace_keys(self, table: KeyTable) -> None:
        assert self._config.access.key_file
        self._config.access.key_file.table = table

    async def abort(self, ids: Set[str] | None) -> int:
        return await self._service.abort(ids)

    async def ping(self) -> None:
        """Answers, to show that the event loop is not stuck."""

    async def drain(self) -> int:
        return await self._traffic.drain()

    def stop(self) -> None:
        self._server.stop()

    async def finish(self) -> None:
        """Once the channel has closed, tells the clients that are waiting why no reply comes."""
        if not self._serving:
            return
        if not self._serving.done():
            problem = "the step loop's process has gone"
            log.error("%s; front-end process %d is exiting", problem, os.getpid())
            self.receive(Report(failure=EngineError(problem)))
            await self.drain()
            self.stop()
        await self._serving


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    place, listener_fd, counts_fd, connection_fd = map(int, sys.argv[1:5])
    share = Share(socket.socket(fileno=listener_fd), counts_fd, place)
    try:
        config, text = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):  # The server has failed to start, and says why.
        os._exit(1)
    threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    start_logging(config.log)
    texts = Unpacker(text, config.server.settings)

    async def run() -> NoReturn:
        channel = Channel(socket.socket(fileno=connection_fd))
        worker = Worker(config, texts, channel, share)
        await channel.open(worker)
        await channel.closed.wait()
        try:
            await worker.finish()
        except Exception:
            log.exception("front-end process %d has failed", os.getpid())
            _exit(1)
        _exit(0)

    asyncio.run(run())


def _exit(status: int) -> NoReturn:
    """Exits without its threads, which may be waiting for answers that will not come."""
    logging.shutdown()
    os._exit(status)


def _exit_with_supervisor() -> NoReturn:
    """Exits once standard input ends with the supervisor, however busy the event loop is."""
    os.read(sys.stdin.fileno(), 1)
    time.sleep(GOODBYE_SECONDS)
    os._exit(1)
