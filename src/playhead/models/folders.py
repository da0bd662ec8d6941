"""Reads what a model's folder says the model is, and refuses a file that would go unread."""

from playhead.checkpoint.config import Config
from playhead.checkpoint.folder import Folder
from playhead.checkpoint.formats import read_format
from playhead.checkpoint.formats.parts import Format
from playhead.checkpoint.gguf.folder import GgufFolder
from playhead.checkpoint.gguf.weights import GgufFormat
from playhead.checkpoint.overrides import Fields, overridden
from playhead.errors import ModelError
from playhead.models import build_model
from playhead.models.model import Model


def read_model_folder(
    folder: Folder, overrides: Fields | None = None
) -> tuple[Config, Model, Format | None]:
    names = folder.names()
    has_adapter = "adapter_config.json" in names
    if has_adapter and "config.json" not in names:
        raise ModelError(
            f"{folder.name}: config.json is missing, and adapter_config.json makes this an "
            f"adapter; serve its base model, with --lora-paths {folder.name}"
        )
    fields = overridden(folder.read_json("config.json"), overrides or {})
    source = "its metadata, as config.json" if isinstance(folder, GgufFolder) else "config.json"
    config = Config(fields, f"{folder.name}: {source}{' with --hf-overrides' * bool(overrides)}")
    model = build_model(config)
    # Transformers applies such an adapter, other engines skip it, and it may be merged already.
    if has_adapter and not (model.media and model.media.has_adapter):
        raise ModelError(
            f"{folder.name}: adapter_config.json is beside the model's files, so it is unclear "
            "which weights are meant. Serve a folder without the adapter_* files, and unless "
            "they are merged into the model, load them from another with --lora-paths"
        )
    if isinstance(folder, GgufFolder):
        return config, model, GgufFormat() if folder.is_quantised else None
    return config, model, read_format(folder, config)
