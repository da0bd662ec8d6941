"""A convolution and a scan, recorded on any backend and run on spans that a test chooses."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch.nn.functional import softplus
from transformers.models.glm5_next import modeling_glm5_next as glm
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from playhead.backends import Choices, make_backend
from playhead.backends.contract import Layout
from playhead.backends.platforms import PLATFORMS
from playhead.checkpoint.tensors import Tensor
from playhead.graph.lookahead import with_lookahead
from playhead.graph.recorder import Recorder
from playhead.runtime.runner import Runner
from playhead.step import Admission, Capacity, Sampling, Span, StateMove
from tests.support.hardware import DEVICE

VOCAB, SEATS, CONTEXT = 97, 3, 256


@dataclass(frozen=True)
class Layer:
    """Its inputs are the rows of an embedding, so a token's id says what they are."""

    key_heads: int = 1
    heads: int = 2
    key_dim: int = 12
    value_dim: int = 10
    taps: int = 4
    bias: bool = False
    silu: bool = True
    in_parts: bool = False  # The convolution takes q, k and v apart.
    by_channel: bool = False  # A decay for each channel of a key.
    lower_bound: float | None = None

    @property
    def widths(self):
        """Of q, k and v."""
        return [self.key_heads * self.key_dim] * 2 + [self.heads * self.value_dim]

    @property
    def gates(self):
        """The widths of a and b."""
        return [self.heads * (self.key_dim if self.by_channel else 1), self.heads]

    @cached_property
    def weights(self):
        generator, channels = torch.Generator().manual_seed(0), sum(self.widths)
        inputs = torch.randn(VOCAB, channels + sum(self.gates), generator=generator)
        inputs[:, channels:] *= 3
        inputs[5, channels:], inputs[6, channels:] = 200, -200  # Gates that are open and shut.
        return {
            "inputs.weight": inputs.bfloat16().float(),  # Any type holds them exactly.
            "conv.weight": torch.randn(channels, 1, self.taps, generator=generator),
            "conv.bias": torch.randn(channels, generator=generator),
            "scan.A_log": torch.linspace(-5, 1, self.heads),  # From a long memory to a short one.
            "scan.dt_bias": torch.randn(self.gates[0], generator=generator),
            "scan.D": torch.linspace(-1, 2, self.heads),
            "head.weight": torch.zeros(VOCAB, self.widths[2]),
        }

    def graph(self, lookahead):
        g, parts = Recorder(), self.widths if self.in_parts else [sum(self.widths)]
        x = g.embed("inputs", VOCAB, sum(parts) + sum(self.gates))
        rows = g.split(x, [*parts, *self.gates])
        mixed = g.conv(rows[: len(parts)], "conv", self.taps, self.bias, self.silu)
        out = self.record_scan(g, mixed, *rows[len(parts) :])
        return with_lookahead(g.sample(g.linear(g.take_rows(out), "head", VOCAB)), lookahead)

    def record_scan(self, g, qkv, a, b):
        return g.delta_rule(qkv, a, b, "scan", self.key_heads, self.value_dim, self.lower_bound)

    def expected(self, ids):
        """What Transformers' own functions give for a whole sequence."""
        weights = self.weights
        x, *gates = weights["inputs.weight"][None, ids].split([sum(self.widths), *self.gates], 2)
        mixed = qwen.causal_conv1d_fn(
            x.mT,
            weights["conv.weight"][:, 0],
            weights["conv.bias"] if self.bias else None,
            activation="silu" if self.silu else None,
        )
        return self.scanned(mixed.mT, *gates)[0].flatten(1)

    def scanned(self, qkv, a, b):
        weights, dims = self.weights, (self.key_dim, self.key_dim, self.value_dim)
        parts = zip(qkv.split(self.widths, 2), dims, strict=True)
        q, k, v = (part.unflatten(2, (-1, dim)) for part, dim in parts)
        a = (a + weights["scan.dt_bias"]).unflatten(2, (self.heads, -1))
        rate, bound = weights["scan.A_log"].exp()[:, None], self.lower_bound
        g = -rate * softplus(a) if bound is None else bound * (rate * a).sigmoid()
        if self.by_channel:
            q, k = (x.repeat_interleave(self.heads // self.key_heads, 2) for x in (q, k))
            out, _ = glm.recurrent_kimi_delta_attention(q, k, v, g, b.sigmoid(), None, False, True)
        else:
            out, _ = qwen.torch_recurrent_gated_delta_rule(
                q, k, v, g=g[..., 0], beta=b.sigmoid(), use_qk_l2norm_in_kernel=True
            )
        return out


@dataclass(frozen=True)
class MambaLayer(Layer):
    step_limits: tuple[float, float] = (0, float("inf"))

    @property
    def gates(self):
        return [self.heads]

    def record_scan(self, g, xbc, dt):
        return g.mamba2(xbc, dt, "scan", self.key_heads, self.value_dim, self.step_limits)

    def scanned(self, xbc, dt):
        x, b, c = xbc.split(self.widths[::-1], 2)
        return nemotron.mamba2_chunk_scan(
            x.unflatten(2, (self.heads, -1)),
            dt,
            -self.weights["scan.A_log"].exp(),
            *(each.unflatten(2, (self.key_heads, -1)) for each in (b, c)),
            chunk_size=1,  # Longer ones subtract large sums, and lose digits.
            D=self.weights["scan.D"],
            dt_bias=self.weights["scan.dt_bias"],
            dt_softplus=True,
            dt_limit=self.step_limits,
        )


class Recorded:
    """The pool and the arena start as NaN, so a kernel that reads what it should not is seen."""

    def __init__(self, layer, backend, lookahead=0, dtype="float32", tokens=CONTEXT, **choices):
        platform = PLATFORMS["cpu" if backend == "cpu" else DEVICE]
        backend = make_backend(backend, platform, Choices(**{"threads": 1} | choices))
        backend.open()
        capacity = Capacity(tokens, rows=1, seats=SEATS, context=CONTEXT, blocks=1, adapters=0)
        if backend.pads_steps:
            capacity = replace(capacity, buckets=(8, tokens), row_buckets=(1,))
        graph = backend.lower(layer.graph(lookahead), dtype)
        layout = Layout(graph, capacity, backend.place(graph, capacity), dtype, dtype)
        self._blocks = blocks = layout.blocks.state_blocks
        capacity = replace(layout.blocks.fit(capacity), blocks=1 + SEATS * blocks)
        layout = replace(layout, capacity=capacity)
        self.program = backend.record(
            layout, lambda weight: Tensor("float32", layer.weights[weight.name].numpy())
        )
        self._runner = Runner(self.program, layout)
        self._arena = torch.as_tensor(self.program.arena)
        self._out = layout.arena.places[graph.body[-1].outputs[0]]
        self.pool = (
            torch.as_tensor(self.program.cache).view(torch.float32).view(capacity.blocks, -1)
        )
        self.pool.fill_(torch.nan)

    def blocks(self, seat):
        return [*range(1 + seat, 1 + SEATS * self._blocks, SEATS)]

    def run(self, spans):
        """Runs a step, and returns each span's results.

        `spans` maps a seat to its ids so far, the span's start, and its state's two positions.
        """
        step = [
            Span(
                *(seat, start, len(ids), 0, 0, (), Admission(ids, len(ids), Sampling())),
                state=StateMove(before, after, self.blocks(seat)),
            )
            for seat, (ids, start, before, after) in spans.items()
        ]
        self._arena.fill_(torch.nan)
        self._runner.run(step)()
        lengths, out = [span.end - span.start for span in step], self._out
        rows = self._arena.as_strided((sum(lengths), out.width), (out.stride, 1), out.offset)
        return dict(zip(spans, rows.float().cpu().clone().split(lengths), strict=True))

    def in_chunks(self, sequences, ends):
        """Returns the results of sequences that run side by side, each cut at its own `ends`."""
        results = {seat: [] for seat in sequences}
        cuts = {seat: [0, *ends[seat], len(ids)] for seat, ids in sequences.items()}
        for i in range(max(map(len, cuts.values())) - 1):
            spans = {
                seat: (sequences[seat][: own[i + 1]], own[i], own[i], own[i + 1])
                for seat, own in cuts.items()
                if i + 1 < len(own)
            }
            for seat, rows in self.run(spans).items():
                results[seat].append(rows)
        return {seat: torch.cat(parts) for seat, parts in results.items()}


def some_ids(count, seed=0):
    return np.random.default_rng(seed).integers(VOCAB, size=count).tolist()


def with_drafts(recorded, lookahead, steps, seed=0):
    """Yields the ids so far and the results of spans that end in guesses, some of them wrong.

    Each span goes on from anywhere in the last one's guesses, or from its end as a draft model's
    does, and leaves its state anywhere that the log allows.
    """
    random = np.random.default_rng(seed)
    known = {
        seat: ([], 0) for seat in range(SEATS)
    }  # The ids that were run, and the state's place.
    for _ in range(steps):
        spans = {}
        for seat in random.permutation(SEATS)[: random.integers(1, SEATS + 1)].tolist():
            ids, before = known[seat]
            start = int(random.integers(before, len(ids) + 1))
            ids = ids[:start] + random.integers(VOCAB, size=random.choice([1, 1, 2, 5])).tolist()
            after = int(random.integers(max(before, len(ids) - lookahead), len(ids) + 1))
            spans[seat], known[seat] = (ids, start, before, after), (ids, after)
        for seat, rows in recorded.run(spans).items():
            yield spans[seat][0], rows
