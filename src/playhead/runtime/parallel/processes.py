"""Starts and watches the followers of one machine. Each ends when its standard input does."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec

from playhead.backends.platforms import Platform
from playhead.errors import SettingsError
from playhead.settings import Settings

_FOLLOWER = "playhead.runtime.parallel.follower"
_EXIT_SECONDS = 5  # For all together.
_REAP_SECONDS = 1


@dataclass(frozen=True)
class FollowerConfig:
    """A follower's arguments. They go on its standard input, which other users cannot read."""

    rank: int
    host: str
    port: int
    secret: str = field(repr=False)
    model: str
    threads: int


class FollowerProcesses:
    """The child processes that run this machine's ranks, other than rank 0."""

    def __init__(self, platform: Platform, settings: Settings) -> None:
        flag = "--tp-size" if settings.tp_size > 1 else "--pp-size"
        if platform.name not in ("cpu", "cuda"):
            raise SettingsError(f"{flag} needs --device cpu or cuda, not {platform.name}")
        if platform.name == "cuda" and not find_spec("torch"):
            raise SettingsError(f"{flag} needs torch: {platform.install}")
        self._local = settings.local_ranks
        self._devices = _visible_devices(flag, self._local) if platform.name == "cuda" else []
        self._children: dict[int, subprocess.Popen[bytes]] = {}

    def start(self, config: FollowerConfig) -> None:
        env = dict(os.environ)
        place = config.rank % self._local
        if self._devices:  # Its own GPU comes first. The others stay visible for direct copies.
            env["CUDA_VISIBLE_DEVICES"] = ",".join(self._devices[place:] + self._devices[:place])
        child = self._children[config.rank] = subprocess.Popen(
            [sys.executable, "-P", "-m", _FOLLOWER],
            stdin=subprocess.PIPE,
            bufsize=0,
            env=env,
            start_new_session=True,  # Ctrl-C is for rank 0, which drains first.
        )
        assert child.stdin
        child.stdin.write(json.dumps(vars(config)).encode() + b"\n")

    def failed(self) -> int | None:
        """Returns the rank of a process that has exited with an error, or None."""
        return next((rank for rank, child in self._children.items() if child.poll()), None)

    def cause_of_exit(self, rank: int) -> str:
        """Says how a rank that has gone ended. Empty if it is not of this machine."""
        with suppress(KeyError, subprocess.TimeoutExpired):
            code = self._children[rank].wait(_REAP_SECONDS)
            if code == -signal.SIGKILL:
                return "it was killed by SIGKILL, as when memory runs out"
            return f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        return ""

    def give_up_on(self, rank: int) -> None:
        """Kills a lost rank of this machine, unless it ends by itself once it has logged why."""
        if child := self._children.get(rank):
            _end(child, time.monotonic() + _REAP_SECONDS)

    def wait(self, dismissed: threading.Event) -> None:
        """Waits until all have ended, one has failed, or they are no longer needed."""
        while self.failed() is None and any(c.poll() is None for c in self._children.values()):
            if dismissed.wait(0.1):
                self._end_all()

    def close(self) -> None:
        for child in self._children.values():
            assert child.stdin
            child.stdin.close()
        self._end_all()

    def _end_all(self) -> None:
        deadline = time.monotonic() + _EXIT_SECONDS
        for child in self._children.values():
            _end(child, deadline)


def _end(child: subprocess.Popen[bytes], deadline: float) -> None:
    with suppress(subprocess.TimeoutExpired):
        child.wait(max(0, deadline - time.monotonic()))
    child.kill()
    child.wait()


def meeting_point(settings: Settings) -> tuple[str, int]:
    """Returns the host and port on which rank 0 listens. Port 0 picks a free one."""
    if not settings.dist_init_addr:
        return "127.0.0.1", 0
    host, _, port = settings.dist_init_addr.removeprefix("tcp://").rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise SettingsError(f"--dist-init-addr {settings.dist_init_addr}: must be HOST:PORT")
    return host.strip("[]"), int(port)


def _visible_devices(flag: str, needed: int) -> list[str]:
    """Lists the GPUs, from this thread's current one on: that is the first rank's."""
    from playhead.backends.device.runtime import count_devices, current_index

    if (found := count_devices("cuda")) < needed:
        raise SettingsError(f"{flag} needs {needed} GPUs on this machine, which has {found}")
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = listed.split(",") if listed else [*map(str, range(found))]
    first = current_index("cuda")
    return devices[first:] + devices[:first]
