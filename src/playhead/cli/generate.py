"""`playhead generate`: runs a table or a file of requests offline, and can resume it."""

import argparse
import asyncio
import gc
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from playhead.cli.flags import (
    Commands,
    add_flag,
    add_model_flags,
    add_request_flags,
    output_file,
    read_model,
    read_settings,
)
from playhead.cli.generate_table import DEFAULT_MAX_TOKENS, add_table_flags, is_table, read_task
from playhead.cli.launch_adapters import (
    AdapterLauncher,
    LaunchAdapter,
    add_adapter_flags,
    read_adapters,
    read_lora_root,
)
from playhead.engine.async_engine import AsyncEngine
from playhead.errors import PlayheadError, RequestError, SettingsError
from playhead.frontend.params import SamplingParams
from playhead.progress import print_summary, printable, progress_bar
from playhead.server.batch.files import STANDARD_STREAM, copy_from_stdin, copy_to_stdout

# The flags that a record's id hashes. The list is part of the stored format, so a new flag that
# shapes replies goes in server/batch/fingerprint.py. Limits may change between two runs.
_SHAPING = (
    *("revision", "quantization", "tokenizer_path", "lora_paths", "chat_template", "random_seed"),
    *("backend", "device", "dtype", "kv_cache_dtype", "tp_size", "context_length"),
    *("default_chat_template_kwargs", "tool_call_parser", "reasoning_parser", "sampling_defaults"),
)


def add_command(commands: Commands) -> None:
    parser = commands.add_parser(
        "generate",
        help="label a table, or run a file of prompts or of OpenAI batch lines",
        usage="playhead generate MODEL --input FILE --output FILE [--prompt TEXT] [options]",
        description="Run it again to resume. It exits with 0, or with 3 if some rows have errors.",
    )
    files = parser.add_argument_group("files, or - for standard input and output")
    add_flag(files, "--input", "a table, or a request on each line", required=True, metavar="FILE")
    add_flag(
        files,
        "--output",
        "the table with its answers, or a record for each line",
        required=True,
        type=lambda name: name if name == STANDARD_STREAM else output_file(name),
        metavar="FILE",
    )
    add_table_flags(parser)
    defaults = parser.add_argument_group("replies to rows, and to lines that are not batch lines")
    add_flag(defaults, "--max-tokens", "default: 256", type=int, default=DEFAULT_MAX_TOKENS)
    add_flag(defaults, "--temperature", "default: the model's", type=float, metavar="T")
    add_flag(defaults, "--seed", "makes replies repeatable", type=int)
    add_model_flags(parser)
    add_adapter_flags(parser)
    root = parser.add_argument_group("adapters in a folder")
    add_flag(root, "--lora-root", "the folder for --lora-autoload", metavar="DIR", rare=True)
    add_flag(root, "--lora-autoload", "load those that are named", action="store_true", rare=True)
    add_request_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    defaults = {"max_tokens": args.max_tokens, "temperature": args.temperature, "seed": args.seed}
    SamplingParams(**defaults)  # Refuses a wrong value before the model loads.
    if read_lora_root(args) and not args.lora_autoload:
        raise SettingsError("--lora-root has no effect here without --lora-autoload")
    if is_table(args):
        return _run_table(args)
    source, path = Path(args.input), Path(args.output)
    if STANDARD_STREAM not in (args.input, args.output):
        return _run_lines(args, source, path, defaults)
    # A run over lines reads both of its files more than once.
    with tempfile.TemporaryDirectory() as folder:
        if args.input == STANDARD_STREAM:
            with (source := Path(folder, "stdin")).open("wb") as file:
                copy_from_stdin(file)
        if args.output != STANDARD_STREAM:
            return _run_lines(args, source, path, defaults)
        status = _run_lines(args, source, path := Path(folder, "stdout"), defaults)
        with path.open("rb") as records:
            copy_to_stdout(records)
        return status


def _run_table(args: argparse.Namespace) -> int:
    from playhead.server.batch.tables.asking import EngineAsker
    from playhead.server.batch.tables.run import TableFiles, TableRun

    task, adapters, name = read_task(args), read_adapters(args, _model_names(args)), args.adapter
    read_settings(args)  # Refuses a wrong value before a long table is read.
    if adapters and not name:
        raise SettingsError(
            "--lora-paths: the base model would answer every row; give --adapter "
            f"{adapters[0].name}, or leave the flag out"
        )
    # Only the one that answers is loaded, so the others are no part of the run's identity.
    adapters = [each for each in adapters if each.name == name]
    if name and not adapters and not args.lora_autoload:
        adapters = [LaunchAdapter(name, name)]
    given = {each.name: getattr(args, each.name) for each in fields(TableFiles)}
    files = TableFiles(**{flag: value for flag, value in given.items() if value is not None})
    with TableRun(files, task) as table:
        with _engine(args, adapters, [name] if name else []) as engine:
            if name and not engine.has_adapter(name):
                raise SettingsError(f"--adapter {name}: it cannot be loaded from {args.lora_root}")
            asyncio.run(table.answer(EngineAsker(engine, task, name or None)))
        totals = table.write()
    totals.show("standard output" if args.output == STANDARD_STREAM else args.output)
    return 3 if totals.errors else 0


