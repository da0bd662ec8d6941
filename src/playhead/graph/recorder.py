"""What a model file calls. Each method notes one op and returns its symbolic result."""

from collections.abc import Sequence
from itertools import count

from playhead.graph import ops
from playhead.graph.ops import Cut, Graph, Module, Op, Routing, Value, Weight
from playhead.graph.recurrent import Conv, DeltaRule

_SIBLING_INDICES = 1 << 24  # Far above the values that passes add to the first graph.


class Recorder:
    def __init__(self, first_index: int = 0) -> None:
        self._body: list[Op] = []
        self._head: list[Op] = []
        self._indices = count(first_index)

    def sibling(self) -> "Recorder":
        """For a second graph that shares this one's arena."""
        return Recorder(next(self._indices) + _SIBLING_INDICES)

    def embed(self, module: str, vocab: int, width: int) -> Value:
        table = Module(module, Weight(f"{module}.weight", (vocab, width)))
        return self._note(ops.Embed((), self._new(width), (table,)))

    def supply(self, x: Value) -> Value:
        return self._note(ops.InputEmbeddings((x,), self._new(x.width)))

    def rms_norm(
        self, x: Value, module: str, eps: float, size: int | None = None, offset: float = 0
    ) -> Value:
        """With `size`, each head of that size is normalised alone."""
        gain = Module(module, Weight(f"{module}.weight", (size or x.width,), offset=offset))
        return self._note(ops.RmsNorm((x,), self._new(x.width), (gain,), eps=eps))

    def linear(
        self, x: Value, module: str, width: int, bias: bool = False, tied_to: str | None = None
    ) -> Value:
        projection = Module(
            module,
            Weight(f"{tied_to or module}.weight", (width, x.width)),
            Weight(f"{module}.bias", (width,)) if bias else None,
        )
        return self._note(ops.Linear((x,), self._new(width), (projection,)))

    def per_head(
        self,
        x: Value,
        module: str,
        heads: int,
        size: int,
        inputs: int,
        rows: range,
        transposed: bool,
    ) -> Value:
        """Projects each head of `x` by some of the `size` rows that the module has for it."""
        whole = Weight(f"{module}.weight", (heads * size, inputs))
        shape = (inputs, len(rows)) if transposed else (len(rows), inputs)
        parts = []
        for first in range(rows.start, heads * size, size):
            name = f"{module}[{first}:{first + len(rows)}]"
            parts.append(
                Module(name, Weight(name, shape, rounds=False, cut=Cut(whole, first, transposed)))
            )
        return self._note(ops.Grouped((x,), self._new(heads * shape[0]), tuple(parts)))

    def route(
        self, x: Value, module: str, experts: int, chosen: int, routing: Routing
    ) -> tuple[Value, Value]:
        """The weights of each row's experts, and their ids."""
        gate = Module(module, Weight(f"{module}.weight", (experts, x.width), rounds=False))
        logits = self._note(ops.RouterLinear((x,), self._new(experts), (gate,)))
        name = f"{module}.e_score_correction_bias"
        bias = (Module(name, Weight(name, (experts,))),) if routing.sigmoid else ()
        weights, ids = outputs = self._new(chosen) + self._new(2 * chosen)
        self._note(ops.Route((logits,), outputs, bias, routing=routing))
        return weights, ids

    def experts(
        self, x: Value, ids: Value, modules: Sequence[str], shape: tuple[int, int]
    ) -> Value:
        listed = tuple(Module(name, Weight(f"{name}.weight", shape)) for name in modules)
        return self._note(ops.Grouped((x, ids), self._new(ids.width // 2 * shape[0]), listed))

    def combine(self, x: Value, weights: Value) -> Value:
        return self._note(ops.Combine((x, weights), self._new(x.width // weights.width)))

    def angles(
        self,
        frequencies: Sequence[float],
        scale: float,
        long_frequencies: Sequence[float] = (),
        short_context: int = 0,
    ) -> Value:
        sets = tuple(tuple(each) for each in (frequencies, long_frequencies) if each)
        out = self._new(2 * len(frequencies))
        return self._note(
            ops.Angles((), out, frequencies=sets, scale=scale, short_context=short_context)
        )

    def rope(self, x: Value, angles: Value, head_dim: int, interleaved: bool = False) -> Value:
        out = self._new(x.width)
        return self._note(ops.Rope((x, angles), out, head_dim=head_dim, interleaved=interleaved))

    def attention(
        self, q: Value, k: Value, v: Value, layer: str, key_heads: int, scale: float, window: int
    ) -> Value:
        out = self._new(q.width)
        return self._note(
            ops.Attention(
                (q, k, v), out, layer=layer, key_heads=key_heads, scale=scale, window=window
            )
        )

    def latent_attention(
        self,
        q: Value,
        latent: Value,
        k_tail: Value,
        q_tail: Value,
        layer: str,
        scale: float,
        first_key: int,
    ) -> Value:
        inputs, out = (q, latent, k_tail, q_tail), self._new(q.width)
        return self._note(
            ops.LatentAttention(inputs, out, layer=layer, scale=scale, first_key=first_key)
        )

    def conv(
        self, parts: Sequence[Value], module: str, taps: int, bias: bool = False, silu: bool = True
    ) -> Value:
        """A causal, depthwise convolution, whose channels are the `parts` side by side."""
        width = sum(part.width for part in parts)
        filters = Module(
            module,
            Weight(f"{module}.weight", (width, 1, taps)),
            Weight(f"{module}.bias", (width,)) if bias else None,
        )
        return self._note(Conv(tuple(parts), self._new(width), (filters,), layer=module, silu=silu))

    def delta_rule(
        self, qkv: Value, a: Value, b: Value, module: str, key_heads: int, value_dim: int
    ) -> Value:
        """`qkv` is all the queries, then the keys, then the values. `a` and `b` have a number for
        each value head, as do the module's `A_log` and `dt_bias`."""
        names = f"{module}.A_log", f"{module}.dt_bias"
        rates = tuple(Module(name, Weight(name, (a.width,))) for name in names)
        out = self._new(a.width * value_dim)
        return self._note(DeltaRule((qkv, a, b), out, rates, layer=module, key_heads=key_heads))

    def gated(self, gate: Value, up: Value, gelu: bool = False) -> Value:
        return self._note(ops.Gated((gate, up), self._new(gate.width), gelu=gelu))

    def add(self, a: Value, b: Value) -> Value:
        return self._note(ops.Add((a, b), self._new(a.width)))

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self._note(ops.Scale((x,), self._new(x.width), factor=factor))

    def split(self, x: Value, widths: Sequence[int], heads: int = 1) -> list[Value]:
        """`widths` are those of one head."""
        parts = [self._new(heads * width)[0] for width in widths]
        self._note(ops.Split((x,), tuple(parts), heads=heads))
        return parts

    def join(self, a: Value, b: Value) -> Value:
        return self._note(ops.Join((a, b), self._new(a.width + b.width)))

    def recall(self, width: int, x: Value | None = None) -> Value:
        return self._note(ops.PreviousHidden((x,) if x else (), self._new(width)))

    def keep(self, x: Value, positions: int) -> None:
        self._body.append(ops.SaveHidden((x,), (), positions=positions))

    def take_rows(self, x: Value) -> Value:
        """Ends the body and starts the head."""
        out = self._new(x.width)
        self._head.append(ops.TakeRows((x,), out))
        return out[0]

    def sample(self, logits: Value) -> Graph:
        return Graph(tuple(self._body), (*self._head, ops.Sample((logits,), ()))).pruned()

    def _new(self, width: int) -> tuple[Value]:
        return (Value(next(self._indices), width),)

    def _note(self, op: Op) -> Value:
        (self._head or self._body).append(op)
        return op.outputs[0]
