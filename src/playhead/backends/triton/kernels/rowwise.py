"""Kernels in which each row of the output comes from one row of the inputs."""

import triton
import triton.language as tl

from playhead.backends.triton.kernels.common import load_floats, load_gains, wait_for_inputs


@triton.jit(do_not_specialize=["site"])
def rms_norm(
    x: tl.tensor,
    skipped: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    gains: tl.tensor,
    pool: tl.tensor,
    adapters: tl.tensor,
    site: tl.tensor,
    X_STRIDE: tl.constexpr,
    SKIPPED_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Normalises a run of one row, or of its sum with `skipped`, which goes to `total`."""
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    column, live = tl.program_id(1) * SIZE + i, i < SIZE
    factors = load_gains(gains, i, live, pool, adapters, row, site)
    wait_for_inputs()
    values = load_floats(x + row * X_STRIDE + column, live)
    if skipped is not None:
        values += load_floats(skipped + row * SKIPPED_STRIDE + column, live)
        tl.store(total + row * WIDTH + column, values, live)
    values *= tl.rsqrt(tl.sum(values * values) / SIZE + EPS)
    tl.store(out + row * WIDTH + column, values * factors, live)


@triton.jit
def gated(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    UP_STRIDE: tl.constexpr,
    GELU: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = column < WIDTH
    gates = load_floats(gate + row * GATE_STRIDE + column, live)
    ups = load_floats(up + row * UP_STRIDE + column, live)
    if LIMIT is not None:  # A NaN stays one.
        gates = tl.where(gates > LIMIT, LIMIT, gates)
        ups = tl.where(ups > LIMIT, LIMIT, tl.where(ups < -LIMIT, -LIMIT, ups))
    # The tanh form of GELU is a sigmoid too.
    inner = gates * (1.59576912 + 0.0713548163 * gates * gates) if GELU else gates
    tl.store(out + row * WIDTH + column, gates / (1.0 + tl.exp(-inner)) * ups, live)


@triton.jit
def gather_columns(
    x: tl.tensor,
    added: tl.tensor,
    out: tl.tensor,
    X_STRIDE: tl.constexpr,
    ADDED_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    APART: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copies runs of `SIZE` that are `APART` in x. It splits, joins and adds."""
    wait_for_inputs()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = column < WIDTH
    values = load_floats(x + row * X_STRIDE + column // SIZE * APART + column % SIZE, live)
    if added is not None:
        values += load_floats(added + row * ADDED_STRIDE + column, live)
    tl.store(out + row * OUT_STRIDE + column, values, live)


@triton.jit
def previous_hidden(
    x: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    pieces: tl.tensor,
    state_table: tl.tensor,
    token_seats: tl.tensor,
    token_positions: tl.tensor,
    COLUMNS: tl.constexpr,
    FLOATS: tl.constexpr,
    POSITIONS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    seat, position = tl.load(token_seats + token), tl.load(token_positions + token)
    piece = pieces + 2 * ((position + POSITIONS - 1) % POSITIONS)
    source = states + piece_start(piece, state_table + seat * COLUMNS, FLOATS)
    values = load_floats(source + column, column < tl.where(position > 0, WIDTH, 0))
    if x is not None:  # noqa: SIM102
        if (position > 0) & (tl.load(token_seats + token - 1, token > 0, other=-1) == seat):
            values = load_floats(x + (token - 1) * WIDTH + column, column < WIDTH)
    tl.store(out + token * WIDTH + column, values, column < WIDTH)


@triton.jit
def save_in_ring(
    x: tl.tensor,
    beside: tl.tensor,
    states: tl.tensor,
    pieces: tl.tensor,
    state_table: tl.tensor,
    counts: tl.tensor,
    token_seats: tl.tensor,
    token_positions: tl.tensor,
    COLUMNS: tl.constexpr,
    FLOATS: tl.constexpr,
    POSITIONS: tl.constexpr,
    STRIDE: tl.constexpr,
    BESIDE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes each span's last rows of `x`, and then of any value `beside` it, to its ring."""
    wait_for_inputs()
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    seat, tokens, later = tl.load(token_seats + token), tl.load(counts), token + POSITIONS
    if (token < tokens) & (tl.load(token_seats + later, later < tokens, other=-1) != seat):
        piece = pieces + 2 * (tl.load(token_positions + token) % POSITIONS)
        target = states + piece_start(piece, state_table + seat * COLUMNS, FLOATS) + column
        live = column < WIDTH
        tl.store(target, load_floats(x + token * STRIDE + column, live), live)
        if beside is not None:
            rest = load_floats(beside + token * BESIDE_STRIDE + column, live)
            tl.store(target + WIDTH, rest, live)


@triton.jit
def piece_start(piece: tl.tensor, blocks: tl.tensor, FLOATS: tl.constexpr) -> tl.tensor:
    """Where a piece of state is in the pool, given its column and offset and a seat's blocks."""
    return tl.load(blocks + tl.load(piece)).to(tl.int64) * FLOATS + tl.load(piece + 1)


@triton.jit
def keep_selection(
    x: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    pieces: tl.tensor,
    state_table: tl.tensor,
    state_from: tl.tensor,
    counts: tl.tensor,
    token_seats: tl.tensor,
    token_positions: tl.tensor,
    COLUMNS: tl.constexpr,
    FLOATS: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if token < tl.load(counts):
        seat, live = tl.load(token_seats + token), column < WIDTH
        first = token - (tl.load(token_positions + token) - tl.load(state_from + seat))
        kept = states + piece_start(pieces, state_table + seat * COLUMNS, FLOATS) + column
        if tl.load(token_seats + first, first >= 0, other=-1) == seat:
            indices = tl.load(x + first * STRIDE + column, live)
        else:
            indices = tl.load(kept, live)
        tl.store(out + token * STRIDE + column, indices, live)
        tl.store(kept, indices, live & (first == token))


@triton.jit
def input_embeddings(
    x: tl.tensor,
    token_supplies: tl.tensor,
    supplied: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own, live = tl.load(token_supplies + row).to(tl.int64), column < WIDTH
    values = load_floats(x + row * WIDTH + column, live)
    if own > 0:
        values = load_floats(supplied + (own - 1) * WIDTH + column, live)
    tl.store(out + row * WIDTH + column, values, live)


@triton.jit
def take_rows(
    x: tl.tensor,
    row_tokens: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token, live = tl.load(row_tokens + row).to(tl.int64), column < WIDTH
    tl.store(out + row * WIDTH + column, tl.load(x + token * STRIDE + column, live), live)
