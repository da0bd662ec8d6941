"""What the commands' flags have in common, and those of every command that loads a model."""

import argparse
import json
import os
import re
from collections.abc import Callable
from dataclasses import fields
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from playhead.backends import BACKENDS
from playhead.backends.platforms import DEVICES
from playhead.cli.combinations import add_dependent_flags
from playhead.cli.speculation import add_speculation_flags, read_speculative_config
from playhead.errors import SettingsError
from playhead.progress import printable
from playhead.settings import CACHE_DTYPES, DTYPES, Settings

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"

# Only --help-all shows the flags that start like this.
_RARE = (
    *("--model-path", "--revision", "--tokenizer-path", "--backend", "--dtype", "--kv-cache"),
    *("--cpu-kernels", "--disable-", "--enable-", "--cuda-graph", "--gpu-memory", "--mem-fraction"),
    *("--speculative-num", "--speculative-eagle", "--speculative-ngram", "--speculative-config"),
    *("--max-loaded", "--max-lora", "--sampling-defaults", "--random-seed", "--default-chat"),
    *("--watchdog", "--ssl-", "--drain", "--log-level", "--max-audio", "--lora-target", "--ray"),
    *("--allowed-origins", "--allowed-methods", "--allowed-headers", "--allow-credentials"),
    *("--load-balance", "--nnodes", "--node-rank", "--dist-init", "--share-cache", "--trust-"),
    *("--max-logprobs", "--chat-template-content", "--api-server"),
)


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        formatter = partial(argparse.HelpFormatter, max_help_position=34, width=100)
        super().__init__(allow_abbrev=False, formatter_class=formatter, **options)

    @property
    def flags(self) -> dict[str, bool]:
        """Each with whether it takes a value."""
        return {flag: action.nargs != 0 for flag, action in self._option_string_actions.items()}

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))

    def format_help(self) -> str:
        if "--help-all" in self.flags:
            for flag, action in self._option_string_actions.items():
                action.help = argparse.SUPPRESS if flag.startswith(_RARE) else action.help
        return super().format_help()


class _HelpAll(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *given: object, **named: object) -> None:
        print(argparse.ArgumentParser.format_help(parser), end="")
        parser.exit()


def add_flag(group: argparse._ActionsContainer, flag: str, help: str, **options: Any) -> None:
    if "type" in options:
        options.setdefault("metavar", "N")
    group.add_argument(flag, help=help, **options)


def token_count(text: str) -> int:
    """As vLLM has it, 8k is 8,000 and 8K is 8,192."""
    unit = {"k": 1000, "K": 1 << 10, "m": 1000_000, "M": 1 << 20}.get(text[-1:])
    return (
        round(Decimal(text[:-1]) * unit)
        if unit and re.fullmatch(r"\d+(\.\d+)?.", text)
        else int(text)
    )


def seconds(text: str) -> float:
    if not 0 <= float(text) < 1 << 30:
        raise argparse.ArgumentTypeError("must be a number of seconds")
    return float(text)


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def at_least(least: int, most: int = 1 << 24) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}")
        return int(text)

    return count


def byte_count(text: str) -> int:
    found = re.fullmatch(r"(\d{1,16}(?:\.\d+)?) ?(?:([KMGT])(IB|B|I)?|B)", text.strip().upper())
    if not found:
        raise argparse.ArgumentTypeError("must be a size with a unit, such as 80GiB or 24GB")
    base = 1000 if found[3] == "B" else 1024
    return int(float(found[1]) * base ** " KMGT".index(found[2] or " "))


