"""A request's line in the log. It holds counts and names, and no text of a prompt or a reply."""

import logging
from functools import reduce
from typing import Any

from playhead.server.http.ledger import Usage
from playhead.server.http.meter import Work

log = logging.getLogger("playhead.requests")

_MOST_ADAPTERS = 8  # Of a batch.


def work_fields(work: Work | None, model: str) -> dict[str, Any]:
    """Returns a line's fields for what the engine has done. `model` is the base model's name."""
    if not work:
        return {}
    total = reduce(Usage.plus, work.usage.values())
    adapters = [name for name in work.usage if name][:_MOST_ADAPTERS]
    first = work.first_token_seconds
    return {
        "model": model,
        "adapter": " ".join(adapters) or None,
        "prompt_tokens": total.prompt_tokens,
        "completion_tokens": total.generation_tokens,
        "cached_tokens": total.cached_tokens,
        "first_token_seconds": first and round(first, 4),
    }


def log_request(level: int, fields: dict[str, Any]) -> None:
    """Writes the fields as a sentence. `--log-format json` has them one by one as well."""
    clauses = ["{request_id} {method} {path} {status} {seconds:.3f} s"]
    if "model" in fields:
        clauses.append("{prompt_tokens} tokens in, {completion_tokens} out, {cached_tokens} cached")
        if fields["first_token_seconds"]:
            clauses.append("first token in {first_token_seconds:.3f} s")
        clauses.append("adapter {adapter}" if fields["adapter"] else "model {model}")
    if fields["key"]:
        clauses.append("key {key}")
    if fields["outcome"]:
        clauses.append("{outcome}")
    log.log(level, "%s", ", ".join(clauses).format_map(fields), extra={"fields": fields})
