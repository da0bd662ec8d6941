"""Runs `playhead serve`: starts one engine or its replicas, and serves them on one socket."""

import argparse
import asyncio
import gc
import logging
import socket
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, redirect_stderr
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib.util import find_spec

from starlette.types import ASGIApp

from playhead.adapters.state import AdapterState
from playhead.cli.access import read_access
from playhead.cli.adapter_state import launch_flags, open_state, restore_adapters
from playhead.cli.key_file import KeyFileReader
from playhead.cli.launch_adapters import AdapterLauncher, read_adapters
from playhead.engine.async_engine import AsyncEngine
from playhead.engine.core import EngineCore
from playhead.errors import SettingsError
from playhead.progress import print_summary
from playhead.server.apis.adapters import AdapterHost
from playhead.server.app import create_app
from playhead.server.autoloader import Autoloader
from playhead.server.config import ServerConfig
from playhead.server.durable_adapters import AdapterTable, DurableAdapters
from playhead.server.frontends.supervisor import Supervisor
from playhead.server.frontends.worker import WorkerConfig
from playhead.server.http.access import Access
from playhead.server.http.connections import ConnectionLimits, fit_open_files
from playhead.server.http.guard import Traffic
from playhead.server.http.ledger import Ledger, LocalLedger
from playhead.server.http.listening import Tls, reserve_address, start_listening
from playhead.server.http.logs import LogSettings, start_logging
from playhead.server.http.tenancy import MetricSource, Tenancy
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
    connections: ConnectionLimits
    listener: socket.socket
    log: LogSettings


@dataclass(frozen=True)
class _Engines:
    """The engine or the replicas, loaded and not yet serving."""

    host: AdapterHost
    table: AdapterTable
    summary: dict[str, str]
    # Serves, given what the adapter routes should call, the tenancy, and what to call when it is
    # ready. Returns the exit status.
    run: Callable[[AdapterHost, Tenancy, Callable[[], None]], int]
    ledger: Ledger = field(default_factory=LocalLedger)


def serve(args: argparse.Namespace, model: str, settings: Settings) -> int:
    """Serves until a signal or a failure, and returns the exit code."""
    config = ServerConfig(
        model,
        settings,
        args.served_model_name or [model],
        args.default_chat_template_kwargs,
        args.dp_size,
        args.prefill_replicas,
    )
    adapters = read_adapters(args, config.names)
    tls = None
    if args.ssl_certfile or args.ssl_keyfile:
        tls = Tls(args.ssl_certfile or "", args.ssl_keyfile)
        tls.check()
    log = LogSettings(args.log_level, args.log_level_http, args.log_format)
    port = args.default_port if args.port is None else args.port
    with ExitStack() as stack:
        stack.enter_context(redirect_stderr(sys.stderr))
        stack.callback(logging.shutdown)  # The log's last lines come before any error's message.
        start_logging(log)
        listener = stack.enter_context(reserve_address(args.host, port))
        access = read_access(args, listener.getsockname()[0])
        sources: list[MetricSource] = []
        if args.api_key_file is not None:
            reader = KeyFileReader(args.api_key_file, access.fixed_keys)
            stack.enter_context(reader.watching())
            access = replace(access, key_file=reader.keys)
            sources.append(reader.metrics.collect)
        state = stack.enter_context(open_state(args.state_dir, model, args.host, port))
        connections = fit_open_files(ConnectionLimits(args.max_connections, args.read_timeout))
        launch = _Launch(args, config, access, tls, connections, listener, log)
        engines = stack.enter_context(_start(launch))

        host = engines.host
        launcher = AdapterLauncher(host, args.skip_bad_adapters)
        if state:
            host = DurableAdapters(engines.table, state, launch_flags(adapters), access.lora_root)
            rows = restore_adapters(launcher, host, adapters, config.names)
        else:
            rows = launcher.load_all(adapters)
        sources.append(partial(launcher.metrics, engines.table.info))

        autoload = None
        if args.lora_autoload:
            given = {*config.names, *(each.name for each in adapters)}
            is_reserved = partial(_is_reserved, given, state)
            # Not through `DurableAdapters`: after a restart, its first use loads it again.
            autoloader = Autoloader(engines.host, engines.table, access, is_reserved)
            autoload = autoloader.load
            sources.append(autoloader.metrics.collect)

        url = start_listening(listener, tls)
        summary = engines.summary | rows | {"Access": access.admin_rule}
        summary |= {"Try it": f"{url}/", "Ready": f"{url}/v1"}
        tenancy = Tenancy(engines.ledger, autoload, sources)
        return engines.run(host, tenancy, partial(print_summary, summary))


def _is_reserved(given: Container[str], state: AdapterState | None, name: str) -> bool:
    """Says whether a flag or a recorded load has a name, so that no other weights may take it."""
    if state and (state.is_damaged(name) or name in state.records):
        return True
    return name in given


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

        def make_app(traffic: Traffic, adapters: AdapterHost, tenancy: Tenancy) -> ASGIApp:
            return create_app(config.service(engine, launch.access, tenancy), traffic, adapters)

        run = partial(_run_here, launch, make_app, engine.stop, engine.has_lost_rank)
        yield _Engines(engine, engine.adapter_table, engine.summary, run)


@contextmanager
def _with_front_ends(launch: _Launch) -> Iterator[_Engines]:
    args, config = launch.args, launch.config
    count = config.settings.api_server_count
    workers = WorkerConfig(
        config, launch.access, launch.tls, launch.connections, launch.log, args.lora_autoload
    )
    with (
        closing(Supervisor(count, launch.listener, workers)) as supervisor,
        closing(EngineCore(config.model, config.settings, True, supervisor.share_text)) as core,
    ):

        def run(adapters: AdapterHost, tenancy: Tenancy, on_ready: Callable[[], None]) -> int:
            gc.freeze()
            serving = supervisor.serve(core, adapters, tenancy, args.drain_timeout, on_ready)
            return asyncio.run(serving)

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
            ingress = Ingress(
                deployment.handle,
                shared,
                deployment.weights,
                deployment.routes,
                config.names,
                launch.access,
            )
            summary = deployment.summary() | {"Replicas": f"{count}, each as above"}
            if prefill := config.prefill_replicas:
                summary["Role"] = f"{prefill} for prefill, and {count - prefill} for decode"
            run = partial(_run_here, launch, ingress.app, close, deployment.has_failed)
            yield _Engines(shared, shared, summary, run, deployment.ledger)
        finally:
            close()


def _run_here(
    launch: _Launch,
    make_app: Callable[[Traffic, AdapterHost, Tenancy], ASGIApp],
    close: Callable[[], None],
    has_failed: Callable[[], bool],
    adapters: AdapterHost,
    tenancy: Tenancy,
    on_ready: Callable[[], None],
) -> int:
    """Serves HTTP from this process, and returns the exit code."""
    traffic = Traffic()
    app = make_app(traffic, adapters, tenancy)
    server = DrainingServer(
        app, traffic, close, launch.args.drain_timeout, launch.tls, has_failed, launch.connections
    )
    server.catch_sigterm()
    gc.freeze()  # Or each full collection would pause a step to walk all of this.
    on_ready()
    server.run([launch.listener])
    return has_failed()
