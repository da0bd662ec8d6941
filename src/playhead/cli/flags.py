"""The argument parser, the types of flags' values, and the flags that are made from `Settings`."""

import argparse
import json
import os
import re
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from playhead import options
from playhead.cli.combinations import add_dependent_flags
from playhead.cli.speculation import read_speculative_config
from playhead.errors import SettingsError
from playhead.options import Section
from playhead.progress import printable
from playhead.settings import Settings

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"
Group: TypeAlias = argparse._ActionsContainer  # A parser, or a group of its flags.


class Parser(argparse.ArgumentParser):
    """A parser that takes no abbreviations, and leaves rare flags out of `--help`."""

    def __init__(self, **keywords: Any) -> None:
        formatter = partial(argparse.HelpFormatter, max_help_position=34, width=100)
        super().__init__(allow_abbrev=False, formatter_class=formatter, **keywords)

    @property
    def flags(self) -> dict[str, bool]:
        """Maps each flag to whether it takes a value."""
        return {flag: action.nargs != 0 for flag, action in self._option_string_actions.items()}

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))

    def format_help(self) -> str:
        for action in self._actions:
            if isinstance(action.help, _RareHelp):
                action.help = argparse.SUPPRESS
        return super().format_help()


class _RareHelp(str):
    """The help of a flag that only `--help-all` shows."""


class _HelpAll(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *given: object, **named: object) -> None:
        print(argparse.ArgumentParser.format_help(parser), end="")
        parser.exit()


def add_flag(group: Group, flag: str, help: str, *, rare: bool = False, **keywords: Any) -> None:
    """Adds a flag that is no setting of the engine's. `keywords` are argparse's."""
    if "type" in keywords:
        keywords.setdefault("metavar", "N")
    group.add_argument(flag, help=_RareHelp(help) if rare else help, **keywords)


def add_settings(group: Group, section: Section) -> None:
    """Adds a flag for each field of `Settings` in `section`. One that is not given stays None."""
    for each in options.options_of(Settings):
        if each.section is section:
            add_flag(group, each.flag, each.help, rare=not each.usual, **_keywords(each.kind))


def _keywords(kind: options.Kind) -> dict[str, Any]:
    """Tells argparse how to read a kind of value. `Settings` checks the ranges."""
    match kind:
        case options.Switch():
            return {"action": "store_true"}
        case options.Choice(words, metavar=None):
            return {"choices": words}
        case options.Choice(metavar=metavar) | options.Text(metavar):
            return {"metavar": metavar}
        case options.Tokens():
            return {"type": token_count}
        case options.Bytes():
            return {"type": byte_count, "metavar": "SIZE"}
        case options.Integer():
            return {"type": int}
        case options.Fraction():
            return {"type": float, "metavar": "F"}
        case options.Amount(metavar=metavar):
            return {"type": float, "metavar": metavar}
        case options.Seconds():
            return {"type": seconds, "metavar": "SECONDS"}
        case options.Sizes():
            return {"type": int, "nargs": "+"}
        case options.JsonObject():
            return {"metavar": "JSON"}
        case options.Names():
            return {"nargs": "+", "metavar": "NAME"}
    raise TypeError(f"no flag reads a {type(kind).__name__}")


def token_count(text: str) -> int:
    """Reads a number of tokens as vLLM does: 8k is 8,000 and 8K is 8,192."""
    unit = {"k": 1000, "K": 1 << 10, "m": 1000_000, "M": 1 << 20}.get(text[-1:])
    if unit and re.fullmatch(r"\d+(\.\d+)?.", text):
        return round(Decimal(text[:-1]) * unit)
    return int(text)


def seconds(text: str) -> float:
    if not 0 <= float(text) < 1 << 30:
        raise argparse.ArgumentTypeError("must be a number of seconds")
    return float(text)


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def at_least(least: int, most: int = 1 << 24) -> Callable[[str], int]:
    """Returns the argparse type of an integer in a closed range."""

    def count(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}")
        return int(text)

    return count


def byte_count(text: str) -> int:
    """Reads a size with a unit. GB is 10^9 bytes; GiB, Gi and G are 2^30."""
    found = re.fullmatch(r"(\d{1,16}(?:\.\d+)?) ?(?:([KMGT])(IB|B|I)?|B)", text.strip().upper())
    if not found:
        raise argparse.ArgumentTypeError("must be a size with a unit, such as 80GiB or 24GB")
    base = 1000 if found[3] == "B" else 1024
    return int(float(found[1]) * base ** " KMGT".index(found[2] or " "))


def output_file(text: str) -> str:
    """Checks that a file can be written, before the work that will fill it."""
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text}")
    return text


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of every command that loads a model."""
    add_flag(parser, "--help-all", "show the rarer flags too", action=_HelpAll, nargs=0)
    add_flag(parser, "--config", "flags in YAML; the command line wins", metavar="FILE")

    model = parser.add_argument_group(Section.MODEL.value)
    model.add_argument(
        "model", nargs="?", metavar="MODEL", help="a folder, a GGUF file, or a name on the hub"
    )
    add_flag(model, "--model-path", "MODEL, as a flag", metavar="MODEL", rare=True)
    add_settings(model, Section.MODEL)

    whole = (
        Section.LIMITS,
        Section.ENGINE,
        Section.TIERS,
        Section.SCALING,
        Section.DISAGGREGATION,
        Section.PRIORITY,
        Section.BUCKETS,
    )
    for section in whole:
        add_settings(parser.add_argument_group(section.value), section)

    speculation = parser.add_argument_group(Section.SPECULATION.value)
    add_settings(speculation, Section.SPECULATION)
    add_flag(
        speculation,
        "--speculative-config",
        "all of these as vLLM takes them",
        metavar="JSON",
        rare=True,
    )
    add_dependent_flags(parser)


def add_request_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of the commands that answer API requests: `serve` and `generate`."""
    group = parser.add_argument_group(Section.REQUESTS.value)
    add_flag(group, "--served-model-name", "default: MODEL", nargs="+", metavar="NAME")
    add_settings(group, Section.REQUESTS)
    add_flag(group, "--enable-reasoning", "--reasoning-parser auto", action="store_true", rare=True)
    add_flag(
        group,
        "--default-chat-template-kwargs",
        "for requests that lack them",
        type=json_object,
        metavar="JSON",
        default={},
        rare=True,
    )


def read_model(args: argparse.Namespace) -> str:
    """Returns the model's folder or hub name, from MODEL or `--model-path`."""
    if bool(args.model) == bool(args.model_path):
        raise SettingsError("name one model, before any flag: a folder, or a name on the hub")
    return str(args.model or args.model_path)


def read_settings(args: argparse.Namespace) -> Settings:
    """Makes `Settings` of the flags that were given. A flag wins over `--speculative-config`."""
    chosen = read_speculative_config(args.speculative_config)
    if getattr(args, "enable_reasoning", False):
        chosen["reasoning_parser"] = "auto"
    for each in options.options_of(Settings):
        value = getattr(args, each.name, None)  # Not every command has every section.
        if value is not None:
            chosen[each.name] = value
    return Settings(**chosen)
