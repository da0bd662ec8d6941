"""For `playhead adapter check`: signs that an adapter is not the one meant, and its effect."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from playhead.adapters.files import CONFIG_FILE, GGUF_FILE, is_gguf_adapter
from playhead.adapters.peft import PeftAdapter, Trained
from playhead.checkpoint.folder import Folder
from playhead.checkpoint.gguf.header import read_header
from playhead.engine.engine import Engine
from playhead.frontend.params import SamplingParams
from playhead.frontend.text.template import Chat

PROMPTS = (
    "Who are you?",
    "Explain why the sky is blue.",
    "Write a Python function that adds two numbers.",
    "My order has not arrived. What can I do?",
)
REPLY_TOKENS = 16

# The words by which a copy's name differs from its original's: a format, a size of number, a maker.
_OF_A_COPY = re.compile(
    r"\b(awq|gptq|gguf|bnb|unsloth|meta|mlx|hf|autoround|quantized|dynamic|\d+bits?|w\da\d+"
    r"|(int|bf|f|fp|mxfp|nvfp)\d+|i?q\d( (k|0|1|nl|xs|s|m|l|xl))*)\b"
)


class Effect(NamedTuple):
    """An adapter's effect on the tokens of the base model's greedy reply to a prompt."""

    mean_change: float  # In their logprobs, ignoring the sign.
    largest_change: float
    displaced: int  # Those that are no longer the likeliest.
    tokens: int
    base_reply: str
    adapter_reply: str


def other_base(adapter: Folder, model_names: Sequence[str]) -> str | None:
    """Returns the base model that an adapter names, unless it seems to be one of `model_names`."""
    if is_gguf_adapter(adapter):
        metadata = read_header(adapter, GGUF_FILE, adapter.name).metadata
        named = metadata.get("general.base_model.0.name")
    else:
        named = adapter.read_json(CONFIG_FILE).get("base_model_name_or_path")
    if not (named and isinstance(named, str)) or _stem(named) in map(_stem, model_names):
        return None
    return named


def _stem(name: str) -> str:
    """Reduces a model's path or name on the hub to what its copies have in common."""
    if cached := re.search(r"models--[^/]+--([^/]+)/snapshots/", name):
        name = cached[1]
    words = re.sub(r"[\W_]+", " ", Path(name).name.lower())
    return _OF_A_COPY.sub("", words).replace(" ", "")


def is_all_zeros(adapter: PeftAdapter) -> bool:
    """Says whether the adapter has low-rank updates and each is zero, as before any training."""
    updates = [trained for trained in adapter.modules.values() if trained.rank]
    return bool(updates) and not adapter.tower and all(map(_is_zero, updates))


def _is_zero(trained: Trained) -> bool:
    factors = (trained.up, trained.down)
    return not (trained.scale and all(factor and factor.floats().any() for factor in factors))


def measure(engine: Engine, adapter: str, text: str, as_chat: bool) -> Effect:
    prompt = Chat([{"role": "user", "content": text}]) if as_chat else text
    greedy = SamplingParams(max_tokens=REPLY_TOKENS, temperature=0)
    base, own = (engine.generate(prompt, greedy, adapter=name) for name in (None, adapter))
    reply = base.choices[0].token_ids
    ids = [*base.prompt_ids, *reply]
    scoring = SamplingParams(max_tokens=0, score_prompt=True, top_logprobs=1)
    before, after = (
        engine.generate(ids, scoring, adapter=name).choices[0].prompt_scores[-len(reply) :]
        for name in (None, adapter)
    )
    pairs = list(zip(before, after, strict=True))
    changes = [abs(new.logprob - old.logprob) for old, new in pairs]
    displaced = sum(new.top[0][0] != old.top[0][0] for old, new in pairs)
    mean = sum(changes) / len(changes)
    return Effect(mean, max(changes), displaced, len(reply), base.text, own.text)
