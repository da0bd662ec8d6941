"""What the commands' flags have in common, and those of every command that loads a model."""

import argparse
import os
import re
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeAlias

from playhead.backends import BACKENDS
from playhead.backends.platforms import DEVICES
from playhead.cli.speculation import add_speculation_flags, read_speculative_config
from playhead.errors import SettingsError
from playhead.plan.settings import CACHE_DTYPES, DTYPES, Settings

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
    "--cuda-graph-max-bs": ["--cuda-graph-max-bs-decode"],
    "--cuda-graph-bs": ["--cuda-graph-bs-decode"],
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
    add_flag(
        limits, "--max-running-requests", "requests in one step (default: by device)", type=int
    )
    add_flag(limits, "--chunked-prefill-size", "tokens in one step (default: by device)", type=int)
    add_flag(limits, "--max-total-tokens", "cache size (default: by free memory)", type=int)
    add_flag(
        limits, "--device-memory", "use no more, such as 80GiB", type=byte_count, metavar="SIZE"
    )

    engine = parser.add_argument_group("engine")
    add_flag(engine, "--device", "auto takes a CUDA or XPU device if there is one", choices=DEVICES)
    add_flag(engine, "--backend", "auto is the device's fastest", choices=BACKENDS)
    add_flag(
        engine, "--dtype", "of a device's activations; auto is the checkpoint's", choices=DTYPES
    )
    add_flag(engine, "--kv-cache-dtype", "auto is float16", choices=CACHE_DTYPES)
    add_flag(engine, "--threads", "default: the cores that this process may use", type=int)
    add_flag(engine, "--cpu-kernels", "such as avx2 (default: the fastest)", metavar="NAME")
    add_flag(engine, "--disable-radix-cache", "do not reuse prefixes", action="store_true")
    add_flag(engine, "--disable-cuda-graph", "launch ops one by one, to debug", action="store_true")
    add_flag(engine, "--enable-torch-compile", "for the torch backend", action="store_true")

    buckets = parser.add_argument_group("buckets: the sizes of step that triton and torch record")
    add_flag(buckets, "--cuda-graph-max-bs", "the largest for decode", type=int)
    add_flag(buckets, "--cuda-graph-bs", "all those for decode", type=int, nargs="+")
    add_flag(buckets, "--cuda-graph-max-bs-prefill", "the largest of all", type=int)
    add_flag(buckets, "--cuda-graph-bs-prefill", "all those for prefill", type=int, nargs="+")
    add_flag(
        buckets, "--disable-cuda-graph-padding", "cut steps to fit instead", action="store_true"
    )
    add_speculation_flags(parser)


def read_model(args: argparse.Namespace) -> str:
    if bool(args.model) == bool(args.model_path):
        raise SettingsError("name one model, before any flag: a folder, or a name on the hub")
    return str(args.model or args.model_path)


def read_settings(args: argparse.Namespace) -> Settings:
    given = {field.name: getattr(args, field.name, None) for field in fields(Settings)}
    chosen = {name: value for name, value in given.items() if value is not None}
    return Settings(**read_speculative_config(args.speculative_config) | chosen)
