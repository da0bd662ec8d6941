"""A stand-in for the runner that checks every read and write of the cache.

A slot holds a hash of its namespace, its set of frequencies and every token up to it, and the next
token follows from that hash. So a page that is lost, stale or wrongly shared changes a result, and
is caught as read.
"""

import zlib
from collections import Counter, deque
from itertools import groupby

from playhead.core.cache.pages import PageCache
from playhead.core.scheduler.request import Request
from playhead.core.scheduler.scheduler import Scheduler
from playhead.step import PAGE_SIZE, SPARE_PAGE, Capacity, Sampling, ScoredToken

VOCAB = 5


def states(namespace, tokens, long_rope=False):
    state = zlib.crc32(repr((namespace, long_rope)).encode())
    return [state := hash((state, token)) for token in tokens]


def score(state, token=None):
    return ScoredToken(state % VOCAB if token is None else token, -(state % 1000))


def make_request(prompt, max_tokens, salt=0, stop_ids=(), score_prompt=False, adapter=None):
    # The seed carries the salt to the simulation.
    sampling = Sampling(seed=salt)
    return Request(prompt, max_tokens, sampling, frozenset(stop_ids), salt, score_prompt, adapter)


def continuation(request, tokens, count, short_context=0):
    """The `count` tokens that truly follow `tokens`."""
    short, long = (states(request.namespace, tokens, kind)[-1] for kind in (False, True))
    following = []
    for length in range(len(tokens), len(tokens) + count):
        following.append(score(long if 0 < short_context < length else short))
        short, long = (hash((state, following[-1].id)) for state in (short, long))
    return following


class Simulation:
    def __init__(
        self, tokens=64, seats=8, pages=64, in_flight=1, share_prefixes=True, adapters=2, **device
    ):
        self.capacity = Capacity(
            tokens, tokens, seats, 4096, pages + 1, adapters=adapters, **device
        )
        self.cache = PageCache(pages + 1, share_prefixes)
        self.scheduler = Scheduler(self.capacity, self.cache, self._ready, self._size)
        self.evicted = {}  # Adapters, and how many more times each must be asked for.
        self.in_flight = in_flight
        self.steps = deque()
        self.rows = {}
        self.computed = 0
        self._slots = {}
        self._seats = {}

    def _size(self, adapter):
        return self.capacity.adapter_bytes and 1 + ord(adapter[0]) % self.capacity.adapter_bytes

    def _ready(self, adapter):
        self._reading = self._reading or self.evicted.get(adapter, 0) > 0
        self.evicted[adapter] = self.evicted.get(adapter, 0) - 1
        return self.evicted[adapter] < 0

    def add(self, request):
        self.rows[request] = []
        if not request.finish:
            self.scheduler.add(request)
        return request

    def turn(self):
        """A step runs as late as it can: only when it is about to be committed."""
        self._reading = False
        step = self.scheduler.schedule()
        if step:
            self.steps.append(step)
        else:
            assert self.steps or self._reading or self.scheduler.idle, "stuck"
        if self.steps and (not step or len(self.steps) == self.in_flight):
            result = self._run(self.steps.popleft())
            progress = self.scheduler.commit([token.id for token in result])
            for request, rows in progress.scored:
                self.rows[request] += [result[row] for row in rows]
            for request, row in zip(progress.requests, progress.rows, strict=True):
                self.rows[request].append(result[row])
        self.audit()
        return step

    def drain(self):
        for _ in range(100_000):
            if self.scheduler.idle:
                assert self.cache.available == self.cache.size
                return
            self.turn()
        raise AssertionError("a request never ended")

    def _run(self, step):
        tokens = sum(span.end - span.start for span in step)
        assert tokens <= self.capacity.tokens
        assert self.capacity.pads or tokens in self.capacity.buckets
        assert len({span.seat for span in step}) == len(step)
        runs = [adapter for adapter, _ in groupby(span.adapter for span in step) if adapter]
        assert len(runs) == len(set(runs)) <= self.capacity.adapters
        assert sum(map(self._size, runs)) <= self.capacity.adapter_bytes
        in_tree = {node.page for node in self._nodes()}
        for span in step:
            self._write(span, in_tree)
        return [row for span in step for row in self._read(span)]

    def _write(self, span, in_tree):
        assert span.start < span.end
        assert 0 <= span.seat < self.capacity.seats
        if span.admission:
            self._seats[span.seat] = span.admission, dict(enumerate(span.admission.tokens)), {}
        _, history, table = self._seats[span.seat]
        table.update(enumerate(span.changed_pages, span.first_changed_page))
        history.update(enumerate(span.drafts, span.end - len(span.drafts)))
        written = self._states(span)
        for position in range(span.start, span.end):
            page = table[position // PAGE_SIZE]
            assert page != SPARE_PAGE
            assert page not in in_tree, "a shared page is written"
            self._slots[page, position % PAGE_SIZE] = written[position]
        self.computed += span.end - span.start

    def _read(self, span):
        admission, history, table = self._seats[span.seat]
        read = [self._slots[table[i // PAGE_SIZE], i % PAGE_SIZE] for i in range(span.end)]
        assert read == self._states(span)
        for position in range(span.end - span.rows, span.end):
            given = position + 1 < admission.prompt_length
            row = score(read[position], history[position + 1] if given else None)
            history[position + 1] = row.id
            yield row

    def _states(self, span):
        admission, history, _ = self._seats[span.seat]
        tokens = [history[i] for i in range(span.end)]
        return states((span.adapter, admission.sampling.seed), tokens, admission.long_rope)

    def _nodes(self):
        stack = list(self.cache.tree.root.children.values())
        while stack:
            node = stack.pop()
            stack += node.children.values()
            yield node

    def audit(self):
        """Each page has one owner: the pool, the tree or one request."""
        tables = [running.table for running in self.scheduler.running.values()]
        nodes = list(self._nodes())
        owned = [page for table in tables for page in table.pages[len(table.shared) :]]
        owned += [node.page for node in nodes] + self.cache.pool._returned
        assert len(owned) == len(set(owned))
        if not self.steps:  # Or some pages are waiting for a step to end.
            assert sorted(owned) == list(range(1, self.cache.pool.touched + 1))
            holders = Counter(node for table in tables for node in table.shared)
            assert all(node.holders == holders[node] for node in nodes)
        assert self.cache.pool.touched <= self.cache.size
