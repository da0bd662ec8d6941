"""What `playhead serve` does: one engine or its replicas, behind one socket."""

import argparse
import gc
import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec

from starlette.types import ASGIApp

from playhead.cli.access import read_access
from playhead.cli.adapter_state import launch_flags, open_state, restore_adapters
from playhead.cli.launch_adapters import load_adapters, read_adapters
from playhead.engine.engine import AsyncEngine
from playhead.errors import SettingsError
from playhead.plan.settings import Settings
from playhead.progress import log_handler, print_summary
from playhead.replicas.embedded import connect
from playhead.replicas.shares import share_out
from playhead.server.access import Access
from playhead.server.adapters import AdapterHost
from playhead.server.durable_adapters import AdapterTable, DurableAdapters
from playhead.server.guard import Traffic
from playhead.server.listening import Server, Tls, reserve_address, start_listening
from playhead.server.recipe import Recipe


@dataclass(frozen=True)
class _Started:
    make_app: Callable[[AdapterHost], ASGIApp]  # Given what the adapter routes should call.
    host: AdapterHost
    table: AdapterTable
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
        with (
            open_state(args.state_dir, model, args.host, port) as state,
            start(args, recipe, access, traffic) as started,
        ):
            if state:
                flags = launch_flags(adapters)
                durable = DurableAdapters(started.table, state, flags, access.lora_root)
                app = started.make_app(durable)
                rows = restore_adapters(started.host, durable, adapters, recipe.names)
            else:
                app = started.make_app(started.host)
                rows = load_adapters(started.host, adapters)
            summary = started.summary | rows
            server = Server(app, traffic, started.close, args.drain_timeout, tls)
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
        loaded = engine.loaded
        yield _Started(
            partial(recipe.app, engine, access, traffic),
            engine,
            engine.registry,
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
            shared = deployment.adapters
            make_app = partial(Front(deployment.handle, shared, recipe.names, access).app, traffic)
            summary = deployment.summary() | {"Replicas": f"{count}, each as above"}
            yield _Started(make_app, shared, shared, summary, close, deployment.has_failed)
        finally:
            close()


def _start_logging(level: str) -> None:
    handler = log_handler("%(asctime)s %(levelname)s %(message)s")
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("playhead").setLevel(level.upper())
