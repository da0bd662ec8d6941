"""Checks and encodes one call to an engine, making a request for each prompt and choice."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from playhead.errors import RequestError
from playhead.frontend.choice import Choice, resolve_allowed, resolve_bans, resolve_stops
from playhead.frontend.core_client import AdapterEntry, CoreClient
from playhead.frontend.generation import GenerationConfig
from playhead.frontend.healing import heal
from playhead.frontend.limits import LogprobBudget, resolve_max_tokens, resolve_min_tokens
from playhead.frontend.media_prompts import MediaPrompts, PlacedMedia, has_media
from playhead.frontend.outputs import Completion, Output
from playhead.frontend.params import SamplingParams, resolve_sampling
from playhead.frontend.prompts import Infill, Prompt, naming_row, prompt_field
from playhead.frontend.served_model import ServedModel
from playhead.frontend.text.cursor import SpecialTokens
from playhead.frontend.text.detokenizer import Detokenizer, detokenize
from playhead.frontend.text.grammar import Grammar, read_grammar
from playhead.frontend.text.reply_grammar import reply_grammar
from playhead.frontend.text.reply_parser import ReplyParser
from playhead.frontend.text.reply_shape import ReplyShape
from playhead.frontend.text.template import Chat
from playhead.frontend.truncation import Cut, encode_truncated, most_uncut_tokens
from playhead.frontend.workers import yield_point
from playhead.messages import FIRST_WEIGHT_VERSION, AdapterRef, CoreRequest, Handle, MediaRef
from playhead.step import ScoredToken


def new_share() -> int:
    """Returns a name for a fair share of the engine, which no other front end will draw."""
    return secrets.randbits(64)


@dataclass(eq=False)
class Job:
    """One call to an engine: its encoded prompts, and a request for each choice of each."""

    served_model: ServedModel
    params: SamplingParams
    arrived: float = field(default_factory=time.monotonic)
    share: int = field(default_factory=new_share)
    prompts: list[list[int]] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)  # Of the prompts, if they were asked for.
    cuts: list[Cut] = field(default_factory=list)  # What truncation took from each prompt.
    healed: list[str] = field(default_factory=list)  # The end of each that its replies repeat.
    shapes: list[ReplyShape] = field(default_factory=list)  # One for each prompt.
    marker_tokens: list[SpecialTokens] = field(default_factory=list)  # One for each choice.
    requests: list[CoreRequest] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)  # The text side of each request.
    request_ids: range = range(0)  # Set when the job starts.

    @property
    def generated(self) -> int:
        """The number of tokens that its choices have got so far."""
        return sum(choice.generated for choice in self.choices)

    @property
    def truncated(self) -> dict[str, int]:
        """How much was cut from its prompts, in a reply's words. Empty unless that was allowed."""
        if not self.params.truncates:
            return {}
        tokens, messages = map(sum, zip(*self.cuts, strict=True))
        return {"truncated_tokens": tokens, "truncated_messages": messages}

    @property
    def media(self) -> list[Handle]:
        """Its images and clips, which must be encoded before it starts."""
        return list(dict.fromkeys(ref.handle for each in self.requests for ref in each.media))

    def digest(self, prompt: int = 0) -> str | None:
        """Returns the digest of the adapter that writes a prompt's replies."""
        adapter = self.requests[prompt * self.params.n].adapter
        return adapter.digest if adapter else None

    def weight_version(self, prompt: int = 0) -> str:
        """Names the weights that wrote the last token of a prompt's first reply."""
        return self.choices[prompt * self.params.n].weight_version

    @property
    def updated(self) -> dict[str, str]:
        """The weights' version in a reply's words. Empty unless a trainer has changed it."""
        version = self.weight_version()
        return {} if version == FIRST_WEIGHT_VERSION else {"weight_version": version}

    def fingerprint(self, prompt: int = 0) -> str | None:
        """Returns the adapter's digest and, once that has changed, the weights' version."""
        version = self.weight_version(prompt)
        parts = self.digest(prompt), version != FIRST_WEIGHT_VERSION and version
        return "@".join(part for part in parts if part) or None

    def completions(self, outputs: Sequence[Output]) -> list[Completion]:
        """Groups the outputs of a job that is not streamed by their prompts."""
        n, ordered = self.params.n, sorted(outputs)
        return [self._completion(i, ordered[i * n : (i + 1) * n]) for i in range(len(self.prompts))]

    def _completion(self, prompt: int, outputs: Sequence[Output]) -> Completion:
        shape = self.shapes[prompt]
        return Completion(
            self.prompts[prompt],
            [output._replace(choice=i) for i, output in enumerate(outputs)],
            self.fingerprint(prompt),
            *self.cuts[prompt],
            weight_version=self.weight_version(prompt),
            prompt=self.texts[prompt] if self.texts else "",
            _schema=self.params.json_schema,
            _answers=[self._answer(shape, each) for each in outputs] if shape.thinking else (),
        )

    def _answer(self, shape: ReplyShape, output: Output) -> str:
        """Returns a whole reply's text without its reasoning."""
        parser = ReplyParser(shape, streamed=False, special=self.marker_tokens[output.choice])
        pieces = parser.add(output.text, output.finish_reason)
        return "".join(piece.text for piece in pieces if piece.kind == "content")


