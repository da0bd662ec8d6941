"""A model's text side: how its prompts are encoded, where its replies end, and its defaults."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from weakref import WeakValueDictionary

from playhead.checkpoint.config import Config
from playhead.checkpoint.folder import Folder, Overlay
from playhead.engine.params import MODEL_DEFAULTS, SamplingParams
from playhead.errors import RequestError
from playhead.text.template import Chat, ChatTemplate, read_chat_template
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
    end_ids: frozenset[int]
    defaults: Mapping[str, float]

    def encode(self, prompt: Prompt, context: int) -> list[int]:
        field = prompt_field(prompt)
        if isinstance(prompt, str | Chat):
            text = prompt if isinstance(prompt, str) else self.template.render(prompt)
            if len(text) > context * _MOST_CHARACTERS_PER_TOKEN:
                raise RequestError(field, f"is longer than the maximum context length of {context}")
            try:
                text.encode()
            except UnicodeError:
                raise RequestError(field, "holds half of a surrogate pair") from None
            # A template writes its own special tokens.
            prompt = self.tokenizer.encode(text, add_special_tokens=isinstance(prompt, str))
        if isinstance(prompt, bytes) or any(isinstance(item, str | Mapping) for item in prompt[:1]):
            raise RequestError(
                field,
                "must be a string, token ids or a Chat; generate_many() takes a list of prompts, "
                "and chat() a list of messages",
            )
        if len(prompt) == 0:
            raise RequestError(field, "must not be empty")
        return self.check_ids(field, prompt)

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


def read_served(folder: Folder, config: Config, vocab: int) -> Served:
    tokenizer = Tokenizer(folder)
    template = read_chat_template(folder, tokenizer)
    ends = frozenset(config.token_ids("eos_token_id"))
    return _with_generation(Served(folder, tokenizer, template, vocab, ends, MODEL_DEFAULTS))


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
        if folder.find("chat_template.jinja") or own_config.get("chat_template"):
            template = read_chat_template(folder, tokenizer)
        elif tokenizer is not self._base.tokenizer:
            template = ChatTemplate(template.source, tokenizer.named_tokens)
        return _with_generation(
            replace(self._base, folder=folder, tokenizer=tokenizer, template=template, vocab=vocab)
        )


def _with_generation(served: Served) -> Served:
    """Adds the end tokens and the defaults that its folder and its tokenizer give."""
    folder, file = served.folder, "generation_config.json"
    generation = Config(folder.read_json(file, optional=True), f"{folder.name}: {file}")
    ends = set(generation.token_ids("eos_token_id"))
    if served.tokenizer.end_id is not None:
        ends.add(served.tokenizer.end_id)
    chosen = {name: generation.fields[name] for name in MODEL_DEFAULTS if generation.has(name)}
    if generation.has("top_k"):
        chosen["top_k"] = generation.integer("top_k", least=-1)
    if not generation.flag("do_sample", True):
        chosen["temperature"] = 0
    try:
        SamplingParams(**chosen)
    except RequestError as error:
        generation.refuse(error.field, error.problem)
    return replace(served, end_ids=served.end_ids | ends, defaults={**served.defaults, **chosen})
