"""One call to an engine, checked and turned into a request for each prompt and choice."""

import time
from asyncio import AbstractEventLoop
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from playhead.engine.metrics import AdapterCounters
from playhead.engine.outputs import AdapterInfo, Completion, Output
from playhead.engine.params import SamplingParams, resolve_sampling
from playhead.engine.prompts import PromptReader
from playhead.engine.residents import Version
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
        for prompt in prompts:
            self._add(workshop, prompt, asked[0] if asked else None)

    def _add(self, workshop: Workshop, prompt: Prompt, asked: Grammar | None) -> None:
        served, params = self.served, self.params
        read = workshop.reader.read(prompt, served)
        max_tokens = _tokens_to_generate(prompt_field(prompt), len(read.ids), params, workshop.plan)
        self.prompts.append(read.ids)
        self.shapes.append(shape := served.shape(prompt, read.ids))
        grammar = shape.grammar(asked, served.tokenizer)
        matcher = (
            served.compiler.compile(grammar, workshop.only_known_grammars) if grammar else None
        )
        version = self.adapter.version if self.adapter else None
        version = workshop.for_media(version) if read.media else version
        supplied = read.supplied()

        ends = frozenset(params.stop_token_ids)
        if matcher or not params.ignore_eos:  # A complete grammar allows nothing but the end.
            ends |= served.end_ids
        seed = workshop.seeds.getrandbits(64) if params.seed is None else params.seed
        markers = served.tokenizer.special_among(shape.markers).values()
        starts_text = isinstance(prompt, Chat) and not (prompt.continue_final_message or matcher)
        for i in range(params.n):
            request = Request(
                read.ids,
                max_tokens,
                resolve_sampling(params, served.generation.defaults, seed, i),
                ends,
                params.cache_salt,
                params.score_prompt,
                version.digest if version else None,
                served.vocab,
                supplied,
            )
            text = Detokenizer(served.tokenizer, starts_text, params.skip_special_tokens, markers)
            self.choices.append(Choice(self, request, version, text, matcher and matcher.copy()))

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
        detokenizer: Detokenizer,
        matcher: Matcher | None,
    ) -> None:
        self.job = job
        self.request = request
        self.number = len(job.choices)
        self.version = version
        self.matcher = matcher
        self.started_at = self.first_token_at = self.last_token_at = 0.0
        self._detokenizer = detokenizer
        self._scanner = StopScanner(job.params.stops, job.params.include_stop_str_in_output)
        self._scores: list[ScoredToken] = []
        self._tokens: list[ScoredToken] = []
        self._text: list[str] = []

    @property
    def stop_string(self) -> str:
        """The one that ended the reply, if any did."""
        return self._scanner.stopped

    def add(self, progress: Progress) -> bool:
        """Returns whether a stop string has ended the reply."""
        self._scores += progress.scored
        for token in progress.generated:
            self._tokens.append(token)
            if token.id not in self.request.stop_ids:
                self._text.append(self._scanner.add(self._detokenizer.add(token.id)))
            if self._scanner.stopped:
                return True
        return False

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
            tuple(self._scores),
            self.request.cached_tokens or 0,
        )
        self._text, self._tokens, self._scores = [], [], []
        return output


def _tokens_to_generate(field: str, prompt: int, params: SamplingParams, plan: Plan) -> int:
    limit, name = min(
        (plan.layout.capacity.context, "the maximum context length"),
        (plan.cache_tokens, "the size of the cache (--max-total-tokens)"),
        key=lambda pair: pair[0],
    )
    if prompt + (params.max_tokens != 0) > limit:
        raise RequestError(field, f"has {prompt} tokens, but {name} is {limit}, the reply included")
    if params.max_tokens is None:
        return limit - prompt
    if prompt + params.max_tokens > limit:
        raise RequestError(
            "max_tokens",
            f"{name} is {limit}, so at most {limit - prompt} tokens can follow these {prompt}",
        )
    return params.max_tokens
