"""Every op on every backend, against its PyTorch form. A new op needs one row in `CASES`."""

import zlib
from dataclasses import replace
from functools import cache, partial
from typing import get_args

import numpy as np
import pytest

from playhead import Settings, SettingsError
from playhead.backends import Choices, make_backend
from playhead.backends.platforms import PLATFORMS
from playhead.checkpoint.tensors import Tensor
from playhead.graph import ops
from playhead.graph.context_parallel import shard_context
from playhead.graph.ops import Routing, Weight
from playhead.graph.recorder import Recorder
from playhead.graph.shared_selection import share_selection
from playhead.models.model import Model
from playhead.runtime.plan.plan import lay_out
from playhead.runtime.runner import Runner
from playhead.step import Admission, Capacity, Sampling, Span, StateMove, Supplied, TextParts
from tests.support.hardware import BACKENDS, DEVICE, is_interpreted

VOCAB, WIDTH = 20, 24  # Twenty top logprobs are all of them.
FREQUENCIES = [1, 0.3, 0.05]


def rope(g, x, head_dim=6, interleaved=False):
    return g.rope(x, g.angles(FREQUENCIES, 1.1), head_dim, interleaved)


def rotary_attention(g, q, k, v):
    q, k = g.rms_norm(q, "q_norm", 1e-5, 6), g.rms_norm(k, "k_norm", 1e-5, 6)
    return g.attention(rope(g, q), rope(g, k), v, "layer", 2, 0.4)


def span_attention(g, q, k, v):
    y = g.attention(q, k, v, "layer", 2, 0.4, window=18, two_way=True)
    g.fill_pages(v, k, "layer", 2, window=18)  # Later steps see these in place of the span's own.
    return y


def latent_attention(g, q, latent, k_tail, q_tail):
    per_head = partial(g.per_head, module="kv_b_proj", heads=2, size=12, inputs=latent.width)
    q = per_head(q, rows=range(5), transposed=True)
    mixed = g.latent_attention(q, latent, k_tail, q_tail, "layer", 0.3, first_key=0)
    return per_head(mixed, rows=range(5, 12), transposed=False)


def indexed_attention(g, q, q_tail, latent, k_tail, index_q, weights, index_k):
    index = g.store_keys([g.layer_norm(index_k, "k_norm", 1e-6)], "index", is_index=True)
    keys = g.store_keys([latent, k_tail], "layer")
    return g.sparse_attention([q, q_tail], 3, 0.3, keys, g.select(index_q, weights, index, 5))


def indexed_groups(g, q, latent, index_q, weights, index_k, gates):
    """As in an MTP layer, groups start at position 1. So some straddle two pages."""
    pooled = g.pool(index_k, gates, "bias", 4, first=1)
    index = g.store_keys([pooled], "index", 4, first=1, is_index=True)
    keys = g.store_keys([latent], "layer", first=1)
    return g.sparse_attention([q], 2, 0.3, keys, g.select(index_q, weights, index, 2), keys)


def pooled_attention(g, q, k, wide_k, gates, *index):
    """A window, sinks and overlapping groups, of which an indexer may select some."""
    pooled = g.store_keys([g.pool(wide_k, gates, "bias", 3, overlap=True)], "pooled", 3)
    selection = g.select(*index, pooled, 3) if index else None
    window = g.store_keys([k], "layer", window=4)
    return g.sparse_attention([q], 2, 0.3, pooled, selection, window, "sinks")


def experts(g, x):
    weights, ids = g.route(x, "gate", 6, 2, Routing(3, 2, sigmoid=True, normalises=True, scale=2))
    return g.combine(g.experts(x, ids, [f"expert.{i}" for i in range(6)], (7, x.width)), weights)


def softplus_experts(g, x, vocab):
    routing = Routing(softplus=True, normalises=True, scale=1.5)
    weights, ids = g.route(x, "gate", 6, 2, routing, vocab=vocab)
    return g.combine(g.experts(x, ids, [f"expert.{i}" for i in range(6)], (7, x.width)), weights)


def biased_experts(g, x):
    weights, ids = g.route(x, "router", 6, 2, Routing(normalises=True), bias=True)
    names = [f"expert.{i}" for i in range(6)]
    return g.combine(g.experts(x, ids, names, (7, x.width), bias=True), weights)


