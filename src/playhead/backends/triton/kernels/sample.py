"""From logits to tokens, with the same noise as the other backends.

Two kernels read the vocabulary, a block to a program: `score_block` summarises it, and `race_block`
draws among the scores that `find_cut` has kept. The kernels with one program for a row read only
summaries and candidates. A score is a logit after biases, penalties and the grammar's mask.
"""

import triton
import triton.language as tl

from playhead import step
from playhead.backends.triton import sampling_sizes
from playhead.backends.triton.kernels.candidates import (
    GROUP,
    GROUPS_AT_A_TIME,
    INFINITY,
    floor_for,
    highest_cut,
    list_groups,
    load_values,
    store_maxima,
    weigh,
)
from playhead.backends.triton.kernels.common import bound, largest, load_floats, wait_for_inputs
from playhead.backends.triton.kernels.logprobs import list_top, logprob_of, rank_of

_BIASES = tl.constexpr(step.MAX_LOGIT_BIASES)
_TOPS = tl.constexpr(step.MAX_TOP_LOGPROBS)
_LISTED = tl.constexpr(step.MAX_LISTED_IDS)
_APPEARED = tl.constexpr(1 << 30)  # In `seen`, above the number of times that it was generated.
_BLOCK = tl.constexpr(sampling_sizes.BLOCK)

# A block's summary: its largest logit and the sum of the odds relative to that; its best score and
# that one's id; and for top-p, the sum of the odds at the row's temperature, relative to the best.
# For processed logprobs, `race_block` leaves there the odds that are kept, relative to the row's.
_TOP, _ODDS, _BEST, _BEST_ID, _MASS = map(tl.constexpr, range(sampling_sizes.SUMMARY_WORDS))
_SUMMARY_WORDS = tl.constexpr(sampling_sizes.SUMMARY_WORDS)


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
) -> None:
    """Counts the tokens in the history of each row that has a penalty.

    `seen` is all zeros before, and `score_block` leaves it so.
    """
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    seat = tl.load(row_seats + row).to(tl.int64)
    penalised = (tl.load(presence_penalty + seat) != 0) | (tl.load(frequency_penalty + seat) != 0)
    if (row < tl.load(counts + 2)) & (penalised | (tl.load(repetition_penalty + seat) != 1)):
        length, given = tl.load(row_positions + row) + 1, tl.load(prompt_length + seat)
        for first in range(0, bound(length), _BLOCK):
            i = first + tl.arange(0, _BLOCK)
            at = seen + row * WIDTH + tl.load(history + seat * context + i, i < length, other=0)
            tl.atomic_or(at, _APPEARED, i < length, sem="relaxed")
            tl.atomic_add(at, 1, (i >= given) & (i < length), sem="relaxed")


