"""The decode side: orders the blocks that a waiting request lacks, and puts them in as they come.

Whatever goes wrong, the import ends, and the request computes what has not arrived.
"""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from contextlib import closing
from dataclasses import replace
from functools import partial

from playhead.core.cache.transfer import Import, Key
from playhead.core.disaggregation.metrics import TransferMetrics
from playhead.core.disaggregation.order import NO_PEERS, Order, Parcel, PrefillPeer
from playhead.core.loop import StepLoop
from playhead.core.scheduler.request import Request
from playhead.core.scheduler.seats import JOB
from playhead.core.tiers.chores import Chores
from playhead.core.tiers.loading import Touch
from playhead.errors import PlayheadError
from playhead.runtime.daemon_threads import DaemonThreads
from playhead.settings import Settings
from playhead.step import PAGE_SIZE

log = logging.getLogger(__name__)

_AHEAD = 8  # Parcels of one order that are received while a step runs.
_REST_SECONDS = 15  # With no order for a server that was silent, since each would wait for it.
_LONGEST_PROBLEM = 300
_ROUTING_TOKENS = 256  # Prompts that share so many go to one server, if it is no busier.


class DecodeRole:
    """Has prefill servers compute its prompts. The loop's thread calls it, and others fetch."""

    def __init__(self, loop: StepLoop, settings: Settings, touch: Touch) -> None:
        self._loop = loop
        self._settings = settings
        self._transfers = loop.transfers
        self._peers: Sequence[PrefillPeer] = ()
        self._orders: Counter[PrefillPeer] = Counter()  # That are open, by their first choice.
        self._resting_until: dict[PrefillPeer, float] = {}  # Of those that were silent last.
        self._last_problem: dict[PrefillPeer, str] = {}
        self._metrics = TransferMetrics(
            loop.metrics.registry, lambda: self._orders.copy().total(), self.problems
        )
        self._chores = Chores(partial(loop.call, lambda: None))
        # A page's first touch can cost several times its copy, and need not be the loop's.
        self._touches = DaemonThreads(1, "playhead-touch")
        self._touch = touch
        self._transfers.prefill_source = self._order  # With no peers too, to count what fails.

    def connect(self, peers: Sequence[PrefillPeer]) -> None:
        """Names the only servers that it will ever call. Any thread may call this, at start."""
        self._peers = peers

    def problems(self) -> list[str]:
        if not self._peers:
            return [NO_PEERS]
        return [f"{peer.name}: {problem}" for peer, problem in self._last_problem.copy().items()]

    def between_steps(self) -> None:
        self._chores.run()

    def close(self) -> None:
        self._transfers.prefill_source = None
        self._chores.close()
        self._touches.close(wait=True)

    def _order(self, arriving: Import) -> None:
        request = arriving.origin
        assert isinstance(request, Request)
        if not (peers := self._ranked(request)):
            self._metrics.note_end("failed", 0)
            arriving.end()
            return
        adapter, salt = request.namespace
        # The prefill server needs nothing after the first token whose logits are wanted here.
        end = request.uncut.next_cut(request.next_row)
        supplied = [each for each in request.supplied if each.start < end]
        end = max([end, *(each.start + len(each.rows) for each in supplied)])
        order = Order(
            identity=self._transfers.cache.version[0],
            keys=arriving.lacking(),
            tokens=request.tokens[:end],
            adapter=adapter,
            salt=None if salt is None else str(salt),
            supplied=supplied,
            uncut=[each for each in request.uncut.ranges if each[0] < end],
            vocab=request.vocab,
            tenant=request.tenant,
            priority=self._settings.urgency(request.priority),  # Which is its own inverse.
            share=request.branches[JOB][-1],
        )
        self._orders[peers[0]] += 1
        self._touches.submit(partial(self._touch, arriving.blocks))
        # In a pool's queue, one tenant's order would wait for all of another's long prompts.
        fetch = partial(self._fetch, arriving, order, peers, started := time.monotonic())
        try:
            threading.Thread(target=fetch, name="playhead-fetch", daemon=True).start()
        except RuntimeError as error:
            log.warning("a prompt is computed without a prefill server: %s", error)
            self._end(arriving, 0, peers[0], started)

    def _ranked(self, request: Request) -> list[PrefillPeer]:
        """Returns the servers to try: the router's choice first, and else the least busy."""
        hint, now = request.prefill_hint, time.monotonic()
        prefix = hash((request.namespace, *request.tokens[:_ROUTING_TOKENS]))

        def rank(peer: PrefillPeer) -> tuple[int, int, int]:
            return -peer.fit(*hint) if hint else 0, self._orders[peer], hash((prefix, peer.name))

        return sorted((p for p in self._peers if self._resting_until.get(p, 0) <= now), key=rank)

    def _fetch(
        self, arriving: Import, order: Order, peers: Sequence[PrefillPeer], started: float
    ) -> None:
        """Asks each server in turn for what those before it have not sent."""
        lacking, pages = deque(order.keys), order.keys[-1].page + 1
        try:
            for peer in peers:
                if lacking and arriving.is_open and self._may_call(peer):
                    self._try(peer, arriving, replace(order, keys=[*lacking]), lacking)
        except CancelledError:  # The loop has stopped.
            return
        except Exception:
            log.exception("a prompt's blocks could not be fetched, so it is computed here")
        self._chores.submit(
            partial(self._end, arriving, 0 if lacking else pages, peers[0], started)
        )

    def _may_call(self, peer: PrefillPeer) -> bool:
        """After a server's rest, one order finds out whether it is back. Others do not wait."""
        now, until = time.monotonic(), self._resting_until.get(peer)
        if until is not None and until <= now:
            self._resting_until[peer] = now + _REST_SECONDS
        return until is None or until <= now

    def _try(self, peer: PrefillPeer, arriving: Import, order: Order, lacking: deque[Key]) -> None:
        """Takes from `lacking` each key whose piece has been handed to the loop."""
        puts: deque[Future[None]] = deque()
        try:
            with closing(peer.fetch(order)) as parcels:
                for parcel in parcels:
                    self._resting_until.pop(peer, None)
                    if not arriving.is_open:
                        return
                    puts.append(self._chores.submit(partial(self._put, arriving, parcel)))
                    for _ in parcel.pieces:
                        lacking.popleft()
                    if len(puts) > _AHEAD:
                        puts.popleft().result()
            self._last_problem.pop(peer, None)
        except (OSError, PlayheadError) as error:
            problem = str(error)[:_LONGEST_PROBLEM]
            if isinstance(error, TimeoutError):
                cause = problem or "timed out"
                problem = f"it does not answer ({cause}), and gets no order for {_REST_SECONDS} s"
                self._resting_until[peer] = time.monotonic() + _REST_SECONDS
            else:
                self._resting_until.pop(peer, None)
            if self._last_problem.get(peer) != problem:
                self._last_problem[peer] = problem
                log.warning("a prompt is computed without %s: %s", peer.name, problem)

    def _put(self, arriving: Import, parcel: Parcel) -> None:
        self._loop.admission.note_progress()  # A loop that waits for a long prompt is not stuck.
        if not (parcel.pieces and arriving.is_open):
            return
        cached = max(arriving.cached * PAGE_SIZE, parcel.cached_tokens)
        arriving.hit_tokens = min(arriving.hit_tokens, cached)
        if arriving.put(parcel.pieces):
            self._metrics.received_bytes.inc(sum(each.contents.nbytes for each in parcel.pieces))
        else:
            log.warning("a prefill server has sent blocks that do not fit; they are computed here")
            arriving.end()

    def _end(self, arriving: Import, pages: int, first_choice: PrefillPeer, started: float) -> None:
        """`pages` are those that the request can resume from, or 0 if some have not come."""
        self._orders[first_choice] -= 1
        outcome = "cancelled" if not arriving.is_open else "done" if pages else "failed"
        if outcome == "done":
            self._metrics.received_tokens.inc((pages - arriving.cached) * PAGE_SIZE)
        self._metrics.note_end(outcome, time.monotonic() - started)
        arriving.end()
