"""What a model file calls. Each method records one op and returns its symbolic result."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Literal

from playhead.graph import ops
from playhead.graph.ops import Cut, ElementwiseStep, Graph, Module, Op, Routing, Term, Value, Weight

_SIBLING_INDICES = 1 << 24  # Far above the values that passes add to the first graph.


class Recorder:
    """Builds a `Graph`: the body until `take_rows`, then the head until `sample`."""

    def __init__(self, first_index: int = 0) -> None:
        self._body: list[Op] = []
        self._head: list[Op] = []
        self._indices = count(first_index)

    @classmethod
    def after(cls, body: Sequence[Op], head: Sequence[Op] = ()) -> "Recorder":
        """Returns a recorder that goes on from some of a graph's ops, to end it another way."""
        recorder = cls(1 + max(value.index for op in (*body, *head) for value in op.outputs))
        recorder._body, recorder._head = list(body), list(head)
        return recorder

    def sibling(self) -> "Recorder":
        """Returns the recorder of a second graph that shares this one's arena."""
        return Recorder(next(self._indices) + _SIBLING_INDICES)

    def record(self, op: Op) -> tuple[Value, ...]:
        """Checks an op's widths, appends it, and returns the outputs that it declares."""
        outputs = tuple(Value(next(self._indices), width) for width in op.output_widths())
        in_head = bool(self._head) or isinstance(op, ops.TakeRows)
        op.require(not (in_head and op.needs_body), "it must come before take_rows")
        (self._head if in_head else self._body).append(replace(op, outputs=outputs))
        return outputs

    def embed(
        self, module: str, vocab: int, width: int, alias: tuple[int, int] | None = None
    ) -> Value:
        table = Module(module, Weight(f"{module}.weight", (vocab, width)))
        return self._result(ops.Embed((), modules=(table,), alias=alias))

    def input_embeddings(self, x: Value) -> Value:
        """Lets a request replace the embeddings of some of its tokens."""
        return self._result(ops.InputEmbeddings((x,)))

    def add_places(self, x: Value, tables: Mapping[str, int], shift: int = 0) -> Value:
        """Adds the embeddings of positions and of types. `tables` has each one's name and rows."""
        modules = tuple(
            Module(name, Weight(f"{name}.weight", (rows, x.width), is_plain=True))
            for name, rows in tables.items()
        )
        return self._result(ops.AddPlaces((x,), modules=modules, shift=shift))

    def rms_norm(
        self, x: Value, module: str, eps: float, size: int | None = None, offset: float = 0
    ) -> Value:
        """Normalises a row, or with `size` each head of that size alone."""
        gain = Module(module, Weight(f"{module}.weight", (size or x.width,), offset=offset))
        return self._result(ops.RmsNorm((x,), modules=(gain,), eps=eps))

    def rms(self, x: Value, eps: float, size: int | None = None) -> Value:
        """`rms_norm` with no weight."""
        ones = Weight(f"rms({x})", (size or x.width,), offset=1, is_stored=False)
        return self._result(ops.RmsNorm((x,), modules=(Module(ones.name, ones),), eps=eps))

    def layer_norm(self, x: Value, module: str, eps: float) -> Value:
        gains, bias = (Weight(f"{module}.{part}", (x.width,)) for part in ("weight", "bias"))
        return self._result(ops.LayerNorm((x,), modules=(Module(module, gains, bias),), eps=eps))

    def linear(
        self,
        x: Value,
        module: str,
        width: int,
        bias: bool = False,
        tied_to: str | None = None,
        rounds: bool = True,
    ) -> Value:
        """Projects `x` by a module. Unless it `rounds`, that is never quantised at load."""
        projection = Module(
            module,
            Weight(f"{tied_to or module}.weight", (width, x.width), rounds=rounds),
            Weight(f"{module}.bias", (width,)) if bias else None,
        )
        return self._result(ops.Linear((x,), modules=(projection,)))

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
        return self._result(ops.Grouped((x,), modules=tuple(parts)))

    def route(
        self,
        x: Value,
        module: str,
        experts: int,
        chosen: int,
        routing: Routing,
        scales: str = "",
        bias: bool = False,
        vocab: int = 0,
    ) -> tuple[Value, Value]:
        """Returns the weights of each row's experts, and their ids.

        `scales` names a tensor with a factor for each expert's weight. `bias` is in the logits.
        With a `vocab`, the module's `tid2eid` lists each token's experts.
        """
        gate = Module(
            module,
            Weight(f"{module}.weight", (experts, x.width), rounds=False),
            Weight(f"{module}.bias", (experts,)) if bias else None,
        )
        logits = self._result(ops.RouterLinear((x,), modules=(gate,)))
        correction = f"{module}.e_score_correction_bias" if routing.has_bias else ""
        names = filter(None, (correction, scales))
        vectors = tuple(Module(name, Weight(name, (experts,))) for name in names)
        if vocab:
            table = Weight(f"{module}.tid2eid", (vocab, chosen), is_plain=True, choices=experts)
            vectors = (Module(table.name, table),)
        route = ops.Route(
            (logits,), modules=vectors, chosen=chosen, routing=routing, by_token=bool(vocab)
        )
        weights, ids = self.record(route)
        return weights, ids

    def experts(
        self,
        x: Value,
        ids: Value,
        modules: Sequence[str],
        shape: tuple[int, int],
        bias: bool = False,
    ) -> Value:
        listed = tuple(
            Module(
                name,
                Weight(f"{name}.weight", shape),
                Weight(f"{name}.bias", shape[:1]) if bias else None,
            )
            for name in modules
        )
        return self._result(ops.Grouped((x, ids), modules=listed))

    def combine(self, x: Value, weights: Value) -> Value:
        return self._result(ops.Combine((x, weights)))

    def angles(
        self,
        frequencies: Sequence[float],
        scale: float,
        long_frequencies: Sequence[float] = (),
        short_context: int = 0,
        shift: int = 0,
        axes: tuple[int, ...] = (),
    ) -> Value:
        sets = tuple(tuple(each) for each in (frequencies, long_frequencies) if each)
        op = ops.Angles(
            (), frequencies=sets, scale=scale, short_context=short_context, shift=shift, axes=axes
        )
        return self._result(op)

    def rope(
        self,
        x: Value,
        angles: Value,
        head_dim: int,
        interleaved: bool = False,
        at_end: bool = False,
    ) -> Value:
        op = ops.Rope((x, angles), head_dim=head_dim, interleaved=interleaved, at_end=at_end)
        return self._result(op)

    def attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        layer: str,
        key_heads: int,
        scale: float,
        window: int = 0,
        first_key: int = 0,
        sinks: str = "",
        two_way: bool = False,
    ) -> Value:
        """Records attention. `sinks` names a tensor with a further score for each query head.

        If it is `two_way`, the tokens of a range that the step marks, such as an image, see each
        other. All others still see only their past.
        """
        heads = q.width * key_heads // k.width
        op = ops.Attention(
            (q, k, v),
            modules=(Module(sinks, Weight(sinks, (heads,))),) if sinks else (),
            has_sinks=bool(sinks),
            layer=layer,
            key_heads=key_heads,
            scale=scale,
            window=window,
            first_key=first_key,
            two_way=two_way,
        )
        return self._result(op)

    def fill_pages(self, k: Value, v: Value, layer: str, key_heads: int, window: int = 0) -> None:
        self.record(ops.FillPages((k, v), layer=layer, key_heads=key_heads, window=window))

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
        inputs = q, latent, k_tail, q_tail
        op = ops.LatentAttention(inputs, layer=layer, scale=scale, first_key=first_key)
        return self._result(op)

    def pool(
        self, k: Value, gates: Value, bias: str, group: int, overlap: bool = False, first: int = 0
    ) -> Value:
        """Gives each token that ends a group the group's pooled key. `bias` names a tensor."""
        module = Module(bias, Weight(bias, (group, k.width), is_plain=True))
        op = ops.Pool((k, gates), modules=(module,), layer=bias, overlap=overlap, first=first)
        return self._result(op)

    def store_keys(
        self,
        parts: Sequence[Value],
        layer: str,
        group: int = 1,
        first: int = 0,
        window: int = 0,
        is_index: bool = False,
    ) -> ops.StoredKeys:
        """Caches a key for each `group` of positions, for `select` or `sparse_attention`."""
        cache = ops.KeyCache(layer, sum(x.width for x in parts), group, first, window, is_index)
        return ops.StoredKeys(self._result(ops.StoreKeys(tuple(parts), cache=cache)), cache)

    def select(self, q: Value, weights: Value, keys: ops.StoredKeys, count: int) -> ops.Selection:
        """Picks each token's `count` best keys. `weights` has a number for each head of `q`."""
        op = ops.Select((q, weights, keys.marker), keys=keys.cache, count=count)
        return ops.Selection(self._result(op), keys.cache.group)

    def sparse_attention(
        self,
        query: Sequence[Value],
        heads: int,
        scale: float,
        keys: ops.StoredKeys | None,
        selection: ops.Selection | None = None,
        recent: ops.StoredKeys | None = None,
        sinks: str = "",
    ) -> Value:
        """Attends over the selected `keys`, or all of them, and over the `recent` ones.

        Those are a window's, or else the open group's. The `query` has the part that meets the
        values, and then perhaps one for the rest of each key. `sinks` names a tensor.
        """
        markers = [each.marker for each in (keys, recent) if each]
        op = ops.SparseAttention(
            (*query, *([selection.indices] if selection else []), *markers),
            modules=(Module(sinks, Weight(sinks, (heads,))),) if sinks else (),
            scale=scale,
            value_dim=query[0].width // heads,
            keys=keys.cache if keys else None,
            count=selection.indices.width // 2 if selection else 0,
            group=selection.group if selection else keys.cache.group if keys else 1,
            recent=recent.cache if recent else None,
        )
        return self._result(op)

    def conv(
        self,
        parts: Sequence[Value],
        module: str | Sequence[str],
        taps: int,
        bias: bool = False,
        silu: bool = True,
    ) -> Value:
        """A causal, depthwise convolution, whose channels are the `parts` side by side.

        It has one module for them all, or one for each.
        """
        widths = [part.width for part in parts]
        names, widths = ([module], [sum(widths)]) if isinstance(module, str) else (module, widths)
        filters = tuple(
            Module(
                name,
                Weight(f"{name}.weight", (width, 1, taps)),
                Weight(f"{name}.bias", (width,)) if bias else None,
            )
            for name, width in zip(names, widths, strict=True)
        )
        return self._result(ops.Conv(tuple(parts), modules=filters, layer=names[0], silu=silu))

    def delta_rule(
        self,
        qkv: Value,
        a: Value,
        b: Value,
        module: str,
        key_heads: int,
        value_dim: int,
        lower_bound: float | None = None,
    ) -> Value:
        """Records the gated delta rule.

        `qkv` is all the queries, then the keys, then the values. `b` and the module's `A_log` have
        a number for each value head. `a` and its `dt_bias` have that, or one for each key channel.
        """
        sizes = {f"{module}.A_log": b.width, f"{module}.dt_bias": a.width}
        op = ops.DeltaRule(
            (qkv, a, b),
            modules=tuple(Module(name, Weight(name, (size,))) for name, size in sizes.items()),
            layer=module,
            key_heads=key_heads,
            value_dim=value_dim,
            lower_bound=lower_bound,
        )
        return self._result(op)

    def read_streams(
        self, streams: Value, prefix: str, mixing: ops.Mixing, with_gates: bool = True
    ) -> tuple[Value, ...]:
        """Returns a block's input and, `with_gates`, what `write_streams` takes after the block.

        The tensors are `fn`, `base` and `scale`, after the prefix.
        """
        logits = mixing.streams + mixing.gates * with_gates
        matrix = Weight(f"{prefix}fn", (logits, streams.width), is_plain=True)
        scales = Weight(f"{prefix}scale", (3 if with_gates else 1,))
        projection = Module(matrix.name, matrix, Weight(f"{prefix}base", (logits,)))
        modules = projection, Module(scales.name, scales)
        return self.record(ops.ReadStreams((streams,), modules=modules, mixing=mixing))

    def write_streams(self, streams: Value, added: Value, gates: Value) -> Value:
        return self._result(ops.WriteStreams((streams, added, gates)))

    def mamba2(
        self,
        xbc: Value,
        dt: Value,
        module: str,
        groups: int,
        head_dim: int,
        step_limits: tuple[float, float] = (0, float("inf")),
    ) -> Value:
        """Records Mamba-2's scan.

        `xbc` is each head's x, then each group's B, then each group's C. `dt` has a number for each
        head, as do the module's `A_log`, `dt_bias` and `D`.
        """
        names = (f"{module}.{name}" for name in ("A_log", "dt_bias", "D"))
        op = ops.Mamba2(
            (xbc, dt),
            modules=tuple(Module(name, Weight(name, (dt.width,))) for name in names),
            layer=module,
            key_heads=groups,
            value_dim=head_dim,
            step_limits=step_limits,
        )
        return self._result(op)

    def gated(self, gate: Value, up: Value, gelu: bool = False, limit: float = math.inf) -> Value:
        return self._result(ops.Gated((gate, up), gelu=gelu, limit=limit))

    def add(self, a: Value, b: Value) -> Value:
        return self._result(ops.Add((a, b)))

    def elementwise(
        self,
        formula: Callable[..., Term],
        *operands: Value | Weight | Literal["position"],
        in_mlp: bool = False,
    ) -> Value:
        """Records a formula over the operands, such as `lambda x, gate: x * gate.sigmoid()`.

        `Term` has the operations. An operand that is narrower than the widest has a number for each
        head, or one for the row. Mark an MLP's activation `in_mlp`, so that ranks share the MLP.
        """
        steps: list[ElementwiseStep] = []
        inputs: list[Value] = []
        modules: list[Module] = []
        terms = []
        for operand in operands:
            if isinstance(operand, Value):
                step = ElementwiseStep("input", len(inputs))
                inputs.append(operand)
            elif isinstance(operand, Weight):
                step = ElementwiseStep("weight", len(modules))
                modules.append(Module(operand.name, operand))
            else:
                step = ElementwiseStep(operand)
            terms.append(Term(steps, step))
        op = ops.Elementwise(
            tuple(inputs), modules=tuple(modules), steps=formula(*terms).steps, in_mlp=in_mlp
        )
        return self._result(op)

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.elementwise(lambda row: row * factor, x)

    def split(self, x: Value, widths: Sequence[int], heads: int = 1) -> list[Value]:
        """Cuts each head of `x` into parts of these widths."""
        return [*self.record(ops.Split((x,), sizes=tuple(widths), heads=heads))]

    def join(self, *parts: Value) -> Value:
        return self._result(ops.Join(parts))

    def previous_hidden(self, width: int, x: Value | None = None) -> Value:
        """Returns `x` at the position before each token, from `save_hidden` if that is past."""
        return self._result(ops.PreviousHidden((x,) if x else (), width=width))

    def save_hidden(self, x: Value, positions: int) -> None:
        self.record(ops.SaveHidden((x,), positions=positions))

    def shift(self, x: Value, by: int) -> Value:
        """Returns `x` at the token `by` places earlier in each span, or zeros."""
        return self._result(ops.Shift((x,), by=by)) if by else x

    def widen_logits(self, x: Value, columns: str, vocab: int) -> Value:
        """Returns logits for `vocab` ids. `columns` names a tensor with each id's place in `x`."""
        module = Module(columns, Weight(columns, (vocab,)))
        return self._result(ops.WidenLogits((x,), modules=(module,)))

    def take_rows(self, x: Value) -> Value:
        """Ends the body and starts the head."""
        return self._result(ops.TakeRows((x,)))

    def pool_rows(self, x: Value, mode: ops.PoolMode) -> Value:
        """Starts the head as `take_rows` does, with a row for each whole text."""
        return self._result(ops.PoolRows((x,), mode=mode))

    def emit(self, vectors: Value) -> Graph:
        """Ends the head of a model that draws no tokens, and returns the graph."""
        return Graph(tuple(self._body), (*self._head, ops.Emit((vectors,)))).pruned()

    def sample(self, logits: Value) -> Graph:
        """Ends the head, and returns the graph."""
        return Graph(tuple(self._body), (*self._head, ops.Sample((logits,)))).pruned()

    def choose_path(
        self, logits: Value, hidden: Value, module: str, vocab: int, candidates: int
    ) -> Graph:
        """Ends the head with DFlash2's selector in place of `sample`, and returns the graph."""
        names = f"{module}.predecessor_codebook", f"{module}.successor_codebook"
        shape = vocab, hidden.width
        codebooks = tuple(Module(n, Weight(f"{n}.weight", shape, rounds=False)) for n in names)
        self.record(ops.ChoosePath((logits, hidden), modules=codebooks, candidates=candidates))
        return Graph(tuple(self._body), tuple(self._head)).pruned()

    def _result(self, op: Op) -> Value:
        [output] = self.record(op)
        return output
