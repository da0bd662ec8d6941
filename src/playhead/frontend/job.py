"""One call to an engine, checked and turned into a request for each prompt and choice."""

import time
from asyncio import AbstractEventLoop
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from playhead.core.tracker import Attachment
from playhead.engine.core import CoreClient
from playhead.engine.registry import Named
from playhead.errors import EngineError, RequestError
from playhead.frontend.budget import LogprobBudget
from playhead.frontend.choice import Choice
from playhead.frontend.ending import Stops, resolve_max_tokens, resolve_min_tokens, resolve_stops
from playhead.frontend.generation import Generation
from playhead.frontend.outputs import Completion, Output
from playhead.frontend.params import SamplingParams, resolve_sampling
from playhead.frontend.prompts import PromptReader
from playhead.frontend.rows import naming_row
from playhead.frontend.served import Prompt, prompt_field
from playhead.frontend.text.detokenizer import Detokenizer
from playhead.frontend.text.grammar import Grammar, read_grammar
from playhead.frontend.text.matching import Matcher
from playhead.frontend.text.reply_shape import ReplyShape
from playhead.frontend.text.template import Chat
from playhead.messages import Ban, Order
from playhead.step import ScoredToken

Delivery = Output | EngineError | None  # None: the job was cancelled.


@dataclass(frozen=True)
class Mailbox:
    """Where a job's outputs go. With an event loop, `put` is called on that loop."""

    put: Callable[[Delivery], None]
    loop: AbstractEventLoop | None = None


@dataclass(frozen=True)
class RequestBuilder:
    """What every job of one engine is made with."""

    core: CoreClient
    reader: PromptReader
    only_known_grammars: bool = False
    model_defaults: bool = True  # Or only the model's end tokens apply.
    budget: LogprobBudget | None = None


class Job:
    def __init__(
        self,
        workshop: RequestBuilder,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        mailbox: Mailbox,
        streamed: bool,
        adapter: Named | None = None,
    ) -> None:
        self.served = served = adapter.served if adapter else workshop.core.served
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
        self.orders: list[Order] = []  # What the step loop gets for each choice,
        self.attachments: list[Attachment] = []
        self.numbers = range(0)  # and what it knows them by, once the job has started.
        for row, prompt in enumerate(prompts):
            with naming_row(row, len(prompts)):
                self._add(workshop, prompt, asked[0] if asked else None)

    def _add(self, workshop: RequestBuilder, prompt: Prompt, asked: Grammar | None) -> None:
        core, served, params = workshop.core, self.served, self.params
        read = workshop.reader.read(prompt, served)
        generation = served.generation if workshop.model_defaults else Generation(served.end_ids)
        length, field = len(read.ids), prompt_field(prompt)
        max_tokens = resolve_max_tokens(params, generation, length, field, core.facts.plan)
        min_tokens = resolve_min_tokens(params, generation, length)
        self.prompts.append(read.ids)
        self.shapes.append(shape := served.shape(prompt, read.ids))
        grammar = shape.grammar(asked, served.tokenizer)
        matchers: Sequence[Matcher | None] = [None] * params.n
        if grammar:
            compiler = self.adapter.compiler if self.adapter else None
            only_known = workshop.only_known_grammars
            matchers = core.matchers(compiler, grammar, params.n, only_known, params.cache_salt)
        if workshop.budget:
            max_tokens = workshop.budget.take(params, length, max_tokens)
        version = self.adapter.version if self.adapter else None
        version = core.for_media(version) if read.media else version
        supplied = read.supplied(params.cache_salt)

        stops = resolve_stops(params, generation, served.tokenizer, shape, bool(grammar))
        bans = _bans(generation, stops, min_tokens, max_tokens, served.vocab)
        seed = core.draw_seed() if params.seed is None else params.seed
        shown = {*served.tokenizer.special_among(shape.markers).values(), *stops.special_ids}
        starts_text = isinstance(prompt, Chat) and not (prompt.continue_final_message or grammar)
        scores: list[ScoredToken] = []
        counters = self.adapter.counters if self.adapter else None
        for i, matcher in enumerate(matchers):
            order = Order(
                read.ids,
                max_tokens,
                resolve_sampling(params, generation.defaults, seed, i),
                stops.ids,
                params.cache_salt,
                params.score_prompt,
                version.digest if version else None,
                served.vocab,
                supplied,
                bans,
                watched=bool(stops.strings or stops.answer_ids),
            )
            self.orders.append(order)
            self.attachments.append(Attachment(matcher, version, counters))
            text = Detokenizer(served.tokenizer, starts_text, params.skip_special_tokens, shown)
            index, scanner = len(self.choices), stops.scanner(shape, min_tokens)
            self.choices.append(Choice(index, served.tokenizer, text, stops, scanner, scores))

    @property
    def generated(self) -> int:
        """The tokens that its choices have got so far."""
        return sum(choice.generated for choice in self.choices)

    def digest(self, prompt: int = 0) -> str | None:
        """Of the adapter that writes the reply."""
        return self.orders[prompt * self.params.n].adapter

    def completions(self, outputs: Sequence[Output]) -> list[Completion]:
        """Groups the outputs of a job that is not streamed by their prompts."""
        n = self.params.n
        ordered = [output._replace(choice=output.choice % n) for output in sorted(outputs)]
        return [
            Completion(ids, ordered[i * n : (i + 1) * n], self.digest(i))
            for i, ids in enumerate(self.prompts)
        ]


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
