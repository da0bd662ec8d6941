"""Rotary frequencies, from the config layouts of Transformers 4 and 5."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from playhead.checkpoint.config import Config

Frequencies = NDArray[np.float64]

_COMMON = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
_ORIGINAL = "original_max_position_embeddings"
_FIELDS = {
    "default": {"factor", _ORIGINAL},
    "linear": {"factor", _ORIGINAL},
    "llama3": {"factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"},
    "yarn": {
        *("factor", _ORIGINAL, "attention_factor", "beta_fast", "beta_slow"),
        *("mscale", "mscale_all_dim", "truncate", "finetuned"),
    },
}


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    scale: float
    context: int


def read_rotary(config: Config, dim: int) -> Rotary:
    rope = config.section(
        "rope_scaling" if config.fields.get("rope_scaling") else "rope_parameters"
    )
    type_field = "rope_type" if rope.has("rope_type") else "type"
    rope.expect(type_field, *_FIELDS)
    kind = rope.text(type_field, "default")
    for name in rope.fields.keys() - _COMMON - _FIELDS[kind]:
        rope.expect(name)
    for section in (config, rope):
        section.expect("partial_rotary_factor", 1)
    config.expect("rope_interleaved", False)

    theta = rope.number("rope_theta", config.number("rope_theta", 10000.0))
    context = config.integer("max_position_embeddings")
    original = config.integer(_ORIGINAL, rope.integer(_ORIGINAL, context))
    frequencies = theta ** -(np.arange(0, dim, 2) / dim)
    scale = 1.0
    if kind == "linear":
        frequencies = frequencies / rope.number("factor")
        context = max(context, int(original * rope.number("factor")))
    elif kind == "llama3":
        frequencies = _llama3(rope, frequencies, original)
    elif kind == "yarn":
        factor = rope.number("factor", context / original)
        frequencies = _yarn(rope, frequencies, theta, factor, original)
        scale = _yarn_scale(rope, factor)
        context = max(context, int(original * factor))
    return Rotary(tuple(frequencies.astype(np.float32).tolist()), scale, context)


def _llama3(rope: Config, frequencies: Frequencies, original: int) -> Frequencies:
    """Slows the waves that turn seldom within the original length, and keeps the fast ones."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        rope.refuse("high_freq_factor", "must not be below low_freq_factor")
    turns = original * frequencies / math.tau
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return frequencies * (kept + (1 - kept) / rope.number("factor"))


def _yarn(
    rope: Config, frequencies: Frequencies, theta: float, factor: float, original: int
) -> Frequencies:
    """The same idea, with the ramp drawn over the index of the pair."""
    pairs = len(frequencies)
    if theta <= 1:
        rope.refuse("rope_theta", "must be above 1")

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(original / (turns * math.tau)) / math.log(theta)

    low = pair_that_makes(rope.number("beta_fast", 32.0))
    high = pair_that_makes(rope.number("beta_slow", 1.0))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed: Frequencies = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)
    return frequencies * (1 - slowed + slowed / factor)


def _yarn_scale(rope: Config, factor: float) -> float:
    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.has("attention_factor"):
        return rope.number("attention_factor")
    above, below = (rope.number(n, 0.0, allow_zero=True) for n in ("mscale", "mscale_all_dim"))
    return magnitude(above) / magnitude(below) if above and below else magnitude(1)
