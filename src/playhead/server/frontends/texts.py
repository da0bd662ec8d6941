"""Copies the text side of a model or an adapter to a front end, which reads no file for it."""

from typing import NamedTuple
from weakref import WeakValueDictionary

from playhead.checkpoint.folder import Folder
from playhead.frontend.core_client import AdapterEntry
from playhead.frontend.generation import GenerationConfig
from playhead.frontend.outputs import AdapterInfo
from playhead.frontend.served_model import ServedModel
from playhead.frontend.text.control import ChatEncoder, ImageMark
from playhead.frontend.text.template import ChatTemplate
from playhead.frontend.text.tokenizer import Tokenizer
from playhead.frontend.text.tokenizer_files import TokenizerFiles
from playhead.messages import AdapterRef, Handle
from playhead.models.model import Pooling
from playhead.settings import Settings


class PackedText(NamedTuple):
    """A `ServedModel` as plain data."""

    folder: Folder
    files: TokenizerFiles | None  # None for an adapter that has the model's tokenizer.
    template: str | None
    tool_template: str | None
    vocab: int
    generation: GenerationConfig
    largest_vocab: int
    placeholder: int | None
    image_mark: ImageMark | None
    own_pooling: Pooling | None


class PackedAdapter(NamedTuple):
    """An `AdapterEntry` as plain data."""

    info: AdapterInfo
    text: PackedText
    weights: AdapterRef
    compiler: Handle


def pack(model: ServedModel, base: ServedModel | None = None) -> PackedText:
    """Packs a text side. For an adapter's, `base` is the base model's."""
    inherits = base and model.tokenizer is base.tokenizer
    return PackedText(
        Folder(model.folder.name, model.folder.path),
        None if inherits else model.tokenizer.files,
        model.template.source,
        model.template.for_tools or None,
        model.vocab,
        model.generation,
        model.largest_vocab,
        model.placeholder,
        model.image_mark,
        model.own_pooling,
    )


def pack_adapter(entry: AdapterEntry, base: ServedModel) -> PackedAdapter:
    return PackedAdapter(entry.info, pack(entry.served_model, base), entry.weights, entry.compiler)


class Unpacker:
    """Rebuilds the model's text side, as `base`, and those of its adapters."""

    def __init__(self, model: PackedText, settings: Settings) -> None:
        assert model.files
        self._settings = settings
        self._base_files = model.files
        self._tokenizers: WeakValueDictionary[bytes, Tokenizer] = WeakValueDictionary()
        self._chat_encoders: WeakValueDictionary[object, ChatEncoder] = WeakValueDictionary()
        self.base = self.unpack(model)

    def unpack(self, packed: PackedText) -> ServedModel:
        files = packed.files or self._base_files
        tokenizer = self._tokenizers.get(files.digest) or Tokenizer(files)
        self._tokenizers[files.digest] = tokenizer
        return ServedModel(
            packed.folder,
            tokenizer,
            ChatTemplate(packed.template, tokenizer.named_tokens, packed.tool_template),
            packed.vocab,
            packed.generation,
            packed.largest_vocab,
            self._settings,
            self._base_files,
            packed.placeholder,
            packed.image_mark,
            packed.own_pooling,
            chat_encoders=self._chat_encoders,
        )

    def unpack_adapter(self, packed: PackedAdapter) -> AdapterEntry:
        return AdapterEntry(packed.info, self.unpack(packed.text), packed.weights, packed.compiler)
