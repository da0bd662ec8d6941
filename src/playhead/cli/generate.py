"""`playhead generate`"""

import argparse
import asyncio
import json
import os
import sys
from pathlib import Path

from playhead.cli.flags import (
    Commands,
    add_flag,
    add_model_flags,
    add_text_flags,
    output_file,
    read_model,
    read_settings,
)
from playhead.cli.launch_adapters import add_adapter_flags, load_adapters, read_adapters
from playhead.engine.engine import AsyncEngine
from playhead.engine.params import SamplingParams
from playhead.progress import print_summary, progress_bar

# The flags that decide what a reply is. The limits may change between two runs.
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
    add_text_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    # Imported late: FastAPI takes longer to import than all the rest.
    from playhead.batch.files import Ledger, read_lines
    from playhead.batch.running import run_lines
    from playhead.server.service import Service

    model, settings = read_model(args), read_settings(args)
    names = args.served_model_name or [model]
    adapters = read_adapters(args, names)
    defaults = {"max_tokens": args.max_tokens, "temperature": args.temperature, "seed": args.seed}
    SamplingParams(**defaults)
    given = {name: value for name in _SHAPING if (value := getattr(args, name))}
    recipe = json.dumps([os.path.normpath(model), defaults, given], sort_keys=True)
    with Ledger(source := Path(args.input), Path(args.output), recipe) as ledger:
        if left := ledger.total - len(ledger.done):
            with AsyncEngine(model, settings, show_progress=True) as engine:
                print_summary(engine.loaded.summary | load_adapters(engine, adapters))
                service = Service(
                    engine, names, template_defaults=args.default_chat_template_kwargs
                )
                lines = (line for line in read_lines(source) if line.number not in ledger.done)
                with progress_bar("Generating", ledger.total) as advance:
                    advance(ledger.total - left)
                    asyncio.run(run_lines(service, lines, defaults, ledger, advance))
        ledger.put_in_order()
    print(
        f"{ledger.total:,} records in {args.output}, {ledger.errors:,} with errors", file=sys.stderr
    )
    return 3 if ledger.errors else 0
