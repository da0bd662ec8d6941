"""What `playhead serve` does: one engine or its replicas, behind one socket."""

import argparse
import gc
import json
import logging
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from starlette.types import ASGIApp

from playhead.cli.launch_adapters import load_adapters, read_adapters
from playhead.engine.engine import AsyncEngine
from playhead.errors import SettingsError
from playhead.plan.settings import Settings
from playhead.progress import print_summary
from playhead.replicas.embedded import connect
from playhead.replicas.shares import share_out
from playhead.server.access import Access, is_loopback
from playhead.server.adapters import AdapterHost
from playhead.server.guard import Traffic
from playhead.server.listening import Server, Tls, reserve_address, start_listening
from playhead.server.recipe import Recipe


@dataclass(frozen=True)
class _Started:
    app: ASGIApp
    host: AdapterHost
    summary: dict[str, str]
    close: Callable[[], None]
    has_failed: Callable[[], bool] = lambda: False


def serve(args: argparse.Namespace, model: str, settings: Settings) -> int:
    recipe = Recipe(
        model,
        settings,
        args.served_model_name or [model],
        args.default_chat_template_kwargs,
        args.dp_size,
    )
    adapters, traffic, tls = read_adapters(args, recipe.names), Traffic(), None
    if args.ssl_certfile or args.ssl_keyfile:
        tls = Tls(args.ssl_certfile or "", args.ssl_keyfile)
        tls.check()
    _start_logging(args.log_level)
    port = args.default_port if args.port is None else args.port
    start = _replicas if args.dp_size > 1 or args.ray_address else _one_engine
    with reserve_address(args.host, port) as listener:
        access = read_access(args, listener.getsockname()[0])
        with start(args, recipe, access, traffic) as started:
            summary = started.summary | load_adapters(started.host, adapters)
            server = Server(started.app, traffic, started.close, args.drain_timeout, tls)
            server.has_failed = started.has_failed
            # uvicorn raises the signal again once it has drained, and a clean stop should give 0.
            signal.signal(signal.SIGTERM, server.handle_exit)
            gc.freeze()  # Or each full collection would pause a step to walk all of this.
            url = start_listening(listener, tls)
            print_summary(summary | {"Access": access.admin_rule, "Ready": f"{url}/v1"})
            server.run([listener])
            return started.has_failed()


@contextmanager
def _one_engine(
    args: argparse.Namespace, recipe: Recipe, access: Access, traffic: Traffic
) -> Iterator[_Started]:
    with AsyncEngine(recipe.model, recipe.settings, show_progress=True) as engine:
        loaded, app = engine.loaded, recipe.app(engine, access, traffic)
        yield _Started(
            app,
            engine,
            loaded.summary,
            engine.close,
            lambda: bool(loaded.leader and loaded.leader.lost),
        )


@contextmanager
def _replicas(
    args: argparse.Namespace, recipe: Recipe, access: Access, traffic: Traffic
) -> Iterator[_Started]:
    if not find_spec("ray"):
        raise SettingsError("--dp-size needs Ray: install Playhead with its 'ray' extra")
    count, in_turn = recipe.replicas, args.load_balance_method == "round_robin"
    recipe, resources = share_out(recipe, is_local=not args.ray_address)
    with connect(args.ray_address, count * resources["num_cpus"]) as home:
        from playhead.replicas.deployment import Deployment
        from playhead.replicas.front import Front

        deployment = Deployment(recipe, home, resources, in_turn)
        close = cache(deployment.close)
        try:
            app = Front(deployment.handle, deployment.adapters, recipe.names, access).app(traffic)
            summary = deployment.summary() | {"Replicas": f"{count}, each as above"}
            yield _Started(app, deployment.adapters, summary, close, deployment.has_failed)
        finally:
            close()


def read_access(args: argparse.Namespace, address: str) -> Access:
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
