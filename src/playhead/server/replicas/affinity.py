"""Prefix-aware routing: picks a request's replica. It knows nothing of Ray, or of tokens."""

import json
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, TypeVar

from cachetools import LRUCache

from playhead.server.response_store import conversation_tag

Replica = TypeVar("Replica", bound=Hashable)

_BLOCK = 128  # Characters: a page or two of text.
_MOST_BLOCKS = 256
_MODEL_FIELD = re.compile(rb'name="model"\r\n\r\n([^\r]{1,1024})\r\n')
_PROMPT_FIELDS = (
    *("tools", "system", "instructions", "messages", "input"),
    *("input_extra", "input_prefix", "prompt", "text", "input_ids"),
)
_KEPT_KEYS = 200_000
_SLACK = 12  # A replica is overloaded with this many requests more than twice the idlest one's.


def prefix_keys(
    body: bytes, base_names: Sequence[str], tenant: str = "", request_id: str | None = None
) -> list[int]:
    """Returns a request's routing keys: its adapter's, then one for each longer prompt prefix.

    Tenants share no prefix, or where a guess was sent would tell whether it was right.
    A request for a response gives its `request_id`, and gets a key for its conversation too.
    """
    try:
        fields = json.loads(body)
        keys = _keys(fields, base_names, tenant)
    except (ValueError, AttributeError, RecursionError):
        return []  # The replica will say what is wrong.
    if request_id is None:
        return keys
    previous = str(fields.get("previous_response_id") or "")
    conversation = hash((tenant, conversation_tag(previous, request_id)))
    # A stored conversation is not in the body, and is worth more than any prefix that is.
    return [conversation] if previous else [*keys, conversation]


def form_keys(body: bytes, base_names: Sequence[str]) -> list[int]:
    """Returns a form's routing keys, which are only its adapter's."""
    found = _MODEL_FIELD.search(body)
    return _keys({"model": found[1].decode(errors="replace")}, base_names) if found else []


def _keys(fields: Mapping[str, object], base_names: Sequence[str], tenant: str = "") -> list[int]:
    adapter = str(fields.get("lora_path") or fields.get("model") or "")
    for base in base_names:
        adapter = "" if adapter == base else adapter.removeprefix(f"{base}:")
    key = hash((adapter, tenant, str(fields.get("cache_salt")), str(fields.get("extra_key"))))
    keys = [hash(adapter)] if adapter else []
    parts = (fields.get(name) for name in _PROMPT_FIELDS)
    text = json.dumps([part for part in parts if part])
    for end in range(_BLOCK, min(len(text), _BLOCK * _MOST_BLOCKS) + 1, _BLOCK):
        key = hash((key, text[end - _BLOCK : end]))
        keys.append(key)
    return keys


class Affinity(Generic[Replica]):
    """Remembers which replica has had which routing keys."""

    def __init__(self) -> None:
        self._seen: LRUCache[tuple[Replica, int], None] = LRUCache(_KEPT_KEYS)

    def choose(self, keys: Sequence[int], loads: Mapping[Replica, int]) -> Replica:
        """Picks the replica that has had the longest prefix; among equals the idlest, or first."""
        most = 2 * min(loads.values()) + _SLACK

        def merit(replica: Replica) -> tuple[int, int]:
            return sum((replica, key) in self._seen for key in keys), -loads[replica]

        chosen = max((replica for replica, load in loads.items() if load < most), key=merit)
        for key in reversed(keys):  # So that a prompt's end is forgotten before its start.
            self._seen[chosen, key] = None
        return chosen
