"""`playhead bench`: compares the throughput and latency of OpenAI-compatible servers."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from playhead.cli.bench.chart import as_svg
from playhead.cli.bench.client import KeyRefusedError, Target
from playhead.cli.bench.measure import compare
from playhead.cli.bench.report import as_json, as_table
from playhead.cli.bench.workloads import WORKLOADS, Workload
from playhead.cli.connection import split_url
from playhead.cli.flags import Commands, add_flag, at_least, output_file
from playhead.errors import SettingsError
from playhead.progress import progress_bar
from playhead.server.http.hosts import is_loopback

_CUSTOM = ("clients", "requests", "input_tokens", "output_tokens", "prefix_tokens", "adapters")


def add_command(commands: Commands) -> None:
    parser = commands.add_parser(
        "bench",
        help="measure OpenAI-compatible servers",
        usage="playhead bench [NAME=]URL... [options]",
        description="Servers take turns. Ratios are to the last one.",
    )
    parser.add_argument("servers", nargs="+", metavar="[NAME=]URL")
    add_flag(
        parser,
        "--workload",
        "default: all that the servers have adapters for",
        nargs="+",
        choices=WORKLOADS,
    )
    add_flag(parser, "--runs", "the median counts (default: 3)", type=at_least(1), default=3)
    add_flag(parser, "--served-model-name", "default: the first that is listed", metavar="NAME")
    add_flag(
        parser,
        "--api-key",
        "a server's key; also from PLAYHEAD_API_KEY_NAME",
        action="append",
        default=[],
        metavar="[NAME=]KEY",
    )
    add_flag(
        parser,
        "--vocab",
        "prompts are ids below this (default: 32000)",
        type=at_least(2),
        default=32000,
    )
    add_flag(parser, "--json", "write the results here", type=output_file, metavar="FILE")
    add_flag(parser, "--chart", "write an SVG chart here", type=output_file, metavar="FILE")

    custom = parser.add_argument_group("a custom workload")
    add_flag(custom, "--clients", "at once (default: 1)", type=at_least(1))
    add_flag(custom, "--requests", "in all (default: one for each client)", type=at_least(1))
    add_flag(custom, "--input-tokens", "default: 64", type=at_least(1))
    add_flag(
        custom, "--output-tokens", "default: 64; with 1, prompt tokens count", type=at_least(1)
    )
    add_flag(custom, "--prefix-tokens", "shared by one adapter's requests", type=at_least(0))
    add_flag(custom, "--adapters", "spread the requests over this many", type=at_least(0))
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    named = [server.split("=", 1) if "=" in server else [server] * 2 for server in args.servers]
    if len({name for name, _ in named}) < len(named):
        raise SettingsError("two servers have one name; write NAME=URL")
    keys = _keys(args.api_key, [name for name, _ in named])
    targets = [_connect(name, url, keys[name], args) for name, url in named]
    workloads = _workloads(args, targets)
    total = args.runs * len(targets) * sum(workload.requests for workload in workloads)
    with progress_bar("Requests", total) as advance:
        results = compare(targets, workloads, args.runs, args.vocab, advance)

    Console().print(as_table(results))
    if args.json:
        Path(args.json).write_text(as_json(results, workloads))
    if args.chart:
        Path(args.chart).write_text(as_svg(results, f"Median of {args.runs} runs"), "utf-8")
    return 0


def _keys(given: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """Returns each server's API key, which is empty if it has none."""
    keys = {
        name: os.environ.get("PLAYHEAD_API_KEY_" + re.sub(r"\W", "_", name.upper()), "")
        for name in names
    }
    for text in given:
        name, equals, key = text.partition("=")
        if equals and name in keys:
            keys[name] = key
        # Base64 ends in =. Anywhere else it may follow the name of a server that is not listed.
        elif len(names) == 1 and not key.strip("="):
            keys[names[0]] = text
        else:
            raise SettingsError(
                f"--api-key: write NAME=KEY, to say whose it is; the names are {', '.join(names)}"
            )
    return keys


def _connect(name: str, url: str, key: str, args: argparse.Namespace) -> Target:
    try:
        return Target(name, url, args.served_model_name, key)
    except KeyRefusedError:
        # That variable is the key of the user's own server, so no peer may be sent it.
        own_key = os.environ.get("PLAYHEAD_API_KEY")
        is_own = args.servers == [url] and is_loopback(split_url(url).hostname or "")
        if key or not (own_key and is_own):
            raise
    return Target(name, url, args.served_model_name, own_key)


def _workloads(args: argparse.Namespace, targets: Sequence[Target]) -> list[Workload]:
    chosen = [WORKLOADS[name] for name in dict.fromkeys(args.workload or [])]
    if given := {name: getattr(args, name) for name in _CUSTOM if getattr(args, name) is not None}:
        defaults: dict[str, Any] = {
            "clients": 1,
            "requests": args.clients or 1,
            "input_tokens": 64,
            "output_tokens": 64,
        }
        chosen.append(Workload("custom", **defaults | given))
    adapters = min(len(target.adapters) for target in targets)
    return chosen or [workload for workload in WORKLOADS.values() if workload.adapters <= adapters]
