"""`ModelTokenizer`: a model's tokenizer and chat template, for users of the Python API."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from playhead.errors import RequestError
from playhead.frontend.prompts import as_list, check_prompt
from playhead.frontend.served_model import ServedModel
from playhead.frontend.text.detokenizer import detokenize
from playhead.frontend.text.template import Chat, Message

_ANY_LENGTH = 1 << 31  # Users count a text's tokens to learn that it is too long.


class ModelTokenizer:
    """Encodes as the engine does, under Transformers' names. It outlives its engine."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self.chat_template = model.template.source
        self.eos_token_id = model.tokenizer.end_id
        self.eos_token = model.tokenizer.named_tokens.get("eos_token")

    def __len__(self) -> int:
        return int(self._model.tokenizer.pipeline.get_vocab_size())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise RequestError("text", f"must be one string, not {type(text).__name__}")
        return self._model.tokenize(text, _ANY_LENGTH, add_special_tokens)

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        return detokenize(self._model.tokenizer, self._checked(token_ids), skip_special_tokens)

    def convert_ids_to_tokens(self, token_ids: Iterable[int]) -> list[str]:
        return [*map(self._model.tokenizer.token_name, self._checked(token_ids))]

    def get_vocab(self) -> dict[str, int]:
        return dict(self._model.tokenizer.pipeline.get_vocab())

    def apply_chat_template(
        self,
        messages: Sequence[Message],
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] = (),
        **variables: Any,
    ) -> list[int] | str:
        """Returns a conversation's ids or text. Other keywords are the template's variables."""
        chat = check_prompt(
            Chat(messages, add_generation_prompt, variables, continue_final_message, tools)
        )
        assert isinstance(chat, Chat)
        if tokenize:
            return self._model.tokenize(chat, _ANY_LENGTH, add_special_tokens=False)
        return self._model.render(chat, _ANY_LENGTH)

    def _checked(self, token_ids: Iterable[int]) -> list[int]:
        return self._model.check_ids("token_ids", as_list("token_ids", token_ids, "a list of ids"))
