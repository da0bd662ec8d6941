"""Reads vLLM's `--speculative-config` JSON."""

import json
import re
from typing import Any

from playhead.errors import SettingsError

_METHODS = {
    "ngram": "NGRAM",
    "ngram_gpu": "NGRAM",
    "draft_model": "STANDALONE",
    "mtp": "NEXTN",
    "eagle3": "EAGLE3",
    "dflash": "DFLASH",
}
_FIELDS = {
    "model": "speculative_draft_model_path",
    "num_speculative_tokens": "speculative_num_steps",
    "prompt_lookup_min": "speculative_ngram_min_match_window_size",
    "prompt_lookup_max": "speculative_ngram_max_match_window_size",
}
# These tune how vLLM runs its drafter, and change no reply.
_TUNING = (
    *("draft_tensor_parallel_size", "max_model_len", "enforce_eager", "quantization"),
    *("attention_backend", "moe_backend", "kv_cache_dtype", "draft_load_config", "code_revision"),
    *("disable_by_batch_size", "num_speculative_tokens_per_batch_size", "draft_sample_method"),
    *("disable_padded_drafter_batch", "use_local_argmax_reduction", "disable_mqa_scorer"),
    *("disable_logprobs", "disable_log_stats", "enable_chunked_prefill"),
)
# With any other value, these change replies or need what Playhead lacks.
_HARMLESS = {
    "rejection_sample_method": ("standard", "strict", "probabilistic"),
    "acceptance_method": ("rejection_sampler",),
    "parallel_drafting": (False,),
    "revision": ("main",),
}


def read_speculative_config(text: str | None) -> dict[str, Any]:
    """Returns the fields of `Settings` that the JSON sets."""
    if not (given := _parse(text)):
        return {}
    if given.get("model") in ("ngram", "[ngram]"):
        del given["model"]
        given["method"] = "ngram"
    method = str(given.pop("method", "") or _implied_method(given.get("model"))).lower()
    algorithm = algorithm_for(method)
    if not algorithm:
        problem = f"method {method!r:.100} is not supported" if method else "it names no method"
        known = "ngram, draft_model, mtp, eagle3 or dflash"
        raise SettingsError(f"--speculative-config: {problem}; use {known}")
    fields: dict[str, Any] = {"speculative_algorithm": algorithm}
    for key, value in given.items():
        if key in _FIELDS:
            fields[_FIELDS[key]] = value if key == "model" else _as_count(value)
        elif key not in _TUNING and value not in _HARMLESS.get(key, ()):
            raise SettingsError(
                f"--speculative-config: {key:.100}: {value!r:.100} is not supported; "
                f"Playhead reads method, {', '.join(_FIELDS)}"
            )
    return fields


def algorithm_for(method: str) -> str | None:
    """Returns the `--speculative-algorithm` for a method of vLLM's. Each family names its MTP."""
    return _METHODS.get("mtp" if method.lower().endswith("_mtp") else method.lower())


def _implied_method(model: object) -> str:
    """Goes by the draft model's name, as vLLM does."""
    named = (method for method in ("eagle3", "dflash") if method in str(model).lower())
    return next(named, "draft_model") if model else ""


def passed_over_keys(text: str | None) -> list[str]:
    """Returns a notice for each key that is accepted and has no effect."""
    return [
        f"--speculative-config.{key} is not needed: it tunes vLLM's drafter, and changes no reply"
        for key in _parse(text)
        if key in _TUNING
    ]


def _parse(text: str | None) -> dict[str, Any]:
    try:
        config = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"--speculative-config: not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise SettingsError("--speculative-config: must be a JSON object")
    return {key.replace("-", "_"): value for key, value in config.items() if value is not None}


def _as_count(value: object) -> object:
    """Reads "3" and 3.0 as 3, as vLLM does. `Settings` refuses whatever else is no integer."""
    found = re.fullmatch(r"([0-9]{1,9})(\.0)?", str(value))
    return int(found[1]) if found else value
