"""The PyTorch forms of `ReadStreams` and `WriteStreams`."""

import torch
from torch import Tensor

from playhead.backends.device.loading import Loading
from playhead.backends.torch.pieces import Operand, OpWeights, PureForm
from playhead.graph.ops import Mixing, ReadStreams


def read_form(op: ReadStreams, on: Loading) -> PureForm:
    (matrix, scales), bias = on.vectors(op), op.modules[0].bias
    assert bias
    how = op.mixing

    def function(x: list[Tensor], of: OpWeights) -> list[Tensor]:
        return read(how, x[0], of.vector(0), of.vector(1), of.vector(2))

    vectors = matrix, on.weights.vector(bias), scales
    return PureForm(function, [Operand(None, vector) for vector in vectors])


def read(
    how: Mixing, streams: Tensor, matrix: Tensor, bias: Tensor, scales: Tensor
) -> list[Tensor]:
    n, x, dtype = how.streams, streams.float(), streams.dtype
    logits = (x @ matrix.T) * torch.rsqrt(x.square().mean(1, keepdim=True) + how.norm_eps)
    weights = (logits[:, :n] * scales[0] + bias[:n]).sigmoid() + how.eps
    total = (weights[..., None] * x.unflatten(1, (n, -1))).sum(1).to(dtype)
    if len(matrix) == n:
        return [total]

    added = 2 * (logits[:, n : 2 * n] * scales[1] + bias[n : 2 * n]).sigmoid()
    shares = (logits[:, 2 * n :] * scales[2] + bias[2 * n :]).unflatten(1, (n, n))
    shares = shares.softmax(2) + how.eps
    for axis in [1, *[2, 1] * (how.iterations - 1)]:
        shares = shares / (shares.sum(axis, keepdim=True) + how.eps)
    gates = torch.cat([shares.mT, added[..., None]], 2).flatten(1)
    # The leading 8 bits, by a mask: a compiler may skip a conversion that is undone at once.
    leading = (gates.view(torch.int32) & -(1 << 16)).view(torch.float32)
    return [total, torch.cat([leading, gates - leading], 1).to(dtype)]


def whole_gates(parts: Tensor) -> Tensor:
    return torch.add(*parts.float().chunk(2, 1))


def write(streams: Tensor, added: Tensor, gates: Tensor) -> Tensor:
    terms = torch.cat([streams, added], 1).float().unflatten(1, (-1, added.shape[1]))
    factors = whole_gates(gates).unflatten(1, (-1, terms.shape[1]))
    return torch.bmm(factors, terms).flatten(1).to(streams.dtype)
