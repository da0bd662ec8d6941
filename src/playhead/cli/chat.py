"""`playhead chat`: a conversation in the terminal, with a model or with a running server."""

import argparse
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import closing

from playhead.cli.chat_partners import LocalModel, Partner, Piece, RemoteModel
from playhead.cli.connection import ServerError
from playhead.cli.flags import Commands, add_flag, add_model_flags, read_model, read_settings
from playhead.engine.engine import Engine
from playhead.errors import RequestError, SettingsError
from playhead.frontend.params import SamplingParams
from playhead.frontend.text.template import Message
from playhead.frontend.truncation import Cut
from playhead.progress import print_summary, printable
from playhead.settings import Settings

_HELP = "Alt-Enter adds a line, Ctrl-C stops a reply, /clear starts again, Ctrl-D or /exit leaves."


def add_command(commands: Commands) -> None:
    parser = commands.add_parser(
        "chat",
        help="talk to a model in the terminal",
        usage="playhead chat MODEL [options]\n       playhead chat [NAME] --url URL [options]",
    )
    add_model_flags(parser)
    server = parser.add_argument_group("a running server")
    add_flag(server, "--url", "talk to it, and load no model", metavar="URL")
    add_flag(server, "--api-key", "on loopback, also from PLAYHEAD_API_KEY", metavar="KEY")
    reply = parser.add_argument_group("replies")
    add_flag(
        reply,
        "--adapter",
        "a PEFT adapter: a folder, or a name on the hub or the server",
        metavar="PATH",
    )
    add_flag(reply, "--system", "the system message", metavar="TEXT")
    add_flag(reply, "--temperature", "default: the model's", type=float, metavar="T")
    add_flag(reply, "--max-tokens", "the longest reply", type=int)
    add_flag(reply, "--seed", "makes replies repeatable", type=int)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    params = SamplingParams(
        temperature=args.temperature, max_tokens=args.max_tokens, seed=args.seed, truncation="auto"
    )
    opening: list[Message] = [{"role": "system", "content": args.system}] if args.system else []
    settings = read_settings(args)
    if args.url:
        _refuse_engine_flags(settings)
        remote = RemoteModel(args.url, args.adapter or args.model or args.model_path, args.api_key)
        print_summary({"Model": f"{remote.name} at {args.url}"})
        _converse(remote, opening, params)
        return 0
    with Engine(read_model(args), settings, show_progress=True) as engine:
        if args.adapter:
            engine.load_adapter("adapter", args.adapter)
        print_summary(engine.summary)
        _converse(LocalModel(engine), opening, params)
    return 0


def _refuse_engine_flags(settings: Settings) -> None:
    for name, default in vars(Settings()).items():
        if getattr(settings, name) != default:
            flag = f"--{name.replace('_', '-')}"
            raise SettingsError(f"{flag} has no effect with --url; give it to playhead serve")


def _converse(partner: Partner, opening: Sequence[Message], params: SamplingParams) -> None:
    turns: list[Message] = []
    for text in _read_messages():
        command = text.strip()
        if command == "/exit":
            return
        if command == "/clear":
            turns = []
        elif command:
            # A pasted block keeps the indentation of its first line.
            content = text.lstrip("\n").rstrip() if "\n" in command else command
            asked = [*turns, {"role": "user", "content": content}]
            try:
                reply = _print_reply(partner, [*opening, *asked], params)
            except (RequestError, ServerError) as error:
                _note(f"{error}. The message is not kept, and /clear starts again.")
            else:
                turns = [*asked[reply.cut.messages :], {"role": "assistant", "content": reply.text}]


def _read_messages() -> Iterable[str]:
    if not sys.stdin.isatty():
        return sys.stdin
    from playhead.cli.chat_input import typed_messages  # Late: no other command needs its imports.

    _note(_HELP)
    return typed_messages()


def _print_reply(partner: Partner, messages: Sequence[Message], params: SamplingParams) -> Piece:
    """Streams a reply to the terminal until it ends or Ctrl-C stops it, and returns all of it."""
    texts, last, ending = [], Piece(), ""
    started = time.monotonic()
    try:
        with closing(partner.reply(messages, params)) as pieces:
            for piece in pieces:
                if piece.cut != last.cut:
                    _note(_describe(piece.cut))
                last = piece
                texts.append(piece.text)
                shown = piece.text.replace("\r", "")  # Some models end their lines as Windows does.
                print(printable(shown, keep_lines=True), end="", flush=True)
    except KeyboardInterrupt:
        ending = "; stopped"
    if last.finish_reason == "length":
        ending = "; cut at the length limit"
    print(flush=True)
    _note(
        f"({last.tokens} tokens, {last.tokens / (time.monotonic() - started):.0f} a second{ending})"
    )
    return last._replace(text="".join(texts))


def _describe(cut: Cut) -> str:
    what = f"the {cut.messages} oldest messages" if cut.messages else "the start of a long message"
    return f"(The context is full: dropped {what}. {cut.tokens:,} tokens are left out in all.)"


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr)
