"""Kernels in which each row of the output comes from one row of the inputs."""

import triton
import triton.language as tl

from playhead.backends.triton.kernels.common import load_floats, load_gains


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
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One run of `SIZE` of one row. With `skipped`, of their sum, which goes to `total`."""
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    column, live = tl.program_id(1) * SIZE + i, i < SIZE
    values = load_floats(x + row * X_STRIDE + column, live)
    if skipped is not None:
        values += load_floats(skipped + row * WIDTH + column, live)
        tl.store(total + row * WIDTH + column, values, live)
    values *= tl.rsqrt(tl.sum(values * values) / SIZE + EPS)
    values *= load_gains(gains, i, live, pool, adapters, row, site)
    tl.store(out + row * WIDTH + column, values, live)


@triton.jit
def gated(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = column < WIDTH
    gates = load_floats(gate + row * STRIDE + column, live)
    ups = load_floats(up + row * STRIDE + column, live)
    tl.store(out + row * WIDTH + column, gates / (1.0 + tl.exp(-gates)) * ups, live)


@triton.jit
def take_rows(
    x: tl.tensor, row_tokens: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token, live = tl.load(row_tokens + row).to(tl.int64), column < WIDTH
    tl.store(out + row * WIDTH + column, tl.load(x + token * WIDTH + column, live), live)
