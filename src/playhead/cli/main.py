"""Parses the command line, and turns Playhead's own errors into one line and an exit code."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from playhead.cli import adapter, bench, chat, plan, profile, serve
from playhead.errors import PlayheadError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="playhead", description="Serve open language models.")
    parser.add_argument("--version", action="version", version=f"playhead {version('playhead')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for command in (serve, chat, plan, adapter, bench, profile):
        command.add_command(commands)
    args = parser.parse_args(argv)

    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    logging.basicConfig(level=logging.WARNING, format="%(levelname)s: %(message)s")
    try:
        return int(args.run(args))
    except PlayheadError as error:
        print(f"playhead: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader has left, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
