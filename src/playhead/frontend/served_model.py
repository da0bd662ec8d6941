"""A model's text side: how its prompts are encoded, where its replies end, and its defaults."""

from collections.abc import Iterable, Mapping, Sequence, Set, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from numbers import Integral
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from playhead.checkpoint.config import Config
from playhead.checkpoint.folder import Folder
from playhead.checkpoint.locate import open_folder
from playhead.errors import ContextLengthError, RequestError, SettingsError, UnsupportedFieldError
from playhead.frontend.generation import GenerationConfig, adapter_generation, read_generation
from playhead.frontend.infill import InfillFormat, find_infill_format
from playhead.frontend.prompts import Infill, Prompt, prompt_field
from playhead.frontend.text.chat_renderer import ChatRenderer
from playhead.frontend.text.control import ChatEncoder, ImageMark
from playhead.frontend.text.format_choice import choose_formats
from playhead.frontend.text.lengths import TooManyTokensError
from playhead.frontend.text.reply_formats import THINKING, TOOL_FORMATS
from playhead.frontend.text.reply_shape import ReplyShape, shape_reply
from playhead.frontend.text.reply_syntax import ReplyFormats, ToolFormat
from playhead.frontend.text.sandbox import template_limits
from playhead.frontend.text.template import (
    Chat,
    ChatTemplate,
    built_in_chat_template,
    given_chat_template,
    read_chat_template,
)
from playhead.frontend.text.tokenizer import Tokenizer
from playhead.frontend.text.tokenizer_files import (
    TOKENIZER_FILES,
    TokenizerFiles,
    read_tokenizer_files,
)
from playhead.frontend.workers import yield_point
from playhead.graph.ops import Graph
from playhead.models.model import Pooling
from playhead.settings import Settings

if TYPE_CHECKING:  # A front-end process does not import the runtime.
    from playhead.runtime.plan.model import ModelSpec

# No real text averages more, so a longer one is refused without the cost of encoding it.
_MOST_CHARACTERS_PER_TOKEN = 64


