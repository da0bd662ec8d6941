"""What a patch makes of the base's results, as `adapters/patch.py` defines it."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from playhead.backends.torch import kernels

Patch = Mapping[str, Tensor]  # As `device/pool.py` holds it.


def embed(y: Tensor, ids: Tensor, scale: float, patch: Patch) -> Tensor:
    if "rows" in patch:
        own = patch["row_map"][ids]
        y = torch.where(own[:, None] >= 0, patch["rows"][own], y)
    if "down" in patch:
        y = y + linear(patch["down"][ids].float() * scale, patch["up"].float())
    return y * patch["output_scale"] if "output_scale" in patch else y


def rms_norm(eps: float, y: Tensor, x: Tensor, scale: float, patch: Patch) -> Tensor:
    return kernels.rms_norm(x, patch["output_scale"], eps)


def project(bias: Tensor | None, y: Tensor, x: Tensor, scale: float, patch: Patch) -> Tensor:
    if bias is not None:
        bias = pad(bias, (0, y.shape[1] - len(bias)))
        y = y - bias
    if "rows" in patch:
        own = patch["row_map"]
        y = torch.where(own >= 0, linear(x, patch["rows"].to(x.dtype))[:, own], y)
    if "down" in patch:
        y = y + linear(linear(x.float(), patch["down"].float()) * scale, patch["up"].float())
    if "output_scale" in patch:
        y = y * patch["output_scale"]
    if "bias" in patch:
        # One that masks a token must stay finite.
        bias = patch["bias"].clamp(min=0.9 * torch.finfo(x.dtype).min)
    return y if bias is None else y + bias
