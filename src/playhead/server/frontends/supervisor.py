"""Keeps the front ends running, from the main thread of the core's process."""

import asyncio
import logging
import signal
import socket
from collections.abc import Awaitable, Callable, Iterable, Sequence, Set
from contextlib import closing, suppress
from typing import TypeVar

from playhead.engine.core import EngineCore
from playhead.errors import EngineError, PlayheadError
from playhead.frontend.outputs import AdapterInfo
from playhead.frontend.served_model import ServedModel
from playhead.frontend.workers import Workers
from playhead.messages import Report
from playhead.server.apis.adapters import AdapterHost
from playhead.server.frontends.accepting import Share, make_counts
from playhead.server.frontends.channel import Channel, ChannelClosedError
from playhead.server.frontends.process import WorkerProcess
from playhead.server.frontends.session import Session
from playhead.server.frontends.texts import PackedAdapter, pack, pack_adapter
from playhead.server.frontends.worker import AdapterChanges, Worker, WorkerConfig
from playhead.server.http.keys import KeyTable
from playhead.server.http.shutdown import GOODBYE_SECONDS, drain
from playhead.server.http.tenancy import Tenancy
from playhead.server.response_store import MemoryStore, ResponseStore

log = logging.getLogger(__name__)

T = TypeVar("T")

_LEAST_TIMEOUT_SECONDS = 10  # A front end is silent while it builds an adapter's tokenizer.
_START_SECONDS = 300
_POLL_SECONDS = 0.1
_PING_SECONDS = 1


