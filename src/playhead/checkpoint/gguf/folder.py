"""A GGUF model, as the folder that it was converted from."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

from playhead.checkpoint.config import Config
from playhead.checkpoint.folder import Folder
from playhead.checkpoint.gguf.blocks import WIDENED_BITS
from playhead.checkpoint.gguf.families import read_family
from playhead.checkpoint.gguf.files import parts_of
from playhead.checkpoint.gguf.header import Entry, Header, read_header
from playhead.checkpoint.gguf.keys import Fields, Keys
from playhead.checkpoint.gguf.layout import Heads, Layout
from playhead.checkpoint.gguf.tensors import FLOAT_TYPES, Recipe, StoredFile, stored_tensor
from playhead.checkpoint.gguf.vocabulary import Vocabulary
from playhead.checkpoint.tensors import Stamp, StoredTensor
from playhead.errors import ModelError
from playhead.graph.ops.values import ITEM_BYTES
from playhead.progress import format_bytes, printable

log = logging.getLogger(__name__)

_TEXT_FILES: dict[str, Callable[[Vocabulary], Fields]] = {
    "tokenizer.json": Vocabulary.tokenizer,
    "tokenizer_config.json": Vocabulary.tokenizer_config,
    "generation_config.json": Vocabulary.generation_config,
}
_HEAD_FIELDS = (
    *("head_dim", "linear_num_key_heads", "linear_num_value_heads"),
    *("linear_key_head_dim", "linear_value_head_dim"),
)
_ROTATED = "prism.hadamard."


class GgufFolder(Folder):
    """A GGUF file, or a split model's. Its config and tokenizer files are made from the metadata.

    Only headers are read, even from the hub, until `tensors` is asked to download.
    """

    def __init__(self, name: str, holder: Folder, file: str) -> None:
        self.files = parts_of(file)
        super().__init__(name, holder.path / self.files[0])
        self.commit = holder.commit
        self._holder = holder
        self._stamps = {file: self._stamp(file) for file in self.files}
        first, self.entries = self._read_headers()
        self._metadata = Config(first.metadata, name)
        if self._metadata.text("general.type", "model") == "adapter":
            raise ModelError(
                f"{name}: this is an adapter; serve its model with --lora-paths {name}"
            )
        self._in_config: set[str] = set()
        self._is_reported = False

    def names(self) -> set[str]:
        return {"config.json", *_TEXT_FILES, *self.files}

    def read_bytes(self, file: str) -> bytes:
        return self.read_text(file).encode()

    def read_text(self, file: str) -> str:
        return json.dumps(self.read_json(file), ensure_ascii=False)

    def read_json(self, file: str, optional: bool = False) -> dict[str, Any]:
        if file == "config.json":
            return dict(self._config)
        if file in _TEXT_FILES:
            return _TEXT_FILES[file](self._vocabulary)
        return super().read_json(file, optional)

    @property
    def is_quantised(self) -> bool:
        return any(entry.type.name not in FLOAT_TYPES for entry in self.entries.values())

    @cached_property
    def layout(self) -> Layout:
        config = self._config
        heads = Heads(*(config.get(field, 1) for field in _HEAD_FIELDS))
        return Layout(self.name, read_family(self._metadata), config["num_hidden_layers"], heads)

    @cached_property
    def recipes(self) -> Mapping[str, Recipe]:
        """How each of the original's tensors is made, by its name."""
        layout = self.layout
        return layout.recipes({n: e for n, e in self.entries.items() if n not in self._in_config})

    def tensors(
        self, show_progress: bool = False, download: bool = True
    ) -> dict[str, StoredTensor]:
        """Lists the original's tensors. Without the download they can be bound, but not read."""
        recipes = self.recipes
        if not self._is_reported:
            self._is_reported = True
            _report_widened(self.name, recipes)
        if download:
            self._holder.require_weights(self.files, show_progress)
        files = {}
        for file in self.files:
            stamp = self._stamps[file] or self._stamp(file) or Stamp(0, 0)
            files[file] = StoredFile(self._source(file), self._holder.path / file, stamp)
        return {name: stored_tensor(recipe, files) for name, recipe in recipes.items()}

    def extents(self) -> list[tuple[Path, int, int]]:
        """Lists each stored tensor's file, start and size."""
        entries = self.entries.values()
        return [(self._holder.path / entry.file, entry.start, entry.size) for entry in entries]

    def read_header_bytes(self) -> bytes:
        """Returns all that precedes the tensors in the first file, which has the metadata."""
        first = self.files[0]
        starts = [entry.start for entry in self.entries.values() if entry.file == first]
        return self._holder.read_range(first, 0, min(starts, default=self._holder.size(first)))

    def _fetch(self, file: str) -> Path | None:
        return self.path if file == "config.json" or file in _TEXT_FILES else None

    @cached_property
    def _config(self) -> Fields:
        metadata, family = self._metadata, read_family(self._metadata)
        for key in metadata.fields:
            if key.startswith(_ROTATED):
                metadata.refuse(key, "is not supported: the weights are stored rotated")
        architecture = metadata.text("general.architecture")
        keys = Keys(self.name, architecture, metadata.fields, self.entries, self._holder)
        shape, tokens = keys.shape("token_embd.weight"), metadata.texts("tokenizer.ggml.tokens")
        if not shape or shape[0] < len(tokens):
            problem = f"has {shape[0]} rows, for {len(tokens)} tokens" if shape else "is missing"
            raise ModelError(f"{self.name}: tensor 'token_embd.weight' {problem}")
        fields = family.config(keys)
        keys.refuse_unread()
        self._in_config = keys.in_config
        return fields

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.name, self._metadata)

    def _read_headers(self) -> tuple[Header, dict[str, Entry]]:
        headers = [read_header(self._holder, file, self._source(file)) for file in self.files]
        entries: dict[str, Entry] = {}
        for number, (file, header) in enumerate(zip(self.files, headers, strict=True)):
            own = Config(header.metadata, self._source(file))
            place = own.integer("split.no", 0, least=0), own.integer("split.count", 1, least=0) or 1
            if place != (number, len(self.files)):
                raise ModelError(
                    f"{self._source(file)}: it is part {place[0] + 1} of {place[1]}, so its name "
                    f"must end in -{place[0] + 1:05}-of-{place[1]:05}.gguf, beside the other parts"
                )
            if twice := entries.keys() & header.entries.keys():
                raise ModelError(f"{self.name}: tensor {min(twice)!r} is stored in two files")
            entries |= header.entries
        return headers[0], entries

    def _stamp(self, file: str) -> Stamp | None:
        try:
            status = (self._holder.path / file).stat()
        except (OSError, ValueError):
            return None
        return Stamp(status.st_size, status.st_mtime_ns)

    def _source(self, file: str) -> str:
        return self.name if self.name.endswith(file) else f"{self.name}: {printable(file)}"


def _report_widened(name: str, recipes: Mapping[str, Recipe]) -> None:
    """Logs what it costs to hold the quantised tensors that kernels do not take as they are."""
    stored, held = Counter[str](), 0.0
    for recipe in recipes.values():
        kinds = {piece.type.name for piece in recipe.pieces}
        packed = recipe.packed_type
        if kinds <= FLOAT_TYPES.keys() or (packed and packed.name not in WIDENED_BITS):
            continue
        stored["+".join(sorted(kinds))] += sum(piece.size for piece in recipe.pieces)
        bits = WIDENED_BITS[packed.name] if packed else 8 * ITEM_BYTES[recipe.dtype]
        held += prod(recipe.shape) * bits / 8
    if stored:
        log.warning(
            "%s: %s of %s tensors have no kernel as they are stored, and take %s in a wider form",
            printable(name),
            format_bytes(stored.total()),
            ", ".join(sorted(stored)),
            format_bytes(int(held)),
        )
