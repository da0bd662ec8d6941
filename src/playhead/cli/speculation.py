"""SGLang's flags for speculation, and vLLM's JSON for the same."""

import argparse
import json
from typing import Any

from playhead.errors import SettingsError

_METHODS = {"ngram": "NGRAM", "draft_model": "STANDALONE", "mtp": "NEXTN"}
_FIELDS = {
    "model": "speculative_draft_model_path",
    "num_speculative_tokens": "speculative_num_steps",
    "prompt_lookup_min": "speculative_ngram_min_match_window_size",
    "prompt_lookup_max": "speculative_ngram_max_match_window_size",
}


def add_speculation_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("speculation: never changes a reply")
    add = group.add_argument
    add(
        "--speculative-algorithm", help="NGRAM, STANDALONE or NEXTN", type=str.upper, metavar="NAME"
    )
    add(
        "--speculative-draft-model-path",
        help="for STANDALONE",
        metavar="MODEL",
    )
    for flag, help in {
        "num-steps": "the most drafts for a request in a step",
        "num-draft-tokens": "the same, plus one",
        "eagle-topk": "only 1",
        "ngram-min-match-window-size": "tokens that must match (default: 1)",
        "ngram-max-match-window-size": "tokens that are compared (default: 16)",
    }.items():
        add(f"--speculative-{flag}", help=help, type=int, metavar="N")
    add("--speculative-config", help="all of these as vLLM takes them", metavar="JSON")


def read_speculative_config(text: str | None) -> dict[str, Any]:
    """As fields of `Settings`."""
    try:
        config = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"--speculative-config: not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise SettingsError("--speculative-config: must be a JSON object")
    given = {name: value for name, value in config.items() if value is not None}
    if given.get("model") in ("ngram", "[ngram]"):
        given = {name: value for name, value in given.items() if name != "model"} | {
            "method": "ngram"
        }
    method = str(given.pop("method", "draft_model" if "model" in given else ""))
    if unknown := given.keys() - _FIELDS.keys():
        known = ", ".join(["method", *_FIELDS])
        raise SettingsError(f"--speculative-config: {min(unknown)!r} is not one of {known}")
    if not config:
        return {}
    if not (algorithm := _METHODS.get("mtp" if method.endswith("_mtp") else method)):
        raise SettingsError(f"--speculative-config: method must be one of {', '.join(_METHODS)}")
    return {"speculative_algorithm": algorithm} | {_FIELDS[name]: given[name] for name in given}
