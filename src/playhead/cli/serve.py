"""`playhead serve`"""

import argparse
import os
import re
from functools import partial

from playhead.cli.flags import (
    Commands,
    add_flag,
    add_model_flags,
    add_text_flags,
    at_least,
    read_model,
    read_settings,
    seconds,
)
from playhead.cli.launch_adapters import add_adapter_flags
from playhead.runtime.parallel.node import run_node

_LEVELS = ("debug", "info", "warning", "error", "critical")


def add_command(commands: Commands) -> None:
    parser = commands.add_parser(
        "serve",
        help="serve a model behind the OpenAI API",
        usage="playhead serve MODEL [options]",
        epilog="SGLang's and vLLM's spellings work too: see docs/migrating.md.",
    )
    add_serve_flags(parser)
    parser.set_defaults(run=run)


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_adapter_flags(parser)
    add_text_flags(parser)
    http = parser.add_argument_group("server")
    add_flag(http, "--host", "default: 127.0.0.1", default="127.0.0.1")
    add_flag(http, "--port", "default: 8000; 0 picks a free one", type=int)
    add_flag(
        http,
        "--state-dir",
        "keeps adapter changes (default: in ~/.local/state); none for off",
        metavar="DIR",
    )
    add_flag(http, "--max-queued-requests", "more get 429 (default: 1024)", type=int, default=1024)
    add_flag(
        http,
        "--log-level",
        "default: info",
        type=str.lower,
        choices=_LEVELS,
        metavar="LEVEL",
        default="info",
    )
    add_flag(
        http,
        "--log-level-http",
        "for each request's line",
        type=str.lower,
        choices=_LEVELS,
        metavar="LEVEL",
    )
    add_flag(
        http,
        "--drain-timeout",
        "after SIGTERM (default: 10)",
        type=seconds,
        metavar="SECONDS",
        default=10,
    )
    add_flag(
        http, "--watchdog-timeout", "for a step (default: 120)", type=seconds, metavar="SECONDS"
    )
    add_flag(
        http,
        "--api-server-count",
        "other processes for HTTP and text (default: 0)",
        type=at_least(0, most=128),  # A slip should not start thousands.
    )
    add_flag(http, "--dp-size", "run this many replicas, on Ray", type=at_least(1), default=1)
    add_flag(http, "--ray-address", "default: a Ray of its own", metavar="HOST:PORT")
    add_flag(
        http,
        "--load-balance-method",
        "default: by adapter and prefix",
        choices=("prefix", "round_robin"),
    )
    add_flag(http, "--ssl-certfile", "serve HTTPS", metavar="FILE")
    add_flag(http, "--ssl-keyfile", "if the key is in a file of its own", metavar="FILE")
    _add_access_flags(http)


def _add_access_flags(group: argparse._ActionsContainer) -> None:
    add = partial(add_flag, group)
    add("--api-key", "also from PLAYHEAD_API_KEY", nargs="+", action="extend", metavar="KEY")
    add("--admin-api-key", "also from PLAYHEAD_ADMIN_API_KEY", metavar="KEY")
    add("--share-cache-across-keys", "one prefix cache for all keys", action="store_true")
    add("--lora-root", "holds the adapters that HTTP may load", metavar="DIR")
    add("--disable-fastapi-docs", "do not serve /openapi.json", action="store_true")
    for flag, help, metavar, default in (
        ("--allowed-hosts", "other names that it may be called by", "NAME", []),
        ("--allowed-origins", "web pages that may call it", "URL", []),
        ("--allowed-methods", "for those pages (default: GET POST)", "NAME", ["GET", "POST"]),
        ("--allowed-headers", "for those pages (default: any)", "NAME", ["*"]),
    ):
        add(flag, help, nargs="+", metavar=metavar, default=default)
    add("--allow-credentials", "those pages may send cookies", action="store_true")


def run(args: argparse.Namespace) -> int:
    if not (args.model or args.model_path) and len(args.api_key or []) > 1:
        # As in --api-key KEY MODEL. A second key must not be printed, or looked for on the hub.
        last = args.api_key[-1]
        if re.fullmatch(r"[\w.-]+/[\w.-]+", last) or os.path.isdir(last):  # noqa: PTH112
            args.model = args.api_key.pop()
    model, settings = read_model(args), read_settings(args)
    if settings.node_rank:
        return 0 if run_node(model, settings) else 1
    from playhead.cli.serving import serve  # Late: FastAPI takes longer than all the rest.

    return serve(args, model, settings)
