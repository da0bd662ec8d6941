"""Key files, and reading the metrics that a key is shown."""

import json

from prometheus_client.parser import text_string_to_metric_families


def write_keys(path, **keys):
    """Each key's secret is its name, unless it gives one. The file is replaced at once."""
    listed = {name: {"key": name, **fields} for name, fields in keys.items()}
    path.with_suffix(".new").write_text(json.dumps({"keys": listed}))
    return path.with_suffix(".new").replace(path)


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def series(server, key, name):
    """The values of one metric that `key` is shown, by the values of their labels."""
    families = text_string_to_metric_families(server.http.get("/metrics", headers=bearer(key)).text)
    return {
        tuple(value for _, value in sorted(sample.labels.items())): sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"playhead_{name}"
    }
