"""A model's text side: how its prompts are encoded, where its replies end, and its defaults."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from weakref import WeakValueDictionary

from playhead.checkpoint.config import Config
from playhead.checkpoint.folder import Folder, Overlay, open_folder
from playhead.engine.generation import Generation, adapter_generation, read_generation
from playhead.errors import ContextLengthError, RequestError, SettingsError
from playhead.graph.ops import Graph
from playhead.plan.settings import Settings
from playhead.text.grammar import Compiler
from playhead.text.reply_formats import (
    THINKING,
    TOOL_FORMATS,
    ToolFormat,
    choose_thinking,
    choose_tool_format,
)
from playhead.text.reply_shape import ReplyShape, shape_reply
from playhead.text.template import Chat, ChatTemplate, given_chat_template, read_chat_template
from playhead.text.tokenizer import TOKENIZER_FILES, Tokenizer, tokenizer_digest

Prompt = str | Sequence[int] | Chat

# No real text averages more, so a longer one is refused without the cost of encoding it.
_MOST_CHARACTERS_PER_TOKEN = 64


@dataclass(frozen=True)
class Served:
    folder: Folder
    tokenizer: Tokenizer
    template: ChatTemplate
    vocab: int
    generation: Generation
    largest_vocab: int
    settings: Settings
    # Shared with the adapters, most of which can use the model's.
    compilers: WeakValueDictionary[object, Compiler] = field(default_factory=WeakValueDictionary)

    @property
    def end_ids(self) -> frozenset[int]:
        return self.generation.end_ids

    @cached_property
    def compiler(self) -> Compiler:
        key, ids = (self.tokenizer, self.end_ids), self.largest_vocab
        return self.compilers.setdefault(key, Compiler(*key, ids))

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        return choose_tool_format(self.settings.tool_call_parser, self.template)

    def shape(self, prompt: Prompt, ids: Sequence[int]) -> ReplyShape:
        if not isinstance(prompt, Chat):
            return ReplyShape()
        thinking = choose_thinking(self.settings.reasoning_parser, self.template.source or "")
        return shape_reply(prompt, ids, self.tokenizer, thinking, self.tool_format)

    def encode(self, prompt: Prompt, context: int) -> list[int]:
        field = prompt_field(prompt)
        if isinstance(prompt, str | Chat):
            # A template writes its own special tokens.
            prompt = self.tokenize(prompt, context, add_special_tokens=isinstance(prompt, str))
        if isinstance(prompt, bytes) or any(isinstance(item, str | Mapping) for item in prompt[:1]):
            raise RequestError(
                field,
                "must be a string, token ids or a Chat; generate_many() takes a list of prompts, "
                "and chat() a list of messages",
            )
        if len(prompt) == 0:
            raise RequestError(field, "must not be empty")
        return self.check_ids(field, prompt)

    def tokenize(self, prompt: str | Chat, context: int, add_special_tokens: bool) -> list[int]:
        field = prompt_field(prompt)
        text = prompt if isinstance(prompt, str) else self.template.render(prompt)
        if len(text) > context * _MOST_CHARACTERS_PER_TOKEN:
            raise ContextLengthError(
                field, f"is longer than the maximum context length of {context}"
            )
        try:
            text.encode()
        except UnicodeError:
            raise RequestError(field, "holds half of a surrogate pair") from None
        return self.tokenizer.encode(text, add_special_tokens)

    def check_ids(self, field: str, ids: Iterable[int]) -> list[int]:
        listed = list(ids)
        if not all(
            kind is not bool and issubclass(kind, Integral) for kind in {*map(type, listed)}
        ):
            raise RequestError(field, "token ids must be whole numbers")
        if listed and not 0 <= min(listed) <= max(listed) < self.vocab:
            raise RequestError(field, f"token ids must be from 0 to {self.vocab - 1}")
        return list(map(int, listed))


def prompt_field(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


def read_served(folder: Folder, config: Config, graph: Graph, settings: Settings) -> Served:
    for name, known in (("tool_call_parser", TOOL_FORMATS), ("reasoning_parser", THINKING)):
        if (given := getattr(settings, name)) not in (None, "auto", *known):
            flag = name.replace("_", "-")
            raise SettingsError(f"--{flag} {given}: must be one of auto, {', '.join(known)}")
    texts = folder
    if settings.tokenizer_path not in (None, folder.name):
        texts = open_folder(settings.tokenizer_path or "", first_file="tokenizer.json")
    tokenizer = Tokenizer(texts)
    if settings.chat_template:
        template = given_chat_template(settings.chat_template, tokenizer)
    else:
        template = read_chat_template(texts, tokenizer)
    generation = read_generation(folder, config, tokenizer, settings)
    return Served(
        texts, tokenizer, template, graph.vocab, generation, graph.largest_vocab, settings
    )


class AdapterTexts:
    """Gives an adapter the model's text side, with any part that its own folder has in place."""

    def __init__(self, base: Served) -> None:
        self._base = base
        # Trainers copy the tokenizer into every checkpoint, and one takes tens of megabytes.
        self._tokenizers: WeakValueDictionary[bytes, Tokenizer] = WeakValueDictionary()

    def read(self, folder: Folder, vocab: int) -> Served:
        tokenizer, template = self._base.tokenizer, self._base.template
        if any(map(folder.find, TOKENIZER_FILES)):
            if not self._tokenizers:
                self._tokenizers[tokenizer_digest(self._base.folder)] = tokenizer
            # The base's older files of special tokens must not override the adapter's config.
            inherited = (
                ["tokenizer.json"] if folder.find("tokenizer_config.json") else TOKENIZER_FILES
            )
            both = Overlay(folder, self._base.folder, inherited)
            digest = tokenizer_digest(both)
            tokenizer = self._tokenizers[digest] = self._tokenizers.get(digest) or Tokenizer(both)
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
        )
