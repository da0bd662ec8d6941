"""Asks an engine a task's question about one row."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from playhead.engine.async_engine import AsyncEngine
from playhead.errors import PlayheadError, RequestError, SettingsError
from playhead.frontend.params import SamplingParams
from playhead.frontend.prompts import Prompt
from playhead.frontend.text.reply_parser import ReplyParser
from playhead.frontend.text.template import Chat
from playhead.progress import print_summary
from playhead.server.batch.fingerprint import run_fingerprint
from playhead.server.batch.tables.prompt import PromptTemplate
from playhead.server.batch.tables.task import Answer, Task
from playhead.settings import Settings

# Settings that shape answers and are not in the fingerprint. Each counts unless at its default.
_SETTINGS = ("dtype", "quantization", "sampling_defaults")
_FLAGS = {"choices": "--choices", "json_schema": "--json-schema", "model": "MODEL"}


class EngineAsker:
    """Answers rows with an engine. An answer depends on the row's cells, and not on its place."""

    def __init__(self, engine: AsyncEngine, task: Task, adapter: str | None = None) -> None:
        self._engine = engine
        self._task = task
        self._adapter = adapter
        self._model = engine.served_model(adapter)
        has_template = self._model.template.source is not None
        self._is_chat = has_template if task.chat is None else task.chat
        if self._is_chat and not has_template:
            raise SettingsError("--chat: the model has no chat template; give --chat-template")
        self._params = SamplingParams(
            max_tokens=task.max_tokens,
            clamp_max_tokens=True,
            temperature=task.temperature,
            json_schema=task.enforced_schema,
        )
        seats = engine.info.max_running_requests
        self.concurrency = seats + min(seats, engine.settings.max_queued_requests or seats)
        self.identity = self._identity()

    async def check(self) -> None:
        """Refuses what would fail on every row, such as a bad schema or too long an instruction."""
        try:
            cells = dict.fromkeys(self._task.wanted, "a")
            if self._task.choices:
                self._notice_glued_labels()
                await self._choose(cells)  # This also puts the instruction in the prefix cache.
            else:
                prompts = [await self._prompt(cells)]
                await self._engine.prepare(
                    prompts, self._params, False, adapter=self._adapter, budget=None
                )
        except RequestError as error:
            raise SettingsError(f"{_FLAGS.get(error.field, '--prompt')}: {error.problem}") from None

    async def ask(self, cells: Mapping[str, str]) -> Answer:
        """Returns a row's answer or its error. It raises only if the engine has stopped."""
        try:
            return await (self._choose if self._task.choices else self._reply)(cells)
        except PlayheadError as error:
            if closed := (await self._engine.status()).closed:
                raise closed from error
            return Answer(error=error.problem if isinstance(error, RequestError) else str(error))

    def _notice_glued_labels(self) -> None:
        """Says so if no space parts a plain prompt from its labels, which skews their shares."""
        end, label = self._task.prompt.texts[-1][-1:], self._task.choices[0]
        if not (self._is_chat or end.isspace() or label[0].isspace()):
            notice = (
                f"with no chat template, {label!r:.40} comes right after the prompt's last "
                "character; for a space between them, end --prompt with one"
            )
            print_summary({"Notice": notice})

    async def _choose(self, cells: Mapping[str, str]) -> Answer:
        prompt, space = await self._prompt(cells), ""
        if isinstance(prompt, list) and self._task.prompt.texts[-1].endswith(" "):
            # A text's last space would merge into the label, which ids cannot do.
            prompt, space = await self._prompt(cells, without=" "), " "
        labels = [space + label for label in self._task.choices]
        decision = await self._engine.choose(prompt, labels, adapter=self._adapter)
        shares = [decision.probabilities[label] for label in labels]
        return Answer(decision.choice.removeprefix(space), shares)

    async def _reply(self, cells: Mapping[str, str]) -> Answer:
        params = replace(self._params, seed=self._seed(cells))
        prompts = [await self._prompt(cells)]
        with await self._engine.submit(prompts, params, False, adapter=self._adapter) as stream:
            [output] = [output async for output in stream]
        job, text, is_cut = stream.job, output.text, output.finish_reason != "stop"
        if job.shapes[0].markers:  # Leaves out the reasoning.
            parser = ReplyParser(job.shapes[0], False, special=job.marker_tokens[0])
            pieces = parser.add(text, output.finish_reason)
            text = "".join(piece.text for piece in pieces if piece.kind == "content")
        if is_cut and job.generated < self._task.max_tokens:
            return Answer(error="the reply has filled the context; shorten the text")
        if is_cut and output.text and not text:
            return Answer(error="the reply was cut short in its reasoning; raise --max-tokens")
        if self._task.schema is not None and not _is_whole_json(text, is_cut):
            problem = f"the JSON is not complete after {job.generated} tokens"
            return Answer(error=f"{problem}; raise --max-tokens")
        return Answer(text, tokens=job.generated, is_cut=is_cut)

    async def _prompt(self, cells: Mapping[str, str], without: str = "") -> Prompt:
        """Returns a row's chat, or its plain prompt `without` a suffix."""
        system, prompt = self._task.system, self._task.prompt
        if self._is_chat:
            turns = [("system", system), ("user", prompt)]
            messages = [{"role": role, "content": each.fill(cells)} for role, each in turns if each]
            return Chat(messages, True, self._task.template_variables)
        pieces = [*system.pieces(cells), ("\n\n", True)] if system else []
        pieces += [*prompt.pieces(cells)[:-1], (prompt.texts[-1].removesuffix(without), True)]
        context = self._engine.info.longest_request
        encode = partial(self._model.prompt_of_pieces, pieces, context)
        return await self._engine.off_loop(encode, self._adapter)

    def _seed(self, cells: Mapping[str, str]) -> int:
        if self._task.seed is not None:
            return self._task.seed
        source = json.dumps([self._engine.settings.random_seed, *cells.values()])
        return int.from_bytes(hashlib.sha256(source.encode()).digest()[:8])

    def _identity(self) -> str:
        """Hashes all that answers depend on but a row's cells. It is part of the journal's format.

        It holds content and no names, so a model may move, and a column's name may be respelt.
        """
        engine, task = self._engine, self._task

        def described(template: PromptTemplate | None) -> object:
            return template and [template.texts, [*map(task.wanted.index, template.columns)]]

        changed = [n for n in _SETTINGS if getattr(engine.settings, n) != getattr(Settings, n)]
        sampling: list[object] = [task.schema, task.temperature, task.seed]
        parts: dict[str, object] = {
            "model": run_fingerprint(engine),
            "adapter": self._adapter and engine.adapters[self._adapter].digest,
            "settings": {name: getattr(engine.settings, name) for name in changed},
            "prompts": [described(task.system), described(task.prompt)],
            "chat": self._is_chat and [sorted(task.template_variables.items())],
            "answer": [*task.choices] if task.choices else sampling,
        }
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _is_whole_json(text: str, is_cut: bool) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return not (is_cut and text[-1].isdigit())  # The start of a number is a number too.