@triton.jit
def score_block(
    logits: tl.tensor,
    scores: tl.tensor,
    adjusted: tl.tensor,
    summaries: tl.tensor,
    logit_maxima: tl.tensor,
    score_maxima: tl.tensor,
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
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    top_count: tl.tensor,
    prompt_top_count: tl.tensor,
    processed: tl.tensor,
    WIDTH: tl.constexpr,
    MASK_WORDS: tl.constexpr,
) -> None:
    """Writes a block's summary, and what else the row's settings will need."""
    wait_for_inputs()
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if row >= tl.load(counts + 2):
        return
    seat, id = tl.load(row_seats + row), block * _BLOCK + tl.arange(0, _BLOCK)
    at, live = row * WIDTH + id, id < tl.load(row_vocabs + row)
    values = tl.where(live, load_floats(logits + at, id < WIDTH), -INFINITY)
    biases, mask = tl.load(bias_count + seat), tl.load(row_masks + row)
    presence, frequency = tl.load(presence_penalty + seat), tl.load(frequency_penalty + seat)
    repetition, heat = tl.load(repetition_penalty + seat), tl.load(temperature + seat)
    kept, share, tops = tl.load(top_k + seat), tl.load(top_p + seat), tl.load(top_count + seat)

    summary = _summary(summaries, row, block, WIDTH)
    top = tl.maximum(tl.max(values), -1e38)
    tl.store(summary + _TOP, top)
    tl.store(summary + _ODDS, tl.sum(tl.exp(values - top)))
    if (tops > 0) | (tl.load(prompt_top_count + seat) > 0):
        store_maxima(logit_maxima, row, block, values, WIDTH)

    for i in range(bound(biases)):
        biased = id == tl.load(bias_ids + seat * _BIASES + i)
        values += tl.where(biased, tl.load(bias_values + seat * _BIASES + i), 0.0)
    penalised = (presence != 0) | (frequency != 0) | (repetition != 1)
    if penalised:
        marks = tl.load(seen + at, id < WIDTH, other=0)
        tl.store(seen + at, 0, marks != 0)
        damped = tl.where(values > 0, values / repetition, values * repetition)
        times = marks & (_APPEARED - 1)
        values = tl.where(marks != 0, damped, values)
        values -= tl.where(times > 0, frequency * times + presence, 0.0)
    if mask > 0:
        words = tl.load(masks + (mask - 1) * MASK_WORDS + id // 32, live, other=0)
        values = tl.where((words >> id % 32 & 1) != 0, values, -INFINITY)
    best, best_id = largest(values, id)
    tl.store(summary + _BEST, best)
    tl.store(summary + _BEST_ID, best_id.to(tl.float32, bitcast=True))

    # Most rows' scores are their logits, which saves writing them.
    differs = (biases > 0) | penalised | (mask > 0)
    tl.store(adjusted + row, differs.to(tl.int32), block == 0)
    is_processed = tl.load(processed + seat) != 0
    if (heat > 0) | is_processed:
        if differs:
            tl.store(scores + at, values, id < WIDTH)
        if (kept > 0) | (share < 1) | (is_processed & (tops > 0)):
            store_maxima(score_maxima, row, block, values, WIDTH)
        if (share < 1) | (heat == 0):
            scaled = (values - tl.maximum(best, -1e38)) / tl.where(heat > 0, heat, 1.0)
            tl.store(summary + _MASS, tl.sum(tl.exp(scaled)))


@triton.jit
def find_cut(
    logits: tl.tensor,
    scores: tl.tensor,
    adjusted: tl.tensor,
    summaries: tl.tensor,
    score_maxima: tl.tensor,
    listed: tl.tensor,
    cuts: tl.tensor,
    counts: tl.tensor,
    row_seats: tl.tensor,
    row_positions: tl.tensor,
    row_vocabs: tl.tensor,
    prompt_length: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    processed: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
) -> None:
    """Writes the lowest score that may be drawn, or infinity if none is; and then the best."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(counts + 2):
        return
    seat = tl.load(row_seats + row)
    heat, cut = tl.load(temperature + seat), tl.full((), INFINITY, tl.float32)
    given = tl.load(row_positions + row) + 1 < tl.load(prompt_length + seat)
    summary, live = _row_summaries(summaries, row, WIDTH, PADDED_BLOCKS)
    bests = tl.load(summary + _BEST, live, other=-INFINITY)
    best = tl.max(bests)
    if (heat > 0) & (given == 0) & (tl.abs(best) < INFINITY):
        cut = tl.maximum(best - 88.0 * heat, -1e38)  # Below this, odds are zero.
        cut = tl.where(tl.load(processed + seat) != 0, -1e38, cut)  # But their logarithms are not.
        vocab, kept, share = tl.load(row_vocabs + row), tl.load(top_k + seat), tl.load(top_p + seat)
        by_count = (kept > 0) & (kept < vocab)
        if by_count | (share < 1):
            own = logits + row * WIDTH, scores + row * WIDTH, tl.load(adjusted + row) != 0, vocab
            maxima, groups = _row_groups(score_maxima, listed, row, WIDTH, PADDED_GROUPS)
            wanted, lowest = tl.where(by_count, kept, GROUPS_AT_A_TIME), cut
            cut = tl.maximum(floor_for(maxima, wanted), lowest)
            count = list_groups(groups, maxima, cut)
            if by_count:
                cut = highest_cut(own, groups, count, cut, best, heat, kept, False, WIDTH)
            if share < 1:
                mass, _, _ = weigh(own, groups, count, cut, best, heat, True, WIDTH)
                goal = share * mass
                if by_count == 0:
                    masses = load_floats(summary + _MASS, live) * tl.exp((bests - best) / heat)
                    goal = share * tl.sum(masses)
                    while (mass < goal) & (cut > lowest):
                        wanted *= 4
                        cut = tl.maximum(floor_for(maxima, wanted), lowest)
                        count = list_groups(groups, maxima, cut)
                        mass, _, _ = weigh(own, groups, count, cut, best, heat, True, WIDTH)
                cut = highest_cut(own, groups, count, cut, best, heat, goal, True, WIDTH)
        least = tl.load(min_p + seat)
        if least > 0:
            cut = tl.maximum(cut, best + heat * tl.log(least))
    tl.store(cuts + 2 * row, cut)
    tl.store(cuts + 2 * row + 1, best)


@triton.jit
def race_block(
    logits: tl.tensor,
    scores: tl.tensor,
    adjusted: tl.tensor,
    summaries: tl.tensor,
    cuts: tl.tensor,
    counts: tl.tensor,
    row_seats: tl.tensor,
    row_vocabs: tl.tensor,
    row_keys: tl.tensor,
    temperature: tl.tensor,
    processed: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Gumbel-max: the block's best becomes its largest odds, each divided by exponential noise."""
    wait_for_inputs()
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if row >= tl.load(counts + 2):
        return
    cut, best = tl.load(cuts + 2 * row), tl.load(cuts + 2 * row + 1)
    if cut == INFINITY:
        return
    summary, entry = _summary(summaries, row, block, WIDTH), tl.zeros((), tl.float32)
    seat, mass = tl.load(row_seats + row), tl.zeros((), tl.float32)
    reaches_cut = tl.load(summary + _BEST) >= cut
    tl.debug_barrier()  # Every thread has read it before one writes it.
    if reaches_cut:
        id, vocab = block * _BLOCK + tl.arange(0, _BLOCK), tl.load(row_vocabs + row)
        own = logits + row * WIDTH, scores + row * WIDTH, tl.load(adjusted + row) != 0, vocab
        values = load_values(own, id, WIDTH)
        odds = tl.where(values >= cut, tl.exp((values - best) / tl.load(temperature + seat)), 0.0)
        entry, winner = largest(odds / noise(row_keys + 2 * row, id), id)
        if tl.load(processed + seat) != 0:
            mass = tl.sum(odds)
        tl.store(summary + _BEST_ID, winner.to(tl.float32, bitcast=True))
    tl.store(summary + _BEST, entry)
    tl.store(summary + _MASS, mass)


@triton.jit(do_not_specialize=["context"])
def draw(
    logits: tl.tensor,
    scores: tl.tensor,
    adjusted: tl.tensor,
    summaries: tl.tensor,
    logit_maxima: tl.tensor,
    score_maxima: tl.tensor,
    listed: tl.tensor,
    cuts: tl.tensor,
    counts: tl.tensor,
    row_seats: tl.tensor,
    row_positions: tl.tensor,
    row_vocabs: tl.tensor,
    history: tl.tensor,
    context: tl.tensor,
    prompt_length: tl.tensor,
    temperature: tl.tensor,
    processed: tl.tensor,
    top_count: tl.tensor,
    prompt_top_count: tl.tensor,
    listed_count: tl.tensor,
    listed_ids: tl.tensor,
    sampled_ids: tl.tensor,
    sampled_logprobs: tl.tensor,
    top_ids: tl.tensor,
    top_logprobs: tl.tensor,
    ranks: tl.tensor,
    listed_logprobs: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
) -> None:
    """Writes the best of the blocks' bests, its logprob, and the others that are wanted."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(counts + 2):
        return
    summary, live = _row_summaries(summaries, row, WIDTH, PADDED_BLOCKS)
    tops = tl.load(summary + _TOP, live, other=-INFINITY)
    odds = load_floats(summary + _ODDS, live) * tl.exp(tops - tl.max(tops))
    normaliser = tl.max(tops) + tl.log(tl.sum(odds))
    best_ids = tl.load(summary + _BEST_ID, live, other=0.0).to(tl.int32, bitcast=True)
    bests = tl.load(summary + _BEST, live, other=-INFINITY)
    best, token = largest(bests, best_ids)

    seat, position = tl.load(row_seats + row).to(tl.int64), tl.load(row_positions + row)
    vocab, following = tl.load(row_vocabs + row), history + seat * context + position + 1
    finite = (tl.abs(normaliser) < INFINITY) & (best > -INFINITY)
    given = position + 1 < tl.load(prompt_length + seat)
    if given:
        token = tl.load(following)
    token = tl.where(finite & (token < vocab), token, 0)
    tl.store(following, token, given == 0)
    tl.store(sampled_ids + row, token)

    cut, shift = tl.full((), -1e38, tl.float32), tl.zeros((), tl.float32)
    heat = tl.full((), 1.0, tl.float32)
    is_processed = (tl.load(processed + seat) != 0) & (given == 0) & finite
    if is_processed:
        masses, shift = load_floats(summary + _MASS, live), tl.load(cuts + 2 * row + 1)
        if tl.load(temperature + seat) > 0:
            cut, heat = tl.load(cuts + 2 * row), tl.load(temperature + seat)
        else:
            masses *= tl.exp(bests - shift)
        normaliser = tl.log(tl.sum(masses))
    scale = cut, shift, heat, normaliser
    reads_scores = is_processed & (tl.load(adjusted + row) != 0)
    own = logits + row * WIDTH, scores + row * WIDTH, reads_scores, vocab
    value = load_values(own, token, WIDTH)
    tl.store(sampled_logprobs + row, tl.where(finite, logprob_of(value, scale), float("nan")))
    if tl.load(listed_count + seat) > 0:
        i = tl.arange(0, _LISTED)
        is_listed = i < tl.load(listed_count + seat)
        values = load_values(own, tl.load(listed_ids + seat * _LISTED + i, is_listed, 0), WIDTH)
        tl.store(listed_logprobs + row * _LISTED + i, logprob_of(values, scale), is_listed)

    wanted, rank = tl.load(top_count + seat), tl.zeros((), tl.int32)
    if given & (tl.load(prompt_top_count + seat) >= 0):
        wanted, rank = tl.load(prompt_top_count + seat), rank_of(own, token, value, WIDTH)
    tl.store(ranks + row, rank)
    if finite & (wanted > 0):
        if is_processed:
            maxima, groups = _row_groups(score_maxima, listed, row, WIDTH, PADDED_GROUPS)
        else:
            maxima, groups = _row_groups(logit_maxima, listed, row, WIDTH, PADDED_GROUPS)
        count = list_groups(groups, maxima, floor_for(maxima, wanted))
        places = top_ids + row * _TOPS, top_logprobs + row * _TOPS
        list_top(own, groups, count, wanted, scale, places, WIDTH)


@triton.jit
def _summary(
    summaries: tl.tensor, row: tl.tensor, block: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return summaries + (row * ((WIDTH + _BLOCK - 1) // _BLOCK) + block) * _SUMMARY_WORDS


@triton.jit
def _row_summaries(
    summaries: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, PADDED_BLOCKS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a row's summaries, and a mask of those that exist."""
    block = tl.arange(0, PADDED_BLOCKS)
    return _summary(summaries, row, block, WIDTH), block * _BLOCK < WIDTH


@triton.jit
def _row_groups(
    maxima: tl.tensor,
    listed: tl.tensor,
    row: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the maxima of a row's groups, and the place for its list of groups."""
    GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    group = tl.arange(0, PADDED_GROUPS)
    tops = tl.load(maxima + row * GROUPS + group, group < GROUPS, other=-INFINITY)
    return tops, listed + row * GROUPS


@triton.jit
def noise(key: tl.tensor, id: tl.tensor) -> tl.tensor:
    low_key, high_key = tl.load(key).to(tl.uint32), tl.load(key + 1).to(tl.uint32)
    bits = _scramble(_scramble(id.to(tl.uint32) + low_key) ^ high_key)
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -ln(1 - u), by its series where the subtraction would lose u.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
    return tl.where(uniform < 0.03, series, -tl.log(1 - uniform))


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16
