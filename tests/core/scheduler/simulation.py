"""A scheduler with a stand-in for the runner, which checks every read and write of the pool.

A slot holds a hash of its namespace, its set of frequencies and every token up to it, and the next
token follows from that hash. Each block of a recurrent state holds such a hash too, and a log. So
a block that is lost, stale, wrongly shared or resumed from the wrong place is caught as it is read.
"""

import copy
import pickle
import zlib
from collections import Counter, deque
from itertools import groupby
from typing import NamedTuple

import numpy as np

from playhead.core.cache.cache import BlockCache
from playhead.core.cache.transfer import Transfers
from playhead.core.scheduler.request import Request
from playhead.core.scheduler.scheduler import Scheduler
from playhead.frontend.label_tree import LabelTree
from playhead.step import PAGE_SIZE, SPARE_BLOCK, Capacity, Sampling, ScoredToken, StateMove

VOCAB = 5
LOOKAHEAD = 20
BLOCK_BYTES = 1024


def states(namespace, tokens, long_rope=False):
    state = zlib.crc32(repr((namespace, long_rope)).encode())
    return [state := hash((state, token)) for token in tokens]


def score(state, token=None):
    return ScoredToken(state % VOCAB if token is None else token, -(state % 1000))


def make_request(prompt, max_tokens, salt=0, stop_ids=(), score_prompt=False, adapter=None, **more):
    # The seed carries the salt to the simulation.
    sampling = Sampling(seed=salt)
    stops = frozenset(stop_ids)
    return Request(prompt, max_tokens, sampling, stops, salt, score_prompt, adapter, **more)


def make_tree(stem, tails, salt=0, adapter=None, **more):
    """A request that scores each tail after the stem, and the logprobs that it must get."""
    tree = LabelTree(stem, tails)
    request = make_request(stem, 1, salt, adapter=adapter, segments=tree.segments, **more)

    def expected(short_context=0):
        long_rope, scores = 0 < short_context < len(stem) + max(map(len, tails)), {}
        for tail, places in zip(tails, tree.places, strict=True):
            hashes = states(request.namespace, [*stem, *tail], long_rope)[len(stem) - 1 :]
            scores |= zip(places, map(score, hashes, tail), strict=True)
        return scores

    return request, expected


def continuation(request, tokens, count, short_context=0):
    """The `count` tokens that truly follow `tokens`."""
    short, long = (states(request.namespace, tokens, kind)[-1] for kind in (False, True))
    following = []
    for length in range(len(tokens), len(tokens) + count):
        following.append(score(long if 0 < short_context < length else short))
        short, long = (hash((state, following[-1].id)) for state in (short, long))
    return following


class StoredState(NamedTuple):
    column: int
    position: int
    hash: int
    log: dict  # By position modulo the lookahead: the hash there.


class Seat(NamedTuple):
    admission: object
    history: dict
    pages: dict  # By table and page.
    state: list


