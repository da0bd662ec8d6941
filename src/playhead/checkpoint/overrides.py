"""Applies `--hf-overrides` to the fields of a config.json."""

from collections.abc import Mapping
from typing import Any

from playhead.errors import SettingsError

Fields = Mapping[str, Any]

_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")  # As Transformers 4 and 5 write it.
_ROPE_NUMBERS = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
_ROPE_KINDS = ("type", "rope_type")


def overridden(fields: Fields, overrides: Fields) -> dict[str, Any]:
    """Merges the overrides in, object by object. A dot in an outer name leads into an object."""
    result = dict(fields)
    for path, value in overrides.items():
        name, *inner = path.split(".")
        for part in reversed(inner):
            value = {part: value}
        text = fields.get("text_config")
        is_of_text = isinstance(text, dict) and (name in text or name.startswith("rope_"))
        if is_of_text and name not in fields:
            raise SettingsError(
                f"--hf-overrides: {name!r:.100} is a field of this model's text_config; "
                'give it inside {"text_config": {...}}'
            )
        result = _with_field(result, name, value)
    return result


def _with_field(fields: Fields, name: str, value: Any) -> dict[str, Any]:
    """Sets a field. One of RoPE's goes to where the file has its own, which would otherwise win."""
    section = next((each for each in _ROPE_SECTIONS if fields.get(each)), "")
    rope = fields[section] if isinstance(fields.get(section), dict) else {}
    if name in _ROPE_SECTIONS and rope:
        name, value = section, {"rope_type": "default"} if value is None else value
    if name in _ROPE_NUMBERS and name in rope:
        fields = {**fields, section: {**rope, name: value}}
    if name in _ROPE_KINDS and "rope_type" in fields:
        fields = {**fields, "rope_type": value}

    if isinstance(value, dict) and isinstance(merged := fields.get(name), dict):
        for inner, own in value.items():
            merged = _with_field(merged, inner, own)
        value = merged
    return {**fields, name: value}