def streams(g, x, added):
    """Three streams, a block, and a learnt head. What is written last is read by no such op."""
    mixing = ops.Mixing(streams=3, iterations=4, eps=0.01, norm_eps=0.02)
    read, gates = g.read_streams(x, "block.", mixing)
    x = g.write_streams(x, g.add(read, added), gates)
    [total] = g.read_streams(x, "head.", mixing, with_gates=False)
    return g.write_streams(x, total, gates)


def previous_hidden(g, x):
    before = g.previous_hidden(x.width, x)
    g.save_hidden(x, 3)
    return before


def collectives(g, x):
    [total] = g.record(ops.Collective((x,), ranks=2, gathers=False))
    return g.record(ops.Collective((total,), ranks=2, gathers=True))[0]


def activations(x):
    return (
        x.silu()
        + x.gelu() * x.tanh()
        - x.relu().sqrt()
        + x.softplus().log() * (0.3 * x).exp()
        + (3 * x).exact_gelu()
    )


def spread(x, by_head, by_row, gains, scalar, position):
    return (
        x.clamp(-0.5, 0.7) * by_head.sigmoid() * gains + by_row * (position * 0.25).floor() * scalar
    )


def places(g, x):
    return g.add_places(x, {"positions": 35, "types": 2}, shift=3)


VECTORS = Weight("gains", (450,)), Weight("scalar", (1,))

SHARED = (
    "shared selection"  # Its state stays behind some spans, so its result depends on the steps.
)

# name: the widths of the inputs, and what records the ops on them
CASES = {
    "linear": ([19], lambda g, x: g.linear(x, "projection", 37, bias=True)),
    "residual": ([19, 37], lambda g, x, y: g.add(y, g.linear(x, "projection", 37))),
    "gated linear": ([19], lambda g, x: g.gated(g.linear(x, "gate", 37), g.linear(x, "up", 37))),
    "gelu linear": ([19], lambda g, x: g.elementwise(ops.Term.exact_gelu, g.linear(x, "up", 37))),
    "gated": ([37, 37, 5], lambda g, gate, up, _: g.gated(gate, up, gelu=True)),
    "clamped linear": (
        [19],
        lambda g, x: g.gated(g.linear(x, "gate", 37), g.linear(x, "up", 37), limit=0.5),
    ),
    "clamped": ([37, 37, 5], lambda g, gate, up, _: g.gated(gate, up, limit=0.5)),
    "add": ([37, 37], lambda g, a, b: g.add(a, b)),
    "norm": ([36], lambda g, x: g.rms_norm(x, "norm", 0.01, size=18)),
    "norm of a sum": ([37, 37], lambda g, a, b: g.rms_norm(g.add(a, b), "norm", 0.01)),
    "split and join": ([36, 5], lambda g, x, y: g.join(*g.split(x, [5, 7], heads=3)[::-1], y)),
    "activations": ([37], lambda g, x: g.elementwise(activations, x)),
    "spread": ([450, 3, 1], lambda g, *x: g.elementwise(spread, *x, *VECTORS, "position")),
    "experts": ([19, 5], lambda g, x, _: experts(g, x)),
    "experts with biases": ([19, 5], lambda g, x, _: biased_experts(g, x)),
    "experts by softplus": ([19, 5], lambda g, x, _: softplus_experts(g, x, 0)),
    "experts by token": ([19, 5], lambda g, x, _: softplus_experts(g, x, VOCAB - 3)),
    "rope at the end": (
        [30],
        lambda g, x: g.rope(x, g.angles(FREQUENCIES, 1.1, shift=-3), 10, True, at_end=True),
    ),
    SHARED: ([12, 6, 12, 12, 18, 3], pooled_attention),
    "streams": ([3 * 75, 75], streams),
    "rope with axes": (
        [30],
        lambda g, x: g.rope(x, g.angles(FREQUENCIES, 1.1, axes=(2, 0, 1)), 10),
    ),
    "aliased embedding": ([9], lambda g, x: g.add(x, g.embed("second", VOCAB, 9, alias=(17, 3)))),
    "rope": ([30], lambda g, x: rope(g, x, head_dim=10, interleaved=True)),
    "attention": ([24, 12, 12], lambda g, *qkv: g.attention(*qkv, "layer", 2, 0.4, window=7)),
    "sinks": ([24, 12, 12], lambda g, *qkv: g.attention(*qkv, "layer", 2, 0.4, sinks="sinks")),
    "gated attention": (
        [12, 6, 6, 12],
        lambda g, *x: g.gated(x[3], g.attention(*x[:3], "layer", 1, 0.4)),
    ),
    "one key head": (
        [18, 6, 6],
        lambda g, *qkv: g.attention(*qkv, "layer", 1, 0.4, window=7, sinks="sinks"),
    ),
    "rotary attention": ([24, 12, 12], rotary_attention),
    "latent attention": ([10, 18, 4, 8], latent_attention),
    "indexed attention": ([54, 12, 18, 4, 17 * 6, 17, 6], indexed_attention),
    "indexed groups": ([36, 18, 17 * 6, 17, 6, 6], indexed_groups),
    "pooled attention": ([14, 7, 14, 14], pooled_attention),
    "selected pools": ([14, 7, 14, 14, 17 * 7, 17], pooled_attention),
    "one shard": ([14, 7, 14, 14, 17 * 7, 17], pooled_attention),
    "previous hidden": ([19, 5], lambda g, x, _: previous_hidden(g, x)),
    "input embeddings": ([WIDTH, 5], lambda g, x, _: g.input_embeddings(x)),
    "places": ([37, 5], lambda g, x, _: places(g, x)),
    "collectives": ([19, 5], lambda g, x, _: collectives(g, x)),
    "conv": ([19, 5], lambda g, *parts: g.conv(parts, "conv", taps=4, bias=True)),
    "delta rule": ([2 * 2 * 5 + 4 * 7, 4, 4], lambda g, *x: g.delta_rule(*x, "layer", 2, 7)),
    "wide delta rule": ([2 * 5 + 2 * 32, 2, 2], lambda g, *x: g.delta_rule(*x, "layer", 1, 32)),
    "mamba2": ([2 * 7 + 2 * 5, 2], lambda g, *x: g.mamba2(*x, "layer", 1, 7, (0.1, 1))),
}