@dataclass(frozen=True)
class ServedModel:
    """The tokenizer, chat template and generation config of a model or of an adapter."""

    folder: Folder
    tokenizer: Tokenizer
    template: ChatTemplate
    vocab: int
    generation: GenerationConfig
    largest_vocab: int
    settings: Settings
    base_files: TokenizerFiles  # Of the model's tokenizer, for adapters to inherit from.
    placeholder: int | None  # The token that a message may hold to say where its audio stands.
    image_mark: ImageMark | None  # None if it takes no images.
    own_pooling: Pooling | None = None  # From an adapter's files, in place of the model's.
    # Shared with the adapters, most of which can use the model's.
    chat_encoders: WeakValueDictionary[object, ChatEncoder] = field(
        default_factory=WeakValueDictionary
    )

    @property
    def end_ids(self) -> frozenset[int]:
        return self.generation.end_ids

    @cached_property
    def chat_encoder(self) -> ChatEncoder:
        key = (self.tokenizer, self.template.source, self.template.for_tools, self.end_ids)
        encoder = self.chat_encoders.get(key)
        if encoder is None:
            encoder = ChatEncoder(
                self.tokenizer,
                self.template,
                self.end_ids,
                self.placeholder,
                image_mark=self.image_mark,
            )
            self.chat_encoders[key] = encoder
        return encoder

    @cached_property
    def infill_format(self) -> InfillFormat:
        """The model's tokens for filling in the middle. Raises if it has none."""
        if found := find_infill_format(self.tokenizer):
            return found
        raise UnsupportedFieldError(
            "suffix",
            "this model has no fill-in-the-middle tokens, such as <|fim_prefix|>; serve a code "
            "model that has them, such as Qwen2.5-Coder, or send only the text before the gap",
        )

    @cached_property
    def _infill_encoder(self) -> ChatEncoder:
        marks = self.infill_format.marks
        return ChatEncoder(self.tokenizer, self.template, self.end_ids, None, marks)

    @cached_property
    def _formats(self) -> ReplyFormats:
        settings = self.settings
        return choose_formats(
            settings.tool_call_parser,
            settings.reasoning_parser,
            self.template,
            lambda format: bool(self.tokenizer.special_within(format.markers)),
        )

    @cached_property
    def _renderer(self) -> ChatRenderer:
        joins_parts = self.settings.chat_template_content_format == "string"
        return ChatRenderer(self.template, self._formats, joins_parts)

    @cached_property
    def _special_ids(self) -> list[int]:
        return sorted(id for id in self.tokenizer.special_ids if id < self.vocab)

    @property
    def tool_format(self) -> ToolFormat | None:
        return self._formats.tools

    def reply_shape(self, prompt: Prompt, ids: Sequence[int]) -> ReplyShape:
        """Returns what the reply to an encoded prompt may hold: reasoning, tool calls, text."""
        if not isinstance(prompt, Chat):
            return ReplyShape()
        return shape_reply(prompt, ids, self.tokenizer, self._formats, self._special_ids)

    def encode(self, prompt: Prompt, context: int) -> list[int]:
        """Returns the checked token ids of any kind of prompt."""
        field = prompt_field(prompt)
        if isinstance(prompt, Infill):
            prompt = self.encode_infill(prompt, context)
        elif isinstance(prompt, str | Chat):
            # A template writes its own special tokens.
            prompt = self.tokenize(prompt, context, add_special_tokens=isinstance(prompt, str))
        if not _could_be_ids(prompt):
            raise RequestError(
                field,
                "must be a string, token ids or a Chat; generate_many() takes a list of prompts, "
                "and chat() a list of messages",
            )
        if len(prompt) == 0:
            raise RequestError(field, "must not be empty")
        return self.check_ids(field, prompt)

    def tokenize(self, prompt: str | Chat, context: int, add_special_tokens: bool) -> list[int]:
        """Returns the token ids of a text, or of a chat as its template renders it.

        One that is far longer than `context` is refused, without encoding all of it.
        """
        yield_point()
        try:
            with template_limits():
                return self._tokenize(prompt, context, add_special_tokens)
        except TooManyTokensError as error:
            raise _far_too_long(prompt_field(prompt), context, error.count) from None

    def render(self, chat: Chat, context: int) -> str:
        """Returns the text that `tokenize` encodes for a chat."""
        with template_limits():
            return self._renderer.render(chat, partial(_check_text, "messages", context)).text

    def _tokenize(self, prompt: str | Chat, context: int, add_special_tokens: bool) -> list[int]:
        check = partial(_check_text, prompt_field(prompt), context)
        if isinstance(prompt, str):
            check(prompt)
            return self.tokenizer.encode(prompt, add_special_tokens, most=context)
        rendering = self._renderer.render(prompt, check)
        if self.settings.trust_special_tokens:
            text = self.chat_encoder.with_margins(rendering.text)
            return self.tokenizer.encode(text, add_special_tokens, most=context)
        return self.chat_encoder.encode(rendering, add_special_tokens, most=context)

    def prompt_of_pieces(self, pieces: Sequence[tuple[str, bool]], context: int) -> str | list[int]:
        """Joins texts, each with whether it is trusted to write control tokens, into a prompt.

        The prompt is ids only if the joined text would be encoded with other control tokens.
        """
        text = "".join(piece for piece, _ in pieces)
        if self.settings.trust_special_tokens:
            return text
        as_text = self.tokenize(text, context, add_special_tokens=True)
        try:
            ids = self.chat_encoder.encode_pieces(pieces, most=context)
        except TooManyTokensError as error:
            raise _far_too_long("prompt", context, error.count) from None
        return text if ids == as_text else ids

    def encode_infill(self, prompt: Infill, context: int, keep: int | None = None) -> list[int]:
        """Returns the token ids of a prompt with a gap, cut down to `keep` if that is given."""
        total = 0

        def encode(text: str) -> list[int]:
            nonlocal total
            yield_point()
            _check_text("prompt", context, text)
            if total > context:  # Each of its texts may fit alone.
                raise _far_too_long("prompt", context, total)
            if self.settings.trust_special_tokens:
                ids = self.tokenizer.encode(text, False, most=context)
            else:
                ids = self._infill_encoder.encode_text(text, most=context)
            total += len(ids)
            return ids

        try:
            return self.infill_format.encode(prompt, encode, keep)
        except TooManyTokensError as error:
            raise _far_too_long("prompt", context, total + error.count) from None

    def check_ids(self, field: str, ids: Iterable[int]) -> list[int]:
        """Returns `ids` as plain integers, or raises if one is not in the vocabulary."""
        listed = list(ids)
        kinds = set(map(type, listed))
        if bool in kinds or not all(issubclass(kind, Integral) for kind in kinds):
            raise RequestError(field, "token ids must be whole numbers")
        if listed and not 0 <= min(listed) <= max(listed) < self.vocab:
            raise RequestError(field, f"token ids must be from 0 to {self.vocab - 1}")
        return list(map(int, listed))


