"""Runs a vision tower in a child process, for the `cpu` backend.

The engine's process then never imports PyTorch, and its step loop shares no GIL with a decoder or
a tower. The child has a lower priority, so that running streams keep most of the cores.
"""

import os
import subprocess
import sys
import threading
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from playhead.adapters.tower import TowerAdapter
from playhead.backends.platforms import PLATFORMS
from playhead.checkpoint.tensors import Floats
from playhead.errors import EngineError, PlayheadError
from playhead.frontend.media.encoder import IsUnwanted, UnwantedError
from playhead.frontend.media.tower_spec import TowerSpec
from playhead.frontend.workers import POLL_SECONDS
from playhead.models.vision.base import ImageLayout

_NICENESS = 3  # A third of a core that the steps want too.
_STOP = None


class TowerProcess:
    """A `TowerRunner` that starts its child for the first image, and again if that has died."""

    def __init__(self, spec: TowerSpec) -> None:
        self.spec = spec
        self._lock = threading.Lock()
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    def run(
        self, file: bytes, layout: ImageLayout, adapter: TowerAdapter | None, unwanted: IsUnwanted
    ) -> list[Floats]:
        try:
            pipe = self._connect()
            pipe.send((file, layout, adapter))
            has_stopped = False
            while not pipe.poll(POLL_SECONDS):
                if not has_stopped and unwanted():
                    pipe.send(_STOP)
                    has_stopped = True
            answer: list[Floats] | Exception = pipe.recv()
        except (OSError, EOFError) as error:
            self.close()
            if unwanted():
                raise UnwantedError from error
            raise EngineError(
                "the vision tower's process has died; send the image again"
            ) from error
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        with self._lock:
            if self._child:
                process, _ = self._child
                process.kill()
                process.wait()
                self._child = None

    def _connect(self) -> Connection:
        with self._lock:
            if not self._child or self._child[0].poll() is not None:
                ours, theirs = Pipe()
                with theirs:
                    process = subprocess.Popen(
                        [sys.executable, "-P", "-c", f"import {__name__} as child; child.main()"],
                        stdin=theirs.fileno(),
                        stdout=subprocess.DEVNULL,
                        env=os.environ | _environment(self.spec.threads),
                        process_group=0,  # Ctrl-C is for the server.
                    )
                self._child = process, ours
                ours.send(self.spec)
            return self._child[1]


def _environment(threads: int) -> dict[str, str]:
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "OMP_NUM_THREADS": str(threads),
        "OMP_WAIT_POLICY": "passive",  # A thread that spins would take a core from the steps.
        "TRANSFORMERS_VERBOSITY": "error",
    }


def main() -> None:
    """The child. It answers each image, and ends when the engine's process does."""
    os.nice(_NICENESS)
    pipe = Connection(sys.stdin.fileno())
    try:
        spec = pipe.recv()
        from playhead.backends.device.runtime import Runtime
        from playhead.frontend.media.local_tower import LocalTower

        tower = LocalTower(spec, Runtime(PLATFORMS["cpu"]))
        while True:
            if (work := pipe.recv()) is not _STOP:
                file, layout, adapter = work
                try:  # Only `_STOP` can come meanwhile.
                    pipe.send(tower.run(file, layout, adapter, pipe.poll))
                except (PlayheadError, UnwantedError) as error:
                    pipe.send(error)
    except (EOFError, ConnectionError):
        return
