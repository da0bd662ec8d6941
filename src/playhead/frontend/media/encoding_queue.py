"""Runs an encoder on one part at a time, and remembers the embeddings of recent ones."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial

from playhead.errors import EngineClosedError
from playhead.frontend.media.encoder import Encoder, IsUnwanted, OpenedPart, UnwantedError
from playhead.frontend.workers import POLL_SECONDS, Lane, in_lane, yield_point
from playhead.runtime.daemon_threads import DaemonThreads
from playhead.runtime.plan.model import ModelSpec
from playhead.step import Supplied


class EncodingQueue:
    """The one thread that encodes. Parts are never batched, so none affects another's bits.

    Embeddings are reused only under an equal cache salt, so that no tenant can learn from timing
    what another has sent.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._thread = DaemonThreads(1, "playhead-encoder")
        self._closed = threading.Event()
        self._lock = threading.RLock()
        # Oldest first. It is not one of cachetools', which a bare GPU image lacks.
        self._cache: OrderedDict[tuple[str, str | None], Sequence[Supplied]] = OrderedDict()
        self._cached_bytes = 0
        self._updates = 0  # Of the model's weights.
        self._installed = 0  # Those of them that the encoder's thread has come to.

    def encode(self, part: OpenedPart, salt: str | None) -> None:
        """Sets `part.supplied`. The work stops if the caller is abandoned or interrupted."""
        if self._recall(part, salt):  # It need not wait for other requests' parts.
            return
        left = threading.Event()

        def is_unwanted() -> bool:
            return left.is_set() or self._closed.is_set()

        with in_lane(Lane.ENCODER):
            try:
                done = self._thread.submit(partial(self._encode, part, salt, is_unwanted))
                while not (done.done() or wait([done], POLL_SECONDS).done):
                    yield_point()
                if done.cancelled():
                    raise EngineClosedError("the engine has closed")
                done.result()
            finally:
                left.set()

    def stage(self, spec: ModelSpec) -> Callable[[], None]:
        """Reads other weights, and returns a call that turns to them and waits for no part."""
        install = self._encoder.stage(spec)

        def install_in_turn() -> None:
            install()
            self._installed += 1

        def swap() -> None:
            with self._lock:
                self._updates += 1
                self.forget()
                self._thread.submit(install_in_turn)

        return swap

    def refresh(self, salts: Mapping[OpenedPart, str | None]) -> Future[None] | None:
        """Starts to encode again those parts that older weights have encoded, if there are any."""
        stale = [part for part in salts if part.updates != self._updates]

        def encode_all() -> None:
            for part in stale:
                self._encode(part, salts[part], self._closed.is_set)

        return self._thread.submit(encode_all) if stale else None

    def forget(self) -> None:
        with self._lock:
            self._cache.clear()
            self._cached_bytes = 0

    def close(self) -> None:
        self._closed.set()
        self._thread.close()
        self._encoder.close()

    def _encode(self, part: OpenedPart, salt: str | None, is_unwanted: IsUnwanted) -> None:
        if self._recall(part, salt):
            return
        try:
            if is_unwanted():
                raise UnwantedError
            part.supplied, part.updates = part.encode(is_unwanted), self._installed
        except UnwantedError:
            raise EngineClosedError("the engine has closed") from None  # Or else nobody sees this.
        with self._lock:
            if part.updates != self._updates:
                return
            self._cache[part.digest, salt] = part.supplied
            self._cached_bytes += _size(part.supplied)
            # The newest stays even if it is too large, or each turn would encode it again.
            while self._cached_bytes > self._encoder.cache_bytes and len(self._cache) > 1:
                self._cached_bytes -= _size(self._cache.popitem(last=False)[1])

    def _recall(self, part: OpenedPart, salt: str | None) -> bool:
        with self._lock:
            if supplied := self._cache.get((part.digest, salt)):
                self._cache.move_to_end((part.digest, salt))
                part.supplied, part.updates = supplied, self._updates
        return bool(supplied)


def _size(supplied: Sequence[Supplied]) -> int:
    return sum(each.rows.nbytes for each in supplied)
