"""`playhead generate`: runs a file of requests offline, and can resume it."""

import argparse
import asyncio
import gc
import json
import os
import sys
from contextlib import suppress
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
from playhead.cli.launch_adapters import AdapterLauncher, add_adapter_flags, read_adapters
from playhead.engine.async_engine import AsyncEngine
from playhead.errors import PlayheadError, SettingsError
from playhead.frontend.params import SamplingParams
from playhead.progress import print_summary, printable, progress_bar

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
        help="run a file of prompts or of OpenAI batch lines",
        usage="playhead generate MODEL --input FILE.jsonl --output FILE.jsonl [options]",
        description="Run it again to resume. It exits with 0, or with 3 if some lines have errors.",
    )
    files = parser.add_argument_group("files")
    add_flag(files, "--input", "one JSON value on each line", required=True, metavar="FILE")
    add_flag(
        files, "--output", "a record for each line", required=True, type=output_file, metavar="FILE"
    )
    defaults = parser.add_argument_group("defaults for lines that are not batch lines")
    add_flag(defaults, "--max-tokens", "default: 256", type=int, default=256)
    add_flag(defaults, "--temperature", "default: the model's", type=float, metavar="T")
    add_flag(defaults, "--seed", "makes replies repeatable", type=int)
    add_model_flags(parser)
    add_adapter_flags(parser)
    add_request_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    # Imported late: FastAPI takes longer to import than all the rest.
    from playhead.server.batch.fingerprint import adapter_digests, run_fingerprint
    from playhead.server.batch.lines import check_is_jsonl
    from playhead.server.batch.output import OutputFile
    from playhead.server.batch.running import run_lines
    from playhead.server.service import Service

    model, settings = read_model(args), read_settings(args)
    source, path = Path(args.input), Path(args.output)
    names = args.served_model_name or [model]
    adapters = read_adapters(args, names)
    defaults = {"max_tokens": args.max_tokens, "temperature": args.temperature, "seed": args.seed}
    SamplingParams(**defaults)  # Refuses a wrong value before the model loads.
    with OutputFile(source, path, _describe_run(args, model, defaults)) as output:
        if output.total:
            if not output.done:
                check_is_jsonl(source)
            if adapters and not output.done:
                _check_an_adapter_is_picked(source, names, [each.name for each in adapters])
            with AsyncEngine(model, settings, show_progress=True) as engine:
                print_summary(engine.summary | AdapterLauncher(engine).load_all(adapters))
                output.check_run(run_fingerprint(engine), adapter_digests(engine))
                service = Service(
                    engine, names, template_defaults=args.default_chat_template_kwargs
                )
                gc.freeze()  # Or each full collection would pause a step to walk all of this.
                with progress_bar("Generating", output.total) as advance:
                    advance(len(output.done))
                    asyncio.run(run_lines(service, output, defaults, advance))
        output.finish()
    totals = f"{output.total:,} records in {args.output}, {output.errors:,} with errors"
    print(printable(totals), file=sys.stderr)
    return 3 if output.errors else 0


def _describe_run(args: argparse.Namespace, model: str, defaults: dict[str, Any]) -> str:
    """Returns the text that every record's id hashes. It is part of the stored format."""
    given = {name: getattr(args, name) for name in _SHAPING if getattr(args, name)}
    if args.kv_cache_dtype == "bfloat16":  # The format has this value in the fingerprint.
        del given["kv_cache_dtype"]
    return json.dumps([os.path.normpath(model), defaults, given], sort_keys=True)


def _check_an_adapter_is_picked(source: Path, bases: list[str], adapters: list[str]) -> None:
    """Refuses a run that loads adapters and picks none: the base would answer every line."""
    from playhead.server.batch.lines import parse_line, read_lines, read_request

    spellings = {*adapters, *(f"{base}:{name}" for base in bases for name in adapters)}
    for line, pools in ((line, pools) for line in read_lines(source) for pools in (False, True)):
        with suppress(PlayheadError):  # The line's own record will say what is wrong with it.
            request = read_request(parse_line(line)[1], {}, pools)
            if request.model in spellings or request.lora_path in adapters:
                return
    raise SettingsError(
        f"--lora-paths: no line of {source} picks an adapter, so the base model would answer; "
        f'give the lines "model": {json.dumps(adapters[0])}, or leave the flag out'
    )
