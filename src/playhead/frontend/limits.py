"""The limits on a reply: its least and greatest length, and the logprobs that it may hold."""

from playhead.errors import ContextLengthError, RequestError
from playhead.frontend.core_client import ModelInfo
from playhead.frontend.generation import GenerationConfig
from playhead.frontend.params import SamplingParams

# Enough to score 131,072 tokens with 20 top logprobs for each.
MAX_LOGPROBS = 1 << 22
_MULTIPLIERS = "logprob_token_ids", "top_logprobs", "prompt_logprobs"


def resolve_min_tokens(params: SamplingParams, generation: GenerationConfig, prompt: int) -> int:
    """Returns the shortest reply to a prompt of `prompt` tokens."""
    if params.min_tokens is not None:
        return params.min_tokens
    if generation.min_new_tokens is not None:
        return generation.min_new_tokens
    return max(0, generation.min_length - prompt)


def resolve_max_tokens(
    params: SamplingParams, generation: GenerationConfig, prompt: int, field: str, info: ModelInfo
) -> int:
    """Returns the longest reply. Raises unless it and the `prompt` tokens of `field` both fit."""
    context, limit = info.context, info.longest_request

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
    if params.clamp_max_tokens and params.max_tokens is not None:
        asked = min(asked, max(room, least, 1))
    if room < min(1, asked):
        raise too_long(field, asked, f"shorten the {field}")
    if room < asked:
        name = "min_tokens" if params.max_tokens is None else "max_tokens"
        raise too_long(name, asked, f"shorten the {field}, or ask for at most {room} tokens")
    if params.max_tokens is not None:
        return asked
    return min(room, max(least, generation.max_new_tokens or room))


class LogprobBudget:
    """Bounds the logprobs that a server holds in memory for one reply, before any is computed.

    A scored prompt token counts once, and each top or listed logprob once more, for each choice.
    """

    def __init__(self, prompts: int, holds_generated: bool) -> None:
        """`holds_generated` is false for a stream that forgets each token once it is sent."""
        self._left = MAX_LOGPROBS
        self._prompts = prompts
        self._holds_generated = holds_generated

    def take(self, params: SamplingParams, prompt: int, max_tokens: int) -> int:
        """Returns `max_tokens`, lowered to this prompt's share if the request has set none."""
        listed, tops = len(params.logprob_token_ids), params.top_logprobs
        prompt_tops = tops if params.prompt_logprobs is None else params.prompt_logprobs
        scored = max(0, prompt - params.logprob_start_len) if params.scores_prompt else 0
        scores = params.n * scored * (1 + prompt_tops + listed)
        per_token = params.n * (tops + listed) if self._holds_generated else 0
        if per_token and params.max_tokens is None:
            share = (self._left // self._prompts - scores) // per_token
            max_tokens = min(max_tokens, max(share, params.min_tokens or 1))
        self._left -= scores + per_token * max_tokens
        self._prompts -= 1
        if self._left < 0:
            raise RequestError(
                next((name for name in _MULTIPLIERS if getattr(params, name)), "prompt"),
                f"the reply could hold more than {MAX_LOGPROBS:,} logprobs; ask for fewer top "
                "logprobs, choices, prompts or tokens in one request",
            )
        return max_tokens
