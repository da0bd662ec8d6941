"""The prefill side: runs each order as a request, and reads its blocks out as they are computed."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count
from queue import Empty, SimpleQueue
from typing import NamedTuple

from playhead.core.cache.cache import FULL
from playhead.core.cache.digests import DigestChain
from playhead.core.cache.radix import Entry, Node
from playhead.core.cache.transfer import Key, Reading, part_of
from playhead.core.disaggregation.metrics import TransferMetrics
from playhead.core.disaggregation.order import BEAT_SECONDS, NO_PORT, OTHER_MODEL, Order, Parcel
from playhead.core.loop import StepLoop
from playhead.core.scheduler.request import Request
from playhead.core.tracker import Client
from playhead.errors import EngineError
from playhead.messages import AdapterRef, Cancel, CoreRequest, MediaRef, Submission
from playhead.step import Sampling, Supplied

_MOST_UNSENT = 512 << 20  # Bytes, of all orders. Beyond them, blocks wait in the pool.
_PAUSED = "it is paused, or its weights are being updated"


class _Embeddings(NamedTuple):
    """What a `MediaRef` stands for: here, all of a prompt's images and audio."""

    supplied: Sequence[Supplied]


class Export:
    """An order that is being filled. One thread takes its parcels, and any may close it."""

    def __init__(self, order: Order, id: int, loop: StepLoop, end: Callable[[int], None]) -> None:
        self.order = order
        self.ids = range(id, id + 1)  # Of its request.
        self.started = time.monotonic()
        self.outcome = "cancelled"
        self.read_bytes = self.taken_bytes = 0  # The loop's thread counts one, the taker the other.
        self.cached_tokens = 0
        self.readings: SimpleQueue[Reading | EngineError] = SimpleQueue()
        self._untaken = len(order.keys)
        self._loop = loop
        self._end = end

    def take(self) -> Parcel | None:
        """Waits for a beat at most. Returns None after the last parcel, or raises `EngineError`."""
        if not self._untaken:
            return None
        try:
            reading = self.readings.get(timeout=BEAT_SECONDS)
        except Empty:
            if not (fault := self._loop.admission.fault):
                return Parcel()
            reading = EngineError(fault)
        if isinstance(reading, EngineError):
            self.outcome = "failed"
            raise reading
        pieces = reading()
        self.taken_bytes += sum(piece.contents.nbytes for piece in pieces)
        self._untaken -= len(pieces)
        if self._untaken:
            self._loop.wake()  # There may be room to read more now.
        else:
            self.outcome = "done"
        return Parcel(pieces, self.cached_tokens)

    def close(self) -> None:
        self._loop.call(partial(self._end, self.ids.start))


@dataclass
class _Progress:
    """What the loop's thread knows of an export whose blocks have not all been read."""

    request: Request
    batches: deque[Sequence[Key]]
    pages: int
    # Once all is computed it is held, since its request may end before it has been read.
    path: Sequence[Node] = ()
    entries: Sequence[Entry] = ()


