"""A request's sampling parameters, and the checks on them."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from playhead.errors import RequestError
from playhead.frontend.prompts import as_list
from playhead.settings import PRIORITIES
from playhead.step import MAX_LISTED_IDS, MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS, Sampling

MAX_CHOICES = 128
MAX_STOPS = 32
MAX_STOP_LENGTH = 1024
MAX_STOP_IDS = 1024
MAX_SALT_LENGTH = 1024

# The fields whose defaults a model's generation_config.json may set, and their values otherwise.
MODEL_DEFAULTS = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
CONSTRAINTS = ("json_schema", "regex", "choice", "grammar")

_GREEDY_BELOW = 1e-5
_WHOLE = {
    "max_tokens": (0, 2**31),
    "min_tokens": (0, 2**31),
    "n": (1, MAX_CHOICES),
    "top_k": (-1, 2**63),
    "seed": (-(2**63), 2**64 - 1),
    "priority": PRIORITIES,
    "top_logprobs": (0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": (0, MAX_TOP_LOGPROBS),
    "logprob_start_len": (0, 2**63),
    "truncate_prompt_tokens": (-1, 2**63),
}
_REAL = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}
_MAY_BE_NONE = {
    "max_tokens",
    "min_tokens",
    "seed",
    "priority",
    "prompt_logprobs",
    "truncate_prompt_tokens",
    *MODEL_DEFAULTS,
}
_WORDS = {"truncation": ("disabled", "auto"), "truncation_side": ("left", "right")}
_FLAGS = (
    "ignore_eos",
    "skip_special_tokens",
    "score_prompt",
    "include_stop_str_in_output",
    "token_healing",
)
_LISTS = {
    "stop": "a string or a list of strings",
    "stop_token_ids": "a list of token ids",
    "allowed_token_ids": "a list of token ids",
    "logprob_token_ids": "a list of token ids",
    "choice": "a list of strings",
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. Fields mean what they do in the HTTP API; None is the model's default."""

    max_tokens: int | None = None  # Without a default either: until the context is full.
    clamp_max_tokens: bool = False  # Lower `max_tokens` to what fits, and do not refuse it.
    min_tokens: int | None = None
    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    allowed_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    top_logprobs: int = 0
    logprob_token_ids: Sequence[int] = ()
    score_prompt: bool = False
    prompt_logprobs: int | None = None  # Scores the prompt, with so many top logprobs and ranks.
    logprob_start_len: int = 0  # Of a scored prompt, only the tokens after this position are.
    cache_salt: str | None = None
    include_stop_str_in_output: bool = False
    json_schema: Mapping[str, Any] | str | type | None = None  # A type such as a Pydantic model.
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # In Lark or GBNF.
    priority: int | None = None  # Ignored unless a setting turns priorities on.
    truncate_prompt_tokens: int | None = None  # -1: as many as leave room for the reply.
    truncation_side: str = "left"
    truncation: str = "disabled"  # "auto" drops the oldest turns of a chat that does not fit.
    token_healing: bool = False

    def __post_init__(self) -> None:
        self._normalise()
        for kind, ranges in ((Integral, _WHOLE), (Real, _REAL)):
            for name, (least, most) in ranges.items():
                value = getattr(self, name)
                if value is not None or name not in _MAY_BE_NONE:
                    _check_range(name, value, kind, least, most)
        for name in (*_FLAGS, "clamp_max_tokens"):
            if getattr(self, name) not in (True, False, None):
                raise RequestError(name, "must be True or False")
        for name, words in _WORDS.items():
            if getattr(self, name) not in words:
                raise RequestError(name, f"must be {' or '.join(words)}")
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens", "must be positive, or -1 for all that fit")
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise RequestError("min_tokens", f"is more than the {self.max_tokens} tokens allowed")
        if not isinstance(self.logit_bias, Mapping):
            raise RequestError("logit_bias", "must be a dict from token ids to biases")
        if len(self.logit_bias) > MAX_LOGIT_BIASES:
            raise RequestError("logit_bias", f"may hold at most {MAX_LOGIT_BIASES} tokens")
        for bias in self.logit_bias.values():
            _check_range("logit_bias", bias, Real, -100, 100)
        if len(self.stops) > MAX_STOPS or not all(
            isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in self.stops
        ):
            raise RequestError(
                "stop", f"may hold {MAX_STOPS} strings of at most {MAX_STOP_LENGTH} characters"
            )
        if len(self.stop_token_ids) > MAX_STOP_IDS:
            raise RequestError("stop_token_ids", f"may hold at most {MAX_STOP_IDS} tokens")
        self._check_token_fields()
        salt = self.cache_salt
        if salt is not None and not (isinstance(salt, str) and len(salt) <= MAX_SALT_LENGTH):
            raise RequestError("cache_salt", f"must be a string of at most {MAX_SALT_LENGTH}")
        if len(given := self.constraints) > 1:
            raise RequestError(given[1], f"cannot be combined with {given[0]}")

    def _check_token_fields(self) -> None:
        if len(self.logprob_token_ids) > MAX_LISTED_IDS:
            raise RequestError("logprob_token_ids", f"may hold at most {MAX_LISTED_IDS} tokens")
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise RequestError("allowed_token_ids", "is empty; leave it out to allow every token")
        if self.logprob_start_len and not self.scores_prompt:
            raise RequestError("logprob_start_len", "needs score_prompt or prompt_logprobs")

    def _normalise(self) -> None:
        """Gives each field a plain type. An iterator would be empty the second time it is read."""
        for name in ("logit_bias", "stop", "stop_token_ids", "logprob_token_ids"):
            if getattr(self, name) is None:
                object.__setattr__(self, name, {} if name == "logit_bias" else ())
        for name in _WHOLE:
            value = getattr(self, name)
            if isinstance(value, float) and value.is_integer():
                object.__setattr__(self, name, int(value))
        for name, expected in _LISTS.items():
            value = getattr(self, name)
            is_one_stop = name == "stop" and isinstance(value, str)
            if not (value is None or is_one_stop or isinstance(value, list | tuple)):
                object.__setattr__(self, name, tuple(as_list(name, value, expected)))

    @property
    def constraints(self) -> list[str]:
        """The names of the structured output fields that are set."""
        return [name for name in CONSTRAINTS if getattr(self, name) is not None]

    @property
    def scores_prompt(self) -> bool:
        return bool(self.score_prompt) or self.prompt_logprobs is not None

    @property
    def truncates(self) -> bool:
        """Whether a prompt that is too long is cut, and not refused."""
        return self.truncation == "auto" or self.truncate_prompt_tokens is not None

    @property
    def stops(self) -> tuple[str, ...]:
        """The stop strings, without any that are empty."""
        given = [self.stop] if isinstance(self.stop, str) else self.stop
        return tuple(stop for stop in given if not isinstance(stop, str | None) or stop)


