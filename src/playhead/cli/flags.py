"""What the commands' flags have in common, and those of every command that loads a model."""

import argparse
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeAlias

from playhead.backends import BACKENDS
from playhead.errors import SettingsError
from playhead.plan.settings import CACHE_DTYPES, Settings

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

# Other engines' spellings of our flags.
_ALIASES = {
    "--model-path": ["--model"],
    "--context-length": ["--max-model-len"],
    "--max-running-requests": ["--max-num-seqs"],
    "--max-queued-requests": ["--max-num-queued-reqs"],
    "--chunked-prefill-size": ["--max-num-batched-tokens"],
    "--disable-radix-cache": ["--no-enable-prefix-caching"],
    "--disable-cuda-graph": ["--enforce-eager"],
    "--quantization": ["-q"],
    "--lora-paths": ["--lora-modules"],
    "--max-loras-per-batch": ["--max-loras", "--max-device-loras"],
    "--max-loaded-loras": ["--max-cpu-loras"],
}


def add_flag(group: argparse._ActionsContainer, flag: str, help: str, **options: Any) -> None:
    if "type" in options:
        options.setdefault("metavar", "N")
    group.add_argument(flag, *_ALIASES.get(flag, []), help=help, **options)


def at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not least <= int(text) <= 1 << 24:
            raise argparse.ArgumentTypeError(f"must be from {least} to {1 << 24}")
        return int(text)

    return count


def output_file(text: str) -> str:
    """Checked before the work that fills it."""
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text}")
    return text


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    model = parser.add_argument_group("model")
    model.add_argument("model", nargs="?", metavar="MODEL", help="a folder, or a name on the hub")
    add_flag(model, "--model-path", "the same, as a flag", metavar="MODEL")
    add_flag(model, "--revision", "a branch, tag or commit on the hub", metavar="REV")
    add_flag(
        model,
        "--quantization",
        "int8 or int4 quantise at load (default: as stored)",
        metavar="KIND",
    )

    limits = parser.add_argument_group("limits")
    add_flag(limits, "--context-length", "prompt plus reply (default: the model's)", type=int)
    add_flag(limits, "--max-running-requests", "requests in one step (default: 64)", type=int)
    add_flag(limits, "--chunked-prefill-size", "tokens in one step (default: 512)", type=int)
    add_flag(limits, "--max-total-tokens", "cache size (default: half of free memory)", type=int)

    engine = parser.add_argument_group("engine")
    add_flag(engine, "--threads", "default: the cores that this process may use", type=int)
    add_flag(engine, "--kv-cache-dtype", "auto is float16", choices=CACHE_DTYPES)
    add_flag(engine, "--backend", "torch is the slow reference", choices=BACKENDS)
    add_flag(engine, "--cpu-kernels", "such as avx2 (default: the fastest)", metavar="NAME")
    add_flag(engine, "--disable-radix-cache", "do not reuse prefixes", action="store_true")
    add_flag(engine, "--disable-cuda-graph", "launch ops one by one, to debug", action="store_true")


def read_model(args: argparse.Namespace) -> str:
    if bool(args.model) == bool(args.model_path):
        raise SettingsError("name one model, before any flag: a folder, or a name on the hub")
    return str(args.model or args.model_path)


def read_settings(args: argparse.Namespace) -> Settings:
    given = {field.name: getattr(args, field.name, None) for field in fields(Settings)}
    return Settings(**{name: value for name, value in given.items() if value is not None})
