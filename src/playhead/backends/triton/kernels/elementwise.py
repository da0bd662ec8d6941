"""The kernel of `Elementwise`. Its steps are constants, so each list compiles to straight code."""

import triton
import triton.language as tl

from playhead.backends.triton.kernels.common import load_floats, wait_for_inputs


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    u = tl.exp(-tl.abs(x))
    series = u * (1.0 + u * (-1 / 2 + u * (1 / 3 - u / 4)))
    return tl.where(x < 0, 0.0, x) + tl.where(u < 1 / 32, series, tl.log(1.0 + u))


@triton.jit
def _apply(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "sigmoid":
        y = 1.0 / (1.0 + tl.exp(-x))
    elif KIND == "silu":
        y = x / (1.0 + tl.exp(-x))
    elif KIND == "gelu":
        y = x / (1.0 + tl.exp(-x * (1.59576912 + 0.0713548163 * x * x)))
    elif KIND == "exact_gelu":
        y = 0.5 * x * (1.0 + tl.erf(x * 0.707106781))
    elif KIND == "tanh":  # Near zero the quotient would cancel, so a series stands in.
        decayed, square = tl.exp(-2.0 * tl.abs(x)), x * x
        size = (1.0 - decayed) / (1.0 + decayed)
        series = x * (1.0 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
        y = tl.where(square < 1 / 32, series, tl.where(x < 0, -size, size))
    elif KIND == "exp":
        y = tl.exp(x)
    elif KIND == "softplus":
        y = softplus(x)
    elif KIND == "sqrt":
        y = tl.sqrt(x)
    elif KIND == "log":
        y = tl.log(x)
    else:
        tl.static_assert(KIND == "floor")
        y = tl.floor(x)
    return y


@triton.jit
def elementwise(
    sources: tl.tuple,
    token_positions: tl.tensor,
    out: tl.tensor,
    STRIDES: tl.constexpr,
    REPEATS: tl.constexpr,
    KINDS: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Runs the steps on a block of one row. A "load" reads `sources[a]`; weights have no stride.

    Each field of the steps is a flat tuple, since Triton cannot compile nested constants.
    """
    wait_for_inputs()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = column < WIDTH
    results = ()
    for i in tl.static_range(len(KINDS)):
        if KINDS[i] == "load":
            at = row * STRIDES[A[i]] + column // REPEATS[A[i]]
            y = load_floats(sources[A[i]] + at, live)
        elif KINDS[i] == "position":
            y = tl.zeros([BLOCK], tl.float32) + tl.load(token_positions + row).to(tl.float32)
        elif KINDS[i] == "constant":
            y = tl.full([BLOCK], LOW[i], tl.float32)
        elif KINDS[i] == "add":
            y = results[A[i]] + results[B[i]]
        elif KINDS[i] == "multiply":
            y = results[A[i]] * results[B[i]]
        elif KINDS[i] == "clamp":  # By comparisons, which keep a NaN.
            y = results[A[i]]
            y = tl.where(y < LOW[i], LOW[i], tl.where(y > HIGH[i], HIGH[i], y))
        else:
            y = _apply(results[A[i]], tl.constexpr(KINDS[i]))
        results = results + (y,)  # type: ignore[assignment]  # noqa: RUF005
    tl.store(out + row * WIDTH + column, results[len(KINDS) - 1], live)