def resolve_sampling(
    params: SamplingParams, defaults: Mapping[str, float], seed: int, choice: int, processed: bool
) -> Sampling:
    """Returns one choice's sampling settings, with the model's defaults and a seed of its own."""

    def chosen(name: str) -> float:
        value = getattr(params, name)
        return defaults[name] if value is None else float(value)

    noise = hashlib.blake2b(f"{seed}/{choice}".encode(), digest_size=8).digest()
    temperature = chosen("temperature")
    return Sampling(
        temperature=temperature if temperature >= _GREEDY_BELOW else 0.0,
        top_p=chosen("top_p"),
        top_k=max(int(chosen("top_k")), 0),
        min_p=chosen("min_p"),
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        repetition_penalty=chosen("repetition_penalty"),
        logit_bias=tuple(params.logit_bias.items()),
        seed=int.from_bytes(noise, "little"),
        top_logprobs=params.top_logprobs,
        prompt_logprobs=params.prompt_logprobs,
        logprob_token_ids=tuple(map(int, params.logprob_token_ids)),
        processed_logprobs=processed,
    )


def _check_range(name: str, value: object, kind: type, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most:  # type: ignore[operator]
        what = "a whole number" if kind is Integral else "a number"
        raise RequestError(name, f"must be {what} from {least} to {most}")
