"""What the sampler reports about a row besides its token: logprobs and ranks.

A `scale` turns a logit or a score into a logprob. It is the lowest value that is kept, the value to
subtract, the temperature, and the logarithm of the sum of the odds.
"""

import triton
import triton.language as tl

from playhead import step
from playhead.backends.triton.kernels.candidates import INFINITY, load_values, next_highest
from playhead.backends.triton.kernels.common import bound

_RANKED_AT_A_TIME = tl.constexpr(4096)
# Where too few ids are kept to fill the top logprobs, enough others are among the first so many.
_FIRST_IDS = tl.constexpr(triton.next_power_of_2(step.MAX_TOP_LOGPROBS))


@triton.jit
def logprob_of(value: tl.tensor, scale: tl.tuple) -> tl.tensor:
    cut, shift, heat, normaliser = scale
    return tl.where(value >= cut, (value - shift) / heat - normaliser, -INFINITY)


@triton.jit
def rank_of(row: tl.tuple, token: tl.tensor, value: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Returns the place from 1 of a token that has `value`. Ties go to the lower id."""
    ahead = tl.zeros((_RANKED_AT_A_TIME,), tl.int32)
    for first in range(0, WIDTH, _RANKED_AT_A_TIME):
        id = first + tl.arange(0, _RANKED_AT_A_TIME)
        values = load_values(row, id, WIDTH)
        ahead += ((values > value) | ((values == value) & (id < token))).to(tl.int32)
    return 1 + tl.sum(ahead)


@triton.jit
def list_top(
    row: tl.tuple,
    listed: tl.tensor,
    count: tl.tensor,
    wanted: tl.tensor,
    scale: tl.tuple,
    places: tl.tuple,
    WIDTH: tl.constexpr,
) -> None:
    """Writes the `wanted` likeliest ids of the listed groups, and their logprobs, to `places`.

    The ids that are not kept all tie, so the lowest of them follow the last that is.
    """
    top_ids, top_logprobs = places
    first_ids = tl.arange(0, _FIRST_IDS)
    is_spare = load_values(row, first_ids, WIDTH) < scale[0]
    last, last_id = tl.full((), INFINITY, tl.float32), tl.full((), -1, tl.int32)
    for place in range(bound(wanted)):
        last, last_id = next_highest(row, listed, count, last, last_id, WIDTH)
        spare = tl.min(tl.where(is_spare, first_ids, _FIRST_IDS))
        id = tl.where(last >= scale[0], last_id, spare)
        is_spare &= first_ids != id
        tl.store(top_ids + place, id)
        tl.store(top_logprobs + place, logprob_of(last, scale))
