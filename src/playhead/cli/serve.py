"""`playhead serve`"""

import argparse
import gc
import os

from playhead.cli.flags import Commands, add_flag, add_model_flags, read_model, read_settings
from playhead.cli.launch_adapters import add_adapter_flags, load_adapters, read_adapters
from playhead.engine.engine import AsyncEngine
from playhead.errors import SettingsError
from playhead.progress import print_summary


def add_command(commands: Commands) -> None:
    parser = commands.add_parser(
        "serve",
        help="serve a model behind the OpenAI API",
        usage="playhead serve MODEL [options]",
        allow_abbrev=False,
    )
    add_serve_flags(parser)
    parser.set_defaults(run=run)


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_adapter_flags(parser)
    http = parser.add_argument_group("server")
    add_flag(http, "--host", "default: 127.0.0.1", default="127.0.0.1")
    add_flag(http, "--port", "default: 8000; 0 picks a free one", type=int, default=8000)
    add_flag(http, "--served-model-name", "default: MODEL", nargs="+", metavar="NAME")
    add_flag(http, "--api-key", "require this key; also from PLAYHEAD_API_KEY", metavar="KEY")
    add_flag(http, "--max-queued-requests", "more get 429 (default: 1024)", type=int, default=1024)


def run(args: argparse.Namespace) -> int:
    # Imported late: FastAPI takes longer to import than all the rest.
    from playhead.server.app import Server, create_app, reserve_address, start_listening

    model, settings = read_model(args), read_settings(args)
    names = args.served_model_name or [model]
    adapters = read_adapters(args, names)
    api_key = os.environ.get("PLAYHEAD_API_KEY") if args.api_key is None else args.api_key
    if api_key == "":
        raise SettingsError("--api-key or PLAYHEAD_API_KEY is empty; give a key, or neither")
    with (
        reserve_address(args.host, args.port) as listener,
        AsyncEngine(model, settings, show_progress=True) as engine,
    ):
        summary = engine.loaded.summary | load_adapters(engine, adapters)
        app = create_app(engine, names, api_key)
        gc.freeze()  # Or each full collection would pause a step to walk what start-up has made.
        print_summary(summary | {"Ready": f"{start_listening(listener)}/v1"})
        Server(app, engine).run([listener])
    return 0
