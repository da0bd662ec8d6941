"""The engine's own instruments, against those of Prometheus's client."""

import random

import prometheus_client as reference

from playhead.core.instruments import Counter, Gauge, Histogram, LabelledCounter, MetricRegistry


def test_samples_equal_those_of_the_prometheus_client():
    ours, theirs, bounds = (
        MetricRegistry(),
        reference.CollectorRegistry(),
        [0.001, 0.0025, 1, 500_000],
    )
    pairs = (
        (
            ours.add("h", "", Histogram(bounds)),
            reference.Histogram("h", "", buckets=bounds, registry=theirs),
        ),
        (ours.add("c", "", Counter()), reference.Counter("c", "", registry=theirs)),
        (
            ours.add("l", "", LabelledCounter("k")),
            reference.Counter("l", "", ["k"], registry=theirs),
        ),
    )
    ours.add("g", "", Gauge(lambda: 7))
    reference.Gauge("g", "", registry=theirs).set(7)
    for histogram, counter, labelled in zip(*pairs, strict=True):
        draw = random.Random(0)
        for value in [*bounds, 0, 1e9, *(10 ** draw.uniform(-4, 7) for _ in range(100))]:
            histogram.observe(value)
            counter.inc(value)
            labelled.labels(draw.randrange(3)).inc()
    expected = [
        sample[:3]
        for family in theirs.collect()
        for sample in family.samples
        if not sample.name.endswith("_created")
    ]
    assert [sample for family in ours.families for sample in family.samples()] == expected
    assert ours.get_sample_value("l_total", {"k": "1"}) == theirs.get_sample_value(
        "l_total", {"k": "1"}
    )
    assert ours.get_sample_value("l_total") is None
