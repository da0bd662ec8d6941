"""The native side refuses what would take it out of bounds, and is called once a replay."""

from dataclasses import replace

import numpy as np
import pytest

from playhead import SamplingParams
from playhead.backends.cpu import _native, backend
from playhead.backends.cpu.matrices import native_shape
from playhead.graph.ops import Weight
from playhead.step import Admission, Capacity, Sampling, Span
from playhead.step_buffers import StepBuffers
from tests.support.checkpoints import VOCAB, random_ids, save_checkpoint
from tests.support.engines import bits, metric, open_engine
from tests.support.reference import scored_reply

STEP = [Span(0, 0, 20, 2, 0, [1, 2], Admission(random_ids(20), 20, Sampling(logit_bias=((3, 1),))))]


@pytest.fixture
def runner(tiny):
    with open_engine(tiny) as engine:
        engine.core.model.runner.run(STEP)
        yield engine.core.model.runner


@pytest.mark.parametrize("value", [-7, 2**31 - 1])
@pytest.mark.parametrize(
    ("part", "array", "index"),
    [
        ("body", "counts", 0),
        ("body", "counts", 1),
        ("body", "token_positions", 3),
        ("body", "token_slots", 3),
        ("body", "token_seats", 3),
        ("body", "token_ahead", 3),
        ("body", "token_supplies", 3),
        ("body", "sequence_offsets", 1),
        ("body", "page_table", (0, 1)),
        ("body", "adapter_slot", 0),
        ("body", "history", (0, 4)),
        ("head", "counts", 2),
        ("head", "row_tokens", 1),
        ("head", "history", (0, 19)),
        ("head", "row_masks", 1),
        ("head", "top_count", 0),
        ("head", "prompt_top_count", 0),
        ("head", "listed_count", 0),
        ("head", "bias_count", 0),
        ("head", "bias_ids", (0, 0)),
    ],
)
def test_an_index_out_of_range_is_refused(runner, part, array, index, value):
    getattr(runner.program.buffers, array)[index] = value
    with pytest.raises(ValueError, match="step: "):
        getattr(runner.program, part).replay()


def test_a_wrong_shape_or_type_is_refused_when_recording():
    device = _native.Device("baseline", 1)
    buffers = StepBuffers(Capacity(tokens=8, rows=4, seats=2, context=32, blocks=3))
    slots = _native.AdapterSlots(device, 2, VOCAB, VOCAB)
    body = _native.Recording(slots, buffers, 3, _native.Part.body)
    x = np.zeros((8, 6), np.float32)
    for bad in (x[:7], x[:, :5], np.zeros((8, 5), np.float32), x.astype(np.float64)):
        with pytest.raises(ValueError, match=r"shape|type"):
            body.append("add", [x, bad], [x], {})
    attention = {"pages": np.zeros((3, 64), np.uint8), "offset": 0, "dtype": _native.Dtype.float16}
    attention |= {"table": 0, "key_heads": 1, "head_dim": 6, "scale": 1}
    attention |= {"window": 0, "first_key": 0, "sinks": None, "cache_scales": None}
    attention |= {"two_way": False, "may_round": False}
    for op, inputs, named, message in [
        ("attention", [x] * 3, attention, "attention: the cache does not match the page count"),
        ("attention", [x] * 3, attention | {"offset": -1}, "'offset': it is out of range"),
        ("attention", [x] * 3, attention | {"pages": x}, "'pages': an array has the wrong type"),
        ("gated", [x, x], {"gelu": "yes"}, "gated: argument 'gelu': it has the wrong type"),
        ("gated", [x, x], {}, "gated: argument 'gelu': it is missing"),
        ("add", [x], {}, "add: an input is missing"),
        ("unknown", [x], {}, "unknown: no file"),
    ]:
        with pytest.raises(ValueError, match=message):
            body.append(op, inputs, [x], named)
    with pytest.raises(ValueError, match="storage"):
        _native.Matrix(device, native_shape(device, Weight("", (4, 6))), np.zeros(8, np.uint8))
    assert len(body) == 0


class Counted:
    def __init__(self, recording, calls):
        self._recording, self._calls = recording, calls

    def __len__(self):
        return len(self._recording)

    def __getattr__(self, name):
        self._calls.append(name)
        return getattr(self._recording, name)


def native_calls(engine, prompt):
    runner, calls = engine.core.model.runner, []
    program = runner.program
    runner.program = replace(
        program, body=Counted(program.body, calls), head=Counted(program.head, calls)
    )
    engine.generate(prompt, SamplingParams(max_tokens=5, ignore_eos=True))
    return calls


@pytest.mark.parametrize("layers", [1, 12])
def test_one_native_call_replays_a_recording_whatever_the_depth(tmp_path, layers):
    folder = save_checkpoint(tmp_path, num_hidden_layers=layers)
    with open_engine(folder, chunked_prefill_size=16) as engine:
        # Three chunks and four decode steps replay the body; five of them need the head.
        assert native_calls(engine, random_ids(40)) == ["replay"] * (7 + 5)
        assert metric(engine, "graph_replays_total") == 7


def test_disabling_the_graph_launches_op_by_op_with_the_same_bits(tiny, engine):
    with open_engine(tiny, disable_cuda_graph=True) as eager:
        ops = len(eager.core.model.plan.layout.graph.ops)
        assert native_calls(eager, random_ids(40)) == ["launch"] * 5 * ops
        assert (metric(eager, "eager_steps_total"), metric(eager, "graph_replays_total")) == (5, 0)
        assert bits(scored_reply(eager, random_ids(99))) == bits(
            scored_reply(engine, random_ids(99))
        )


def test_a_table_that_fails_its_self_check_is_passed_over_with_a_warning(monkeypatch, caplog):
    tables = _native.runnable_kernels()
    assert [_native.Device(table, 1).self_check() for table in tables] == [""] * len(tables)

    monkeypatch.setattr(backend, "_passes_self_check", backend._passes_self_check.__wrapped__)
    monkeypatch.setattr(_native.Device, "self_check", lambda device: "attention")
    assert backend.CpuBackend(1).description == "cpu, baseline kernels, 1 thread"
    assert [record.args for record in caplog.records] == [(t, "attention") for t in tables[:-1]]
