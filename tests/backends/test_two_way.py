"""Two-way attention against a dense mask, over ranges that cross the kernels' blocks of keys."""

import numpy as np
import pytest

from playhead import Settings
from playhead.graph.recorder import Recorder
from playhead.models.model import Model
from playhead.runtime.plan.plan import lay_out
from playhead.runtime.runner import Runner
from playhead.step import Admission, Capacity, Sampling, Span, pages_for
from tests.backends.test_ops import VOCAB, backend_named, read

LENGTH, WIDTH = 600, 8
RANGES = range(3, 40), range(40, 45), range(200, 530)
IDS = np.random.default_rng(0).integers(VOCAB, size=LENGTH + 1).tolist()


def graph_of(window):
    g = Recorder()
    x = g.embed("embedding", VOCAB, WIDTH)
    y = g.attention(*(g.linear(x, name, WIDTH) for name in "qkv"), "a", 1, 1, window, two_way=True)
    return g.sample(g.linear(g.take_rows(y), "head", VOCAB))


def with_a_dense_mask(window):
    weights = {m.name: read(m.weight).floats() for op in graph_of(window).ops for m in op.modules}
    q, k, v = (weights["embedding"][IDS[:LENGTH]] @ weights[name].T for name in "qkv")
    seen = np.tri(LENGTH, dtype=bool)
    for each in RANGES:
        seen[each.start : each.stop, each.start : each.stop] = True
    if window:
        seen &= ~np.tri(LENGTH, k=-window, dtype=bool)
    shares = np.exp((q @ k.T).astype(np.float64)) * seen
    logits = shares / shares.sum(1, keepdims=True) @ v @ weights["head"].T
    return (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[range(LENGTH), IDS[1:]]


def scored(backend, window, ends, dtype):
    backend = backend_named(backend)
    buckets = {"buckets": (LENGTH,), "row_buckets": (LENGTH,)} if backend.pads_steps else {}
    capacity = Capacity(LENGTH, LENGTH, seats=1, context=LENGTH + 1, blocks=64, **buckets)
    settings = Settings(dtype="float32" if dtype == "float32" else "auto", kv_cache_dtype=dtype)
    layout = lay_out(Model(graph_of(window), LENGTH + 1), capacity, settings, backend)[0]
    runner = Runner(backend.record(layout, read), layout)
    admission, found = Admission(IDS, len(IDS), Sampling(), two_way=RANGES), []
    pages = range(pages_for(LENGTH), 0, -1)
    for start, end in zip([0, *ends], ends, strict=False):
        span = Span(0, start, end, end - start, 0, pages, None if start else admission)
        found += runner.run([span])().logprobs.tolist()
    return found


@pytest.mark.parametrize("window", [0, 70])
@pytest.mark.parametrize(
    ("backend", "dtype", "error"),
    [("cpu", "float32", 1e-4), ("cpu", "bfloat16", 0.1), ("torch", "float32", 1e-4)],
)
def test_a_range_sees_itself_and_the_rest_is_causal(backend, dtype, error, window):
    whole = scored(backend, window, [LENGTH], dtype)
    np.testing.assert_allclose(whole, with_a_dense_mask(window), atol=error)
    if backend == "cpu":
        assert scored(backend, window, [3, 40, 131, 530, 531, LENGTH], dtype) == whole
