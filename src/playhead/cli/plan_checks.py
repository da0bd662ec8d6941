"""The checks that `serve` makes at start, for `plan`, as far as the files at hand allow."""

import argparse
import logging
from fnmatch import fnmatch
from pathlib import Path

from playhead.adapters.files import open_adapter
from playhead.adapters.peft import read_peft
from playhead.checkpoint.folder import Folder
from playhead.checkpoint.shards import weight_files
from playhead.cli.launch_adapters import LaunchAdapter, read_adapters
from playhead.core.adapter_store import check_targets
from playhead.engine.loading import check_vocabulary
from playhead.errors import ModelError
from playhead.frontend.served_model import (
    AdapterTexts,
    ServedModel,
    check_parsers,
    read_served_model,
)
from playhead.runtime.plan.model import ModelSpec
from playhead.settings import Settings

log = logging.getLogger(__name__)

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "*.gguf", "*.pth")


def has_weights(folder: Folder) -> bool:
    """Whether it is a whole model, in any format, and not only its config."""
    return any(fnmatch(name, each) for name in folder.names() for each in _WEIGHTS)


def check_as_serve(
    args: argparse.Namespace, model: ModelSpec, draft: ModelSpec | None, settings: Settings
) -> None:
    """Downloads no weights, and no adapter."""
    adapters = read_adapters(args, args.served_model_name or [model.folder.name])
    check_parsers(settings)
    for each in (model, draft, model.drafter):
        if each:
            _check_shards(each.folder)
    is_whole, served = has_weights(model.folder), None
    if is_whole or settings.tokenizer_path or "tokenizer.json" in model.folder.names():
        served = read_served_model(model.folder, model.config, model.model.graph, settings)
        if draft:
            check_vocabulary(served, draft)
    media = model.model.media
    if is_whole and media and media.has_adapter and not model.folder.commit:
        read_peft(model.folder, model.model.graph)
    for adapter in adapters:
        # Beside a bare config, a path that is missing may be another machine's.
        if Path(adapter.path).exists() or (is_whole and adapter.path.startswith(("/", ".", "~"))):
            try:
                _check_adapter(adapter, model, served, settings)
            except ModelError as error:
                if not args.skip_bad_adapters:
                    raise ModelError(f"adapter {adapter.name!r}: {error}") from error
                log.warning("adapter %r would be skipped: %s", adapter.name, error)


def _check_shards(folder: Folder) -> None:
    if folder.commit and has_weights(folder):
        for file in sorted(set(weight_files(folder)) - folder.names()):
            folder.require(file)


def _check_adapter(
    adapter: LaunchAdapter, model: ModelSpec, served: ServedModel | None, settings: Settings
) -> None:
    folder = open_adapter(adapter.path)
    peft = read_peft(folder, model.model.graph)
    check_targets(folder.name, peft, settings.lora_target_modules)
    if served:
        AdapterTexts(served, model).read(folder, peft.vocab)