# The ops whose results depend on where spans end.
SPAN_CASES = {
    "shift": ([19, 5], lambda g, x, y: g.join(g.shift(x, 2), g.shift(y, -1))),
    "span attention": ([24, 12, 12], span_attention),
    "two-way attention": ([24, 12, 12], lambda g, *x: g.attention(*x, "a", 2, 0.4, two_way=True)),
}

LENGTHS = 21, 5, 2
TWO_WAY = range(2), range(3, 6), range(6, 9), range(11, 21)  # Each as far as its span goes.
# Each step gives some of the sequences so many more tokens.
ALONE = [{seat: length} for seat, length in enumerate(LENGTHS)]
RAGGED = [{1: 2, 0: 1}, {2: 1, 0: 17, 1: 1}, {0: 1, 1: 2, 2: 1}, {0: 2}]
ONE_BY_ONE = [{seat: 1 for seat, n in enumerate(LENGTHS) if i < n} for i in range(max(LENGTHS))]


def selector():
    """A head with fewer ids, and DFlash2's selector in place of the sampler."""
    g = Recorder()
    x = g.take_rows(g.embed("embedding", VOCAB, WIDTH))
    hidden = g.linear(x, "projection", 7)
    logits = g.widen_logits(g.linear(x, "head", 14), "columns", VOCAB)
    return g.choose_path(logits, hidden, "selector", VOCAB, candidates=5)


def pooling():
    """A head that pools in every mode, and gives vectors."""
    g = Recorder()
    x = g.embed("embedding", VOCAB, WIDTH)
    x = g.linear(x, "up", 70, rounds=False)
    return g.emit(
        g.join(*(g.pool_rows(x, mode) for mode in get_args(ops.PoolMode)), g.take_rows(x))
    )


def graph_of(case):
    """The inputs come from sibling linears, so on Triton they are columns of one matrix."""
    if case == "selector":
        return selector()
    if case == "pooling":
        return pooling()
    widths, record = (CASES | SPAN_CASES)[case]
    g = Recorder()
    x = g.embed("embedding", VOCAB, WIDTH)
    result = record(g, *[g.linear(x, f"input.{i}", width) for i, width in enumerate(widths)])
    graph = g.sample(g.linear(g.take_rows(result), "head", VOCAB))
    if case == "one shard":
        return shard_context(graph, set(), rank=1, size=3)
    return share_selection(graph) if case == SHARED else graph


