"""A model's text side: how its prompts are encoded, where its replies end, and its defaults."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

from playhead.checkpoint.config import Config
from playhead.checkpoint.folder import Folder
from playhead.engine.params import MODEL_DEFAULTS, SamplingParams
from playhead.errors import RequestError
from playhead.text.template import Chat, ChatTemplate, read_chat_template
from playhead.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Chat

# No real text averages more, so a longer one is refused without the cost of encoding it.
_MOST_CHARACTERS_PER_TOKEN = 64


@dataclass(frozen=True)
class Served:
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
    file = "generation_config.json"
    generation = Config(folder.read_json(file, optional=True), f"{folder.name}: {file}")
    ends = {*config.token_ids("eos_token_id"), *generation.token_ids("eos_token_id")}
    if tokenizer.end_id is not None:
        ends.add(tokenizer.end_id)
    chosen = {name: generation.fields[name] for name in MODEL_DEFAULTS if generation.has(name)}
    if generation.has("top_k"):
        chosen["top_k"] = generation.integer("top_k", least=-1)
    if not generation.flag("do_sample", True):
        chosen["temperature"] = 0
    try:
        SamplingParams(**chosen)
    except RequestError as error:
        generation.refuse(error.field, error.problem)
    template = read_chat_template(folder, tokenizer)
    return Served(tokenizer, template, vocab, frozenset(ends), MODEL_DEFAULTS | chosen)
