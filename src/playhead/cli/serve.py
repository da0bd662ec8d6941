"""`playhead serve`"""

import argparse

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
from playhead.ranks.node import run_node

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
        http, "--api-key", "also from PLAYHEAD_API_KEY", nargs="+", action="extend", metavar="KEY"
    )
    add_flag(http, "--admin-api-key", "also from PLAYHEAD_ADMIN_API_KEY", metavar="KEY")
    add_flag(http, "--lora-root", "holds the adapters that HTTP may load", metavar="DIR")
    add_flag(
        http, "--state-dir", "keeps adapter changes over a restart; none for off", metavar="DIR"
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
        "--drain-timeout",
        "after SIGTERM (default: 10)",
        type=seconds,
        metavar="SECONDS",
        default=10,
    )
    add_flag(
        http, "--watchdog-timeout", "for a step (default: 120)", type=seconds, metavar="SECONDS"
    )
    add_flag(http, "--allowed-origins", "web pages that may call it", nargs="+", metavar="URL")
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


def run(args: argparse.Namespace) -> int:
    if not (args.model or args.model_path) and len(args.api_key or []) > 1:
        args.model = args.api_key.pop()  # As in: --api-key KEY MODEL
    model, settings = read_model(args), read_settings(args)
    if settings.node_rank:
        return 0 if run_node(model, settings) else 1
    from playhead.cli.serving import serve  # Late: FastAPI takes longer than all the rest.

    return serve(args, model, settings)
