"""What a model file calls. Each method notes one op and returns its symbolic result."""

from collections.abc import Sequence
from itertools import count

from playhead.graph import ops
from playhead.graph.ops import Graph, Module, Op, Value, Weight


class Recorder:
    def __init__(self) -> None:
        self._body: list[Op] = []
        self._head: list[Op] = []
        self._indices = count()

    def embed(self, module: str, vocab: int, width: int) -> Value:
        table = Module(module, Weight(f"{module}.weight", (vocab, width)))
        return self._note(ops.Embed((), self._new(width), (table,)))

    def rms_norm(self, x: Value, module: str, eps: float, size: int | None = None) -> Value:
        """With `size`, each head of that size is normalised alone."""
        gain = Module(module, Weight(f"{module}.weight", (size or x.width,)))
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

    def angles(self, frequencies: Sequence[float], scale: float) -> Value:
        out = self._new(2 * len(frequencies))
        return self._note(ops.Angles((), out, frequencies=tuple(frequencies), scale=scale))

    def rope(self, x: Value, angles: Value) -> Value:
        return self._note(ops.Rope((x, angles), self._new(x.width)))

    def attention(
        self, q: Value, k: Value, v: Value, key_heads: int, scale: float, window: int = 0
    ) -> Value:
        out = self._new(q.width)
        return self._note(
            ops.Attention((q, k, v), out, key_heads=key_heads, scale=scale, window=window)
        )

    def gated(self, gate: Value, up: Value) -> Value:
        return self._note(ops.Gated((gate, up), self._new(gate.width)))

    def add(self, a: Value, b: Value) -> Value:
        return self._note(ops.Add((a, b), self._new(a.width)))

    def take_rows(self, x: Value) -> Value:
        """Ends the body and starts the head."""
        out = self._new(x.width)
        self._head.append(ops.TakeRows((x,), out))
        return out[0]

    def sample(self, logits: Value) -> Graph:
        return Graph(tuple(self._body), (*self._head, ops.Sample((logits,), ())))

    def _new(self, width: int) -> tuple[Value]:
        return (Value(next(self._indices), width),)

    def _note(self, op: Op) -> Value:
        (self._head or self._body).append(op)
        return op.outputs[0]