class Model:
    """Runs steps on a pool of blocks that hold hashes."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.computed = self.saves = self.restores = self.folds = self.forks = 0
        self._blocks = {}  # A page is a dict by position in it.
        self._seats = {}
        self.uncut = {}  # By seat.

    def run(self, step, in_tree=frozenset()):
        """Does each phase for all spans before the next, as a backend does."""
        for span in step:
            self._take(span)
        self._copy([(s.state.restore, self._seats[s.seat].state) for s in step if s.state], in_tree)
        forked = [span.admission.copies for span in step if span.admission]
        self._copy(filter(None, forked), in_tree)
        for span in step:
            self._write_pages(span, in_tree)
            self._scan(span, in_tree)
        rows = [row for span in step for row in self._read(span)]
        self._copy([(self._seats[s.seat].state, s.state.save) for s in step if s.state], in_tree)
        return rows

    def read(self, blocks):
        pickled = b"".join(pickle.dumps(self._blocks.get(b)).ljust(BLOCK_BYTES) for b in blocks)
        return lambda: np.frombuffer(pickled, np.uint8).reshape(len(blocks), BLOCK_BYTES)

    def write(self, blocks, contents):
        assert SPARE_BLOCK not in blocks
        self._blocks.update(zip(blocks, map(pickle.loads, contents), strict=True))

    def check_snapshots(self, path):
        """Each is of its node's own position, whether or not anything ever resumes from it."""
        for pages, node in enumerate(path, 1):
            if snapshot := node.entries[-1]:
                positions = {self._blocks[block].position for block in snapshot.blocks}
                assert snapshot.lag >= 0
                assert positions == {pages * PAGE_SIZE - snapshot.lag}

    def _take(self, span):
        assert span.start < span.end
        assert 0 <= span.seat < self.capacity.seats
        if span.admission:
            self._seats[span.seat] = Seat(
                span.admission, dict(enumerate(span.admission.tokens)), {}, []
            )
            self.forks += bool(span.admission.copies)
        seat = self._seats[span.seat]
        for i, block in enumerate(span.changed_pages):
            page, table = divmod(i, self.capacity.tables)
            seat.pages[table, span.first_changed_page + page] = block
        seat.history.update(enumerate(span.drafts, span.end - len(span.drafts)))
        if span.state:
            seat.state[:] = span.state.blocks or seat.state
            self.saves += bool(span.state.save)
            self.restores += bool(span.state.restore)
        self.computed += span.end - span.start

    def _copy(self, copies, in_tree):
        pairs = [pair for each in copies if all(each) for pair in zip(*each, strict=True)]
        targets = [target for _, target in pairs]
        assert len(set(targets)) == len(targets)
        assert not set(targets) & {*in_tree, SPARE_BLOCK, *(source for source, _ in pairs)}
        for source, target in pairs:
            self._blocks[target] = copy.copy(self._blocks[source])

    def _write_pages(self, span, in_tree):
        written, pages = self._keys(span), self._seats[span.seat].pages
        for table in range(self.capacity.tables):
            for position in range(span.start + span.repeats, span.end):
                block = pages[table, position // PAGE_SIZE]
                assert block != SPARE_BLOCK
                assert block not in in_tree, "a shared page is written"
                if not isinstance(self._blocks.get(block), dict):
                    self._blocks[block] = {}
                self._blocks[block][position % PAGE_SIZE] = table, written[position]

    def _scan(self, span, in_tree):
        blocks, true = self._seats[span.seat].state, self._hashes(span)
        assert len(blocks) == self.capacity.state_blocks
        before, after, *_ = span.state or StateMove(span.start, span.end)
        assert before <= span.start
        assert before <= after <= span.end <= after + LOOKAHEAD
        self.folds += before < span.start
        for column, block in enumerate(blocks):
            assert block not in {*in_tree, SPARE_BLOCK}, "a snapshot is written"
            log = {}
            if span.start and not self.capacity.recalls:
                stored = self._blocks[block]
                assert stored[:3] == (column, before, true[before - 1] if before else 0)
                assert all(stored.log[i % LOOKAHEAD] == true[i] for i in range(before, span.start))
                log = stored.log
            log = log | {i % LOOKAHEAD: true[i] for i in range(max(after, span.start), span.end)}
            self._blocks[block] = StoredState(column, after, true[after - 1] if after else 0, log)

    def _read(self, span):
        (admission, history, pages, _), true = self._seats[span.seat], self._hashes(span)
        for table, window in enumerate(self.capacity.windows):
            seen = range(max(0, span.start + 1 - window) if window else 0, span.end)
            read = [self._blocks[pages[table, i // PAGE_SIZE]][i % PAGE_SIZE] for i in seen]
            assert read == [(table, each) for each in self._keys(span)[seen.start :]]
        for position in range(span.end - span.rows, span.end):
            given = position + 1 < admission.prompt_length
            row = score(true[position], history[position + 1] if given else None)
            history[position + 1] = row.id
            yield row

    def _keys(self, span):
        """In a range that attends both ways, each depends on the range's last token."""
        keys = self._hashes(span)
        for start, end in self.uncut.get(span.seat, ()):
            assert not start < span.start < end
            assert not start < span.end < end
            if end <= span.end:
                keys[start:end] = [(i, keys[end - 1]) for i in range(end - start)]
        return keys

    def _hashes(self, span):
        admission, history, *_ = self._seats[span.seat]
        tokens = [history[i] for i in range(span.end)]
        return states((span.adapter, admission.sampling.seed), tokens, admission.long_rope)


def blocks_in_tree(cache):
    nodes = cache.tree.nodes.values()
    entries = [entry for node in nodes for entry in node.entries if entry]
    return [
        block for each in (*(n.page for n in nodes), *(e.blocks for e in entries)) for block in each
    ]


def audit(cache, tables, settled):
    """Each block has one owner: the pool, the tree or one table. If `settled`, none is between."""
    owned, entries = blocks_in_tree(cache) + cache.pool._returned, Counter()
    for table in tables:
        owned += table.pages[len(table.shared) :]
        for window in table.windows:
            private = window.pages[window.first + len(window.entries) :]
            owned += [block for page in private for block in page]
            entries.update(window.entries)
        if state := table.state:
            owned += [*state.blocks, *(block for save in state.saves for block in save.blocks)]
            entries[state.source] += 1
    assert len(owned) == len(set(owned))
    assert cache.pool.touched <= cache.size
    if settled:
        assert sorted(owned) == list(range(1, cache.pool.touched + 1))
        holders, idle = Counter(node for table in tables for node in table.shared), 0
        for node in cache.tree.nodes.values():
            assert node.holders == holders[node]
            idle += 0 if node.holders else len(node.page)
            for entry in filter(None, node.entries):
                assert entry.holders == entries[entry]
                idle += 0 if entry.holders else len(entry.blocks)
        assert cache.tree.idle == idle


class Simulation:
    def __init__(
        self, tokens=64, seats=8, blocks=64, in_flight=1, share_prefixes=True, adapters=2, **device
    ):
        self.capacity = Capacity(
            tokens, tokens, seats, 8192, blocks + 1, adapters=adapters, **device
        )
        self.cache = BlockCache(self.capacity, share_prefixes)
        self.model = Model(self.capacity)
        self.transfers = Transfers(self.cache, self.model)
        self.transfers.measure()
        self.scheduler = Scheduler(
            self.capacity, self.cache, self._ready, self._size, 10, self.transfers
        )
        self.evicted = {}  # Adapters, and how many more times each must be asked for.
        self.in_flight = in_flight
        self.is_pipeline = False
        self.steps = deque()
        self.rows = {}
        self.most_held = 0  # Blocks, by requests.

    def _size(self, adapter):
        return self.capacity.adapter_bytes and 1 + ord(adapter[0]) % self.capacity.adapter_bytes

    def _ready(self, adapter):
        self._reading = self._reading or self.evicted.get(adapter, 0) > 0
        self.evicted[adapter] = self.evicted.get(adapter, 0) - 1
        return self.evicted[adapter] < 0

    def add(self, request):
        self.rows[request] = {} if request.segments else []  # A tree's are by their places.
        if not request.finish:
            self.scheduler.add(request)
        return request

    def step(self):
        """A step runs as late as it can: only when it is about to be committed."""
        self._reading = False
        step = self.scheduler.schedule(shares=self.in_flight * self.is_pipeline)
        for span in step if self.is_pipeline else ():
            known = len(self.scheduler.seated[span.seat].request.tokens)
            assert span.end - len(span.drafts) <= known, "the first stage lacks a token"
        self.most_held = max(self.most_held, self.cache.size - self.cache.available)
        if step:
            self.steps.append(step)
        else:
            waits = self.steps or self._reading or self.transfers.imports
            assert waits or self.scheduler.idle, "stuck"
        if self.steps and (not step or len(self.steps) == self.in_flight):
            result = self._run(self.steps.popleft())
            progress = self.scheduler.commit([token.id for token in result])
            for request, rows in progress.scored:
                if request.whole:
                    self._note_segment(request, [result[row] for row in rows])
                else:
                    self.rows[request] += [result[row] for row in rows]
            for request, row in zip(progress.requests, progress.rows, strict=True):
                self.rows[request].append(result[row])
        tables = [running.table for running in self.scheduler.seated.values()]
        tables = list({*tables, *(fork.table for fork in self.cache.forks.open)})
        audit(self.cache, tables, not (self.steps or self.transfers.imports))
        for table in tables if self.capacity.takes_snapshots else ():
            self.model.check_snapshots(table.shared)
        return step

    def drain(self):
        for _ in range(100_000):
            if self.scheduler.idle:
                assert self.cache.available == self.cache.size
                assert self.cache.used_tokens == 0
                return
            self.step()
        raise AssertionError("a request never ended")

    def _note_segment(self, request, rows):
        first = request.score_shift + request.next_row - len(rows)
        if request.next_row == request.end:
            rows += [rows[-1]._replace(id=id) for id in request.sampling.logprob_token_ids]
        self.rows[request.whole] |= enumerate(rows, first)

    def _run(self, step):
        tokens = sum(span.end - span.start for span in step)
        assert tokens <= self.capacity.tokens
        self.model.uncut = {
            s.seat: self.scheduler.seated[s.seat].request.uncut.ranges for s in step
        }
        may_pad = self.capacity.pads or any(self.model.uncut.values())
        assert may_pad or tokens in self.capacity.buckets
        assert len({span.seat for span in step}) == len(step)
        runs = [adapter for adapter, _ in groupby(span.adapter for span in step) if adapter]
        assert len(runs) == len(set(runs)) <= self.capacity.adapters
        assert sum(map(self._size, runs)) <= self.capacity.adapter_bytes
        return self.model.run(step, set(blocks_in_tree(self.cache)))
