"""Hyper-connections. One pass writes the streams and projects them, and a second adds them up."""

import triton
import triton.language as tl

from playhead.backends.triton.kernels.common import bound, load_floats, rounded, wait_for_inputs


@triton.jit(do_not_specialize=["rows", "blocks"])
def mix_streams(
    streams: tl.tensor,
    added: tl.tensor,
    gates: tl.tensor,
    written: tl.tensor,
    matrix: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    LOGITS: tl.constexpr,
    BLOCK_STREAMS: tl.constexpr,
    BLOCK_LOGITS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Takes `blocks` blocks of columns of every stream, for a tile of rows.

    With `added`, it writes the new streams. With `matrix`, it leaves its part of each logit in
    `partials`, and after those its part of the sum of squares.
    """
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    split, logit = tl.program_id(1), tl.arange(0, BLOCK_LOGITS)
    stream = tl.arange(0, BLOCK_STREAMS)[None, :, None]
    own, has_row = row[:, None, None], row[:, None, None] < rows
    wait_for_inputs()
    factors = ()  # type: tuple[tl.tensor, ...]
    if added is not None:
        count: tl.constexpr = STREAMS * (STREAMS + 1)
        parts = gates + own * 2 * count + stream * (STREAMS + 1)
        has_gate = has_row & (stream < STREAMS)
        for i in tl.static_range(STREAMS + 1):
            gate = load_floats(parts + i, has_gate) + load_floats(parts + count + i, has_gate)
            factors += (gate,)

    sums = tl.zeros((TILE_ROWS, BLOCK_LOGITS), tl.float32)
    squares = tl.zeros((TILE_ROWS, BLOCK_STREAMS * BLOCK), tl.float32)
    for block in range(bound(blocks)):
        first = (split * blocks + block) * BLOCK
        column = first + tl.arange(0, BLOCK)[None, None, :]
        start, has_column = own * (STREAMS * WIDTH) + column, has_row & (column < WIDTH)
        if added is None:
            x = tl.load(streams + start + stream * WIDTH, has_column & (stream < STREAMS), 0.0)
        else:
            mixed = factors[STREAMS] * load_floats(added + own * WIDTH + column, has_column)
            for i in tl.static_range(STREAMS):
                mixed += factors[i] * load_floats(streams + start + i * WIDTH, has_column)
            x = rounded(mixed, written.dtype.element_ty)
            tl.store(written + start + stream * WIDTH, x, has_column & (stream < STREAMS))
        if matrix is not None:
            flat = tl.reshape(x, (TILE_ROWS, BLOCK_STREAMS * BLOCK)).to(tl.float32)
            inputs = tl.arange(0, BLOCK_STREAMS * BLOCK)[:, None]
            at, of = first + inputs % BLOCK, inputs // BLOCK
            has_weight = (at < WIDTH) & (of < STREAMS) & (logit[None, :] < LOGITS)
            weights = load_floats(matrix + (logit[None, :] * STREAMS + of) * WIDTH + at, has_weight)
            # TF32 holds any 16-bit number exactly.
            if x.dtype == tl.float32:
                sums = tl.dot(flat, weights, sums, input_precision="ieee")
            else:
                sums = tl.dot(flat, weights, sums, input_precision="tf32")
            squares += flat * flat
    if matrix is not None:
        place = partials + (row * tl.num_programs(1) + split) * BLOCK_LOGITS
        is_logit = (row[:, None] < rows) & (logit[None, :] < LOGITS)
        tl.store(place[:, None] + logit[None, :], sums, is_logit)
        tl.store(place + LOGITS, tl.sum(squares, 1), row < rows)


@triton.jit(do_not_specialize=["splits"])
def read_streams(
    streams: tl.tensor,
    partials: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    gates: tl.tensor,
    splits: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    LOGITS: tl.constexpr,
    ITERATIONS: tl.constexpr,
    EPS: tl.constexpr,
    NORM_EPS: tl.constexpr,
    BLOCK_STREAMS: tl.constexpr,
    BLOCK_LOGITS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds up a block of a row's streams. A program past the last block makes the row's gates."""
    wait_for_inputs()
    row, split = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SPLITS)
    parts, has_part = partials + (row * splits + split) * BLOCK_LOGITS, split < splits
    squares = tl.sum(load_floats(parts + LOGITS, has_part))
    norm = tl.rsqrt(squares / (STREAMS * WIDTH) + NORM_EPS)
    stream = tl.arange(0, BLOCK_STREAMS)
    live = stream < STREAMS
    if tl.program_id(1) * BLOCK < WIDTH:
        logits = _logits(parts, has_part, stream, live, norm * tl.load(scales), bias)
        column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        at = streams + (row * STREAMS + stream[:, None]) * WIDTH + column[None, :]
        x = load_floats(at, live[:, None] & (column[None, :] < WIDTH))
        total = tl.sum((tl.sigmoid(logits) + EPS)[:, None] * x, 0)
        tl.store(out + row * WIDTH + column, rounded(total, out.dtype.element_ty), column < WIDTH)
    elif gates is not None:
        count: tl.constexpr = STREAMS * (STREAMS + 1)
        own = gates + row * 2 * count + stream * (STREAMS + 1)
        added = _logits(parts, has_part, STREAMS + stream, live, norm * tl.load(scales + 1), bias)
        _store_gates(own + STREAMS, 2 * tl.sigmoid(added), live, count)

        pair = tl.arange(0, BLOCK_STREAMS * BLOCK_STREAMS)
        old, new = pair // BLOCK_STREAMS, pair % BLOCK_STREAMS
        ids, has_id = (2 + old) * STREAMS + new, (old < STREAMS) & (new < STREAMS)
        listed = _logits(parts, has_part, ids, has_id, norm * tl.load(scales + 2), bias)
        shares = _sinkhorn(
            tl.reshape(listed, (BLOCK_STREAMS, BLOCK_STREAMS)), live, ITERATIONS, EPS
        )
        _store_gates(own[None, :] + stream[:, None], shares, live[:, None] & live[None, :], count)


@triton.jit
def _logits(
    parts: tl.tensor,
    has_part: tl.tensor,
    ids: tl.tensor,
    has_id: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
) -> tl.tensor:
    sums = load_floats(parts[:, None] + ids[None, :], has_part[:, None] & has_id[None, :])
    return tl.sum(sums, 0) * scale + load_floats(bias + ids, has_id)


@triton.jit
def _sinkhorn(
    logits: tl.tensor, live: tl.tensor, ITERATIONS: tl.constexpr, EPS: tl.constexpr
) -> tl.tensor:
    logits = tl.where(live[None, :], logits, float("-inf"))
    shares = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    shares = shares / tl.sum(shares, 1, keep_dims=True) + EPS
    shares = tl.where(live[:, None] & live[None, :], shares, 0.0)
    floor = tl.where(live, EPS, 1.0)  # So that padding stays 0 even if EPS is.
    shares /= (tl.sum(shares, 0) + floor)[None, :]
    for _ in range(ITERATIONS - 1):
        shares /= (tl.sum(shares, 1) + floor)[:, None]
        shares /= (tl.sum(shares, 0) + floor)[None, :]
    return shares


@triton.jit
def _store_gates(at: tl.tensor, gates: tl.tensor, mask: tl.tensor, APART: tl.constexpr) -> None:
    leading = rounded(gates, at.dtype.element_ty)
    tl.store(at, leading, mask)
    tl.store(at + APART, gates - leading.to(tl.float32), mask)
