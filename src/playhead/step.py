"""The step and its result: the words that every layer shares.

A running request has a *seat*, its row in the buffers that persist between steps. All that it keeps
is in *blocks* of one pool. Its keys and values live in *pages* of 16 positions, each a block for
each page table, and a *slot* is one position of one block. Its recurrent state takes whole blocks.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PAGE_SIZE = 16
SPARE_BLOCK = 0  # Never given to a request: padding writes here.
BASE_SLOT = 0  # The adapter slot of requests that have no adapter.
MAX_TOP_LOGPROBS = 20
MAX_LISTED_IDS = 256  # Whose logprobs a request may ask for by id.
MAX_LOGIT_BIASES = 1024
ROPE_AXES = 3  # With multi-axis RoPE: time, height and width.
MOST_DRAFTS = 64  # For a request in a step.
LONGEST_BLOCK = MOST_DRAFTS + 1  # Of tokens that a drafter takes in one pass.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def pages_for(positions: int) -> int:
    return ceil_div(positions, PAGE_SIZE)


def ranges(firsts: NDArray[np.intp], counts: NDArray[np.intp]) -> NDArray[np.intp]:
    """Returns `counts[i]` consecutive numbers from each `firsts[i]`, range after range."""
    shifts: NDArray[np.intp] = (firsts + counts - counts.cumsum()).repeat(counts)
    return shifts + np.arange(len(shifts))


@dataclass(frozen=True)
class Sampling:
    """How the head picks one request's tokens. The defaults are greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int = 0
    top_logprobs: int = 0
    # If set, the prompt's scored tokens get so many top logprobs instead, and their ranks.
    prompt_logprobs: int | None = None
    logprob_token_ids: tuple[int, ...] = ()  # Each row gets the logprobs of these.
    # Whether a drawn token's logprobs are of the distribution that it was drawn from.
    processed_logprobs: bool = False


@dataclass(frozen=True, eq=False)
class Supplied:
    """Embeddings that take the place of those of some consecutive tokens of a prompt."""

    start: int
    digest: str  # Of what they were made from.
    rows: NDArray[np.float32]
    # [row, axis]: RoPE's positions, from 0, if they do not simply count the rows.
    positions: NDArray[np.int32] | None = None


class TextParts(NamedTuple):
    """Two positions in a text that is embedded or scored. 0 is for none."""

    second_text: int = 0  # Where the second of a pair starts.
    pool_from: int = 0  # Where its prompt ends, if the pooling leaves that out.


class BlockCopies(NamedTuple):
    """Blocks to copy, each source to its target."""

    sources: Sequence[int]
    targets: Sequence[int]


@dataclass(frozen=True)
class Admission:
    """What is written to a seat when a request takes it."""

    tokens: Sequence[int]
    prompt_length: int
    sampling: Sampling
    supplied: Sequence[Supplied] = ()
    long_rope: bool = False  # Every position takes LongRoPE's long frequencies.
    two_way: Sequence[range] = ()  # Positions that see each other, in the layers that look ahead.
    parts: TextParts | None = None
    copies: BlockCopies | None = None  # Before the step, if it goes on from where another ended.


class DraftBlock(NamedTuple):
    """What a drafter that drafts in one pass takes: the last token, and then masks."""

    size: int
    mask_id: int


class StateMove(NamedTuple):
    """What a span does to its seat's recurrent state. Without one, it takes it from start to end.

    The state stays behind positions that may be taken back, such as drafts. The layers log their
    inputs for those, and a later span folds in the ones that were right.
    """

    before: int  # The position that the stored state is at. At 0 it is zero, whatever is stored.
    after: int
    blocks: Sequence[int] = ()  # The state's, in the seat's first span.
    restore: Sequence[int] = ()  # A snapshot to copy into the state before the step.
    save: Sequence[int] = ()  # Blocks to copy the state into after it.


class Span(NamedTuple):
    """Consecutive positions of one request that a step computes.

    Token ids come from the seat's history, to which the head adds what it draws. So a span can be
    scheduled before the id of its token is known.
    """

    seat: int
    start: int
    end: int
    rows: int  # How many of the last positions need logits.
    first_changed_page: int
    changed_pages: Sequence[int]  # For each page, its block in each page table.
    admission: Admission | None = None
    drafts: Sequence[int] = ()  # The ids of the last positions, or guesses at them.
    adapter: str | None = None  # By digest.
    repeats: bool = False  # Its first position is in a shared page, and must not be written.
    state: StateMove | None = None


Step = Sequence[Span]


class ScoredToken(NamedTuple):
    """A token with its log probability: the model's own, unless `--logprobs-mode` says else."""

    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # The likeliest (id, logprob) at its position.
    listed: tuple[float, ...] = ()  # The logprob there of each of `logprob_token_ids`.
    rank: int = 0  # With `prompt_logprobs`, a prompt's token has one. The likeliest has 1.


