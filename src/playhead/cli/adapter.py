"""`playhead adapter check`: shows what a LoRA adapter changes, or why it cannot be served."""

import argparse
import re

from playhead.adapters.files import open_adapter
from playhead.adapters.peft import PeftAdapter, Trained, read_peft
from playhead.cli.flags import Commands, add_flag
from playhead.engine.loading import describe_model
from playhead.frontend.served_model import AdapterTexts
from playhead.settings import Settings

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")


def add_command(commands: Commands) -> None:
    parser = commands.add_parser("adapter", help="work with PEFT adapters")
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    check = actions.add_parser(
        "check",
        help="show what an adapter changes, or why it cannot be served",
        description="Exits with 0 if the adapter can be served, or 1. Reads no model weights.",
    )
    check.add_argument("model", metavar="MODEL", help="a folder, or a name on the hub")
    check.add_argument("adapter", metavar="ADAPTER", help="the same")
    add_flag(check, "--revision", "of the model, on the hub", metavar="REV")
    check.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    base = describe_model(args.model, Settings(revision=args.revision))
    folder = open_adapter(args.adapter)
    adapter = read_peft(folder, base.model.graph)
    served_model = AdapterTexts(base.served_model).read(folder, adapter.vocab)

    rows = [("Module", "Rank", "Scale", "Also"), *_rows(adapter)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    own_template = served_model.template.source != base.served_model.template.source
    print(f"\nVocabulary     {adapter.vocab:,} ids ({adapter.vocab - base.served_model.vocab:+,})")
    print(f"Tokenizer      {_whose(served_model.tokenizer is not base.served_model.tokenizer)}")
    print(f"Chat template  {_whose(own_template)}")
    print(f"Digest         {adapter.digest}")
    return 0


def _whose(own: bool) -> str:
    return "the adapter's" if own else "the model's"


def _rows(adapter: PeftAdapter) -> list[tuple[str, ...]]:
    """Returns the table's rows. Layers that are alike share one."""
    layers: dict[tuple[str, ...], list[int]] = {}
    for name, trained in adapter.modules.items():
        found = _LAYER.search(name)
        row = (_LAYER.sub("{}", name, count=1), *_cells(trained))
        numbers = layers.setdefault(row, [])
        if found:
            numbers.append(int(found[0]))
    return [(name.format(_ranges(numbers)), *rest) for (name, *rest), numbers in layers.items()]


def _cells(trained: Trained) -> tuple[str, str, str]:
    extras = {
        "DoRA": trained.magnitude,
        "LoRA bias": trained.up_bias,
        "saved weight": trained.weight,
        "saved bias": trained.bias,
        f"{len(trained.token_ids)} trained tokens": trained.token_rows,
    }
    rank, scale = (str(trained.rank), f"{trained.scale:.4g}") if trained.rank else ("-", "-")
    return rank, scale, ", ".join(label for label, tensor in extras.items() if tensor)


def _ranges(numbers: list[int]) -> str:
    """Writes layers' numbers as runs, such as [0-3,7]."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return text if len(numbers) == 1 else f"[{text}]"