def _could_be_ids(prompt: object) -> bool:
    """Returns whether a prompt is a flat list or array. Bytes, mappings and sets are not."""
    if isinstance(prompt, bytes | bytearray | memoryview | Mapping | Set):
        return False
    if not isinstance(prompt, Sized) or not isinstance(prompt, Iterable):
        return False
    if getattr(prompt, "ndim", 1) != 1:
        return False
    first = next(iter(prompt), 0)
    return not isinstance(first, str | Mapping)


def _far_too_long(field: str, context: int, count: int) -> ContextLengthError:
    return ContextLengthError(
        field,
        f"This model's maximum context length is {context} tokens. However, you requested "
        f"at least {count} tokens. Please shorten the {field}",
    )


def _check_text(field: str, context: int, text: str) -> None:
    if len(text) > context * _MOST_CHARACTERS_PER_TOKEN:
        raise ContextLengthError(
            field,
            f"This model's maximum context length is {context} tokens. However, the text has "
            f"{len(text)} characters, which no {context} tokens can hold",
        )
    try:
        text.encode()
    except UnicodeError:
        raise RequestError(field, "holds half of a surrogate pair") from None


def check_parsers(settings: Settings) -> None:
    for name, known in (("tool_call_parser", TOOL_FORMATS), ("reasoning_parser", THINKING)):
        given = getattr(settings, name)
        if given not in (None, "auto", *known):
            flag = name.replace("_", "-")
            raise SettingsError(f"--{flag} {given}: must be one of auto, {', '.join(known)}")


def read_served_model(
    folder: Folder,
    config: Config,
    graph: Graph,
    settings: Settings,
    placeholder: int | None = None,
    image_mark: ImageMark | None = None,
) -> ServedModel:
    """Reads a model's text side from its folder, or from where the settings say."""
    check_parsers(settings)
    texts = folder
    if settings.tokenizer_path not in (None, folder.name):
        texts = open_folder(settings.tokenizer_path or "", first_file="tokenizer.json")
    files = read_tokenizer_files(texts)
    tokenizer = Tokenizer(files)
    if settings.chat_template:
        template = given_chat_template(settings.chat_template, tokenizer)
    else:
        template = read_chat_template(texts, tokenizer)
        if template.source is None:
            template = built_in_chat_template(config.text("model_type", ""), tokenizer) or template
    generation = read_generation(folder, config, tokenizer, settings)
    return ServedModel(
        texts,
        tokenizer,
        template,
        graph.vocab,
        generation,
        graph.largest_vocab,
        settings,
        files,
        placeholder,
        image_mark,
    )


class AdapterTexts:
    """Gives an adapter the model's text side, with any part that its own folder has in place."""

    def __init__(self, base: ServedModel, spec: "ModelSpec") -> None:
        self._base = base
        self._spec = spec
        # Trainers copy the tokenizer into every checkpoint, and one takes tens of megabytes.
        self._tokenizers: WeakValueDictionary[bytes, Tokenizer] = WeakValueDictionary()

    def read(self, folder: Folder, vocab: int) -> ServedModel:
        tokenizer, template = self._base.tokenizer, self._base.template
        if any(map(folder.find, TOKENIZER_FILES)):
            files = read_tokenizer_files(folder, self._base.base_files)
            if files.digest != self._base.base_files.digest:
                tokenizer = self._tokenizers.get(files.digest) or Tokenizer(files)
                self._tokenizers[files.digest] = tokenizer
        own_config = folder.read_json("tokenizer_config.json", optional=True)
        has_own = folder.find("chat_template.jinja") or own_config.get("chat_template")
        if has_own and not self._base.settings.chat_template:
            template = read_chat_template(folder, tokenizer)
        elif tokenizer is not self._base.tokenizer:
            template = ChatTemplate(
                template.source, tokenizer.named_tokens, template.for_tools or None
            )
        base = self._base
        return replace(
            base,
            folder=folder,
            tokenizer=tokenizer,
            template=template,
            vocab=vocab,
            generation=adapter_generation(base.generation, folder, tokenizer, base.settings),
            own_pooling=self._spec.adapter_pooling(folder, base.settings),
        )
