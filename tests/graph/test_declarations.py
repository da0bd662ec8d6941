"""Passes go by what an op's class declares, so they treat a new op rightly or refuse it."""

from dataclasses import dataclass

import pytest

from playhead import ModelError, SettingsError
from playhead.graph import ops
from playhead.graph.ops import Load, Weight
from playhead.graph.passes import take_rows_early
from playhead.graph.recorder import Recorder
from playhead.graph.sharding import check_ranks, shard
from playhead.graph.state import Recurrent


@dataclass(frozen=True)
class RunningSum(ops.Op):
    state = Recurrent(1, 8)

    def output_widths(self):
        return (self.common_width(),)


def recorded(body):
    g = Recorder()
    x = body(g, g.embed("embed", 10, 8))
    return g.sample(g.linear(g.take_rows(x), "head", 10))


def kinds(listed):
    return [type(op).__name__ for op in listed]


def rows_of(graph, name):
    weight = next(weight for weight in graph.weights() if weight.name == name)
    return [(run.start, run.stop) for run in weight.shard.runs]


def test_an_op_with_state_is_neither_pruned_nor_moved_into_the_head():
    def body(g, x):
        g.record(RunningSum((g.scale(x, 2),)))
        g.linear(x, "unused", 8)
        return g.scale(x, 3)

    graph = take_rows_early(recorded(body))
    assert kinds(graph.body) == ["Embed", "Elementwise", "RunningSum"]
    assert kinds(graph.head) == ["TakeRows", "Elementwise", "Linear", "Sample"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda g, x: g.add(x, g.linear(x, "a", 9)), r"Add on widths \[8, 9\]"),
        (lambda g, x: g.rms_norm(x, "norm", 0, size=3), "RmsNorm norm .* runs of 3"),
        (lambda g, x: g.split(x, [3, 3], heads=2), r"Split .* \[6, 6\]"),
        (lambda g, x: g.attention(x, x, x, "layer", 3, 1), "Attention .* 3 key heads"),
        (lambda g, x: g.elementwise(lambda a, b: a * b, x, Weight("w", (3,))), "Elementwise w"),
        (lambda g, x: g.record(RunningSum((g.take_rows(x),))), "must come before take_rows"),
    ],
)
def test_what_does_not_fit_is_refused_when_it_is_recorded(body, message):
    with pytest.raises(ModelError, match=message):
        recorded(body)


def test_an_op_with_no_sharding_rule_is_refused_by_name():
    with pytest.raises(SettingsError, match="RunningSum has no rule"):
        shard(recorded(lambda g, x: g.record(RunningSum((x,)))[0]), 0, 2)


def test_a_norm_over_heads_that_ranks_divide_gathers_them():
    def body(g, x):
        q, k, v = (g.linear(x, name, 8) for name in "qkv")
        return g.linear(g.attention(g.rms_norm(q, "q_norm", 0), k, v, "layer", 2, 1), "o", 8)

    own = shard(recorded(body), 1, 2).body
    at = next(i for i, op in enumerate(own) if isinstance(op, ops.RmsNorm))
    gather, norm, split, attention = own[at - 1 : at + 3]
    assert (gather.gathers, gather.inputs[0].width, norm.inputs[0].width) == (True, 4, 8)
    assert (split.inputs, attention.inputs[0]) == (norm.outputs, split.outputs[1])


def delta_layer(g, x):
    """Two key heads of 3, and four value heads of 5."""
    qkv, z, a, b = (g.linear(x, *each) for each in (("qkv", 32), ("z", 20), ("a", 4), ("b", 4)))
    mixed = g.rms_norm(g.delta_rule(g.conv([qkv], "conv", 4), a, b, "scan", 2, 5), "norm", 0, 5)
    gated = g.elementwise(lambda y, z, w: y * z.silu() * w, mixed, z, Weight("by_head", (4,)))
    return g.linear(gated, "out", 8)


@pytest.mark.parametrize(
    ("rank", "ranks", "qkv", "values", "heads"),
    [
        (1, 2, [(3, 6), (9, 12), (22, 32)], [(10, 20)], [(2, 4)]),
        (1, 4, [(0, 3), (6, 9), (17, 22)], [(5, 10)], [(1, 2)]),  # Two ranks have each key head.
    ],
)
def test_a_fused_projection_and_its_convolution_are_cut_by_head(rank, ranks, qkv, values, heads):
    graph = shard(recorded(delta_layer), rank, ranks)
    assert rows_of(graph, "qkv.weight") == rows_of(graph, "conv.weight") == qkv
    assert rows_of(graph, "z.weight") == rows_of(graph, "out.weight") == values
    assert [rows_of(graph, name) for name in ("a.weight", "scan.A_log", "by_head")] == [heads] * 3
    assert kinds(graph.body).count("Collective") == 1  # The embedding's.


def test_the_heads_of_every_kind_of_layer_must_divide():
    with pytest.raises(SettingsError, match=r"4 heads, 2 key heads .* these do: 1, 2, 4$"):
        check_ranks(recorded(delta_layer), 8)


@pytest.mark.parametrize("reads_gate", [True, False])
def test_a_gate_beside_the_queries_goes_with_their_heads(reads_gate):
    def body(g, x):
        q, gate = g.split(g.linear(x, "q", 16), [2, 2], heads=4)
        mixed = g.attention(q, g.linear(x, "k", 4), g.linear(x, "v", 4), "layer", 2, 1)
        gated = g.linear(g.elementwise(lambda y, gate: y * gate.sigmoid(), mixed, gate), "o", 8)
        return gated if reads_gate else x

    assert rows_of(shard(recorded(body), 1, 2), "q.weight") == [(8, 16)]


@pytest.mark.parametrize(
    ("formula", "is_linear"),
    [
        (lambda y, gate: 2 * y * gate.sigmoid() + y, True),
        (lambda y, gate: y * y, False),
        (lambda y, gate: y + gate, False),
        (lambda y, gate: y + 1, False),
        (lambda y, gate: y.relu() * gate, False),
    ],
)
def test_partial_sums_pass_only_through_a_linear_formula(formula, is_linear):
    def body(g, x):
        y = g.linear(g.gated(g.linear(x, "gate", 6), g.linear(x, "up", 6)), "down", 8)
        return g.elementwise(formula, y, g.linear(x, "shared_gate", 1))

    listed = kinds(shard(recorded(body), 0, 2).ops)[2:]
    assert (listed.index("Elementwise") < listed.index("Collective")) == is_linear


def test_attention_costs_the_keys_in_its_window():
    graph = recorded(lambda g, x: g.attention(x, x, x, "layer", 2, 1, window=4))
    load = Load(3, [range(9, 10), range(2)], lambda weight: 0, "float16")
    keys, pairs = 4 + 2, 4 + 1 + 2
    assert graph.body[-1].cost(load) == (keys * 16 * 2, pairs * 16 * 2, 0)
