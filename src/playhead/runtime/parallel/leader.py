"""Rank 0 of tensor parallelism: it gathers the other ranks, and notices if one goes."""

import logging
import selectors
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from playhead.backends.contract import Backend, DeviceMemory, Layout, Program, ReadWeight
from playhead.checkpoint.weights import StoredRows
from playhead.errors import SettingsError
from playhead.runtime.parallel.channel import Channel, Message
from playhead.runtime.parallel.group import Group, make_group
from playhead.runtime.parallel.handshake import (
    JOIN_SECONDS,
    Gatekeeper,
    Place,
    Purpose,
    shared_secret,
)
from playhead.runtime.parallel.identity import identity
from playhead.runtime.parallel.mirror import Mirror
from playhead.runtime.parallel.processes import FollowerConfig, FollowerProcesses, meeting_point
from playhead.runtime.plan.model import ModelSpec
from playhead.settings import Settings

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


class Leader:
    """Starts the followers, agrees the sizes with them, and keeps their connections."""

    def __init__(self, spec: ModelSpec, settings: Settings, backend: Backend) -> None:
        self._secret = shared_secret(settings)
        self.processes = FollowerProcesses(backend.platform, settings)
        self.lost: str | None = None
        self.weight_bytes: list[int] = []  # On each rank.
        self._spec = spec
        self._settings = settings
        self._backend = backend
        self._channels: dict[Place, Channel] = {}
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._poll, name="playhead-ranks", daemon=True)
        self._on_loss: Callable[[str], None] | None = None
        self._group: Group | None = None

    def gather(self, threads: int, memory: DeviceMemory) -> DeviceMemory:
        """Waits for every rank, checks that they match, and returns the least memory of any."""
        settings, own = self._settings, identity(self._spec, self._backend)
        with _listen(*meeting_point(settings)) as listener:
            host, port = listener.getsockname()[:2]
            folder = str(self._spec.folder.path)
            for rank in range(1, settings.local_ranks):
                self.processes.start(
                    FollowerConfig(rank, host, port, self._secret, folder, threads)
                )
            if settings.nnodes > 1:
                log.warning("waiting at %s:%d for the other nodes", host, port)
            self._admit_all(listener)
        shared = replace(settings, device=self._backend.platform.name, backend=self._backend.name)
        if shared.speculation and shared.speculation.method == "NEXTN":
            shared = replace(shared, speculative_draft_model_path=None)
        if not self._spec.model.vision:
            shared = replace(shared, max_images=0)
        self._tell({"settings": vars(shared)})
        replies = self._replies()
        for rank, reply in enumerate(replies, 1):
            for what, ours in own.items():
                theirs = reply["identity"][what]
                if theirs != ours:
                    raise SettingsError(f"rank {rank}'s {what} is {theirs}, but rank 0's is {ours}")
        sizes = [memory, *(DeviceMemory(*reply["memory"]) for reply in replies)]
        return DeviceMemory(min(each.total for each in sizes), min(each.free for each in sizes))

    def record(self, layout: Layout, read: ReadWeight) -> Program:
        """Has every rank record its shard, and returns a program that drives them all."""
        backend = self._backend
        self._tell({"capacity": vars(layout.capacity), "dtype": layout.dtype})
        collectives = self._all(Purpose.COLLECTIVES)
        self._group = make_group(backend, 0, self._settings, collectives)
        program = backend.record(layout, read, self._group.exchange)
        self.weight_bytes = [sum(map(backend.weight_bytes, layout.weights()))]
        self.weight_bytes += [reply["weights"] for reply in self._replies()]

        def get_ready(show_progress: bool) -> str:
            self._watcher.start()
            self._tell({})
            how = program.get_ready(show_progress)
            self._replies()
            return how

        rows = StoredRows(self._spec.open_weights())
        steps, adapters = self._all(Purpose.STEPS), self._all(Purpose.ADAPTERS)
        self._mirror = Mirror(program, layout, rows, steps, adapters)
        return replace(self._mirror.program(), get_ready=get_ready)

    def watch(self, on_loss: Callable[[str], None]) -> None:
        """Sets the function to call, with the reason, when a rank is lost."""
        self._on_loss = on_loss
        if self.lost:
            on_loss(self.lost)

    def _poll(self) -> None:
        """Watches each rank's idle connection, which turns readable only when it breaks."""
        with selectors.DefaultSelector() as selector:
            for rank, channel in enumerate(self._all(Purpose.LIFE), 1):
                selector.register(channel.socket, selectors.EVENT_READ, rank)
            while not (self._closing.is_set() or self.lost):
                with suppress(OSError):
                    self._mirror.forget_dropped()
                if readable := selector.select(_POLL_SECONDS):
                    key, _ = readable[0]
                    self._lose(key.data)

    def _lose(self, rank: int) -> None:
        assert self._group
        self.lost = f"rank {rank} has gone"
        log.error("%s", self.lost)
        if self._on_loss:
            self._on_loss(self.lost)
        self._mirror.broken = True
        self._group.abort()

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
        if self._group:  # Last, since NCCL waits for the other ranks.
            self._group.close()
        vars(self).pop("_mirror", None)

    def _admit_all(self, listener: socket.socket) -> None:
        ranks = range(1, self._settings.tp_size)
        places = [Place(purpose, rank) for purpose in Purpose for rank in ranks]
        deadline = time.monotonic() + JOIN_SECONDS
        with closing(Gatekeeper(listener, places, self._secret)) as gatekeeper:
            while gatekeeper.missing:
                failed = self.processes.failed()
                if failed or time.monotonic() > deadline:
                    late = min(place.rank for place in gatekeeper.missing)
                    raise SettingsError(f"rank {failed or late} has not started")
                self._channels |= gatekeeper.admit(_POLL_SECONDS)

    def _all(self, purpose: Purpose) -> list[Channel]:
        return [self._channels[Place(purpose, rank)] for rank in range(1, self._settings.tp_size)]

    def _tell(self, message: Mapping[str, Any]) -> None:
        for channel in self._all(Purpose.STEPS):
            with suppress(OSError):  # Reading its reply will say which it was.
                channel.send(message)

    def _replies(self) -> list[Message]:
        replies = []
        for rank, channel in enumerate(self._all(Purpose.STEPS), 1):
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
