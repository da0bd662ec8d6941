"""Parses the command line, and turns Playhead's own errors into one line and an exit code."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stderr
from importlib.metadata import version

from playhead.cli import adapter, chat, generate, plan, profile, serve, tune
from playhead.cli.bench import command as bench
from playhead.cli.combinations import settle
from playhead.cli.flags import Parser
from playhead.cli.translate import suggestion, translate
from playhead.errors import PlayheadError, SettingsError
from playhead.progress import log_handler, print_summary, printable
from playhead.server.http.logs import JsonLines


def main(argv: Sequence[str] | None = None, default_port: int = 8000) -> int:
    """Runs a command, and returns its exit code."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    logging.basicConfig(level=logging.WARNING, handlers=[log_handler("%(levelname)s: %(message)s")])
    args = argparse.Namespace()
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        args.default_port = default_port
        return int(args.run(args))
    except PlayheadError as error:
        with _in_log_format(args, logging.CRITICAL):
            print(f"playhead: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader has left, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parses a command line, in any engine's spelling, and prints the notices about it."""
    parser = Parser(prog="playhead", description="Serve open language models.")
    parser.add_argument("--version", action="version", version=f"playhead {version('playhead')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in (serve, generate, chat, plan, adapter, bench, profile, tune):
        module.add_command(commands)

    command = commands.choices.get(argv[0] if argv else "", parser)
    loads_model = "--model-path" in command.flags
    notices: list[str] = []
    if loads_model:
        arguments, notices = translate(argv[1:], command.flags)
        argv = [argv[0], *arguments]
    args, unknown = parser.parse_known_args(argv)
    if unknown and unknown[0].startswith("-"):
        raise SettingsError(suggestion(unknown[0], command.flags))
    if unknown:
        command.error(f"unrecognized arguments: {' '.join(unknown)}")
    if loads_model:
        notices += settle(args)
    with _in_log_format(args, logging.INFO):
        for notice in notices:
            print_summary({"Notice": notice})
    return args


def _in_log_format(args: argparse.Namespace, level: int) -> AbstractContextManager[object]:
    """Applies `--log-format json` to what is printed before or after the server's log runs."""
    if getattr(args, "log_format", None) != "json":
        return nullcontext()
    return redirect_stderr(JsonLines(sys.stderr, level))
