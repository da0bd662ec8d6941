"""`playhead generate` for a table: its flags, and the task that they describe."""

import argparse
import codecs
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from playhead.cli.flags import add_flag
from playhead.errors import RequestError, SettingsError
from playhead.frontend.labels import check_labels
from playhead.progress import print_summary
from playhead.server.batch.files import file_errors
from playhead.server.batch.tables.formats import SUFFIXES
from playhead.server.batch.tables.prompt import PromptTemplate

if TYPE_CHECKING:
    from playhead.server.batch.tables.task import Task

DEFAULT_MAX_TOKENS = 256
_FORMATS = [*dict.fromkeys(SUFFIXES.values())]
_TABLE_FLAGS = (
    *("prompt", "system", "choices", "json_schema", "adapter", "chat", "no_chat"),
    *("input_format", "output_format", "encoding", "sheet", "literal_quotes"),
)


def add_table_flags(parser: argparse.ArgumentParser) -> None:
    ask = parser.add_argument_group("what to ask about each row of a table")
    add_flag(ask, "--prompt", "with {column} for a cell; default: {prompt}", metavar="TEXT")
    add_flag(ask, "--system", "the system message, which may name columns too", metavar="TEXT")
    answer = ask.add_mutually_exclusive_group()
    add_flag(answer, "--choices", "pick the likeliest", nargs="+", action="extend", metavar="LABEL")
    add_flag(answer, "--json-schema", "a column for each field; JSON or a file", metavar="SCHEMA")
    add_flag(ask, "--adapter", "a name from --lora-paths, a folder, or on the hub", metavar="NAME")
    add_flag(ask, "--chat", "the default, if the model has a chat template", action="store_true")
    add_flag(ask, "--no-chat", "send the prompt as plain text", action="store_true")

    files = parser.add_argument_group("a table's files")
    add_flag(files, "--input-format", "default: by its name or its start", choices=_FORMATS)
    add_flag(files, "--output-format", "default: by its name, or the input's", choices=_FORMATS)
    add_flag(files, "--encoding", "of the input; default: UTF-8", type=_encoding, metavar="NAME")
    add_flag(files, "--sheet", "default: the first that has the columns", metavar="NAME")
    add_flag(files, "--literal-quotes", "quotes in CSV or TSV are only text", action="store_true")
    add_flag(files, "--journal", "keeps the answers; default: OUTPUT.journal", metavar="FILE")
    add_flag(files, "--overwrite", "replace an output that is not this run's", action="store_true")


def is_table(args: argparse.Namespace) -> bool:
    """Returns whether the input is a table. With none of its flags, JSON is a file of requests."""
    if any(getattr(args, name) not in (None, False) for name in _TABLE_FLAGS):
        return True
    path = Path(args.input)
    is_named_so = SUFFIXES.get(path.suffix.lower()) not in (None, "json", "jsonl")
    if is_named_so and not _starts_with_an_object(path):
        return True
    if args.journal or args.overwrite:
        raise SettingsError(
            "--journal and --overwrite are for a table, so give --prompt too; a file of requests "
            "resumes from its output, which you may delete to start again"
        )
    return False


def _starts_with_an_object(path: Path) -> bool:
    if not path.is_file():  # A pipe can be read only once.
        return False
    with file_errors("--input", path), path.open("rb") as file:
        return file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")


def read_task(args: argparse.Namespace) -> "Task":
    """Makes the task of the flags, and checks all of it that needs no model."""
    from playhead.server.batch.tables.task import Task

    if args.chat and args.no_chat:
        raise SettingsError("give --chat or --no-chat, not both")
    task = Task(
        PromptTemplate("{prompt}" if args.prompt is None else args.prompt),
        PromptTemplate(args.system) if args.system else None,
        args.chat if args.chat or args.no_chat else None,
        args.choices or (),
        None if args.json_schema is None else _read_schema(args.json_schema),
        args.max_tokens,
        args.temperature,
        args.seed,
        args.default_chat_template_kwargs,
    )
    if not task.wanted:
        raise SettingsError(
            "--prompt names no column, so every row would get the same answer; write a column's "
            "name in single braces, as in {text}"
        )
    if task.choices:
        try:
            check_labels(task.choices)
        except RequestError as error:
            raise SettingsError(f"--choices: {error.problem}") from error
        if (task.max_tokens, task.temperature, task.seed) != (DEFAULT_MAX_TOKENS, None, None):
            flags = "--max-tokens, --temperature and --seed"
            print_summary({"Notice": f"{flags} are not needed: --choices samples nothing"})
    return task


def _read_schema(given: str) -> dict[str, Any]:
    text = given
    if not given.lstrip().startswith("{"):
        with file_errors("--json-schema", given):
            text = Path(given).read_text("utf-8-sig")
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"--json-schema: not valid JSON: {error}") from error
    if not isinstance(schema, dict):
        raise SettingsError("--json-schema: must be a JSON object")
    return schema


def _encoding(name: str) -> str:
    try:
        is_utf8 = "é".encode(name, errors="replace") == "é".encode()
    except LookupError:
        raise argparse.ArgumentTypeError(f"there is no text encoding {name!r}") from None
    return "utf-8-sig" if is_utf8 else name
