"""What plain PyTorch would call for each op, on contiguous 16-bit tensors of the same sizes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from gpu_checks.checkpoints import RANK
from gpu_checks.forms import Case, Load
from gpu_checks.timing import Work
from playhead import SamplingParams
from playhead.graph import ops
from playhead.graph.ops import Op
from playhead.step import ceil_div

_TOKENS_AT_A_TIME = 256


@dataclass(frozen=True)
class TorchOps:
    case: Case
    load: Load
    params: SamplingParams
    adapters: int

    def work_for(self, op: Op, rows: int) -> Work | None:
        """Returns None for an op that PyTorch has no like of."""
        if isinstance(op, ops.Attention):
            # A window over a prompt needs a mask, and so a slower kernel than a fair one.
            return None if op.window and self.load.tokens > 1 else self._attention(op)
        if isinstance(op, ops.ExpandedAttention):
            return self._expanded(op, rows)
        if isinstance(op, ops.Grouped):
            return self._grouped(op, rows)
        if isinstance(op, ops.Conv):
            return self._conv(op)
        if isinstance(op, ops.DeltaRule | ops.Mamba2):
            return self._scan(op)
        if isinstance(op, ops.Select):
            return self._select(op)
        if isinstance(op, ops.SparseAttention):
            return self._sparse(op)
        x = [self._random(rows, value.width) for value in op.inputs]
        match op:
            case ops.Linear():
                return self._linear(op, x[0])
            case ops.GatedLinear():
                project = self._linear(op, x[0])
                return lambda: _gated(*project().chunk(2, 1))
            case ops.Gated():
                return partial(_gated, *x)
            case ops.RmsNorm():
                return partial(_norm, self._random(op.modules[0].weight.size), *x)
            case ops.LayerNorm():
                return partial(functional.layer_norm, x[0], x[0].shape[1:], x[0][0], x[0][0])
            case ops.ReadStreams():
                matrix = self._random(*op.modules[0].weight.shape).float()
                return partial(_read_streams, x[0], matrix, op.mixing)
            case ops.WriteStreams():
                gates = self._random(rows, op.streams, op.streams + 1)
                streams, added = x[0].unflatten(1, (op.streams, -1)), x[1][:, None]
                return lambda: (gates[..., :1] * added).baddbmm_(gates[..., 1:], streams)
            case ops.Rope():
                heads = x[0].unflatten(1, (-1, op.head_dim))
                return partial(_rope, heads, *self._random(2, rows, 1, op.head_dim))
            case ops.Route():
                return lambda: x[0].float().softmax(1).topk(op.outputs[0].width)
            case ops.Combine():
                return partial(torch.bmm, x[1][:, None], x[0].unflatten(1, (x[1].shape[1], -1)))
            case ops.Sample():
                return partial(_sample, x[0], self.params)
        return None

    def _linear(self, op: Op, x: Tensor) -> Callable[[], Tensor]:
        widths = [module.weight.shape[0] for module in op.modules]
        weight = self._random(sum(widths), x.shape[1])
        if not self.adapters:
            return partial(torch.mm, x, weight.T)
        # Each adapter gets an equal share of the rows, and one product serves all the modules.
        by_adapter = self._random(self.adapters, ceil_div(len(x), self.adapters), x.shape[1])
        down = self._random(self.adapters, x.shape[1], RANK * len(widths))
        up = self._random(self.adapters, RANK * len(widths), sum(widths))
        return lambda: (by_adapter @ weight.T).baddbmm_(by_adapter @ down, up)

    def _grouped(self, op: ops.Grouped, rows: int) -> Work:
        """The rows come already sorted, and as many for each expert."""
        (outputs, inputs), items = op.modules[0].weight.shape, rows * op.uses
        experts = min(len(op.modules), items)
        x = self._random(experts, ceil_div(items, experts), inputs)
        return partial(torch.bmm, x, self._random(experts, outputs, inputs).mT)

    def _conv(self, op: ops.Conv) -> Work:
        """The earlier inputs come already joined to the new ones, and none is saved."""
        channels = op.outputs[0].width
        x = self._random(self.load.streams, channels, op.taps - 1 + self.load.tokens)
        weight = self._random(channels, 1, op.taps)
        return lambda: functional.silu(functional.conv1d(x, weight, groups=channels))

    def _scan(self, op: ops.DeltaRule | ops.Mamba2) -> Work | None:
        """One token's update of states that lie together. PyTorch has no scan for a prompt."""
        if self.load.tokens > 1:
            return None
        count = self.load.streams * op.heads
        state = self._random(count, op.key_dim, op.value_dim).float()
        q, k = self._random(2, count, 1, op.key_dim).float() / op.key_dim
        v = self._random(count, 1, op.value_dim).float()
        decay = state.new_full((count, op.decays if isinstance(op, ops.DeltaRule) else 1, 1), 0.9)
        if isinstance(op, ops.Mamba2):
            return lambda: q @ state.mul_(decay).baddbmm_(k.mT, v)
        return lambda: q @ state.mul_(decay).baddbmm_(k.mT, v - k @ state)

    def _select(self, op: ops.Select) -> Work:
        """A prompt's tokens go some at a time, each part over the keys up to its end."""
        streams, tokens, cached = self.load.streams, self.load.tokens, self.load.cached
        keys = self._random(streams, (cached + tokens) // op.keys.group, op.keys.width)
        q = self._random(streams, min(tokens, _TOKENS_AT_A_TIME) * op.heads, op.keys.width)
        weights = self._random(streams, min(tokens, _TOKENS_AT_A_TIME), 1, op.heads)

        def select(end: int) -> object:
            seen = keys[:, : (cached + end) // op.keys.group]
            scores = weights @ (q @ seen.mT).relu_().unflatten(1, (-1, op.heads))
            return scores.topk(min(op.count, seen.shape[1]), sorted=False).indices

        return lambda: [select(end) for end in self._ends()]

    def _sparse(self, op: ops.SparseAttention) -> Work:
        """Gathers each token's keys. It leaves out the mask and the sinks."""
        streams, tokens, cached = self.load.streams, self.load.tokens, self.load.cached
        stored = max(1, (cached + tokens) // op.caches[0].group)
        keys, rows = self._random(streams * stored, op.caches[0].width), streams * self._ends()[0]
        q = self._random(rows, op.heads, keys.shape[1])
        chosen = torch.randint(len(keys), (rows, op.most_keys(cached + tokens)), device=keys.device)

        def attend(end: int) -> None:
            own = keys[chosen[:, : op.most_keys(cached + end)]]
            torch.bmm((q @ own.mT).softmax(2), own[..., : op.value_dim])

        return lambda: [*map(attend, self._ends())]

    def _ends(self) -> range:
        step = min(self.load.tokens, _TOKENS_AT_A_TIME)
        return range(step, self.load.tokens + 1, step)

    def _expanded(self, op: ops.ExpandedAttention, rows: int) -> Work:
        """One product expands the latents. It leaves out joining the keys to their tails."""
        latents = self._random(rows, op.absorbed.head_dim)
        weight = self._random(op.heads * (op.key_dim + op.value_dim), op.absorbed.head_dim)
        attend = self._attention(op.absorbed)
        return lambda: (latents @ weight.T, attend())

    def _attention(self, op: ops.Attention) -> Work:
        """It leaves out RoPE and the writing of the cache, which the engine's op includes."""
        streams, tokens = self.load.streams, self.load.tokens
        keys, is_prompt = self.load.cached + tokens, tokens > 1
        keys = min(keys, op.window or keys)
        heads, key_heads, key_dim, value_dim = op.heads, op.key_heads, op.head_dim, op.head_dim
        config = self.case.config()
        if "kv_lora_rank" in config and is_prompt:  # With the latents expanded.
            heads = key_heads = config["num_attention_heads"]
            key_dim = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
            value_dim = config["v_head_dim"]
        elif "kv_lora_rank" in config:  # Absorbed: the heads are the queries of one shared key.
            tokens, heads, key_heads = config["num_attention_heads"], 1, 1
            value_dim = config["kv_lora_rank"]
            key_dim = value_dim + config["qk_rope_head_dim"]
        return partial(
            functional.scaled_dot_product_attention,
            self._random(streams, heads, tokens, key_dim),
            self._random(streams, key_heads, keys, key_dim),
            self._random(streams, key_heads, keys, value_dim),
            is_causal=is_prompt,
            enable_gqa=heads != key_heads,
        )

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.case.device, dtype=getattr(torch, self.case.dtype))


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def _norm(gains: Tensor, x: Tensor, residual: Tensor | None = None) -> Tensor:
    total = x if residual is None else x + residual
    return functional.rms_norm(total.view(-1, len(gains)), gains.shape, gains)


def _read_streams(streams: Tensor, matrix: Tensor, mixing: ops.Mixing) -> object:
    n = mixing.streams
    logits = functional.rms_norm(streams.float(), streams.shape[1:]) @ matrix.T
    x = logits[:, None, :n].sigmoid().to(streams.dtype) @ streams.unflatten(1, (n, -1))
    if len(matrix) == n:
        return x
    shares = logits[:, 2 * n :].unflatten(1, (n, n)).softmax(2)
    for turn in range(2 * mixing.iterations - 1):
        shares = shares / (shares.sum(1 + turn % 2, keepdim=True) + mixing.eps)
    return x, logits[:, n : 2 * n].sigmoid(), shares


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _sample(logits: Tensor, params: SamplingParams) -> object:
    logprobs = logits.float().log_softmax(1)
    if not params.temperature:
        return logprobs.max(1)
    best, ids = logprobs.topk(params.top_k) if params.top_k else logprobs.sort(descending=True)
    chances = (best / params.temperature).softmax(1)
    chances = chances * (chances.cumsum(1) - chances < (params.top_p or 1))
    return ids.gather(1, (chances / torch.empty_like(chances).exponential_()).argmax(1, True))
