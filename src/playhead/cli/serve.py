"""`playhead serve`"""

import argparse
import gc
import json
import logging
import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING

from playhead.cli.flags import (
    Commands,
    add_flag,
    add_model_flags,
    add_text_flags,
    read_model,
    read_settings,
    seconds,
)
from playhead.cli.launch_adapters import add_adapter_flags, load_adapters, read_adapters
from playhead.engine.engine import AsyncEngine
from playhead.errors import SettingsError
from playhead.progress import print_summary
from playhead.ranks.node import run_node

if TYPE_CHECKING:
    from playhead.server.access import Access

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
    add_flag(http, "--ssl-certfile", "serve HTTPS", metavar="FILE")
    add_flag(http, "--ssl-keyfile", "if the key is in a file of its own", metavar="FILE")


def read_access(args: argparse.Namespace, address: str) -> "Access":
    from playhead.server.access import Access, is_loopback

    # vLLM's variable too, or a server that it guarded would start open.
    found = [
        os.environ[name] for name in ("PLAYHEAD_API_KEY", "VLLM_API_KEY") if name in os.environ
    ]
    keys = found[:1] if args.api_key is None else args.api_key
    admin = args.admin_api_key
    admin = os.environ.get("PLAYHEAD_ADMIN_API_KEY") if admin is None else admin
    keys, admin = [key.strip() for key in keys], admin and admin.strip()
    if "" in (*keys, admin):
        raise SettingsError("a key is empty, in a flag or in the environment; give one, or none")
    root = Path(args.lora_root).expanduser() if args.lora_root is not None else None
    if root and not (args.lora_root and root.is_dir()):
        raise SettingsError(f"--lora-root {args.lora_root}: no such folder")
    return Access(
        api_keys=keys,
        admin_key=admin,
        on_loopback=is_loopback(address),
        lora_root=root,
        origins=_origins(args.allowed_origins or []),
    )


def run(args: argparse.Namespace) -> int:
    # Imported late: FastAPI takes longer to import than all the rest.
    from playhead.server.app import create_app
    from playhead.server.guard import Traffic
    from playhead.server.listening import Server, Tls, reserve_address, start_listening
    from playhead.server.service import Service

    if not (args.model or args.model_path) and len(args.api_key or []) > 1:
        args.model = args.api_key.pop()  # As in: --api-key KEY MODEL
    model, settings = read_model(args), read_settings(args)
    if settings.node_rank:
        return 0 if run_node(model, settings) else 1
    names = args.served_model_name or [model]
    adapters = read_adapters(args, names)
    if (
        tls := Tls(args.ssl_certfile or "", args.ssl_keyfile)
        if args.ssl_certfile or args.ssl_keyfile
        else None
    ):
        tls.check()
    _start_logging(args.log_level)
    with reserve_address(
        args.host, args.default_port if args.port is None else args.port
    ) as listener:
        access = read_access(args, listener.getsockname()[0])
        with AsyncEngine(model, settings, show_progress=True) as engine:
            summary = engine.loaded.summary | load_adapters(engine, adapters)
            engine.loaded.served.compiler.prepare()
            service = Service(engine, names, access, args.default_chat_template_kwargs)
            app = create_app(service, traffic := Traffic())
            server = Server(app, traffic, engine.close, args.drain_timeout, tls)
            leader = engine.loaded.leader
            server.has_failed = lambda: bool(leader and leader.lost)
            # uvicorn raises the signal again once it has drained, and a clean stop should give 0.
            signal.signal(signal.SIGTERM, server.handle_exit)
            gc.freeze()  # Or each full collection would pause a step to walk all of this.
            url = start_listening(listener, tls)
            print_summary(summary | {"Access": access.admin_rule, "Ready": f"{url}/v1"})
            server.run([listener])
    return server.has_failed()


def _origins(given: list[str]) -> list[str]:
    """vLLM takes them as one list in JSON."""
    if not (given and given[0].startswith("[")):
        return given
    try:
        return [*map(str, json.loads(given[0]))]
    except ValueError as error:
        raise SettingsError(f"--allowed-origins: not valid JSON: {error}") from error


def _start_logging(level: str) -> None:
    logging.basicConfig(
        level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s", force=True
    )
    logging.getLogger("playhead").setLevel(level.upper())
