"""`--lora-paths`: the adapters that are loaded at launch."""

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


class LaunchAdapter(NamedTuple):
    """An entry of `--lora-paths`."""

    name: str
    path: str
    pinned: bool = False


def add_adapter_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(Section.ADAPTERS.value)
    add_flag(
        group,
        "--lora-paths",
        "LoRA adapters: PEFT's folders, GGUF files, or names on the hub",
        nargs="+",
        action="extend",
        metavar="[NAME=]PATH",
    )
    add_settings(group, Section.ADAPTERS)


def read_adapters(args: argparse.Namespace, model_names: Sequence[str]) -> list[LaunchAdapter]:
    """Parses `--lora-paths`, and refuses a name that is given twice or is the model's."""
    # vLLM skips an empty entry, which a script's unset variable leaves.
    adapters = [_parse(text) for text in args.lora_paths or [] if text]
    taken = set(model_names)
    for name, _, _ in adapters:
        if name in taken:
            raise SettingsError(f"--lora-paths: the name {name!r} is given twice")
        taken.add(name)
    return adapters


def load_adapters(host: "AdapterHost", adapters: Sequence[LaunchAdapter]) -> dict[str, str]:
    """Loads the adapters in order, and returns the rows to add to the summary."""
    if not adapters:
        return {}
    with progress_bar("Loading adapters", len(adapters)) as advance:
        for each in adapters:
            load_launch_adapter(host, each)
            advance(1)
    return {"Adapters": some_names([each.name for each in adapters])}


def load_launch_adapter(host: "AdapterHost", adapter: LaunchAdapter) -> None:
    name, path, pinned = adapter
    try:
        asyncio.run(host.load_adapter(name, path, pinned=pinned, load_inplace=False))
    except (ModelError, RequestError) as error:
        raise ModelError(f"adapter {name!r}: {error}") from error


def some_names(names: Sequence[str]) -> str:
    """Joins as many names as suit a line of the summary, and counts the rest."""
    shown = ", ".join(names[:_NAMES_IN_SUMMARY])
    more = len(names) - _NAMES_IN_SUMMARY
    return f"{shown} and {more} more" if more > 0 else shown


def _parse(text: str) -> LaunchAdapter:
    if not text.lstrip().startswith("{"):
        name, equals, path = text.partition("=")
        if equals and not Path(text).is_dir():  # A sweep may name its folders like lr=0.001.
            return LaunchAdapter(name, path)
        return LaunchAdapter(text, text)
    try:
        given = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"--lora-paths {text}: not valid JSON: {error}") from error
    fields = {key.removeprefix("lora_"): value for key, value in given.items() if value is not None}
    match {"pinned": False} | fields:
        case {"name": str(name), "path": str(path), "pinned": bool(pinned), **rest} if (
            rest.keys() <= {"base_model_name", "is_3d_lora_weight"}
        ):
            return LaunchAdapter(name, path, pinned)
    raise SettingsError(f'--lora-paths {text}: give "name", "path" and, if you like, "pinned"')
