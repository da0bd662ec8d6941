"""How many blocks the pool has, and the requests that fit in it."""

from bisect import bisect_right
from dataclasses import dataclass, replace

from playhead.graph.blocks import USUAL_PAGES
from playhead.runtime.plan.limits import Ruled
from playhead.step import PAGE_SIZE, Capacity, pages_for

_MOST_BLOCKS = (1 << 31) // PAGE_SIZE - 2  # A slot is an int32.
_SNAPSHOTS = 3  # That a request leaves at a time: its prompt's, and two of its reply.


@dataclass(frozen=True)
class Pool:
    """A model's cache before it has a size."""

    capacity: Capacity
    block_bytes: int

    @property
    def usual_blocks(self) -> int:
        return USUAL_PAGES * self.capacity.tables + 2 * self.capacity.state_blocks


@dataclass(frozen=True)
class CacheSizer:
    """Sizes a model's pool, and in proportion to it that of any draft model."""

    model: Pool
    draft: Pool | None
    tokens: int | None  # --max-total-tokens, which counts tokens in every paged layer.
    share_prefixes: bool

    def choose(self, room: int, own_memory: bool) -> Ruled:
        """Returns the model's blocks, given the bytes that are left for both pools."""
        capacity = self.model.capacity
        least = capacity.blocks_for(1)
        if self.tokens:
            # Recurrent states come on top: for every request that could run, as far as they fit.
            each = 1 + _SNAPSHOTS * (self.share_prefixes and capacity.takes_snapshots)
            wanted = each * min(capacity.seats, pages_for(self.tokens))
            states = self._states_within(wanted, room, own_memory)
            return Ruled(self._flagged_blocks(capacity, states), "--max-total-tokens")
        blocks = self.within(room)
        if capacity.whole_texts:  # Two steps may be in flight, while a third is seated.
            pages = pages_for(3 * capacity.tokens) + 2 * capacity.seats
            used = pages * capacity.tables + capacity.seats * capacity.state_blocks
            if used < blocks // 2:
                return Ruled(used, "three steps' worth, since no text outlasts its step")
        if own_memory:
            return Ruled(max(least, min(blocks, _MOST_BLOCKS)), "all that is left")
        # The machine's memory is not ours alone.
        context = min(blocks * 4 // 5, capacity.blocks_for(capacity.context))
        half = Ruled(max(least, blocks // 2), "half of what is left")
        return max(half, Ruled(context, "one context, within 80% of what is left"))

    def within(self, room: int) -> int:
        """Returns the most blocks that the model can have, if both pools are to fit in `room`."""
        pools = filter(None, (self.model, self.draft))
        usual_bytes = sum(pool.usual_blocks * pool.block_bytes for pool in pools)
        return room * self.model.usual_blocks // usual_bytes

    def sized(self, blocks: int) -> Capacity:
        """Returns the model's capacity with a pool of so many blocks, and the spare one."""
        capacity, reserve = self.model.capacity, 0
        if self.tokens and capacity.state_blocks and capacity.tables:
            reserve = max(capacity.state_blocks, blocks - self._flagged_blocks(capacity, 0))
        return replace(capacity, blocks=blocks + 1, state_reserve=reserve)

    def draft_blocks(self, blocks: int, room: int, own_memory: bool) -> int:
        """Returns the draft model's blocks, given the model's and the bytes for both pools."""
        if not self.draft:
            return 0
        model, draft = self.model.capacity, self.draft.capacity
        in_proportion = blocks * self.draft.usual_blocks // self.model.usual_blocks
        share = max(draft.blocks_for(1), in_proportion)
        if not self.tokens or blocks < self._flagged_blocks(model, 1):
            return share
        states = min(model.seats, pages_for(self.tokens))
        if model.state_blocks:
            states = (blocks - self._flagged_blocks(model, 0)) // model.state_blocks
        flagged = self._flagged_blocks(draft, self._states_within(states, room, own_memory))
        fits = blocks * self.model.block_bytes + flagged * self.draft.block_bytes <= room
        return flagged if fits else min(flagged, share)

    def _flagged_blocks(self, capacity: Capacity, states: int) -> int:
        return pages_for(self.tokens or 0) * capacity.tables + states * capacity.state_blocks

    def _states_within(self, wanted: int, room: int, own_memory: bool) -> int:
        """Returns how many of the states wanted fit in each pool beside its pages, or else one."""
        pools = [*filter(None, (self.model, self.draft))]
        room = room if own_memory else room // 2
        room -= sum(self._flagged_blocks(pool.capacity, 0) * pool.block_bytes for pool in pools)
        state_bytes = sum(pool.capacity.state_blocks * pool.block_bytes for pool in pools)
        return max(1, min(wanted, room // max(1, state_bytes)))


def longest_request(capacity: Capacity) -> int:
    """Returns the most tokens with which a lone request is sure to finish."""
    lengths = range(1, capacity.context + 1)
    return bisect_right(lengths, False, key=lambda length: not _fitting(capacity, length))


def concurrency(capacity: Capacity, length: int) -> int:
    """Returns how many requests of so many tokens can decode at once, if they share nothing."""
    if not _fitting(capacity, length):
        return 0
    return min(capacity.seats, _fitting(replace(capacity, tokens=0), length))


def _fitting(capacity: Capacity, length: int) -> int:
    blocks, needed = capacity.blocks - 1, max(1, capacity.blocks_for(length))
    paged = needed - capacity.state_blocks
    if paged and capacity.state_reserve:
        return min(blocks // needed, (blocks - capacity.state_reserve) // paged)
    return blocks // needed