class Supervisor:
    """Starts the front ends, replaces one that dies or is stuck, and drains them on a signal."""

    def __init__(self, count: int, listener: socket.socket, config: WorkerConfig) -> None:
        self.responses: ResponseStore = MemoryStore()
        self._config = config
        self._counts = make_counts(count)
        self._shares = [Share(listener, self._counts.fileno(), place) for place in range(count)]
        self._processes = [WorkerProcess(share) for share in self._shares]
        self._channels: set[Channel] = set()
        self._workers = Workers()
        self._keys_sent: dict[Channel, KeyTable] = {}
        self._started = 0
        self._stopping = False
        self._interrupted = False
        self._forced = False

    def share_text(self, model: ServedModel) -> None:
        """Has the front ends build their tokenizers."""
        for process in self._processes:
            process.configure(self._config, pack(model))

    def close(self) -> None:
        for process in self._processes:
            process.end()
            process.connection.close()
        self._counts.close()

    async def serve(
        self,
        core: EngineCore,
        adapters: AdapterHost,
        tenancy: Tenancy,
        drain_seconds: float,
        on_ready: Callable[[], None],
    ) -> int:
        """Serves until a signal or a lost rank, and returns the exit status.

        Raises if a front end cannot start.
        """
        self._core = core
        self._adapters = adapters
        self._tenancy = tenancy
        for each in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(each, self._on_signal, each)
        keepers = [asyncio.create_task(self._keep_running(i)) for i in range(len(self._processes))]

        def goes_on() -> bool:
            return not (self._stopping or core.has_lost_rank() or any(k.done() for k in keepers))

        while goes_on() and self._started < len(keepers):
            await asyncio.sleep(_POLL_SECONDS / 10)
        if goes_on():
            on_ready()
        while goes_on():
            self._share_keys()
            await asyncio.sleep(_POLL_SECONDS)

        self._stopping = True
        await drain(self._count_active, drain_seconds, lambda: self._forced, core.close)
        for channel in self._channels:
            channel.tell(Worker.stop)
        ended, _ = await asyncio.wait(keepers, timeout=2 * GOODBYE_SECONDS)
        for keeper in ended:
            keeper.result()
        return 128 + signal.SIGINT if self._interrupted else int(core.has_lost_rank())

    async def load_adapter(
        self, name: str, path: str, pinned: bool | None, load_inplace: bool
    ) -> AdapterInfo:
        host = self._adapters
        info = await host.load_adapter(name, path, pinned=pinned, load_inplace=load_inplace)
        await self._publish(name)
        return info

    async def unload_adapter(self, name: str) -> None:
        await self._adapters.unload_adapter(name)
        await self._publish(name)

    async def autoload(self, names: Sequence[str]) -> bool:
        assert self._tenancy.autoload
        if found := await self._tenancy.autoload(names):
            await self._publish(*names)
        return found

    async def abort(self, ids: Set[str] | None) -> int:
        return sum(await self._ask_all(lambda channel: channel.ask(Worker.abort, ids)))

    def _share_keys(self) -> None:
        """Sends the keys of `--api-key-file` to each front end that has older ones."""
        if key_file := self._config.access.key_file:
            table = key_file.table
            for channel in self._channels:
                if self._keys_sent.get(channel) is not table:
                    channel.tell(Worker.replace_keys, table)
                    self._keys_sent[channel] = table

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGINT:
            self._interrupted, self._forced = True, self._stopping
        self._stopping = True

    async def _keep_running(self, place: int) -> None:
        """Keeps one front end running, replacing its process whenever that ends."""
        while True:
            process = self._processes[place]
            has_started = await self._serve_process(process)
            status = await asyncio.to_thread(process.end)
            if self._stopping:
                return
            if not has_started:
                raise EngineError(
                    f"a front-end process could not start (status {status}); see the log, or "
                    "serve from one process with --api-server-count 0"
                )
            message = "front-end process %d has ended (status %d) with its requests; replacing it"
            log.error(message, process.pid, status)
            self._processes[place] = WorkerProcess(self._shares[place])
            self._processes[place].configure(self._config, pack(self._core.served_model))

    async def _serve_process(self, process: WorkerProcess) -> bool:
        """Serves a front end until it is gone or stuck. Returns whether it ever took requests."""
        core = self._core
        channel = Channel(process.connection, owns_handles=True)
        has_started = False
        timeout = max(core.info.settings.watchdog_timeout, _LEAST_TIMEOUT_SECONDS)

        def send(report: Report) -> None:
            channel.tell(Worker.receive, report)

        with closing(Session(core, self, self._tenancy, self._workers, send)) as session:
            await channel.open(session)
            self._channels.add(channel)
            self._share_keys()  # They may have changed since the process was started.
            try:
                async with asyncio.timeout(_START_SECONDS):
                    await channel.ask(Worker.start, core.info, self._pack(core.adapters))
                has_started = True
                self._started += 1
                while True:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_PING_SECONDS):
                            await channel.closed.wait()
                    async with asyncio.timeout(timeout):
                        await channel.ask(Worker.ping)
            except TimeoutError:
                log.error("front-end process %d does not answer", process.pid)
            except PlayheadError:  # It has gone, or has logged why it cannot start.
                pass
            finally:
                self._channels.remove(channel)
                self._keys_sent.pop(channel, None)
                channel.close()
                await channel.closed.wait()  # For its last calls, which may start requests.
        return has_started

    def _pack(self, names: Iterable[str]) -> AdapterChanges:
        """Returns what the names stand for now, so that the last message on a name is right."""
        changes: dict[str, PackedAdapter | None] = {}
        for name in names:
            entry = self._core.registry.get(name)
            changes[name] = pack_adapter(entry, self._core.served_model) if entry else None
        return changes

    async def _publish(self, *names: str) -> None:
        await self._ask_all(lambda channel: channel.ask(Worker.update_adapters, self._pack(names)))

    async def _count_active(self) -> int:
        try:
            async with asyncio.timeout(_PING_SECONDS):
                return sum(await self._ask_all(lambda channel: channel.ask(Worker.drain)))
        except TimeoutError:  # One that is slow to answer may well be busy.
            return 1

    async def _ask_all(self, ask: Callable[[Channel], Awaitable[T]]) -> list[T]:
        """Calls every front end, and returns the answers of those that do not die first."""
        answers = []

        async def ask_one(channel: Channel) -> None:
            with suppress(ChannelClosedError):
                answers.append(await ask(channel))

        await asyncio.gather(*map(ask_one, self._channels))
        return answers
