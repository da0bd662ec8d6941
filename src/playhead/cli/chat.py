"""`playhead chat`: a conversation with a model in the terminal."""

import argparse
import contextlib
import sys
import time

from playhead.cli.flags import Commands, add_flag, add_model_flags, read_model, read_settings
from playhead.engine.engine import Engine
from playhead.errors import RequestError
from playhead.frontend.params import SamplingParams
from playhead.frontend.text.template import Chat, Message
from playhead.progress import print_summary, printable


def add_command(commands: Commands) -> None:
    parser = commands.add_parser(
        "chat",
        help="talk to a model in the terminal",
        usage="playhead chat MODEL [options]",
    )
    add_model_flags(parser)
    reply = parser.add_argument_group("replies")
    add_flag(reply, "--adapter", "a PEFT adapter: a folder, or a name on the hub", metavar="PATH")
    add_flag(reply, "--system", "the system message", metavar="TEXT")
    add_flag(reply, "--temperature", "default: the model's", type=float, metavar="T")
    add_flag(reply, "--max-tokens", "the longest reply", type=int)
    add_flag(reply, "--seed", "makes replies repeatable", type=int)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    params = SamplingParams(
        temperature=args.temperature, max_tokens=args.max_tokens, seed=args.seed
    )
    opening: list[Message] = [{"role": "system", "content": args.system}] if args.system else []
    with Engine(read_model(args), read_settings(args), show_progress=True) as engine:
        if args.adapter:
            engine.load_adapter("adapter", args.adapter)
        print_summary(engine.summary)
        if interactive := sys.stdin.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  # Gives input() line editing and history.
            _note("/clear starts again, Ctrl-C stops a reply, Ctrl-D or /exit leaves.")
        messages = opening
        while (line := _read_line("\n> " if interactive else "")) not in (None, "/exit"):
            if line == "/clear":
                messages = opening
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    reply = _print_reply(engine, Chat(asked), params)
                    messages = [*asked, {"role": "assistant", "content": reply}]
                except RequestError as error:
                    _note(f"{error}. /clear starts again.")
    return 0


def _read_line(prompt: str) -> str | None:
    try:
        return input(prompt).strip()
    except EOFError:
        return None


def _print_reply(engine: Engine, chat: Chat, params: SamplingParams) -> str:
    """Streams a reply to the terminal until it ends or Ctrl-C stops it, and returns its text."""
    pieces = []
    tokens = 0
    ending = ""
    started = time.monotonic()
    adapter = next(iter(engine.adapters), None)
    with (
        contextlib.suppress(KeyboardInterrupt),
        engine.stream(chat, params, adapter=adapter) as stream,
    ):
        for output in stream:
            pieces.append(output.text)
            tokens += len(output.tokens)
            ending = "; cut at the length limit" if output.finish_reason == "length" else ""
            shown = output.text.replace("\r", "")  # Some models end their lines as Windows does.
            print(printable(shown, keep_lines=True), end="", flush=True)
    print()
    _note(f"({tokens} tokens, {tokens / (time.monotonic() - started):.0f} a second{ending})")
    return "".join(pieces)


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr)
