"""Rank 0: it gathers the other ranks, and notices if one goes."""

import logging
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from playhead.backends.contract import (
    Backend,
    DeviceMemory,
    Layout,
    Program,
    ReadWeight,
    StagedWeights,
)
from playhead.checkpoint.weights import StoredRows
from playhead.errors import SettingsError
from playhead.runtime.parallel.channel import Channel, Message
from playhead.runtime.parallel.group import Group, make_group
from playhead.runtime.parallel.handshake import (
    TO_RANK_0,
    Gatekeeper,
    Place,
    Purpose,
    shared_secret,
)
from playhead.runtime.parallel.heartbeats import Loss, await_loss
from playhead.runtime.parallel.identity import identity
from playhead.runtime.parallel.links import admit_all, callers, listen, make_links
from playhead.runtime.parallel.mirror import Mirror, Peer
from playhead.runtime.parallel.pipeline import Pipeline
from playhead.runtime.parallel.processes import FollowerConfig, FollowerProcesses, meeting_point
from playhead.runtime.parallel.stage import as_stage
from playhead.runtime.plan.model import ModelSpec
from playhead.runtime.reloading import Checkpoint
from playhead.settings import Settings

log = logging.getLogger(__name__)

_FORGET_SECONDS = 0.2
_NOTICE_SECONDS = 2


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
        self._watcher = threading.Thread(target=self._listen, name="playhead-ranks", daemon=True)
        self._forgetter = threading.Thread(target=self._forget, name="playhead-forget", daemon=True)
        self._on_loss: Callable[[str], None] | None = None
        self._group: Group | None = None

    def gather(self, threads: int, memory: DeviceMemory) -> DeviceMemory:
        """Waits for every rank, checks that they match, and returns the least memory of any."""
        settings = self._settings
        with listen(*meeting_point(settings)) as listener:
            host, port = listener.getsockname()[:2]
            folder = str(self._spec.folder.path)
            for rank in range(1, settings.local_ranks):
                self.processes.start(
                    FollowerConfig(rank, host, port, self._secret, folder, threads)
                )
            if settings.nnodes > 1:
                log.warning("waiting at %s:%d for the other nodes", host, port)
            ranks = range(1, settings.ranks)
            places = [Place(purpose, rank) for purpose in TO_RANK_0 for rank in ranks]
            places += [Place(Purpose.NODE, r) for r in ranks if r % settings.local_ranks == 0]
            self._admit(listener, places)
            replies = self._share_settings()
            self._tell({"addresses": [(host, port), *(reply["address"] for reply in replies)]})
            self._admit(listener, callers(0, settings))
        sizes = [memory, *(DeviceMemory(*reply["memory"]) for reply in replies)]
        return DeviceMemory(min(each.total for each in sizes), min(each.free for each in sizes))

    def _share_settings(self) -> list[Message]:
        """Sends the settings, and returns each rank's reply once it is found to match this one."""
        settings, own = self._settings, identity(self._spec, self._backend)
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
        return replies

    def record(self, layout: Layout, read: ReadWeight) -> Program:
        """Has every rank record its shard, and returns a program that drives them all."""
        backend, settings = self._backend, self._settings
        self._tell({"capacity": vars(layout.capacity), "dtype": layout.dtype})
        links = make_links(0, settings, self._channels)
        if links.collectives:
            self._group = make_group(backend, 0, settings, links.collectives)
        exchange = self._group.exchange if self._group else None
        program = as_stage(backend.record(layout, read, exchange), layout, links)
        replies = self._replies()
        self.weight_bytes = [sum(map(backend.weight_bytes, layout.weights()))]
        self.weight_bytes += [reply["weights"] for reply in replies]

        def get_ready(show_progress: bool) -> str:
            self._watcher.start()
            self._forgetter.start()
            self._tell({})
            how = program.get_ready(show_progress)
            self._replies()
            return how

        rows = StoredRows(self._spec.open_weights())
        steps, adapters = self._all(Purpose.STEPS), self._all(Purpose.ADAPTERS)
        sizes = (reply["block_bytes"] for reply in replies)
        peers = [*map(Peer, steps, adapters, self._all(Purpose.BLOCKS), sizes)]
        if links.previous:
            stored = rows if links.collectives else None
            self._mirror: Mirror = Pipeline(program, layout, stored, peers, settings.tp_size)
        else:
            self._mirror = Mirror(program, layout, rows, peers)
        return replace(self._mirror.program(), get_ready=get_ready)

    def stage_weights(self, checkpoint: Checkpoint, sample: str) -> StagedWeights:
        """Has every rank stage its share of a folder, or raises if any cannot."""
        return self._mirror.stage_weights(checkpoint, sample)

    def watch(self, on_loss: Callable[[str], None]) -> None:
        """Sets the function to call, with the reason, when a rank is lost."""
        self._on_loss = on_loss
        if self.lost:
            on_loss(self.lost)

    def finds_loss(self) -> bool:
        """Whether a step has failed because a rank is lost, which may take a moment to show."""
        self._watcher.join(_NOTICE_SECONDS)
        return bool(self.lost)

    def _listen(self) -> None:
        lives, timeout = self._all(Purpose.LIFE), self._settings.watchdog_timeout
        if loss := await_loss(lives, timeout, self._closing.is_set):
            self._lose(loss)

    def _forget(self) -> None:
        """Has the ranks free dropped adapters. Not on the watcher: a frozen rank may block it."""
        while not self._closing.wait(_FORGET_SECONDS):
            with suppress(OSError):
                self._mirror.forget_dropped()

    def _lose(self, loss: Loss) -> None:
        self.lost = f"rank {loss.rank} has gone: {self._cause(loss)}"
        log.error("%s", self.lost)
        if self._on_loss:
            self._on_loss(self.lost)
        self._mirror.broken = True
        if self._group:
            self._group.abort()
        for channel in self._channels.values():
            channel.interrupt()
        self.processes.give_up_on(loss.rank)

    def _cause(self, loss: Loss) -> str:
        node = loss.rank // self._settings.local_ranks
        if isinstance(loss.cause, str):
            return loss.cause
        if isinstance(loss.cause, TimeoutError):
            return f"node {node} no longer answers"
        return self.processes.cause_of_exit(loss.rank) or f"its process has ended, on node {node}"

    def close(self) -> None:
        self._closing.set()
        if self._watcher.is_alive():
            self._watcher.join()
        if self._forgetter.is_alive():
            self._forgetter.join(_NOTICE_SECONDS)
        if mirror := vars(self).pop("_mirror", None):
            mirror.close()
        for channel in self._channels.values():
            with suppress(OSError):
                if self._on_loss and not self.lost:  # Or the other nodes should fail too.
                    channel.send({})
            channel.close()
        self.processes.close()
        if self._group:  # Last, since NCCL waits for the other ranks.
            self._group.close()

    def _admit(self, listener: socket.socket, places: Sequence[Place]) -> None:
        admit_all(Gatekeeper(listener, places, self._secret), self._channels, self.processes.failed)

    def _all(self, purpose: Purpose) -> list[Channel]:
        return [self._channels[Place(purpose, rank)] for rank in range(1, self._settings.ranks)]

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
