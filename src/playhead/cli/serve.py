"""`playhead serve`: its flags. `serving.py` runs it."""

import argparse
import os
import re
from functools import partial

from playhead.cli.flags import (
    Commands,
    Group,
    add_flag,
    add_model_flags,
    add_request_flags,
    add_settings,
    at_least,
    read_model,
    read_settings,
    seconds,
)
from playhead.cli.launch_adapters import add_adapter_flags
from playhead.options import Section
from playhead.runtime.parallel.node import run_node
from playhead.settings import SERVER_QUEUE_LIMIT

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
    """Adds all of `serve`'s flags, which `plan` and `tune` take too."""
    add_model_flags(parser)
    add_adapter_flags(parser)
    add_request_flags(parser)
    server = parser.add_argument_group(Section.SERVER.value)
    add_flag(server, "--host", "default: 127.0.0.1", default="127.0.0.1")
    add_flag(server, "--port", "default: 8000; 0 picks a free one", type=int)
    add_flag(
        server,
        "--state-dir",
        "keeps adapter changes (default: in ~/.local/state); none for off",
        metavar="DIR",
    )
    add_settings(server, Section.SERVER)
    parser.set_defaults(max_queued_requests=SERVER_QUEUE_LIMIT)
    _add_process_flags(server)
    _add_access_flags(server)


def _add_process_flags(group: Group) -> None:
    add = partial(add_flag, group)
    add_rare = partial(add_flag, group, rare=True)
    add_rare(
        "--drain-timeout",
        "after SIGTERM (default: 10)",
        type=seconds,
        metavar="SECONDS",
        default=10,
    )
    add_rare(
        "--max-connections",
        "for each process that serves HTTP (default: 4096)",
        type=at_least(1),
        metavar="N",
        default=4096,
    )
    add_rare(
        "--read-timeout",
        "for a client to send a request (default: 60)",
        type=at_least(1),
        metavar="SECONDS",
        default=60,
    )
    add_level = partial(add_rare, type=str.lower, choices=_LEVELS, metavar="LEVEL")
    add_level("--log-level", "default: info", default="info")
    add_level("--log-level-http", "for each request's line")
    add_rare("--log-format", "default: text", choices=("text", "json"), default="text")
    add("--dp-size", "run this many replicas, on Ray", type=at_least(1), default=1)
    add_rare(
        "--prefill-replicas", "of those, so many only compute prompts", type=at_least(0), default=0
    )
    add_rare("--ray-address", "default: a Ray of its own", metavar="HOST:PORT")
    add_rare(
        "--load-balance-method", "default: by adapter and prefix", choices=("prefix", "round_robin")
    )


def _add_access_flags(group: Group) -> None:
    add = partial(add_flag, group)
    add_rare = partial(add_flag, group, rare=True)
    add_rare("--ssl-certfile", "serve HTTPS", metavar="FILE")
    add_rare("--ssl-keyfile", "if the key is in a file of its own", metavar="FILE")
    add("--api-key", "also from PLAYHEAD_API_KEY", nargs="+", action="extend", metavar="KEY")
    add("--api-key-file", "named keys with limits; read again when it changes", metavar="FILE")
    add_rare("--require-api-key", "do not start without one", action="store_true")
    add("--admin-api-key", "also from PLAYHEAD_ADMIN_API_KEY", metavar="KEY")
    add_rare("--share-cache-across-keys", "one prefix cache for all keys", action="store_true")
    add("--lora-root", "holds the adapters and weights that HTTP may load", metavar="DIR")
    add("--lora-autoload", "load NAME from --lora-root on first use", action="store_true")
    add_rare("--skip-bad-adapters", "start without those that are refused", action="store_true")
    add_rare("--disable-fastapi-docs", "do not serve /openapi.json", action="store_true")
    add_list = partial(add_flag, group, nargs="+", metavar="NAME", default=[], rare=True)
    add_list("--allowed-hosts", "other names that it may be called by", rare=False)
    add_list("--allowed-origins", "web pages that may call it (CORS)", metavar="URL")
    add_list("--allowed-methods", "for those pages (default: GET POST)", default=["GET", "POST"])
    add_list("--allowed-headers", "for those pages (default: any)", default=["*"])
    add_rare("--allow-credentials", "those pages may send cookies", action="store_true")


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
