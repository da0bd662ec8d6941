"""Finds a row's highest values exactly, without sorting it and without reading most of it.

The maximum of each group of consecutive ids is known. Every value from some floor up lies in a
group whose maximum reaches that floor, so only those groups are listed and read. The flatter the
row, the longer the list.
"""

import triton
import triton.language as tl

from playhead.backends.triton import sampling_sizes
from playhead.backends.triton.kernels.common import bound, largest, load_floats

GROUP = tl.constexpr(sampling_sizes.GROUP)
INFINITY = tl.constexpr(float("inf"))
GROUPS_AT_A_TIME = tl.constexpr(64)


@triton.jit
def load_values(row: tl.tuple, id: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Loads some ids' logits or scores.

    `row` is a row's logits, its scores, whether to read the scores, and its number of ids.
    """
    logits, scores, adjusted, vocab = row
    # A mask that depended on `vocab` would break the loads into single numbers.
    if adjusted:
        values = load_floats(scores + id, id < WIDTH)
    else:
        values = load_floats(logits + id, id < WIDTH)
    return tl.where(id < vocab, values, -INFINITY)


@triton.jit
def store_maxima(
    maxima: tl.tensor, row: tl.tensor, block: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr
) -> None:
    GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    IN_BLOCK: tl.constexpr = values.shape[0] // GROUP
    group = block * IN_BLOCK + tl.arange(0, IN_BLOCK)
    tops = tl.max(tl.reshape(values, (IN_BLOCK, GROUP)), 1)
    tl.store(maxima + row * GROUPS + group, tops, group < GROUPS)


@triton.jit
def floor_for(maxima: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Returns a value that `wanted` groups reach and few more do, or -inf if there are fewer."""
    high = tl.max(maxima)
    low = tl.min(tl.where(maxima > -INFINITY, maxima, high))
    floor = tl.full((), -INFINITY, tl.float32)
    for _ in range(14):
        middle = 0.5 * low + 0.5 * high
        enough = tl.sum((maxima >= middle).to(tl.int32)) >= wanted
        floor = tl.where(enough, middle, floor)
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
    return floor


@triton.jit
def list_groups(listed: tl.tensor, maxima: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Writes the groups that reach `floor` to `listed`, in rising order. Returns their number."""
    chosen = ((maxima >= floor) & (maxima > -INFINITY)).to(tl.int32)
    tl.store(listed + tl.cumsum(chosen, 0) - 1, tl.arange(0, maxima.shape[0]), chosen != 0)
    tl.debug_barrier()  # Threads go on to read what others have written.
    return tl.sum(chosen)


@triton.jit
def _listed_ids(
    listed: tl.tensor, count: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Returns the next listed groups' ids. Past the list's end, they are outside the vocabulary."""
    i = first + tl.arange(0, GROUPS_AT_A_TIME)
    group = tl.load(listed + i, i < count, other=WIDTH // GROUP + 1)
    return group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]


@triton.jit
def weigh(
    row: tl.tuple,
    listed: tl.tensor,
    count: tl.tensor,
    cut: tl.tensor,
    best: tl.tensor,
    heat: tl.tensor,
    BY_ODDS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the count or odds of the listed values from `cut` up, and the value on each side."""
    weight = tl.zeros((GROUPS_AT_A_TIME, GROUP), tl.float32)
    above = tl.full((GROUPS_AT_A_TIME, GROUP), INFINITY, tl.float32)
    below = tl.full((GROUPS_AT_A_TIME, GROUP), -INFINITY, tl.float32)
    for first in range(0, bound(count), GROUPS_AT_A_TIME):
        values = load_values(row, _listed_ids(listed, count, first, WIDTH), WIDTH)
        if BY_ODDS:
            weight += tl.where(values >= cut, tl.exp((values - best) / heat), 0.0)
        else:
            weight += tl.where(values >= cut, 1.0, 0.0)
        above = tl.where(values >= cut, tl.minimum(above, values), above)
        below = tl.where(values < cut, tl.maximum(below, values), below)
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def highest_cut(
    row: tl.tuple,
    listed: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    best: tl.tensor,
    heat: tl.tensor,
    goal: tl.tensor,
    BY_ODDS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Returns the highest cut that still weighs `goal`, by a bisection that snaps to values."""
    high = best
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where(middle > low, middle, high)
        weight, above, below = weigh(row, listed, count, middle, best, heat, BY_ODDS, WIDTH)
        low, high = tl.where(weight >= goal, above, low), tl.where(weight >= goal, high, below)
    return low


@triton.jit
def next_highest(
    row: tl.tuple,
    listed: tl.tensor,
    count: tl.tensor,
    last: tl.tensor,
    last_id: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the value and id after `last` and `last_id`, by falling value and rising id."""
    leaders = tl.full((GROUPS_AT_A_TIME, GROUP), -INFINITY, tl.float32)
    ids = tl.zeros((GROUPS_AT_A_TIME, GROUP), tl.int32)
    for first in range(0, bound(count), GROUPS_AT_A_TIME):
        id = _listed_ids(listed, count, first, WIDTH)
        values = load_values(row, id, WIDTH)
        follows = (values < last) | ((values == last) & (id > last_id))
        leads = follows & (values > leaders)
        leaders, ids = tl.where(leads, values, leaders), tl.where(leads, id, ids)
    return largest(leaders, ids)
