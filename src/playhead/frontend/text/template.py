"""Chat templates: from a conversation to the text of its prompt, with nothing left out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import lru_cache
from importlib.resources import files
from itertools import product
from pathlib import Path
from typing import Any

from jinja2 import Template, TemplateError

from playhead.checkpoint.folder import Folder
from playhead.errors import ModelError, RequestError
from playhead.frontend.text.losses import Loss, find_losses, repaired, tag, tagged_tools
from playhead.frontend.text.messages import (
    Form,
    Message,
    forms,
    joined,
    last_text,
    names_role,
    read_messages,
    with_calls_as_text,
    with_ending,
    with_one_text_a_turn,
    with_parts,
    with_preambles_apart,
)
from playhead.frontend.text.reply_syntax import ToolFormat
from playhead.frontend.text.sandbox import TemplateRefusalError, TemplateSandbox
from playhead.frontend.text.tokenizer import Tokenizer
from playhead.frontend.text.tool_text import with_alternating_turns, with_rounds_as_text

__all__ = [
    "TEMPLATE_FILES",
    "Chat",
    "ChatTemplate",
    "Message",
    "Rendering",
    "built_in_chat_template",
    "given_chat_template",
    "read_chat_template",
]

TEMPLATE_FILES = ("chat_template.jinja", "additional_chat_templates/tool_use.jinja")

# Released with a program in place of a template.
_BUILT_IN = ("deepseek_v32", "deepseek_v4", "qwen3_reranker")

_OPEN_END = tag(99_999_999)
_MOST_REPAIRS = 2  # Parts are joined first, and then texts are moved.


@dataclass(frozen=True)
class Chat:
    """A prompt that is a conversation: messages with a `role` and a `content` each."""

    messages: Sequence[Message]
    add_generation_prompt: bool = True
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    # As the HTTP API has them.
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True


@dataclass(frozen=True)
class Rendering:
    """A chat's text, and what it takes to render the same chat again."""

    source: str
    named_tokens: Mapping[str, str]
    variables: Mapping[str, Any]  # All that comes from the request.
    leaves_open: bool
    now: datetime
    text: str = ""

    def run(self, template: Template, **changed: object) -> str:
        helpers = {"strftime_now": self.now.strftime}
        variables = {**helpers, **self.named_tokens, **self.variables, **changed}
        if not self.leaves_open:
            return template.render(variables)
        # The end of the text is found by a tag, since the template may write the same words.
        *earlier, last = variables["messages"]
        variables["messages"] = [*earlier, with_ending(last, _OPEN_END + " ")]
        text, found, rest = template.render(variables).rpartition(_OPEN_END)
        if not found:
            raise _not_continued()
        return text if rest.startswith(" ") else text.rstrip()  # Some templates trim messages.


@lru_cache(maxsize=16)  # Trainers copy the model's template into every adapter.
def _compile(source: str) -> Template:
    return TemplateSandbox().from_string(source)


class ChatTemplate:
    """A model's Jinja chat template, with its variant for tools if it has one."""

    def __init__(
        self, source: str | None, named_tokens: Mapping[str, str], for_tools: str | None = None
    ) -> None:
        self.source = source
        self.for_tools = for_tools or source or ""
        self._named_tokens = named_tokens
        self._compiled = {text: _compile(text) for text in {source, for_tools} if text is not None}

    def render(self, chat: Chat) -> str:
        return self.fit(chat).text

    def fit(
        self,
        chat: Chat,
        check: Callable[[str], None] | None = None,
        joins_parts: bool = False,
        call_format: ToolFormat | None = None,
        merges_turns: bool = False,
    ) -> Rendering:
        """Renders the chat in the first form that the template takes whole.

        `check` sees each text as soon as it is rendered, and may refuse it. With `joins_parts`
        the template gets strings even if it could read parts. Earlier calls and results that it
        has no place for become text in the `call_format`. With `merges_turns`, messages are merged
        if it refuses their order.
        """
        source = self.for_tools if chat.tools and self.for_tools else self.source
        if source is None:
            raise RequestError("messages", "this model has no chat template; send a plain prompt")
        messages = read_messages(chat.messages, source)
        if chat.continue_final_message and "content" not in messages[-1]:
            raise _not_continued()
        if joins_parts:
            messages = [joined(message) for message in messages]
        start = Rendering(
            source,
            self._named_tokens,
            _variables(chat),
            chat.continue_final_message,
            datetime.now(),
        )
        errors: list[RequestError] = []
        for variant in self._variants(start, messages, call_format, merges_turns):
            for form in forms(variant, source):
                result = self._try(start, form, variant, check)
                if isinstance(result, Rendering):
                    if chat.tools and _lets_model_choose(chat.tool_choice):
                        self._check_tools(result)
                    return result
                errors.append(result)
        raise max(reversed(errors), key=_clarity)

    def _variants(
        self,
        start: Rendering,
        messages: list[Message],
        call_format: ToolFormat | None,
        merges_turns: bool,
    ) -> Iterator[list[Message]]:
        """Yields the messages, and then rewritings of them for templates that take no form."""
        yield messages
        tried, only_parts = [messages], self._reads_only_parts(start)
        for variant in _rewritings(messages, start.source, call_format, merges_turns):
            if only_parts:
                variant = [with_parts(message) for message in variant]
            if variant not in tried:
                tried.append(variant)
                yield variant

    def _reads_only_parts(self, start: Rendering) -> bool:
        question = {"role": "user", "content": tag(0)}
        as_string, as_parts = (
            self._trace(replace(start, leaves_open=False), messages=[message]) or ""
            for message in (question, with_parts(question))
        )
        return tag(0) in as_parts and tag(0) not in as_string

    def _try(
        self,
        start: Rendering,
        form: Form,
        messages: list[Message],
        check: Callable[[str], None] | None,
    ) -> Rendering | RequestError:
        """Renders the messages in one form, repairing what it can. An error is worth a retry."""
        losses: list[Loss] = []
        for _ in range(1 + _MOST_REPAIRS):
            rendering = replace(start, variables={**start.variables, "messages": form(messages)})
            try:
                text = self._run(rendering)
            except RequestError as error:
                if losses:  # It is the repair that the template refuses.
                    break
                return error
            if check:
                check(text)
            losses = self._losses(rendering)
            if not losses:
                return replace(rendering, text=text)
            better = repaired(messages, losses)
            if better is None:
                break
            messages = better
        return RequestError(
            "messages",
            f"this model's chat template would leave out {losses[0]}; send the conversation "
            "without that, or start the server with --chat-template",
        )

    def _run(self, rendering: Rendering) -> str:
        try:
            text = rendering.run(self._compiled[rendering.source])
        except RequestError:
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            problem = f"the chat template refused them: {error!s:.500}"
            raise RequestError("messages", problem) from error
        last = rendering.variables["messages"][-1]
        if rendering.leaves_open and last_text(last).strip() not in text:
            raise _not_continued()
        return text

    def _losses(self, rendering: Rendering) -> list[Loss]:
        return find_losses(
            rendering.variables["messages"],
            rendering.leaves_open,
            "content" in rendering.source,
            lambda messages: self._trace(rendering, messages=messages),
        )

    def _check_tools(self, rendering: Rendering) -> None:
        """Raises if the template leaves the request's tools out."""
        text = self._trace(rendering, tools=tagged_tools(rendering.variables["tools"]))
        if text is None or tag(0) in text or text != self._trace(rendering, tools=None):
            return
        raise RequestError(
            "tools",
            "this model's chat template has no place for them in this conversation; start the "
            "server with --tool-call-parser described, or with --chat-template",
        )

    def _trace(self, rendering: Rendering, **changed: object) -> str | None:
        """Renders the chat with some variables changed. Gives None if the template refuses that."""
        try:
            return rendering.run(self._compiled[rendering.source], **changed)
        except Exception:
            return None


