"""One call to an engine, checked and turned into a request for each prompt and choice."""

import time
from asyncio import AbstractEventLoop
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

import numpy as np

from playhead.engine.budget import LogprobBudget
from playhead.engine.ending import Stops, resolve_max_tokens, resolve_min_tokens, resolve_stops
from playhead.engine.generation import Generation
from playhead.engine.masks import Ban
from playhead.engine.metrics import AdapterCounters
from playhead.engine.outputs import AdapterInfo, Completion, Output
from playhead.engine.params import SamplingParams, resolve_sampling
from playhead.engine.prompts import PromptReader
from playhead.engine.residents import Version
from playhead.engine.rows import naming_row
from playhead.engine.served import Prompt, Served, prompt_field
from playhead.errors import EngineError, RequestError
from playhead.plan.plan import Plan
from playhead.scheduler.request import Progress, Request
from playhead.step import ScoredToken
from playhead.text.detokenizer import Detokenizer
from playhead.text.grammar import Grammar, read_grammar
from playhead.text.matching import Matcher
from playhead.text.reply_shape import ReplyShape
from playhead.text.stops import StopScanner
from playhead.text.template import Chat

Delivery = Output | EngineError | None  # None: the job was cancelled.


@dataclass(frozen=True)
class Mailbox:
    """Where a job's outputs go. With an event loop, `put` is called on that loop."""

    put: Callable[[Delivery], None]
    loop: AbstractEventLoop | None = None


@dataclass(frozen=True)
class Named:
    """What an adapter's name stood for when a job looked it up."""

    info: AdapterInfo
    version: Version
    served: Served
    counters: AdapterCounters


@dataclass(frozen=True)
class Workshop:
    """What every job of one engine is made with."""

    served: Served
    plan: Plan
    reader: PromptReader
    seeds: Random
    for_media: Callable[[Version | None], Version | None]  # Adds the model's own adapter.
    only_known_grammars: bool = False
    model_defaults: bool = True  # Or only the model's end tokens apply.
    budget: LogprobBudget | None = None


class Job:
    def __init__(
        self,
        workshop: Workshop,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        mailbox: Mailbox,
        streamed: bool,
        adapter: Named | None = None,
    ) -> None:
        self.served = served = adapter.served if adapter else workshop.served
        self.adapter = adapter
        self.params = params
        self.mailbox = mailbox
        self.streamed = streamed
        self.arrived = time.monotonic()
        if params.top_logprobs > (most := served.settings.max_logprobs):
            raise RequestError("top_logprobs", f"may be at most {most} here (--max-logprobs)")
        served.check_ids("logit_bias", params.logit_bias)
        served.check_ids("stop_token_ids", params.stop_token_ids)
        asked = [read_grammar(name, getattr(params, name)) for name in params.constraints]

        self.prompts: list[list[int]] = []
        self.shapes: list[ReplyShape] = []
        self.choices: list[Choice] = []
        for row, prompt in enumerate(prompts):
            with naming_row(row, len(prompts)):
                self._add(workshop, prompt, asked[0] if asked else None)

    def _add(self, workshop: Workshop, prompt: Prompt, asked: Grammar | None) -> None:
        served, params = self.served, self.params
        read = workshop.reader.read(prompt, served)
        generation = served.generation if workshop.model_defaults else Generation(served.end_ids)
        length, field = len(read.ids), prompt_field(prompt)
        max_tokens = resolve_max_tokens(params, generation, length, field, workshop.plan)
        min_tokens = resolve_min_tokens(params, generation, length)
        self.prompts.append(read.ids)
        self.shapes.append(shape := served.shape(prompt, read.ids))
        grammar = shape.grammar(asked, served.tokenizer)
        matcher = None
        if grammar:
            only_known = workshop.only_known_grammars
            matcher = served.compiler.compile(grammar, only_known, params.cache_salt)
        if workshop.budget:
            max_tokens = workshop.budget.take(params, length, max_tokens)
        version = self.adapter.version if self.adapter else None
        version = workshop.for_media(version) if read.media else version
        supplied = read.supplied(params.cache_salt)

        stops = resolve_stops(params, generation, served.tokenizer, shape, bool(matcher))
        bans = _bans(generation, stops, min_tokens, max_tokens, served.vocab)
        seed = workshop.seeds.getrandbits(64) if params.seed is None else params.seed
        shown = {*served.tokenizer.special_among(shape.markers).values(), *stops.special_ids}
        starts_text = isinstance(prompt, Chat) and not (prompt.continue_final_message or matcher)
        scores: list[ScoredToken] = []
        for i in range(params.n):
            request = Request(
                read.ids,
                max_tokens,
                resolve_sampling(params, generation.defaults, seed, i),
                stops.ids,
                params.cache_salt,
                params.score_prompt,
                version.digest if version else None,
                served.vocab,
                supplied,
            )
            text = Detokenizer(served.tokenizer, starts_text, params.skip_special_tokens, shown)
            scanner, own_matcher = stops.scanner(shape, min_tokens), matcher and matcher.copy()
            self.choices.append(
                Choice(self, request, version, own_matcher, bans, text, stops, scanner, scores)
            )

    def digest(self, prompt: int = 0) -> str | None:
        """Of the adapter that writes the reply."""
        return self.choices[prompt * self.params.n].request.adapter

    def completions(self, outputs: Sequence[Output]) -> list[Completion]:
        """Groups the outputs of a job that is not streamed by their prompts."""
        n = self.params.n
        ordered = [output._replace(choice=output.choice % n) for output in sorted(outputs)]
        return [
            Completion(ids, ordered[i * n : (i + 1) * n], self.digest(i))
            for i, ids in enumerate(self.prompts)
        ]


