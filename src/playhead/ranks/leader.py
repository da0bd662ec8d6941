"""Rank 0's side: it gathers the others, agrees the sizes with them, and notices if one goes."""

import hmac
import logging
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from playhead.backends.contract import Backend, DeviceMemory, Layout, Program, ReadWeight
from playhead.checkpoint.weights import StoredRows
from playhead.errors import SettingsError
from playhead.plan.model import Configured
from playhead.plan.settings import Settings
from playhead.ranks.channel import Channel, Message
from playhead.ranks.identity import identity
from playhead.ranks.mirror import Mirror
from playhead.ranks.processes import JOIN_SECONDS, Orders, Processes, meeting_point

if TYPE_CHECKING:
    from playhead.ranks.group import Group

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.2
_HELLO_SECONDS = 5
# Nothing is sent on "life", since TCP probes for a host that has vanished only when it is idle.
_PURPOSES = ("steps", "adapters", "life")


class Leader:
    def __init__(self, configured: Configured, settings: Settings, backend: Backend) -> None:
        self.processes = Processes(backend.platform, settings)
        self.lost: str | None = None
        self.weight_bytes: list[int] = []  # On each rank.
        self._configured = configured
        self._settings = settings
        self._backend = backend
        self._channels: dict[tuple[str, int], Channel] = {}
        self._files = ExitStack()
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._look, name="playhead-ranks", daemon=True)
        self._on_loss: Callable[[str], None] | None = None
        self._group: Group

    def gather(self, threads: int, memory: DeviceMemory) -> DeviceMemory:
        """Returns the least memory that any rank has."""
        settings, own = self._settings, identity(self._configured, self._backend)
        # Ranks on other machines could not know a secret, so then the network must be trusted.
        token = secrets.token_hex() if settings.nnodes == 1 else ""
        with _listen(*meeting_point(settings)) as listener:
            self._host, port = listener.getsockname()[:2]
            folder = str(self._configured.folder.path)
            for rank in range(1, settings.local_ranks):
                self.processes.start(Orders(rank, self._host, port, token, folder, threads))
            if settings.nnodes > 1:
                log.warning("waiting at %s:%d for the other nodes", self._host, port)
            self._accept_all(listener, token)
        shared = replace(settings, device=self._backend.platform.name, backend=self._backend.name)
        if shared.speculation and shared.speculation.method == "NEXTN":
            shared = replace(shared, speculative_draft_model_path=None)
        self._tell({"settings": vars(shared)})
        replies = self._replies()
        for rank, reply in enumerate(replies, 1):
            for what, ours in own.items():
                if (theirs := reply["identity"][what]) != ours:
                    raise SettingsError(f"rank {rank}'s {what} is {theirs}, but rank 0's is {ours}")
        return DeviceMemory(*map(min, memory, *(reply["memory"] for reply in replies)))

    def record(self, layout: Layout, read: ReadWeight) -> Program:
        from playhead.ranks.group import Group, join_store, open_store

        backend = self._backend
        if self._settings.nnodes == 1:
            folder = self._files.enter_context(TemporaryDirectory(prefix="playhead-"))
            store = join_store(self._host, where := f"{folder}/store")
        else:
            listener = _listen(self._host, 0)
            where = listener.getsockname()[1]
            store = open_store(listener)
        self._tell({"store": where, "capacity": vars(layout.capacity), "dtype": layout.dtype})
        self._group = Group(backend.platform, store, 0, self._settings.tp_size, self._host)
        program = backend.record(layout, read, self._group.exchange)
        self.weight_bytes = [sum(map(backend.weight_bytes, layout.weights()))]
        self.weight_bytes += [reply["weights"] for reply in self._replies()]

        def get_ready(show_progress: bool) -> str:
            self._watcher.start()
            self._tell({})
            how = program.get_ready(show_progress)
            self._replies()
            return how

        rows = StoredRows(self._configured.open_weights())
        self._mirror = Mirror(program, layout, rows, self._all("steps"), self._all("adapters"))
        return replace(self._mirror.program(), get_ready=get_ready)

    def watch(self, on_loss: Callable[[str], None]) -> None:
        self._on_loss = on_loss
        if self.lost:
            on_loss(self.lost)

    def _look(self) -> None:
        ranks = {channel.socket: rank for rank, channel in enumerate(self._all("life"), 1)}
        while not self._closing.is_set():
            with suppress(OSError):
                self._mirror.forget_dropped()
            if gone := select.select([*ranks], [], [], _LOOK_SECONDS)[0]:
                self.lost = f"rank {ranks[gone[0]]} has gone"
                log.error("%s", self.lost)
                if self._on_loss:
                    self._on_loss(self.lost)
                self._group.abort()
                break

    def close(self) -> None:
        self._closing.set()
        if self._watcher.is_alive():
            self._watcher.join()
        for channel in self._channels.values():
            with suppress(OSError):
                if self._on_loss and not self.lost:  # Or the other nodes should fail too.
                    channel.send({})
            channel.close()
        self.processes.close()
        self._files.close()
        vars(self).pop("_mirror", None)

    def _accept_all(self, listener: socket.socket, token: str) -> None:
        wanted = {(use, rank) for use in _PURPOSES for rank in range(1, self._settings.tp_size)}
        deadline = time.monotonic() + JOIN_SECONDS
        while missing := wanted - self._channels.keys():
            if (rank := self.processes.failed()) or time.monotonic() > deadline:
                raise SettingsError(f"rank {rank or min(missing)[1]} has not started")
            if select.select([listener], [], [], _LOOK_SECONDS)[0]:
                channel = Channel(listener.accept()[0])
                channel.socket.settimeout(_HELLO_SECONDS)
                with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
                    hello, _ = channel.receive(most_arrays=0)
                    place = hello["purpose"], hello["rank"]
                    if hmac.compare_digest(hello["token"], token) and place in missing:
                        channel.socket.settimeout(None)
                        self._channels[place] = channel
                        continue
                channel.close()

    def _all(self, purpose: str) -> list[Channel]:
        return [self._channels[purpose, rank] for rank in range(1, self._settings.tp_size)]

    def _tell(self, message: Mapping[str, Any]) -> None:
        for channel in self._all("steps"):
            with suppress(OSError):  # Reading its reply will say which it was.
                channel.send(message)

    def _replies(self) -> list[Message]:
        replies = []
        for rank, channel in enumerate(self._all("steps"), 1):
            try:
                replies.append(channel.receive()[0])
            except OSError as error:
                raise SettingsError(f"rank {rank} has gone while it started") from error
            if "error" in replies[-1]:
                raise SettingsError(f"rank {rank}: {replies[-1]['error']}")
        return replies


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise SettingsError(f"--dist-init-addr: cannot listen on {host}:{port}: {error}") from error