def random_floats(name, shape):
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)


def read(weight):
    if weight.name == "columns":
        return Tensor("float32", (random_floats("columns", VOCAB).argsort() - 6.0).clip(-1))
    if weight.choices:
        order = random_floats(weight.name, (weight.shape[0], weight.choices)).argsort()
        return Tensor("int64", order[:, : weight.shape[1]])
    size = (
        weight.shape[1] ** -0.5 if len(weight.shape) == 2 and "embedding" not in weight.name else 1
    )
    return Tensor("float32", random_floats(weight.name, weight.shape) * size)


def exchange(gathers, x, out, among=0):
    """Stands for a second rank whose rows are half of this one's, or in a group the same."""
    if among:
        for part in range(among):
            width = out.shape[1] // among
            out[:, part * width : (part + 1) * width] = x[:, :width]
    elif gathers:
        out[:, : x.shape[1]], out[:, x.shape[1] :] = x, x / 2
    else:
        out[:] = 1.5 * x


def backend_named(name):
    return make_backend(name, PLATFORMS[DEVICE], Choices(threads=3, eager=True))


def layout_of(graph, backend):
    buckets = {"buckets": (4, 24), "row_buckets": (4, 24)} if backend.pads_steps else {}
    capacity = Capacity(
        24, 24, seats=3, context=32, blocks=256, supplied_width=WIDTH, rope_axes=3, **buckets
    )
    settings = Settings(dtype="float32", kv_cache_dtype="float32")
    return lay_out(Model(graph, 32), capacity, settings, backend)[0]


def run(case, backend, steps, graph=None, exchange=exchange):
    """Returns [token, id]: every logprob of every position of every sequence."""
    layout = layout_of(graph or graph_of(case), backend)
    runner = Runner(backend.record(layout, read, exchange), layout)
    done, found = [0] * len(LENGTHS), {}
    for step in steps:
        spans = [span_of(seat, done[seat], count, layout.capacity) for seat, count in step.items()]
        if case == SHARED:
            spans = [s._replace(state=s.state._replace(before=min(s.start, 18))) for s in spans]
        tokens = iter(runner.run(spans)())
        for span in spans:
            done[span.seat] = span.end
            for position in range(span.start, span.end):
                found[span.seat, position] = [logprob for _, logprob in sorted(next(tokens).top)]
    assert tuple(done) == LENGTHS
    return np.array([found[place] for place in sorted(found)])


def span_of(seat, start, count, capacity):
    end, own = start + count, range(capacity.blocks - 1 - seat, 0, -len(LENGTHS))
    pages, state = own[: 2 * capacity.tables], own[2 * capacity.tables :][: capacity.state_blocks]
    ids = np.random.default_rng(seat).integers(VOCAB, size=LENGTHS[seat] + 1).tolist()
    rows, positions = random_floats("supplied", (2, WIDTH)), np.array([[0, 0, 0], [0, 4, 2]])
    supplied = [Supplied(1, "", rows, positions)] if seat < 2 else []
    admission = Admission(ids, len(ids), Sampling(top_logprobs=VOCAB), supplied, two_way=TWO_WAY)
    move = StateMove(start, end, state) if state else None
    return Span(seat, start, end, count, 0, pages, None if start else admission, state=move)


@cache
def expected(case):
    """The PyTorch forms of the ops as they were recorded, on one whole sequence at a time."""
    backend = backend_named("torch")
    backend.lower = lambda graph, dtype: graph
    return run(case, backend, RAGGED if case == SHARED else ALONE)


@pytest.fixture(autouse=True)
def _expanded_spans(monkeypatch):
    monkeypatch.setattr("playhead.backends.triton.tiles.ABSORBED_SPAN", 16)


@pytest.mark.on_device
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_an_op_matches_its_pytorch_form_in_ragged_batches_and_in_chunks(case, backend, request):
    if is_interpreted(backend):
        request.getfixturevalue("small_device")
    found = run(case, backend_named(backend), RAGGED)
    np.testing.assert_allclose(found, expected(case), atol=5e-5, rtol=1e-5, equal_nan=False)
    if backend == "cpu" and case != SHARED:
        for steps in (ALONE, ONE_BY_ONE):
            np.testing.assert_array_equal(run(case, backend_named(backend), steps), found)


