"""Merges the replicas' metrics and loads into one reply."""

import json
from collections import defaultdict
from collections.abc import Sequence

from playhead.messages import MetricFamily, Sample, Table
from playhead.server.replicas.messages import Answer


def merge_metrics(replicas: Sequence[tuple[int, list[MetricFamily]]]) -> list[MetricFamily]:
    """Joins the replicas' metrics, and gives each series the label `replica`."""
    numbers = [str(number) for number, _ in replicas]
    merged = []
    for families in zip(*(families for _, families in replicas), strict=True):
        samples = []
        labels: defaultdict[str, list[str]] = defaultdict(list)
        values: list[float] = []
        for number, family in zip(numbers, families, strict=True):
            for name, own, value in family.samples:
                samples.append(Sample(name, {**own, "replica": number}, value))
            if family.table:
                values += family.table.values
                labels["replica"] += [number] * len(family.table.values)
                for label, column in family.table.labels.items():
                    labels[label] += column
        merged.append(families[0]._replace(samples=samples, table=Table(labels, values)))
    return merged


def merge_loads(answers: Sequence[Answer]) -> object:
    """Joins the replicas' replies to `/load`, `/get_load` or `/v1/loads`, in that route's form."""
    if not answers:
        return []
    bodies = [json.loads(answer.body) for answer in answers]
    first = bodies[0]
    if "server_load" in first:
        return {"server_load": sum(body["server_load"] for body in bodies)}
    loads = []
    for answer, body in zip(answers, bodies, strict=True):
        [load] = body if isinstance(body, list) else body["loads"]
        loads.append(load | {"dp_rank": answer.replica, "pid": answer.pid})
    return loads if isinstance(first, list) else first | {"loads": loads}