def check_params(params: object) -> None:
    if not isinstance(params, SamplingParams):
        raise RequestError("params", f"must be one SamplingParams, not {type(params).__name__}")


class RequestBuilder:
    """Builds a job. It may block, so it runs off the event loop. Nothing invalid gets past it."""

    def __init__(
        self,
        core: CoreClient,
        params: SamplingParams,
        adapter: str | AdapterEntry | None,
        budget: LogprobBudget | None = None,
        model_defaults: bool = True,
        tenant: str = "",
    ) -> None:
        """Without `model_defaults`, only the end tokens of the generation config apply."""
        check_params(params)
        if not isinstance(adapter, str | AdapterEntry | None):
            raise RequestError("adapter", f"must be one name, not {type(adapter).__name__}")
        if pooling := core.info.pooling:
            routes = "/v1/rerank or /v1/score" if pooling.task == "score" else "/v1/embeddings"
            raise RequestError("model", f"generates no text; it is for {routes}")
        self._core = core
        self._params = params
        self._budget = budget
        self._tenant = tenant
        # Looked up once, so that the whole job has one version of the adapter.
        self._adapter = core.registry.find(adapter) if isinstance(adapter, str) else adapter
        self._model = self._adapter.served_model if self._adapter else core.served_model
        weights = self._adapter.weights if self._adapter else None
        self._encode = MediaPrompts(core, self._model, weights).encode
        self._generation = self._model.generation
        if not model_defaults:
            self._generation = GenerationConfig(self._model.end_ids)

    def build(self, prompts: Sequence[Prompt], renders: bool = False) -> Job:
        """With `renders`, the job also has each prompt as text."""
        model, params = self._model, self._params
        job = Job(model, params)
        most = model.settings.max_logprobs
        for name in ("top_logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > most:
                raise RequestError(name, f"may be at most {most} here (--max-logprobs)")
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids", "logprob_token_ids"):
            model.check_ids(name, getattr(params, name) or ())
        constraint = None
        for name in params.constraints:  # There is at most one.
            constraint = read_grammar(name, getattr(params, name))
        for row, prompt in enumerate(prompts):
            yield_point()
            with naming_row(row, len(prompts)):
                self._add_prompt(job, prompt, constraint)
                if renders:
                    job.texts.append(self.render(prompt))
        return job

    def render(self, prompt: Prompt) -> str:
        """Returns a prompt as the text that the model reads, even if it is too long to run."""
        info, model, params = self._core.info, self._model, self._params
        most = most_uncut_tokens(info)
        is_text = isinstance(prompt, str | Chat) and not has_media(prompt)
        if params.truncates:
            ids, _, cut = encode_truncated(prompt, params, info, model, self._encode)
            is_text = is_text and not cut.tokens
        elif not is_text:
            ids = self._encode(prompt, most)[0]
        if not is_text:
            return detokenize(model.tokenizer, ids, skip_special=False)
        return model.render(prompt, most) if isinstance(prompt, Chat) else str(prompt)

    def count_tokens(self, prompt: Prompt) -> int:
        """Returns the length that a prompt would have in a job, even if that is too long."""
        info = self._core.info
        if not self._params.truncates:
            return len(self._encode(prompt, most_uncut_tokens(info))[0])
        return len(encode_truncated(prompt, self._params, info, self._model, self._encode)[0])

    def _add_prompt(self, job: Job, prompt: Prompt, constraint: Grammar | None) -> None:
        core, model, params, generation = self._core, self._model, self._params, self._generation
        tokenizer = model.tokenizer

        ids, placed, cut = encode_truncated(prompt, params, core.info, model, self._encode)
        field = prompt_field(prompt)
        max_tokens = resolve_max_tokens(params, generation, len(ids), field, core.info)
        min_tokens = resolve_min_tokens(params, generation, len(ids))
        shape = model.reply_shape(prompt, ids)
        healing = heal(prompt, ids, params, model)
        binds_text = bool(constraint or shape.must_call)
        # A reply that has a grammar ends at an end token.
        is_unbound = params.ignore_eos and not (constraint or shape.holds_to_schemas)
        grammar = None if is_unbound else reply_grammar(shape, constraint, tokenizer)
        ids, grammar = healing.ids, healing.before(grammar)
        if isinstance(prompt, Infill):
            generation = replace(generation, end_ids=generation.end_ids | model.infill_format.marks)
        matchers = self._make_matchers(grammar)
        if self._budget:
            max_tokens = self._budget.take(params, len(ids), max_tokens)
        new_tokens = max_tokens if healing.taken else None
        max_tokens = min(max_tokens + healing.most_repeated, core.info.longest_request - len(ids))
        job.prompts.append(ids)
        job.cuts.append(cut)
        job.healed.append(healing.taken)
        job.shapes.append(shape)

        adapter, media, uncut = self._with_media(placed)
        stops = resolve_stops(params, generation, tokenizer, shape, bool(grammar))
        bans = resolve_bans(generation, stops, min_tokens, max_tokens, model.vocab)
        allowed = resolve_allowed(params, stops)
        processed = model.settings.logprobs_mode == "processed_logprobs"
        seed = core.draw_seed() if params.seed is None else params.seed
        in_markers = tokenizer.special_within(shape.markers)
        shown_ids = stops.special_ids.union(in_markers.values())
        starts_text = isinstance(prompt, Chat) and not (prompt.continue_final_message or binds_text)
        prompt_scores: list[ScoredToken] = []
        for i, matcher in enumerate(matchers):
            request = CoreRequest(
                prompt=ids,
                max_tokens=max_tokens,
                sampling=resolve_sampling(params, generation.defaults, seed, i, processed),
                stop_ids=stops.ids,
                cache_salt=params.cache_salt,
                score_prompt=params.scores_prompt,
                score_from=params.logprob_start_len,
                allowed=allowed,
                vocab=model.vocab,
                bans=bans,
                watched=bool(stops.strings or stops.answer_ids or new_tokens),
                adapter=adapter,
                media=media,
                uncut=uncut,
                matcher=matcher,
                tenant=self._tenant,
                spellings=healing.spellings,
                priority=params.priority,
            )
            detokenizer = Detokenizer(
                tokenizer, starts_text, params.skip_special_tokens, shown_ids, healing.taken
            )
            scanner = stops.scanner(shape, min_tokens)
            choice = Choice(
                len(job.choices), tokenizer, detokenizer, stops, scanner, prompt_scores, new_tokens
            )
            job.requests.append(request)
            job.choices.append(choice)
            job.marker_tokens.append(SpecialTokens(in_markers, detokenizer.kept_ends))

    def _with_media(
        self, placed: Sequence[PlacedMedia]
    ) -> tuple[AdapterRef | None, list[MediaRef], list[tuple[int, int]]]:
        """Returns the adapter, the media and the uncut ranges of a prompt that has these parts."""
        adapter = self._adapter.weights if self._adapter else None
        if placed and self._core.info.media:
            adapter = self._core.adapter_for_media(adapter)
        media = [MediaRef(start, part.handle) for start, part in placed]
        uncut = [(at + start, at + end) for at, part in placed for start, end in part.uncut]
        return adapter, media, uncut

    def _make_matchers(self, grammar: Grammar | None) -> Sequence[Handle | None]:
        """Returns a matcher for each choice, or None for each if there is no grammar."""
        params = self._params
        if not grammar:
            return [None] * params.n
        compiler = self._adapter.compiler if self._adapter else None
        return self._core.make_matchers(compiler, grammar, params.n, params.cache_salt)
