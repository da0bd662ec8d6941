"""`playhead adapter check`: shows what a LoRA adapter changes, or why it cannot be served."""

import argparse
import logging
import re

from playhead.adapters.files import open_adapter
from playhead.adapters.peft import PeftAdapter, Trained, read_peft
from playhead.cli.adapter_effect import PROMPTS, is_all_zeros, measure, other_base
from playhead.cli.flags import Commands, add_flag
from playhead.engine.engine import Engine
from playhead.engine.loading import describe_model
from playhead.errors import ModelError, RequestError, SettingsError
from playhead.frontend.served_model import AdapterTexts
from playhead.progress import printable
from playhead.settings import Settings

log = logging.getLogger(__name__)

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")


def add_command(commands: Commands) -> None:
    parser = commands.add_parser("adapter", help="work with PEFT adapters")
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    check = actions.add_parser(
        "check",
        help="show what an adapter changes, or why it cannot be served",
        description="Exits with 0 if the adapter can be served, or 1.",
    )
    check.add_argument("model", metavar="MODEL", help="a folder, or a name on the hub")
    check.add_argument("adapter", metavar="ADAPTER", help="the same")
    add_flag(check, "--revision", "of the model, on the hub", metavar="REV")
    add_flag(check, "--prompt", "try it on this; repeat for more", action="append", metavar="TEXT")
    add_flag(check, "--no-run", "try no prompt, and read no weight of MODEL", action="store_true")
    check.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    base = describe_model(args.model, Settings(revision=args.revision))
    folder = open_adapter(args.adapter)
    adapter = read_peft(folder, base.model.graph)
    served_model = AdapterTexts(base.served_model, base).read(folder, adapter.vocab)

    rows = [("Module", "Rank", "Scale", "Also"), *_rows(adapter)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    own_template = served_model.template.source != base.served_model.template.source
    print(f"\nVocabulary     {adapter.vocab:,} ids ({adapter.vocab - base.served_model.vocab:+,})")
    print(f"Tokenizer      {_whose(served_model.tokenizer is not base.served_model.tokenizer)}")
    print(f"Chat template  {_whose(own_template)}")
    print(f"Digest         {adapter.digest}", flush=True)

    names = [args.model, str(base.folder.path.resolve()), base.config.text("_name_or_path", "")]
    if named := other_base(folder, names):
        message = "it was trained on another base model, %.200r, unless that is a name for %s"
        log.warning(message, named, args.model)
    if is_all_zeros(adapter):
        log.warning("its low-rank updates are all zeros: was it saved before any training?")
    if not args.no_run:
        _try_prompts(args, as_chat=base.served_model.template.source is not None)
    return 0


def _try_prompts(args: argparse.Namespace, as_chat: bool) -> None:
    """Shows the adapter's effect. A model that cannot be run here is no fault of the adapter's."""
    try:
        engine = Engine(args.model, Settings(revision=args.revision, max_running_requests=1))
    except (ModelError, SettingsError) as error:
        log.warning("no logprobs are compared, since the model cannot be run here: %s", error)
        return
    with engine:
        engine.load_adapter("checked", args.adapter)
        for prompt in args.prompt or PROMPTS:
            print(f"\nPrompt         {printable(prompt)}")
            try:
                effect = measure(engine, "checked", prompt, as_chat)
            except RequestError as error:
                print(f"Logprobs       not compared: {printable(error.problem)}")
                continue
            print(f"Model's reply  {printable(effect.base_reply)}")
            print(f"With adapter   {printable(effect.adapter_reply)}")
            print(
                f"Logprobs       move by {effect.mean_change:.3f} on average and "
                f"{effect.largest_change:.3f} at most; the likeliest token changes at "
                f"{effect.displaced} of {effect.tokens} positions"
            )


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