@pytest.mark.on_device
@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "torch"])
@pytest.mark.parametrize("case", SPAN_CASES)
def test_an_op_over_a_span_matches_its_pytorch_form_in_the_same_steps(case, backend):
    found, wanted = (run(case, backend_named(name), RAGGED) for name in (backend, "torch"))
    np.testing.assert_allclose(found, wanted, atol=5e-5, rtol=1e-5, equal_nan=False)


@pytest.mark.on_device
@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "torch"])
def test_the_selector_walks_a_span_as_pytorch_does_though_the_head_is_replayed(
    backend, monkeypatch
):
    for module in ("drafting", "sampling_sizes") if backend == "triton" else ():
        monkeypatch.setattr(f"playhead.backends.triton.{module}.BLOCK", 8)
    spans = [
        Span(seat, 0, rows + 1, rows, 0, (), Admission([3] * 9, 1, Sampling(heat, seed=seat)))
        for seat, (rows, heat) in enumerate([(3, 0), (6, 1.5), (1, 0.5)])
    ]
    drawn = []
    for each in map(backend_named, (backend, "torch")):
        layout = layout_of(selector(), each)
        layout = replace(layout, capacity=replace(layout.capacity, rows=4, row_buckets=(4,)))
        drawn.append(Runner(each.record(layout, read), layout).run(spans)())
    assert drawn[0].ids.tolist() == drawn[1].ids.tolist()
    assert len(set(drawn[0].ids)) > 3
    np.testing.assert_allclose(drawn[0].logprobs, drawn[1].logprobs, atol=5e-5, equal_nan=False)


@pytest.mark.on_device
@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("backend", BACKENDS)
def test_pooling_gives_numpys_vectors_though_the_head_is_replayed(backend, monkeypatch):
    if backend == "triton":
        monkeypatch.setattr("playhead.backends.triton.pooling._TOKENS", 4)
    backend, texts = (
        backend_named(backend),
        [([3, 1, 4, 1, 5, 9, 2, 6, 5, 3], 3), ([7], 0), ([2, 8], 5)],
    )
    layout = layout_of(pooling(), backend)
    sizes = {"rows": 2, "row_buckets": (2,) * backend.pads_steps, "vector_width": 6 * 70}
    layout = replace(layout, capacity=replace(layout.capacity, **sizes))
    spans = [
        Span(
            seat,
            0,
            len(ids),
            1,
            0,
            (),
            Admission(ids, len(ids), Sampling(), parts=TextParts(0, skip)),
        )
        for seat, (ids, skip) in enumerate(texts)
    ]
    found = Runner(backend.record(layout, read), layout).run(spans)().vectors
    table, up = (read(m.weight).floats() for m in pooling().modules())
    for vector, (ids, skip) in zip(found, texts, strict=True):
        skip = min(skip, len(ids) - 1)
        x, weights = (table[ids] @ up.T)[skip:], range(skip + 1, len(ids) + 1)
        modes = (
            x[0],
            x.max(0),
            x.mean(0),
            x.sum(0) / len(x) ** 0.5,
            np.average(x, 0, weights),
            x[-1],
        )
        np.testing.assert_allclose(vector, np.concatenate(modes), atol=1e-5)


def table_of(backend):
    return pytest.importorskip(f"playhead.backends.{backend}.lowering").OPS


def test_every_op_is_in_the_cpu_torch_or_triton_table_and_every_row_has_a_case():
    in_tables = set()
    for name in BACKENDS:
        backend = backend_named(name)
        lowered = (
            backend.lower(graph_of(case), "float32")
            for case in (*CASES, *SPAN_CASES, "selector", "pooling")
        )
        assert {type(op) for graph in lowered for op in graph.ops} == set(table_of(name).rows), name
        in_tables |= set(table_of(name).rows)
    classes = (each for each in vars(ops).values() if isinstance(each, type))
    assert {each for each in classes if issubclass(each, ops.Op)} - {ops.Op} == in_tables


@pytest.mark.parametrize("name", BACKENDS)
def test_an_op_with_no_row_is_refused_before_a_weight_is_read(name, monkeypatch):
    monkeypatch.delitem(table_of(name).rows, ops.Elementwise)
    backend = backend_named(name)
    with pytest.raises(SettingsError, match=f"the {name} backend has no kernel for Elementwise"):
        backend.record(layout_of(graph_of("activations"), backend), read=None)