class Choice:
    """The text side of one request. Only the step loop's thread touches it once submitted."""

    def __init__(
        self,
        job: Job,
        request: Request,
        version: Version | None,
        matcher: Matcher | None,
        bans: Sequence[Ban],
        detokenizer: Detokenizer,
        stops: Stops,
        scanner: StopScanner,
        prompt_scores: list[ScoredToken],
    ) -> None:
        """A prompt's choices share `prompt_scores`, which whichever is furthest on extends."""
        self.job = job
        self.request = request
        self.number = len(job.choices)
        self.version = version
        self.matcher = matcher
        self.bans = bans
        self.started_at = self.first_token_at = self.last_token_at = 0.0
        self._detokenizer = detokenizer
        self._stops = stops
        self._stop_ids = stops.ids | stops.answer_ids
        self._scanner = scanner
        self._prompt_scores = prompt_scores
        self._scored = 0  # How many of those this choice has reached since its last output.
        self._tokens: list[ScoredToken] = []
        self._text: list[str] = []

    @property
    def stop_string(self) -> str:
        """The one that ended the reply, if any did."""
        return self._scanner.stopped

    def add(self, progress: Progress) -> bool:
        """Returns whether a stop has ended the reply."""
        if progress.scored:
            self._prompt_scores += progress.scored[len(self._prompt_scores) - self._scored :]
            self._scored += len(progress.scored)
        for token in progress.generated:
            self._tokens.append(token)
            is_last = token.id in self._stop_ids and self._ends_reply(token.id)
            if not (is_last and token.id in self._stops.silent_ids):
                self._text.append(self._scanner.add(self._detokenizer.add(token.id)))
            if is_last or self._scanner.stopped:
                return True
        return False

    def _ends_reply(self, id: int) -> bool:
        if id in self._stops.ids:
            return True
        return self._scanner.is_answer(self.job.served.tokenizer.token_text(id))

    def take_output(self) -> Output | None:
        """What has been added since the last output, if it is time to send that."""
        finish: str | None = self.request.finish
        if not finish and not (self.job.streamed and self._tokens):
            return None
        if finish and not self._scanner.stopped:
            self._text += self._scanner.add(self._detokenizer.flush()), self._scanner.flush()
        output = Output(
            self.number,
            "".join(self._text),
            tuple(self._tokens),
            "stop" if self._scanner.stopped else finish,
            tuple(self._prompt_scores[: self._scored]) if self._scored else (),
            self.request.cached_tokens or 0,
        )
        self._text, self._tokens = [], []
        if self._scored:  # The job outlives this choice, and must not keep the scores.
            self._prompt_scores, self._scored = [], 0
        return output


def _bans(
    generation: Generation, stops: Stops, min_tokens: int, max_tokens: int, vocab: int
) -> list[Ban]:
    wanted = [
        (generation.suppressed, max_tokens),
        (generation.suppressed_at_start, 1),
        (stops.ids | stops.answer_ids | stops.special_ids, min_tokens),
    ]
    return [
        Ban(np.array([id for id in ids if 0 <= id < vocab], np.uint32), length)
        for ids, length in wanted
        if ids and length
    ]