def _rewritings(
    messages: list[Message], source: str, call_format: ToolFormat | None, merges_turns: bool
) -> Iterator[list[Message]]:
    """Yields ways to say the same, from the one that changes least."""
    yield from (messages, with_one_text_a_turn(messages), with_preambles_apart(messages))
    whole = [messages]
    if call_format:
        if names_role(source, "tool"):  # Some write any role, though the model knows only three.
            whole.append([with_calls_as_text(message, call_format) for message in messages])
        whole.append(with_rounds_as_text(messages, call_format))
        yield from whole
    if merges_turns:
        for has_system, each in product((True, False), whole):
            yield with_alternating_turns(each, has_system)


def _variables(chat: Chat) -> dict[str, Any]:
    variables = {
        "documents": None,
        "tools": None,
        **chat.chat_template_kwargs,
        "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
    }
    if chat.tools:
        variables["tools"] = list(chat.tools)
    return variables


def _lets_model_choose(tool_choice: object) -> bool:
    match tool_choice:
        case "auto" | {"type": "auto"} | {"mode": "auto"} | {"allowed_tools": {"mode": "auto"}}:
            return True
    return False


def _not_continued() -> RequestError:
    return RequestError("continue_final_message", "the last message is not in the chat's text")


def _clarity(error: RequestError) -> int:
    """Ranks errors: Playhead's own, then the template's own words, then what made it crash."""
    if error.__cause__ is None:
        return 2
    return 1 if isinstance(error.__cause__, TemplateRefusalError) else 0


def read_chat_template(folder: Folder, tokenizer: Tokenizer) -> ChatTemplate:
    """Reads a folder's template, from a file of its own or from tokenizer_config.json."""
    source = folder.read_json("tokenizer_config.json", optional=True).get("chat_template")
    own, for_tools = (
        folder.read_text(file) if folder.find(file) else None for file in TEMPLATE_FILES
    )
    source = source if own is None else own
    if source is None:  # Where Transformers 4 saved the template of a model with images.
        source = folder.read_json("chat_template.json", optional=True).get("chat_template")
    with _valid(folder.name):
        if isinstance(source, list):
            named = {entry["name"]: entry["template"] for entry in source}
            source, for_tools = named.get("default"), named.get("tool_use")
        return ChatTemplate(source, tokenizer.named_tokens, for_tools)


def built_in_chat_template(model_type: str, tokenizer: Tokenizer) -> ChatTemplate | None:
    """Returns Playhead's own template for a family that is released without one."""
    if model_type not in _BUILT_IN:
        return None
    folder, names = files(__package__) / "templates", ("deepseek_macros", model_type)
    source = "".join((folder / f"{name}.jinja").read_text("utf-8") for name in names)
    return ChatTemplate(source, tokenizer.named_tokens)


def given_chat_template(given: str, tokenizer: Tokenizer) -> ChatTemplate:
    """Reads `--chat-template`, which is a file's name or the template itself."""
    if "{{" not in given and "{%" not in given:
        path = Path(given).expanduser()
        given = Folder("--chat-template", path.parent).read_text(path.name)
    with _valid("--chat-template"):
        return ChatTemplate(given, tokenizer.named_tokens)


@contextmanager
def _valid(origin: str) -> Iterator[None]:
    try:
        yield
    except (TemplateError, TypeError, KeyError, RecursionError) as error:
        raise ModelError(f"{origin}: the chat template is not valid: {error}") from error