def _run_lines(args: argparse.Namespace, source: Path, path: Path, defaults: dict[str, Any]) -> int:
    # Imported late: FastAPI takes longer to import than all the rest.
    from playhead.server.batch.fingerprint import adapter_digests, run_fingerprints
    from playhead.server.batch.lines import check_is_jsonl
    from playhead.server.batch.output import OutputFile
    from playhead.server.batch.running import run_lines
    from playhead.server.service import Service

    names = _model_names(args)
    read_settings(args)  # Refuses a wrong value before the output is made.
    adapters = read_adapters(args, names)
    with OutputFile(source, path, _describe_run(args, read_model(args), defaults)) as output:
        if output.total:
            if not output.done:
                check_is_jsonl(source)
            if adapters and not output.done:
                _check_an_adapter_is_picked(source, names, [each.name for each in adapters])
            with _engine(args, adapters, _picked_names(source)) as engine:
                output.check_run(run_fingerprints(engine), adapter_digests(engine))
                service = Service(
                    engine, names, template_defaults=args.default_chat_template_kwargs
                )
                with progress_bar("Generating", output.total) as advance:
                    advance(len(output.done))
                    asyncio.run(run_lines(service, output, defaults, advance))
        output.finish()
    totals = f"{output.total:,} records in {args.output}, {output.errors:,} with errors"
    print(printable(totals), file=sys.stderr)
    return 3 if output.errors else 0


def _model_names(args: argparse.Namespace) -> list[str]:
    model = read_model(args)
    return args.served_model_name or [model]


@contextmanager
def _engine(
    args: argparse.Namespace, adapters: Sequence[LaunchAdapter], picked: Iterable[str]
) -> Iterator[AsyncEngine]:
    """Loads the model and the `adapters`, and with --lora-autoload those that are `picked`."""
    with AsyncEngine(read_model(args), read_settings(args), show_progress=True) as engine:
        launcher = AdapterLauncher(engine)
        launcher.load_all(adapters)
        if root := read_lora_root(args):
            asyncio.run(_autoload(engine, root, _model_names(args), picked))
        print_summary(engine.summary | launcher.summary())
        gc.freeze()  # Or each full collection would pause a step to walk all of this.
        yield engine


async def _autoload(
    engine: AsyncEngine, root: Path, bases: Sequence[str], picked: Iterable[str]
) -> None:
    """Loads adapters before the run and not on first use, so that its fingerprint covers them."""
    from playhead.server.autoloader import Autoloader
    from playhead.server.http.access import Access

    autoloader = Autoloader(
        engine, engine.adapter_table, Access(lora_root=root), bases.__contains__
    )
    for name in dict.fromkeys(picked):
        with suppress(RequestError):  # The reason is logged, and its lines get errors.
            await autoloader.load([name, *(name.removeprefix(f"{base}:") for base in bases)])


def _describe_run(args: argparse.Namespace, model: str, defaults: dict[str, Any]) -> str:
    """Returns the text that every record's id hashes. It is part of the stored format."""
    given = {name: getattr(args, name) for name in _SHAPING if getattr(args, name)}
    if args.kv_cache_dtype == "bfloat16":  # The format has this value in the fingerprint.
        del given["kv_cache_dtype"]
    return json.dumps([os.path.normpath(model), defaults, given], sort_keys=True)


def _picked_names(source: Path) -> Iterator[str]:
    """Yields the `model` and the `lora_path` of each line that has them."""
    from playhead.server.batch.lines import parse_line, read_lines, read_request

    for line, pools in ((line, pools) for line in read_lines(source) for pools in (False, True)):
        with suppress(PlayheadError):  # The line's own record will say what is wrong with it.
            request = read_request(parse_line(line)[1], {}, pools)
            yield from filter(None, (request.model, request.lora_path))


def _check_an_adapter_is_picked(source: Path, bases: list[str], adapters: list[str]) -> None:
    """Refuses a run that loads adapters and picks none: the base would answer every line."""
    spellings = {*adapters, *(f"{base}:{name}" for base in bases for name in adapters)}
    if spellings.isdisjoint(_picked_names(source)):
        raise SettingsError(
            f"--lora-paths: no line of {source} picks an adapter, so the base model would answer; "
            f'give the lines "model": {json.dumps(adapters[0])}, or leave the flag out'
        )
