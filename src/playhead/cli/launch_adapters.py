"""The adapters that `playhead serve` loads before it listens."""

import argparse
import asyncio
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from playhead.cli.flags import add_flag, add_settings
from playhead.errors import ModelError, RequestError, SettingsError
from playhead.options import Section
from playhead.progress import progress_bar

if TYPE_CHECKING:
    from playhead.server.apis.adapters import AdapterHost

_NAMES_IN_SUMMARY = 8


class Listed(NamedTuple):
    name: str
    path: str
    pinned: bool = False


def add_adapter_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(Section.ADAPTERS.value)
    add_flag(
        group,
        "--lora-paths",
        "LoRA adapters in PEFT's format: folders, or names on the hub",
        nargs="+",
        action="extend",
        metavar="[NAME=]PATH",
    )
    add_settings(group, Section.ADAPTERS)


def read_adapters(args: argparse.Namespace, model_names: Sequence[str]) -> list[Listed]:
    # vLLM skips an empty entry, which a script's unset variable leaves.
    adapters, taken = [_parse(text) for text in args.lora_paths or [] if text], set(model_names)
    for name, _, _ in adapters:
        if name in taken:
            raise SettingsError(f"--lora-paths: the name {name!r} is given twice")
        taken.add(name)
    return adapters


def load_adapters(engine: "AdapterHost", adapters: Sequence[Listed]) -> dict[str, str]:
    """Returns what to add to the summary."""
    if not adapters:
        return {}
    with progress_bar("Loading adapters", len(adapters)) as advance:
        for each in adapters:
            load_listed(engine, each)
            advance(1)
    return {"Adapters": some_names([each.name for each in adapters])}


def load_listed(engine: "AdapterHost", adapter: Listed) -> None:
    name, path, pinned = adapter
    try:
        asyncio.run(engine.load_adapter(name, path, pinned=pinned, load_inplace=False))
    except (ModelError, RequestError) as error:
        raise ModelError(f"adapter {name!r}: {error}") from error


def some_names(names: Sequence[str]) -> str:
    """Joins as many names as suit a line of the summary, and counts the rest."""
    shown, more = ", ".join(names[:_NAMES_IN_SUMMARY]), len(names) - _NAMES_IN_SUMMARY
    return f"{shown} and {more} more" if more > 0 else shown


def _parse(text: str) -> Listed:
    if not text.lstrip().startswith("{"):
        name, equals, path = text.partition("=")
        # A sweep may name its folders like lr=0.001.
        return Listed(name, path) if equals and not Path(text).is_dir() else Listed(text, text)
    try:
        given = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"--lora-paths {text}: not valid JSON: {error}") from error
    fields = {key.removeprefix("lora_"): value for key, value in given.items() if value is not None}
    match {"pinned": False} | fields:
        case {"name": str(name), "path": str(path), "pinned": bool(pinned), **rest} if (
            rest.keys() <= {"base_model_name", "is_3d_lora_weight"}
        ):
            return Listed(name, path, pinned)
    raise SettingsError(f'--lora-paths {text}: give "name", "path" and, if you like, "pinned"')
