"""The convolution, and the scans token by token.

A sequence's state is in pieces, each inside one block of the pool. `places` has a row for each
piece: the column of `state_table` that names its block, and its offset there. A head's state is
[value dim, key dim], so that the sums over a key stay within one warp.

Grids are fixed. Each program reads its span from a list that `triton/recurrent_lists.py` writes, so
padding is never read.
"""

import triton
import triton.language as tl

from playhead.backends.triton import recurrent_sizes
from playhead.backends.triton.kernels.common import bound, load_floats, rounded, wait_for_inputs

_SPAN_WORDS = tl.constexpr(recurrent_sizes.SPAN_WORDS)
_TILE_WORDS = tl.constexpr(recurrent_sizes.TILE_WORDS)


@triton.jit
def read_span(span: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A span's first token, its tokens, its seat and its first position."""
    return tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)


@triton.jit
def find_piece(
    blocks: tl.tensor, row: tl.tensor, places: tl.tensor, piece: tl.tensor, block_floats: tl.tensor
) -> tl.tensor:
    """The address of one piece. `row` is the seat's row of `state_table`."""
    block = tl.load(row + tl.load(places + 2 * piece)).to(tl.int64)
    return blocks + block * block_floats + tl.multiple_of(tl.load(places + 2 * piece + 1), 4)


