"""Merges the replicas' metrics and loads into one reply."""

import json
from collections.abc import Sequence

from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families

from playhead.server.apis.peer_metrics import exposition
from playhead.server.replicas.messages import Answer


def merge_metrics(answers: Sequence[Answer]) -> bytes:
    """Joins the replicas' Prometheus metrics, and gives each sample the label `replica`."""
    merged: dict[str, Metric] = {}
    for answer in answers:
        for family in text_string_to_metric_families(answer.body.decode()):
            into = merged.setdefault(
                family.name, Metric(family.name, family.documentation, family.type)
            )
            for sample in family.samples:
                into.add_sample(
                    sample.name, {**sample.labels, "replica": str(answer.replica)}, sample.value
                )
    return exposition(merged.values())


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
