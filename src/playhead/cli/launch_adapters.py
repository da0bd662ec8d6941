"""`--lora-paths`: the adapters that are loaded at launch."""

import argparse
import asyncio
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from playhead.cli.flags import add_flag, add_settings
from playhead.errors import ModelError, RequestError, SettingsError
from playhead.messages import MetricFamily, Sample, Table
from playhead.options import Section
from playhead.progress import printable, progress_bar

if TYPE_CHECKING:
    from playhead.server.apis.adapters import AdapterHost

log = logging.getLogger(__name__)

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


def read_lora_root(args: argparse.Namespace) -> Path | None:
    """Returns the folder that --lora-root names, if it is given."""
    root = Path(args.lora_root).expanduser() if args.lora_root is not None else None
    if root and not (args.lora_root and root.is_dir()):
        raise SettingsError(f"--lora-root {args.lora_root}: no such folder")
    if args.lora_autoload and not root:
        raise SettingsError("--lora-autoload needs --lora-root, the folder to load from")
    return root


class AdapterLauncher:
    """Loads `--lora-paths`, and keeps the names of the adapters that the start went without."""

    def __init__(self, host: "AdapterHost", skips_bad: bool = False) -> None:
        self.host = host
        self.skipped: list[str] = []
        self.missing: list[str] = []  # Those of `--state-dir` that could not be restored.
        self._skips_bad = skips_bad

    def load_all(self, adapters: Sequence[LaunchAdapter]) -> dict[str, str]:
        """Loads the adapters in order, and returns the rows to add to the summary."""
        with progress_bar("Loading adapters", len(adapters), shown=bool(adapters)) as advance:
            for each in adapters:
                self.load(each)
                advance(1)
        return self.summary()

    def load(self, adapter: LaunchAdapter) -> None:
        name, path, pinned = adapter
        try:
            asyncio.run(self.host.load_adapter(name, path, pinned=pinned, load_inplace=False))
        except (ModelError, RequestError) as error:
            if not self._skips_bad:
                raise ModelError(f"adapter {name!r}: {error}") from error
            log.warning("adapter %r is skipped: %s", name, error)
            self.skipped.append(name)

    def summary(self) -> dict[str, str]:
        rows = {"Adapters": some_names(list(self.host.adapters))}
        for label, names in (("Skipped", self.skipped), ("Missing", self.missing)):
            if names:
                rows[label] = f"{some_names(names)}: not served, for the reasons logged above"
        return {label: text for label, text in rows.items() if text}

    def metrics(self, is_served: Callable[[str], object]) -> list[MetricFamily]:
        """Reports the adapters that were left out, until they are loaded."""
        names = [printable(name) for name in (*self.skipped, *self.missing) if not is_served(name)]
        count = Sample("playhead_adapters_skipped", {}, len(names))
        each = Table({"adapter": names}, [1] * len(names))
        meaning = "Adapters that were refused at start, and are not served."
        return [
            MetricFamily(count.name, meaning, "gauge", [count]),
            MetricFamily("playhead_adapter_skipped", "1 for each of those.", "gauge", [], each),
        ]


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
