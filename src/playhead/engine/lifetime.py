"""Opens and closes an engine's core, so that neither Ctrl-C nor a stale reference keeps memory."""

import os
import threading
import traceback
from typing import TypeVar
from weakref import WeakSet

from playhead.engine.core import EngineCore
from playhead.engine.shield import shielded
from playhead.frontend.dispatcher import AsyncStream, Stream
from playhead.settings import Settings

S = TypeVar("S", Stream, AsyncStream)


class OpenStreams:
    """The streams that an engine has given out, for as long as anyone keeps them."""

    def __init__(self) -> None:
        self._streams: WeakSet[Stream | AsyncStream] = WeakSet()
        self._lock = threading.Lock()

    def add(self, stream: S) -> S:
        with self._lock:
            self._streams.add(stream)
        return stream

    def drop_jobs(self) -> None:
        with self._lock:
            for stream in self._streams:
                stream.drop_job()


def open_core(model: str | os.PathLike[str], settings: Settings, show_progress: bool) -> EngineCore:
    try:
        return EngineCore(os.fspath(model), settings, show_progress)
    except KeyboardInterrupt as interrupt:
        # A notebook keeps the traceback, whose frames hold the weights that were read so far.
        traceback.clear_frames(interrupt.__traceback__)
        raise


def close_core(core: EngineCore, streams: OpenStreams) -> None:
    """Frees the core, and what its streams hold of it. Ctrl-C does not stop this halfway."""

    def close() -> None:
        core.close()
        streams.drop_jobs()
        core.release()

    shielded(close)
