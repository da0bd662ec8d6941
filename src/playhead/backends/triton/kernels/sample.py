"""From logits to tokens, with the same noise as the other backends.

`score_block` spreads the one pass that every row needs over the device, so a greedy `draw` only
reads a summary of each block. Nothing is sorted: top-k and top-p find their cut by bisection.
"""

import triton
import triton.language as tl

from playhead import step
from playhead.backends.triton.kernels.common import bound, largest, load_floats

_BIASES = tl.constexpr(step.MAX_LOGIT_BIASES)
_TOPS = tl.constexpr(step.MAX_TOP_LOGPROBS)
_APPEARED = tl.constexpr(1 << 30)  # In `seen`, above the number of times that it was generated.
_INFINITY = tl.constexpr(float("inf"))


@triton.jit(do_not_specialize=["context"])
def count_tokens(
    seen: tl.tensor,
    counts: tl.tensor,
    row_seats: tl.tensor,
    row_positions: tl.tensor,
    history: tl.tensor,
    context: tl.tensor,
    prompt_length: tl.tensor,
    presence_penalty: tl.tensor,
    frequency_penalty: tl.tensor,
    repetition_penalty: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For rows with a penalty. `seen` is all zeros before, and `score_block` leaves it so."""
    row = tl.program_id(0).to(tl.int64)
    seat = tl.load(row_seats + row).to(tl.int64)
    penalised = (tl.load(presence_penalty + seat) != 0) | (tl.load(frequency_penalty + seat) != 0)
    if (row < tl.load(counts + 2)) & (penalised | (tl.load(repetition_penalty + seat) != 1)):
        length, given = tl.load(row_positions + row) + 1, tl.load(prompt_length + seat)
        for first in range(0, bound(length), BLOCK):
            i = first + tl.arange(0, BLOCK)
            at = seen + row * WIDTH + tl.load(history + seat * context + i, i < length, other=0)
            tl.atomic_or(at, _APPEARED, i < length, sem="relaxed")
            tl.atomic_add(at, 1, (i >= given) & (i < length), sem="relaxed")


@triton.jit
def score_block(
    logits: tl.tensor,
    scores: tl.tensor,
    summaries: tl.tensor,
    seen: tl.tensor,
    counts: tl.tensor,
    row_seats: tl.tensor,
    row_vocabs: tl.tensor,
    row_masks: tl.tensor,
    masks: tl.tensor,
    bias_count: tl.tensor,
    bias_ids: tl.tensor,
    bias_values: tl.tensor,
    presence_penalty: tl.tensor,
    frequency_penalty: tl.tensor,
    repetition_penalty: tl.tensor,
    WIDTH: tl.constexpr,
    MASK_WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A summary is the largest logit, the odds relative to it, the best score and that one's id."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if row >= tl.load(counts + 2):
        return
    seat, id = tl.load(row_seats + row), block * BLOCK + tl.arange(0, BLOCK)
    at, live = row * WIDTH + id, id < tl.load(row_vocabs + row)
    values = tl.where(live, load_floats(logits + at, live), -_INFINITY)
    summary = summaries + (row * ((WIDTH + BLOCK - 1) // BLOCK) + block) * 4
    top = tl.maximum(tl.max(values), -1e38)
    tl.store(summary, top)
    tl.store(summary + 1, tl.sum(tl.exp(values - top)))

    for i in range(bound(tl.load(bias_count + seat))):
        biased = id == tl.load(bias_ids + seat * _BIASES + i)
        values += tl.where(biased, tl.load(bias_values + seat * _BIASES + i), 0.0)
    presence, frequency = tl.load(presence_penalty + seat), tl.load(frequency_penalty + seat)
    repetition = tl.load(repetition_penalty + seat)
    if (presence != 0) | (frequency != 0) | (repetition != 1):
        marks = tl.load(seen + at, id < WIDTH, other=0)
        tl.store(seen + at, 0, marks != 0)
        damped = tl.where(values > 0, values / repetition, values * repetition)
        times = marks & (_APPEARED - 1)
        values = tl.where(marks != 0, damped, values)
        values -= tl.where(times > 0, frequency * times + presence, 0.0)
    mask = tl.load(row_masks + row)
    if mask > 0:
        words = tl.load(masks + (mask - 1) * MASK_WORDS + id // 32, live, other=0)
        values = tl.where((words >> id % 32 & 1) != 0, values, -_INFINITY)
    tl.store(scores + at, values, id < WIDTH)
    best, best_id = largest(values, id)
    tl.store(summary + 2, best)
    tl.store(summary + 3, best_id.to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize=["context"])
def draw(
    logits: tl.tensor,
    scores: tl.tensor,
    summaries: tl.tensor,
    counts: tl.tensor,
    row_seats: tl.tensor,
    row_positions: tl.tensor,
    row_vocabs: tl.tensor,
    row_keys: tl.tensor,
    history: tl.tensor,
    context: tl.tensor,
    prompt_length: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    top_count: tl.tensor,
    sampled_ids: tl.tensor,
    sampled_logprobs: tl.tensor,
    top_ids: tl.tensor,
    top_logprobs: tl.tensor,
    WIDTH: tl.constexpr,
    SUMMARIES: tl.constexpr,
    BLOCK_SUMMARIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(counts + 2):
        return
    i = tl.arange(0, BLOCK_SUMMARIES)
    summary, live = summaries + (row * SUMMARIES + i) * 4, i < SUMMARIES
    tops = tl.load(summary, live, other=-_INFINITY)
    odds = load_floats(summary + 1, live) * tl.exp(tops - tl.max(tops))
    normaliser = tl.max(tops) + tl.log(tl.sum(odds))
    best_ids = tl.load(summary + 3, live, other=0.0).to(tl.int32, bitcast=True)
    best, token = largest(tl.load(summary + 2, live, other=-_INFINITY), best_ids)

    seat, position = tl.load(row_seats + row).to(tl.int64), tl.load(row_positions + row)
    vocab, heat = tl.load(row_vocabs + row), tl.load(temperature + seat)
    following = history + seat * context + position + 1
    finite = (tl.abs(normaliser) < _INFINITY) & (best > -_INFINITY)
    given = position + 1 < tl.load(prompt_length + seat)
    logits += row * WIDTH
    scores += row * WIDTH
    if given:
        token = tl.load(following)
    elif finite & (heat > 0):
        cut = best - 88.0 * heat  # Below this, odds are zero.
        kept, share = tl.load(top_k + seat), tl.load(top_p + seat)
        if (kept > 0) & (kept < vocab):
            cut = _highest_cut(scores, cut, best, heat, kept.to(tl.float32), False, WIDTH, BLOCK)
        if share < 1:
            mass, _, _ = _weigh(scores, cut, best, heat, True, WIDTH, BLOCK)
            cut = _highest_cut(scores, cut, best, heat, share * mass, True, WIDTH, BLOCK)
        least = tl.load(min_p + seat)
        token = _noisy_best(scores, cut, best, heat, least, row_keys + 2 * row, WIDTH, BLOCK)
    token = tl.where(finite & (token < vocab), token, 0)
    tl.store(following, token, given == 0)
    tl.store(sampled_ids + row, token)
    logprob = tl.load(logits + token).to(tl.float32) - normaliser
    tl.store(sampled_logprobs + row, tl.where(finite, logprob, float("nan")))

    last, last_id = tl.full((), _INFINITY, tl.float32), tl.full((), -1, tl.int32)
    for place in range(bound(tl.load(top_count + seat))):
        last, last_id = _next_likeliest(logits, vocab, last, last_id, WIDTH, BLOCK)
        tl.store(top_ids + row * _TOPS + place, last_id)
        tl.store(top_logprobs + row * _TOPS + place, last - normaliser)


@triton.jit
def _weigh(
    scores: tl.tensor,
    cut: tl.tensor,
    best: tl.tensor,
    heat: tl.tensor,
    BY_ODDS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The number or the odds of the scores from `cut` up, and the scores on each side of it."""
    weight = tl.zeros((BLOCK,), tl.float32)
    above, below = (
        tl.full((BLOCK,), _INFINITY, tl.float32),
        tl.full((BLOCK,), -_INFINITY, tl.float32),
    )
    for first in range(0, WIDTH, BLOCK):
        id = first + tl.arange(0, BLOCK)
        values = tl.load(scores + id, id < WIDTH, other=-_INFINITY)
        if BY_ODDS:
            weight += tl.where(values >= cut, tl.exp((values - best) / heat), 0.0)
        else:
            weight += tl.where(values >= cut, 1.0, 0.0)
        above = tl.where(values >= cut, tl.minimum(above, values), above)
        below = tl.where(values < cut, tl.maximum(below, values), below)
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _highest_cut(
    scores: tl.tensor,
    low: tl.tensor,
    best: tl.tensor,
    heat: tl.tensor,
    goal: tl.tensor,
    BY_ODDS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest cut that still weighs `goal`. Ends snap to scores: about ten passes do."""
    high = best
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where(middle > low, middle, high)
        weight, above, below = _weigh(scores, middle, best, heat, BY_ODDS, WIDTH, BLOCK)
        low, high = tl.where(weight >= goal, above, low), tl.where(weight >= goal, high, below)
    return low


@triton.jit
def _noisy_best(
    scores: tl.tensor,
    cut: tl.tensor,
    best: tl.tensor,
    heat: tl.tensor,
    least: tl.tensor,
    key: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Gumbel-max: the largest odds, once each is divided by exponential noise."""
    low_key, high_key = tl.load(key).to(tl.uint32), tl.load(key + 1).to(tl.uint32)
    leaders, ids = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, WIDTH, BLOCK):
        id = first + tl.arange(0, BLOCK)
        values = tl.load(scores + id, id < WIDTH, other=-_INFINITY)
        odds = tl.exp((values - best) / heat)
        bits = _scramble(_scramble(id.to(tl.uint32) + low_key) ^ high_key)
        uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
        # -ln(1 - u), by its series where the subtraction would lose u.
        series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
        noise = tl.where(uniform < 0.03, series, -tl.log(1 - uniform))
        entries = tl.where((values >= cut) & (odds >= least), odds / noise, 0.0)
        leaders, ids = tl.maximum(leaders, entries), tl.where(entries > leaders, id, ids)
    _, token = largest(leaders, ids)
    return token


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def _next_likeliest(
    logits: tl.tensor,
    vocab: tl.tensor,
    last: tl.tensor,
    last_id: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    leaders, ids = tl.full((BLOCK,), -_INFINITY, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, WIDTH, BLOCK):
        id = first + tl.arange(0, BLOCK)
        values = load_floats(logits + id, id < vocab)
        unlisted = (id < vocab) & ((values < last) | ((values == last) & (id > last_id)))
        leads = unlisted & (values > leaders)
        leaders, ids = tl.where(leads, values, leaders), tl.where(leads, id, ids)
    return largest(leaders, ids)