@dataclass(frozen=True, eq=False, slots=True)
class ScoredTokens:
    """Many scored tokens as columns, such as those that follow the rows of a step.

    The step loop only picks from them. Their readers make an object for each.
    """

    ids: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    top_counts: NDArray[np.int32]  # How much of its row of the next two each token has.
    top_ids: NDArray[np.int32]
    top_logprobs: NDArray[np.float32]
    listed_counts: NDArray[np.int32]  # The same for the next one.
    listed_logprobs: NDArray[np.float32]
    ranks: NDArray[np.int32]
    vectors: NDArray[np.float32] | None = None  # All that a pooling model's step has to say.

    @staticmethod
    def join(parts: Sequence["ScoredTokens"]) -> "ScoredTokens":
        if len(parts) == 1:
            return parts[0]
        columns = zip(*(part._columns() for part in parts), strict=True)
        return ScoredTokens(*map(np.concatenate, columns))

    def pick(self, rows: Sequence[int]) -> "ScoredTokens":
        """Returns a copy of some rows."""
        index = np.array(rows, np.intp)
        return ScoredTokens(*(column.take(index, 0) for column in self._columns()))

    def narrowed(self) -> "ScoredTokens":
        """Drops the columns that only other rows of their step had, so that steps can be joined."""
        tops, listed = self.top_counts.max(), self.listed_counts.max()
        return replace(
            self,
            top_ids=self.top_ids[:, :tops],
            top_logprobs=self.top_logprobs[:, :tops],
            listed_logprobs=self.listed_logprobs[:, :listed],
        )

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self._columns())

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, row: int) -> ScoredToken:
        return next(iter(self.pick([row])))

    def __iter__(self) -> Iterator[ScoredToken]:
        ids, logprobs = self.ids.tolist(), self.logprobs.tolist()
        listed_counts, ranks = self.listed_counts.tolist(), self.ranks.tolist()
        top_counts = self.top_counts.tolist()
        if not (any(top_counts) or any(listed_counts) or any(ranks)):
            return map(ScoredToken, ids, logprobs)
        tops = zip(self.top_ids.tolist(), self.top_logprobs.tolist(), strict=True)
        pairs = (tuple(zip(*top, strict=True)) for top in tops)
        counted = (top[:n] for top, n in zip(pairs, top_counts, strict=True))
        rows = zip(self.listed_logprobs.tolist(), listed_counts, strict=True)
        return map(ScoredToken, ids, logprobs, counted, (tuple(row[:n]) for row, n in rows), ranks)

    def _columns(self) -> tuple[NDArray[Any], ...]:
        tops = self.top_counts, self.top_ids, self.top_logprobs
        return self.ids, self.logprobs, *tops, self.listed_counts, self.listed_logprobs, self.ranks


class Masks(NamedTuple):
    """The ids that some rows of a step may draw. A row that may draw none gets a logprob of NaN."""

    rows: Sequence[int]  # Rising.
    chosen: Sequence[int]  # For each of those, its mask. Rows may share one.
    bits: Sequence[NDArray[np.int32]]  # In each mask, id i is bit i % 32 of word i // 32.


@dataclass(frozen=True)
class Capacity:
    """The sizes that a recording is made for."""

    tokens: int  # In a step.
    rows: int  # In one replay of the head.
    seats: int
    context: int
    blocks: int  # In the pool, the spare one included.
    buckets: tuple[int, ...] = ()  # Counts are padded up to one of these; empty for no padding.
    adapters: int = 1  # In a step, besides the base model.
    adapter_bytes: int = 0  # Of those together, on a backend that holds them in a pool.
    row_buckets: tuple[int, ...] = ()
    pads: bool = True  # Or steps are cut down to a bucket. Each size up to `seats` is then one.
    recalls: bool = False  # Its only recurrent state is had by computing the last token again.
    mask_words: int = 1  # Enough for the largest vocabulary, if rows are ever masked.
    supplied_width: int = 0  # Of an embedding, if the model takes any.
    rope_axes: int = 1  # The positions that a token has for RoPE.
    vector_width: int = 0  # Of a row's result, if the model pools and draws no tokens.
    whole_texts: bool = False  # No text is cut into steps, or shares a page with another.
    short_context: int = 0  # With LongRoPE, the longest sequence that takes its short frequencies.
    windows: tuple[int, ...] = (0,)  # Of each page table. 0 keeps every page.
    state_blocks: int = 0  # In one sequence's recurrent state.
    state_reserve: int = 0  # Blocks that pages may not take, since a flag has bounded those.

    @property
    def tables(self) -> int:
        return len(self.windows)

    @property
    def takes_snapshots(self) -> bool:
        """Whether a prefix can be resumed only from a copy of its recurrent state."""
        return bool(self.state_blocks) and not self.recalls

    def blocks_for(self, length: int) -> int:
        """Returns the most blocks that a lone request of so many tokens needs at a time."""
        pages, ahead = pages_for(length), pages_for(self.tokens) + 1
        held = (min(pages, pages_for(size) + ahead) if size else pages for size in self.windows)
        return sum(held) + self.state_blocks

    def tokens_in(self, blocks: int) -> int:
        """Returns how many tokens so many blocks hold, if every paged layer keeps them all."""
        if not self.windows:
            return blocks // max(1, self.state_blocks) * self.context
        return blocks // self.tables * PAGE_SIZE

    def takes_long_rope(self, length: int) -> bool:
        return 0 < self.short_context < length

    def reach(self, length: int) -> int:
        """Returns how long a sequence can grow while its keys and values stay valid."""
        if length <= self.short_context:
            return min(self.short_context, self.context)
        return self.context

    def padded(self, count: int) -> int:
        return self.buckets[bisect_left(self.buckets, count)] if self.buckets else count

    def padded_rows(self, count: int) -> int:
        return self.row_buckets[bisect_left(self.row_buckets, count)] if self.buckets else count

    def landed(self, count: int) -> int:
        """Returns the most of `count` tokens that one step may hold."""
        return count if self.pads else self.buckets[bisect_right(self.buckets, count) - 1]