def output_file(text: str) -> str:
    """Checked before the work that fills it."""
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text}")
    return text


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "--help-all", "show the rarer flags too", action=_HelpAll, nargs=0)
    add_flag(parser, "--config", "flags in YAML; the command line wins", metavar="FILE")
    model = parser.add_argument_group("model")
    model.add_argument("model", nargs="?", metavar="MODEL", help="a folder, or a name on the hub")
    add_flag(model, "--model-path", "the same, as a flag", metavar="MODEL")
    add_flag(model, "--revision", "a branch, tag or commit on the hub", metavar="REV")
    add_flag(model, "--tokenizer-path", "default: the model's", metavar="MODEL")
    add_flag(
        model,
        "--quantization",
        "int8 or int4 quantise at load (default: as stored)",
        metavar="KIND",
    )

    limits = parser.add_argument_group("limits")
    add_flag(
        limits, "--context-length", "prompt plus reply (default: the model's)", type=token_count
    )
    add_flag(
        limits, "--max-running-requests", "requests in one step (default: by device)", type=int
    )
    add_flag(
        limits,
        "--chunked-prefill-size",
        "tokens in one step (default: by device)",
        type=token_count,
    )
    add_flag(limits, "--max-total-tokens", "cache size (default: by free memory)", type=token_count)
    add_flag(
        limits, "--device-memory", "use no more, such as 80GiB", type=byte_count, metavar="SIZE"
    )
    for flag, held in (
        ("--mem-fraction-static", "the weights and the cache"),
        ("--gpu-memory-utilization", "everything"),
    ):
        add_flag(limits, flag, f"the share of memory for {held}", type=float, metavar="F")

    engine = parser.add_argument_group("engine")
    add_flag(
        engine,
        "--device",
        "auto takes a CUDA or XPU device if there is one",
        choices=DEVICES,
        metavar="NAME",
    )
    add_flag(engine, "--backend", "auto is the device's fastest", choices=BACKENDS)
    add_flag(
        engine, "--dtype", "of a device's activations; auto is the checkpoint's", choices=DTYPES
    )
    add_flag(
        engine,
        "--kv-cache-dtype",
        "auto: float16 on a CPU, --dtype on a device",
        choices=CACHE_DTYPES,
    )
    add_flag(engine, "--threads", "default: the cores that this process may use", type=int)
    add_flag(engine, "--cpu-kernels", "such as avx2 (default: the fastest)", metavar="NAME")
    add_flag(engine, "--disable-radix-cache", "do not reuse prefixes", action="store_true")
    add_flag(engine, "--disable-cuda-graph", "launch ops one by one, to debug", action="store_true")
    add_flag(engine, "--enable-torch-compile", "for the torch backend", action="store_true")
    add_flag(
        engine,
        "--enable-deterministic-inference",
        "on a GPU, the same bits in any batch, at some cost in speed",
        action="store_true",
    )

    ranks = parser.add_argument_group("scaling")
    add_flag(ranks, "--tp-size", "shard the model over this many devices", type=int)
    add_flag(ranks, "--nnodes", "the machines that those are on", type=int)
    add_flag(ranks, "--node-rank", "this one's number, from 0", type=int)
    add_flag(ranks, "--dist-init-addr", "where node 0 meets the others", metavar="HOST:PORT")

    buckets = parser.add_argument_group("buckets: the sizes of step that triton and torch record")
    add_flag(buckets, "--cuda-graph-max-bs", "the largest for decode", type=int)
    add_flag(buckets, "--cuda-graph-bs", "all those for decode", type=int, nargs="+")
    add_flag(buckets, "--cuda-graph-max-bs-prefill", "the largest of all", type=int)
    add_flag(buckets, "--cuda-graph-bs-prefill", "all those for prefill", type=int, nargs="+")
    add_flag(
        buckets, "--disable-cuda-graph-padding", "cut steps to fit instead", action="store_true"
    )
    add_speculation_flags(parser)
    add_dependent_flags(parser)


def add_text_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("requests")
    add_flag(group, "--served-model-name", "default: MODEL", nargs="+", metavar="NAME")
    add_flag(group, "--chat-template", "default: the model's", metavar="FILE")
    add_flag(
        group,
        "--chat-template-content-format",
        "string always joins a message's parts",
        choices=("auto", "string"),
    )
    add_flag(
        group,
        "--trust-special-tokens",
        "let a message's text spell control tokens",
        action="store_true",
    )
    add_flag(group, "--tool-call-parser", "default: by the chat template", metavar="NAME")
    add_flag(group, "--reasoning-parser", "split reasoning out: auto, qwen3, ...", metavar="NAME")
    add_flag(group, "--enable-reasoning", "the same as auto", action="store_true")
    add_flag(
        group,
        "--default-chat-template-kwargs",
        "for requests that lack them",
        type=json_object,
        metavar="JSON",
        default={},
    )
    add_flag(
        group, "--sampling-defaults", "openai ignores the model's", choices=("model", "openai")
    )
    add_flag(group, "--max-logprobs", "top logprobs for a token (default: 20)", type=int)
    add_flag(group, "--max-audio-seconds", "in a request (default: 300)", type=seconds)
    add_flag(group, "--random-seed", "seeds the requests that have no seed", type=int)


def read_model(args: argparse.Namespace) -> str:
    if bool(args.model) == bool(args.model_path):
        raise SettingsError("name one model, before any flag: a folder, or a name on the hub")
    return str(args.model or args.model_path)


def read_settings(args: argparse.Namespace) -> Settings:
    given = {field.name: getattr(args, field.name, None) for field in fields(Settings)}
    chosen = {name: value for name, value in given.items() if value is not None}
    if getattr(args, "enable_reasoning", False):
        chosen.setdefault("reasoning_parser", "auto")
    return Settings(**read_speculative_config(args.speculative_config) | chosen)