@triton.jit
def find_state(
    blocks: tl.tensor,
    row: tl.tensor,
    places: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    block_floats: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CUTS: tl.constexpr,
) -> tl.tensor:
    """Where a head's state would start, if all of it lay around the piece that has this column."""
    cut = column // (VALUE_DIM // CUTS) if CUTS > 1 else 0
    piece = find_piece(blocks, row, places, head * CUTS + cut, block_floats)
    return piece - cut * (VALUE_DIM // CUTS * KEY_DIM)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x) + tl.log(1.0 + tl.exp(-tl.abs(x)))


@triton.jit
def log_decay(a: tl.tensor, a_log: tl.tensor, LOWER_BOUND: tl.constexpr) -> tl.tensor:
    """The log of the delta rule's decay. `a` has its bias."""
    if LOWER_BOUND is None:
        logs = -tl.exp(a_log) * _softplus(a)
    else:
        logs = LOWER_BOUND / (1.0 + tl.exp(-tl.exp(a_log) * a))
    return logs


@triton.jit
def time_step(dt: tl.tensor, LEAST_STEP: tl.constexpr, MOST_STEP: tl.constexpr) -> tl.tensor:
    """Mamba-2's step. `dt` has its bias."""
    step = _softplus(dt)
    return tl.where(step < LEAST_STEP, LEAST_STEP, tl.where(step > MOST_STEP, MOST_STEP, step))


@triton.jit(do_not_specialize=["table_width"])
def convolve(
    x: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    blocks: tl.tensor,
    places: tl.tensor,
    state_table: tl.tensor,
    table_width: tl.tensor,
    conv_tiles: tl.tensor,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    RING: tl.constexpr,
    PIECE: tl.constexpr,
    block_floats: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One piece's channels of a few tokens of a span. `weights` is [tap, OUT_STRIDE].

    Only a span's first tile reads the ring, so that one also writes it, and no two programs race.
    """
    tile, i = conv_tiles + tl.program_id(0) * _TILE_WORDS, tl.arange(0, BLOCK)
    first, tokens, seat, start = read_span(tile)
    skipped, count = tl.load(tile + 4), tl.load(tile + 5)
    wait_for_inputs()
    if count == 0:
        return
    channel = tl.program_id(1) * PIECE + i
    live = (i < PIECE) & (channel < WIDTH)
    x += first * X_STRIDE + channel
    out += first * OUT_STRIDE + channel
    row = state_table + seat * table_width
    ring = find_piece(blocks, row, places, tl.program_id(1), block_floats) + i

    # Triton cannot unpack into a tuple, and would evaluate an annotation.
    taps, window = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
    for tap in tl.static_range(TAPS):
        taps = taps + (load_floats(weights + tap * OUT_STRIDE + channel, live),)  # noqa: RUF005
    for tap in tl.static_range(TAPS - 1):
        t = skipped + tap - (TAPS - 1)
        in_ring = live & (t < 0) & (start + t >= 0)
        past = load_floats(ring + tl.maximum(start + t, 0) % RING * PIECE, in_ring)
        past = tl.where(t < 0, past, load_floats(x + t * X_STRIDE, live & (t >= 0)))
        window = window + (past,)  # noqa: RUF005
    biases = tl.zeros((BLOCK,), tl.float32) if bias is None else load_floats(bias + channel, live)

    for t in range(bound(skipped), bound(skipped + count)):
        inputs, total = window + (load_floats(x + t * X_STRIDE, live),), biases  # noqa: RUF005
        for tap in tl.static_range(TAPS):
            total = tl.fma(taps[tap], inputs[tap], total)
        if SILU:
            total /= 1.0 + tl.exp(-total)
        tl.store(out + t * OUT_STRIDE, rounded(total, out.dtype.element_ty), live)
        window = inputs[1:]

    if skipped == 0:
        tl.debug_barrier()  # Another thread may have read what this one writes.
        for t in range(bound(tl.maximum(tokens - RING, 0)), bound(tokens)):
            tl.store(ring + (start + t) % RING * PIECE, load_floats(x + t * X_STRIDE, live), live)


@triton.jit
def find_log(
    blocks: tl.tensor,
    row: tl.tensor,
    places: tl.tensor,
    head: tl.tensor,
    STATE_PIECES: tl.constexpr,
    LOG_FLOATS: tl.constexpr,
    LOGS_PER_PIECE: tl.constexpr,
    block_floats: tl.tensor,
) -> tl.tensor:
    """The address of a head's log, whose entries are k, v and the gates as the model gave them."""
    piece = find_piece(blocks, row, places, STATE_PIECES + head // LOGS_PER_PIECE, block_floats)
    return piece + head % LOGS_PER_PIECE * LOG_FLOATS


@triton.jit(do_not_specialize=["table_width"])
def scan_steps(
    mixed: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    skip: tl.tensor,
    blocks: tl.tensor,
    places: tl.tensor,
    state_table: tl.tensor,
    table_width: tl.tensor,
    state_from: tl.tensor,
    state_to: tl.tensor,
    stepped_spans: tl.tensor,
    stepped_count: tl.tensor,
    STRIDE: tl.constexpr,
    A_STRIDE: tl.constexpr,
    B_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CUTS: tl.constexpr,
    STARTS: tl.constexpr,
    DECAYS: tl.constexpr,
    LOOKAHEAD: tl.constexpr,
    LOG_FLOATS: tl.constexpr,
    LOGS_PER_PIECE: tl.constexpr,
    LOWER_BOUND: tl.constexpr,
    LEAST_STEP: tl.constexpr,
    MOST_STEP: tl.constexpr,
    block_floats: tl.tensor,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Some value columns of one head over some spans, with their state in registers.

    It is the delta rule, or Mamba-2 if `b` is None. Logged positions take the same loop as the
    span's own, and so give the same bits.
    """
    spans, head = tl.load(stepped_count), tl.program_id(1)
    d, column = tl.arange(0, BLOCK_KEY), tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)
    in_key, in_value = d < KEY_DIM, column < VALUE_DIM
    in_state = in_value[:, None] & in_key[None, :]
    decay = d if DECAYS > 1 else tl.arange(0, 1)
    in_decay = decay < DECAYS
    rate, bias = tl.load(a_log + head), load_floats(dt_bias + head * DECAYS + decay, in_decay)
    if b is None:
        skipped = tl.load(skip + head)
    wait_for_inputs()
    keys = mixed + head // (HEADS // KEY_HEADS) * KEY_DIM + d
    values = mixed + STARTS[2] + head * VALUE_DIM + column

    for span in range(bound(tl.program_id(2)), bound(spans), bound(tl.num_programs(2))):
        first, tokens, seat, start = read_span(stepped_spans + span * _SPAN_WORDS)
        row = state_table + seat * table_width
        stored_from, stored_to = tl.load(state_from + seat), tl.load(state_to + seat)
        stored = find_state(
            blocks,
            row,
            places,
            head,
            tl.program_id(0) * BLOCK_VALUE,
            block_floats,
            KEY_DIM,
            VALUE_DIM,
            CUTS,
        )
        stored += column[:, None] * KEY_DIM + d[None, :]
        state = load_floats(stored, in_state & (stored_from > 0))
        if LOOKAHEAD:
            log = find_log(
                blocks, row, places, head, HEADS * CUTS, LOG_FLOATS, LOGS_PER_PIECE, block_floats
            )

        for position in range(bound(stored_from), bound(start + tokens)):
            token, in_span = first + position - start, position >= start
            q = load_floats(keys + token * STRIDE + STARTS[0], in_key & in_span)
            k = load_floats(keys + token * STRIDE + STARTS[1], in_key & in_span)
            v = load_floats(values + token * STRIDE, in_value & in_span)
            own_a = load_floats(a + token * A_STRIDE + head * DECAYS + decay, in_decay & in_span)
            own_b = 0.0 if b is None else load_floats(b + token * B_STRIDE + head, in_span)
            if LOOKAHEAD:  # noqa: SIM102
                if position < start:
                    entry = log + position % LOOKAHEAD * (LOG_FLOATS // LOOKAHEAD)
                    k = load_floats(entry + d, in_key)
                    v = load_floats(entry + KEY_DIM + column, in_value)
                    own_a = load_floats(entry + KEY_DIM + VALUE_DIM + decay, in_decay)
                    if b is not None:
                        own_b = tl.load(entry + KEY_DIM + VALUE_DIM + DECAYS)
            if b is None:
                step = time_step(own_a + bias, LEAST_STEP, MOST_STEP)
                state *= tl.exp(-tl.exp(rate) * step)[None, :]
                state += (step * v)[:, None] * k[None, :]
                result = tl.sum(state * q[None, :], 1) + skipped * v
            else:
                q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_DIM)
                k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
                state *= tl.exp(log_decay(own_a + bias, rate, LOWER_BOUND))[None, :]
                delta = (v - tl.sum(state * k[None, :], 1)) / (1.0 + tl.exp(-own_b))
                state += delta[:, None] * k[None, :]
                result = tl.sum(state * q[None, :], 1)
            result = rounded(result, out.dtype.element_ty)
            tl.store(out + (token * HEADS + head) * VALUE_DIM + column, result, in_value & in_span)
            if position + 1 == stored_to:
                tl.store(stored, state, in_state)


@triton.jit(do_not_specialize=["table_width"])
def scan_log(
    mixed: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    blocks: tl.tensor,
    places: tl.tensor,
    state_table: tl.tensor,
    table_width: tl.tensor,
    state_to: tl.tensor,
    stepped_spans: tl.tensor,
    STRIDE: tl.constexpr,
    A_STRIDE: tl.constexpr,
    B_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CUTS: tl.constexpr,
    STARTS: tl.constexpr,
    DECAYS: tl.constexpr,
    LOOKAHEAD: tl.constexpr,
    LOG_FLOATS: tl.constexpr,
    LOGS_PER_PIECE: tl.constexpr,
    block_floats: tl.tensor,
    BLOCK_ENTRY: tl.constexpr,
) -> None:
    """Logs one head's inputs at the positions that its stored state has not reached.

    It is a launch of its own, since several programs of `scan_steps` read what it overwrites.
    """
    first, tokens, seat, start = read_span(stepped_spans + tl.program_id(1) * _SPAN_WORDS)
    wait_for_inputs()
    if tokens == 0:
        return
    head, row, i = tl.program_id(0), state_table + seat * table_width, tl.arange(0, BLOCK_ENTRY)
    log = find_log(
        blocks, row, places, head, HEADS * CUTS, LOG_FLOATS, LOGS_PER_PIECE, block_floats
    )
    key = STARTS[1] + head // (HEADS // KEY_HEADS) * KEY_DIM + i
    value = STARTS[2] + head * VALUE_DIM + i - KEY_DIM
    column, live = tl.where(i < KEY_DIM, key, value), i < KEY_DIM + VALUE_DIM
    unreached = tl.maximum(start, tl.load(state_to + seat))
    for position in range(bound(unreached), bound(start + tokens)):
        token = first + position - start
        entry = log + position % LOOKAHEAD * (LOG_FLOATS // LOOKAHEAD)
        tl.store(entry + i, load_floats(mixed + token * STRIDE + column, live), live)
        own_a = load_floats(a + token * A_STRIDE + head * DECAYS + i, i < DECAYS)
        tl.store(entry + KEY_DIM + VALUE_DIM + i, own_a, i < DECAYS)
        if b is not None:
            own_b = tl.load(b + token * B_STRIDE + head).to(tl.float32)
            tl.store(entry + KEY_DIM + VALUE_DIM + DECAYS, own_b)
