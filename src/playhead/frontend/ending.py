"""Works out where one prompt's replies end, from the request and the model's own settings."""

from collections.abc import Collection
from dataclasses import dataclass

from playhead.errors import ContextLengthError
from playhead.frontend.generation import Generation
from playhead.frontend.params import SamplingParams
from playhead.frontend.text.reply_shape import ReplyShape
from playhead.frontend.text.stops import AnswerStopScanner, ReasoningSplitter, StopScanner
from playhead.frontend.text.tokenizer import Tokenizer
from playhead.runtime.plan.plan import Plan


@dataclass(frozen=True)
class Stops:
    """The tokens and strings that end a reply."""

    ids: frozenset[int]  # These end it anywhere.
    answer_ids: frozenset[int]  # These end it only after the reasoning.
    silent_ids: frozenset[int]  # Those among both that add no text when they end it.
    strings: tuple[str, ...]
    special: Collection[str]  # The strings that are special tokens.
    special_ids: frozenset[int]
    keeps_stop: bool

    def scanner(self, shape: ReplyShape, min_tokens: int) -> StopScanner:
        if not (shape.thinking and (self.strings or self.answer_ids)):
            return StopScanner(self.strings, self.keeps_stop, min_tokens)
        opener, closer = shape.thinking.opener, shape.thinking.closer
        # Callers stop at the closing tag to get the reasoning alone.
        early = [s for s in self.strings if s in self.special or s.rstrip().endswith(closer)]
        splitter = ReasoningSplitter(opener, closer, shape.starts_in_thought)
        return AnswerStopScanner(self.strings, self.keeps_stop, min_tokens, early, splitter)


def resolve_stops(
    params: SamplingParams,
    generation: Generation,
    tokenizer: Tokenizer,
    shape: ReplyShape,
    has_grammar: bool,
) -> Stops:
    own = frozenset(params.stop_token_ids)
    # A complete grammar allows nothing but the end.
    models = generation.end_ids if has_grammar or not params.ignore_eos else frozenset()
    answer_ids: frozenset[int] = frozenset()
    if shape.thinking:
        closer = tokenizer.token_id(shape.thinking.closer)
        answer_ids = own.difference(models, tokenizer.special_ids, [closer])
    silent = own | models
    if params.include_stop_str_in_output:
        silent = models - own if has_grammar else frozenset()
    strings = params.stops
    if not (params.ignore_eos or params.constraints):
        strings += generation.stop_strings
    # Half of a surrogate pair is in no token, and the tokenizer would raise for it.
    special = tokenizer.special_among(filter(str.isprintable, strings))
    return Stops(
        ids=(own | models) - answer_ids,
        answer_ids=answer_ids,
        silent_ids=silent,
        strings=strings,
        special=special.keys(),
        special_ids=frozenset(special.values()),
        keeps_stop=params.include_stop_str_in_output,
    )


def resolve_min_tokens(params: SamplingParams, generation: Generation, prompt: int) -> int:
    if params.min_tokens is not None:
        return params.min_tokens
    if generation.min_new_tokens is not None:
        return generation.min_new_tokens
    return max(0, generation.min_length - prompt)


def resolve_max_tokens(
    params: SamplingParams, generation: Generation, prompt: int, field: str, plan: Plan
) -> int:
    """Raises unless the `prompt` tokens of `field` and the reply fit the context and the cache."""
    context = plan.layout.capacity.context
    limit = min(context, plan.cache_tokens)

    def too_long(at_fault: str, reply: int, way_out: str) -> ContextLengthError:
        # In OpenAI's words, by which clients know this error and from which they read the counts.
        cause = "" if limit == context else " The size of the cache limits it (--max-total-tokens)."
        return ContextLengthError(
            at_fault,
            f"This model's maximum context length is {limit} tokens. However, you requested "
            f"{prompt + reply} tokens ({prompt} in the {field}, {reply} in the completion)."
            f"{cause} Please {way_out}",
        )

    room = limit - prompt
    least = params.min_tokens or 0
    asked = max(1, least) if params.max_tokens is None else params.max_tokens
    if room < min(1, asked):
        raise too_long(field, asked, f"shorten the {field}")
    if room < asked:
        name = "min_tokens" if params.max_tokens is None else "max_tokens"
        raise too_long(name, asked, f"shorten the {field}, or ask for at most {room} tokens")
    if params.max_tokens is not None:
        return params.max_tokens
    return min(room, max(least, generation.max_new_tokens or room))
