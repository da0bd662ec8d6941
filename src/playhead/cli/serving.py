"""Runs `playhead serve`: starts one engine or its replicas, and serves them on one socket."""

import argparse
import asyncio
import gc
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec

from starlette.types import ASGIApp

from playhead.cli.access import read_access
from playhead.cli.adapter_state import launch_flags, open_state, restore_adapters
from playhead.cli.launch_adapters import load_adapters, read_adapters
from playhead.engine.core import EngineCore
from playhead.engine.engine import AsyncEngine
from playhead.errors import SettingsError
from playhead.progress import print_summary
from playhead.server.apis.adapters import AdapterHost
from playhead.server.app import create_app
from playhead.server.config import ServerConfig
from playhead.server.durable_adapters import AdapterTable, DurableAdapters
from playhead.server.frontends.supervisor import Supervisor
from playhead.server.frontends.worker import WorkerConfig
from playhead.server.http.access import Access
from playhead.server.http.guard import Traffic
from playhead.server.http.listening import Tls, reserve_address, start_listening
from playhead.server.http.logs import start_logging
from playhead.server.http.uvicorn_server import DrainingServer
from playhead.server.replicas.cluster import connect
from playhead.server.replicas.shares import share_out
from playhead.settings import Settings


@dataclass(frozen=True)
class _Launch:
    """What is known before the model loads."""

    args: argparse.Namespace
    config: ServerConfig
    access: Access
    tls: Tls | None
    listener: socket.socket


@dataclass(frozen=True)
class _Engines:
    """The engine or the replicas, loaded and not yet serving."""

    host: AdapterHost
    table: AdapterTable
    summary: dict[str, str]
    # Serves, given what the adapter routes should call and what to call when it is ready.
    # Returns the exit status.
    run: Callable[[AdapterHost, Callable[[], None]], int]


def serve(args: argparse.Namespace, model: str, settings: Settings) -> int:
    """Serves until a signal or a failure, and returns the exit code."""
    config = ServerConfig(
        model,
        settings,
        args.served_model_name or [model],
        args.default_chat_template_kwargs,
        args.dp_size,
    )
    adapters = read_adapters(args, config.names)
    tls = None
    if args.ssl_certfile or args.ssl_keyfile:
        tls = Tls(args.ssl_certfile or "", args.ssl_keyfile)
        tls.check()
    start_logging(args.log_level, args.log_level_http)
    port = args.default_port if args.port is None else args.port
    with reserve_address(args.host, port) as listener:
        access = read_access(args, listener.getsockname()[0])
        with (
            open_state(args.state_dir, model, args.host, port) as state,
            _start(_Launch(args, config, access, tls, listener)) as engines,
        ):
            host = engines.host
            if state:
                flags = launch_flags(adapters)
                host = DurableAdapters(engines.table, state, flags, access.lora_root)
                rows = restore_adapters(engines.host, host, adapters, config.names)
            else:
                rows = load_adapters(host, adapters)
            url = start_listening(listener, tls)
            summary = engines.summary | rows | {"Access": access.admin_rule, "Ready": f"{url}/v1"}
            return engines.run(host, partial(print_summary, summary))


def _start(launch: _Launch) -> AbstractContextManager[_Engines]:
    args = launch.args
    if args.dp_size > 1 or args.ray_address:
        return _replicas(launch)
    if launch.config.settings.api_server_count:
        return _with_front_ends(launch)
    return _one_process(launch)


@contextmanager
def _one_process(launch: _Launch) -> Iterator[_Engines]:
    config = launch.config
    with AsyncEngine(config.model, config.settings, show_progress=True) as engine:
        engine.prepare_grammars()
        make_app = partial(create_app, config.service(engine, launch.access))
        run = partial(_run_here, launch, make_app, engine.close, engine.has_lost_rank)
        yield _Engines(engine, engine.adapter_table, engine.summary, run)


@contextmanager
def _with_front_ends(launch: _Launch) -> Iterator[_Engines]:
    args, config = launch.args, launch.config
    count = config.settings.api_server_count
    workers = WorkerConfig(config, launch.access, launch.tls, args.log_level, args.log_level_http)
    with (
        closing(Supervisor(count, launch.listener, workers)) as supervisor,
        closing(EngineCore(config.model, config.settings, True, supervisor.share_text)) as core,
    ):

        def run(adapters: AdapterHost, on_ready: Callable[[], None]) -> int:
            gc.freeze()
            return asyncio.run(supervisor.serve(core, adapters, args.drain_timeout, on_ready))

        core.prepare_grammars()
        summary = core.summary | {"HTTP": f"front-end processes: {count}"}
        yield _Engines(core, core.registry, summary, run)


@contextmanager
def _replicas(launch: _Launch) -> Iterator[_Engines]:
    if not find_spec("ray"):
        raise SettingsError("--dp-size needs Ray: install Playhead with its 'ray' extra")
    args = launch.args
    count = launch.config.replicas
    round_robin = args.load_balance_method == "round_robin"
    config, resources = share_out(launch.config, is_local=not args.ray_address)
    with connect(args.ray_address, count * resources["num_cpus"]) as home:
        from playhead.server.replicas.deployment import Deployment
        from playhead.server.replicas.ingress import Ingress

        deployment = Deployment(config, home, resources, round_robin)
        close = cache(deployment.close)
        try:
            shared = deployment.adapters
            make_app = Ingress(deployment.handle, shared, config.names, launch.access).app
            summary = deployment.summary() | {"Replicas": f"{count}, each as above"}
            run = partial(_run_here, launch, make_app, close, deployment.has_failed)
            yield _Engines(shared, shared, summary, run)
        finally:
            close()


def _run_here(
    launch: _Launch,
    make_app: Callable[[Traffic, AdapterHost], ASGIApp],
    close: Callable[[], None],
    has_failed: Callable[[], bool],
    adapters: AdapterHost,
    on_ready: Callable[[], None],
) -> int:
    """Serves HTTP from this process, and returns the exit code."""
    traffic = Traffic()
    app = make_app(traffic, adapters)
    server = DrainingServer(app, traffic, close, launch.args.drain_timeout, launch.tls, has_failed)
    server.catch_sigterm()
    gc.freeze()  # Or each full collection would pause a step to walk all of this.
    on_ready()
    server.run([launch.listener])
    return has_failed()
