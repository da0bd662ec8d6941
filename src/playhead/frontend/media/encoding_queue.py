"""Runs an encoder on one part at a time, and remembers the embeddings of recent ones."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from playhead.errors import EngineClosedError
from playhead.frontend.media.encoder import Encoder, IsUnwanted, OpenedPart, UnwantedError
from playhead.frontend.workers import POLL_SECONDS, Lane, in_lane, yield_point
from playhead.step import Supplied


class EncodingQueue:
    """The one thread that encodes. Parts are never batched, so none affects another's bits.

    Embeddings are reused only under an equal cache salt, so that no tenant can learn from timing
    what another has sent.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._thread = ThreadPoolExecutor(1, "playhead-encoder")
        self._closed = threading.Event()
        self._lock = threading.Lock()
        # Oldest first. It is not one of cachetools', which a bare GPU image lacks.
        self._cache: OrderedDict[tuple[str, str | None], Sequence[Supplied]] = OrderedDict()
        self._cached_bytes = 0

    def encode(self, part: OpenedPart, salt: str | None) -> None:
        """Sets `part.supplied`. The work stops if the caller is abandoned or interrupted."""
        if self._recall(part, salt):  # It need not wait for other requests' parts.
            return
        left = threading.Event()
        with in_lane(Lane.ENCODER):
            try:
                done = self._thread.submit(
                    self._encode, part, salt, lambda: left.is_set() or self._closed.is_set()
                )
                while not wait([done], POLL_SECONDS).done:
                    yield_point()
                done.result()
            finally:
                left.set()

    def close(self) -> None:
        self._closed.set()
        self._encoder.close()

    def _encode(self, part: OpenedPart, salt: str | None, is_unwanted: IsUnwanted) -> None:
        if self._recall(part, salt):
            return
        assert part.encode
        try:
            if is_unwanted():
                raise UnwantedError
            part.supplied, part.encode = part.encode(is_unwanted), None
        except UnwantedError:
            raise EngineClosedError("the engine has closed") from None  # Or else nobody sees this.
        with self._lock:
            self._cache[part.digest, salt] = part.supplied
            self._cached_bytes += _size(part.supplied)
            # The newest stays even if it is too large, or each turn would encode it again.
            while self._cached_bytes > self._encoder.cache_bytes and len(self._cache) > 1:
                self._cached_bytes -= _size(self._cache.popitem(last=False)[1])

    def _recall(self, part: OpenedPart, salt: str | None) -> bool:
        with self._lock:
            if supplied := self._cache.get((part.digest, salt)):
                self._cache.move_to_end((part.digest, salt))
                part.supplied, part.encode = supplied, None
        return bool(part.supplied)


def _size(supplied: Sequence[Supplied]) -> int:
    return sum(each.rows.nbytes for each in supplied)
