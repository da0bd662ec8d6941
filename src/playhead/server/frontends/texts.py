"""Copies the text side of a model or an adapter to a front end, which reads no file for it."""

from typing import NamedTuple
from weakref import WeakValueDictionary

from playhead.checkpoint.folder import Folder
from playhead.frontend.generation import Generation
from playhead.frontend.served import ServedModel
from playhead.frontend.text.control import ChatEncoder
from playhead.frontend.text.template import ChatTemplate
from playhead.frontend.text.tokenizer import Tokenizer
from playhead.frontend.text.tokenizer_files import TokenizerFiles
from playhead.settings import Settings


class PackedText(NamedTuple):
    """A `ServedModel` as plain data."""

    folder: Folder
    files: TokenizerFiles | None  # None for an adapter that has the model's tokenizer.
    template: str | None
    tool_template: str | None
    vocab: int
    generation: Generation
    largest_vocab: int
    placeholder: int | None


def pack(served: ServedModel, base: ServedModel | None = None) -> PackedText:
    """`base` is the model's, if `served` is an adapter's."""
    inherits = base and served.tokenizer is base.tokenizer
    return PackedText(
        Folder(served.folder.name, served.folder.path),
        None if inherits else served.tokenizer.files,
        served.template.source,
        served.template.for_tools or None,
        served.vocab,
        served.generation,
        served.largest_vocab,
        served.placeholder,
    )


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
            chat_encoders=self._chat_encoders,
        )
