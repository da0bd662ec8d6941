"""Conversions to and from the KV cache's types.

FP8 is held as bytes and converted by arithmetic, since not every device has the type. `scales` has
a number for each equal run of the last axis; only FP8 takes any.
"""

import torch
from torch import Tensor

from playhead.graph.ops import LARGEST_FP8


def to_cached(x: Tensor, dtype: torch.dtype, scales: Tensor | None = None) -> Tensor:
    """Rounds numbers to a cache's type. FP8 saturates, and keeps what is not finite as NaN."""
    if dtype == torch.float16:
        # As an infinity, a key that overflows could score -inf and be left out unnoticed.
        return x.to(dtype).nan_to_num(torch.nan, torch.nan, torch.nan)
    if dtype != torch.uint8:
        return x.to(dtype)
    x = x.float() if scales is None else x.float() / spread(scales, x)
    size = x.abs().clamp(max=LARGEST_FP8)
    bits = size.view(torch.int32)
    normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)
    code = torch.where(size < 2**-6, (size * 2**9).round().int(), normal).where(x.isfinite(), 0x7F)
    return (code | x.view(torch.int32) >> 24 & 0x80).to(dtype)


def from_cached(held: Tensor, scales: Tensor | None = None) -> Tensor:
    """Returns a cache's numbers in float32."""
    if held.dtype != torch.uint8:
        return held.float()
    code = held.to(torch.int16) & 0x7F
    # Moved to their places in a float16, the bits stand for 1/256 of the number.
    size = ((code << 7).view(torch.float16).float() * 256).where(code < 0x7F, torch.nan)
    x = torch.where(held < 0x80, size, -size)
    return x if scales is None else x * spread(scales, x)


def spread(scales: Tensor, x: Tensor) -> Tensor:
    """Returns the scale of each of a position's numbers."""
    return scales[:, None].expand(-1, x.shape[-1] // len(scales)).flatten()
