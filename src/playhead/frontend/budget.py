"""The limit on the logprobs that a server holds in memory for one reply."""

from playhead.errors import RequestError
from playhead.frontend.params import SamplingParams

# Enough to score 131,072 tokens with 20 top logprobs for each.
MAX_LOGPROBS = 1 << 22


class LogprobBudget:
    """Counts a reply's logprobs before any is computed.

    A scored prompt token counts once, and each top logprob once more, for each choice.
    """

    def __init__(self, prompts: int, holds_generated: bool) -> None:
        """`holds_generated` is false for a stream that forgets each token once it is sent."""
        self._left = MAX_LOGPROBS
        self._prompts = prompts
        self._holds_generated = holds_generated

    def take(self, params: SamplingParams, prompt: int, max_tokens: int) -> int:
        """Returns `max_tokens`, lowered to this prompt's share if the request has set none."""
        scores = params.n * prompt * (1 + params.top_logprobs) if params.score_prompt else 0
        per_token = params.n * params.top_logprobs if self._holds_generated else 0
        if per_token and params.max_tokens is None:
            share = (self._left // self._prompts - scores) // per_token
            max_tokens = min(max_tokens, max(share, params.min_tokens or 1))
        self._left -= scores + per_token * max_tokens
        self._prompts -= 1
        if self._left < 0:
            raise RequestError(
                "top_logprobs" if params.top_logprobs else "prompt",
                f"the reply could hold more than {MAX_LOGPROBS:,} logprobs; ask for fewer top "
                "logprobs, choices, prompts or tokens in one request",
            )
        return max_tokens