class PrefillRole:
    """Fills orders. Only the loop's thread may call `between_steps` and `close`."""

    def __init__(
        self, loop: StepLoop, longest: int, find_adapter: Callable[[str], AdapterRef | None]
    ) -> None:
        """`longest` is the most tokens of a request. `find_adapter` goes by digest."""
        self.closing = ExitStack()  # Of whatever brings it orders.
        self.is_reachable = False  # Until there is such a thing.
        self._loop = loop
        self._transfers = loop.transfers
        self._cache = loop.transfers.cache
        self._longest = longest
        self._find_adapter = find_adapter
        self._ids = count()
        self._open: dict[int, Export] = {}
        self._unread: dict[Export, _Progress] = {}
        self._metrics = TransferMetrics(loop.metrics.registry, self._open.__len__, self.problems)
        self._client = Client(lambda report: None)  # The token that it draws is of no use.
        loop.call(partial(loop.tracker.connect, self._client))

    def problems(self) -> list[str]:
        return [] if self.is_reachable else [NO_PORT]

    def check_identity(self, identity: object) -> None:
        if identity != self._cache.version[0]:
            raise EngineError(OTHER_MODEL)

    def start(self, order: Order) -> Export:
        """Queues an order, or raises a `PlayheadError` that says why it cannot be filled here."""
        loop, request = self._loop, self._request_for(order)
        export = Export(order, next(self._ids), loop, self._end)
        submission = Submission(export.ids, export.started, [request], order.share)
        begin = partial(self._begin, export, submission)
        with loop.admission.reserve(1, order.tenant):
            loop.admission.enter(1, order.tenant, partial(loop.call, begin))
        return export

    def between_steps(self) -> None:
        """Reads what is new. It comes between a commit and the next step's evictions."""
        room = _MOST_UNSENT - sum(
            each.read_bytes - each.taken_bytes for each in self._open.values()
        )
        for export, progress in [*self._unread.items()]:
            before = export.read_bytes
            try:
                self._advance(export, progress, room)
            except EngineError as error:
                self._fail(export, error)
            room -= export.read_bytes - before

    def close(self) -> None:
        self.closing.close()  # Takers find the loop's fault by themselves.

    def _request_for(self, order: Order) -> CoreRequest:
        self.check_identity(order.identity)
        if len(order.tokens) >= self._longest:
            raise EngineError("its --context-length or its KV cache is too small for the prompt")
        if any(end - start > self._cache.capacity.tokens for start, end in order.uncut):
            raise EngineError("its --chunked-prefill-size is too small for the prompt's images")
        adapter = self._find_adapter(order.adapter) if order.adapter else None
        if order.adapter and not adapter:
            raise EngineError("it lacks the request's adapter; load adapters on both sides")
        media = [MediaRef(0, self._loop.handles.add(_Embeddings(order.supplied)))]
        return CoreRequest(
            prompt=order.tokens,
            max_tokens=1,
            sampling=Sampling(),
            stop_ids=frozenset(),
            cache_salt=order.salt,
            score_prompt=False,
            vocab=order.vocab,
            bans=(),
            watched=False,
            adapter=adapter,
            media=media,
            matcher=None,
            uncut=order.uncut,
            tenant=order.tenant,
            priority=order.priority,
        )

    def _begin(self, export: Export, submission: Submission) -> None:
        id, keys = export.ids.start, export.order.keys
        self._loop.tracker.start(self._client, submission)
        self._open[id] = export
        request, last = self._client.entries[id].request, keys[-1]
        if self._loop.gate.is_holding:
            self._fail(export, EngineError(_PAUSED))
        elif self._chain(request).lasting[last.page] != last.digest:
            self._fail(export, EngineError(OTHER_MODEL))
        else:
            batches = deque(self._transfers.batches(keys))
            self._unread[export] = _Progress(request, batches, last.page + 1)

    def _chain(self, request: Request) -> DigestChain:
        long_rope = self._cache.capacity.takes_long_rope(request.prompt_length)
        return request.chain(self._cache.version, long_rope)

    def _advance(self, export: Export, progress: _Progress, room: int) -> None:
        self.check_identity(export.order.identity)  # Its weights may have been replaced.
        request, batches = progress.request, progress.batches
        running = self._loop.scheduler.running.get(request)
        computed = running.table.shared if running else []
        if not progress.path and (request.finish or len(computed) >= progress.pages):
            self._hold(progress)
        if not progress.path and self._loop.gate.is_frozen:  # A decode server need not wait it out.
            raise EngineError(_PAUSED)
        path = progress.path or computed
        if path and not export.read_bytes:
            export.cached_tokens = request.cached_tokens or 0
        # An order may always have one batch on its way, so that a slow reader stalls no other.
        while batches and (room > 0 or export.read_bytes == export.taken_bytes):
            keys = batches[0]
            if not (progress.path or all(k.group == FULL and k.page < len(path) for k in keys)):
                return
            found = [(key, part) for key in keys if (part := part_of(path[key.page], key.group))]
            export.readings.put(self._transfers.read(found))
            size = sum(map(self._transfers.size, batches.popleft()))
            export.read_bytes += size
            room -= size
            self._metrics.sent_bytes.inc(size)
        if not batches:
            self._stop_reading(export)

    def _hold(self, progress: _Progress) -> None:
        tree, chain = self._cache.tree, self._chain(progress.request)
        path = [
            node for digest in chain.between(0, progress.pages) if (node := tree.nodes.get(digest))
        ]
        if len(path) < progress.pages:
            raise EngineError("its request has failed or was aborted, or its cache was flushed")
        places = self._cache.entries_to_resume(progress.pages)
        entries = [entry for page, group in places if (entry := path[page].entries[group])]
        if len(entries) < len(places):
            raise EngineError("its cache had no room to keep the state at the prompt's end")
        tree.hold(path)
        for entry in entries:
            tree.hold_entry(entry)
        progress.path, progress.entries = path, entries

    def _fail(self, export: Export, error: EngineError) -> None:
        export.readings.put(error)
        self._stop_reading(export)
        self._loop.tracker.apply(self._client, Cancel(export.ids))

    def _stop_reading(self, export: Export) -> None:
        if progress := self._unread.pop(export, None):
            for entry in progress.entries:
                self._cache.tree.release_entry(entry)
            self._cache.tree.release(progress.path)

    def _end(self, id: int) -> None:
        if export := self._open.pop(id, None):
            self._stop_reading(export)
            self._metrics.note_end(export.outcome, time.monotonic() - export.started)
            if export.outcome != "done":  # Or it is within a step of its own end.
                self._loop.tracker.apply(self._client, Cancel(export.ids))
