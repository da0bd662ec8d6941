"""Rotary frequencies, from the config layouts of Transformers 4 and 5."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from playhead.checkpoint.config import Config
from playhead.step import ROPE_AXES

Frequencies = NDArray[np.float64]

_ORIGINAL = "original_max_position_embeddings"
_PART = "partial_rotary_factor"
# Transformers reads each of these for some kinds of RoPE, and skips it for the others.
_FIELDS = {
    *("rope_type", "type", "rope_theta", _PART, "factor", _ORIGINAL),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor", "attention_factor"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("finetuned", "attn_factor"),  # Published configs have these, and Transformers skips them.
    # Only `with_axes` reads these. Text has one position on all axes.
    *("mrope_section", "mrope_interleaved"),
}
# Other engines' fields, with the value at which each changes nothing.
_NEUTRAL = {"extrapolation_factor": (1,), "apply_yarn_scaling": (True,)}


@dataclass(frozen=True)
class Rotary:
    """One layer's RoPE, and the longest context that it was made for."""

    frequencies: tuple[float, ...]
    scale: float
    context: int
    score_factor: float = 1  # What latent attention multiplies its scores by.
    # With LongRoPE, a sequence of more than `short_context` tokens takes these at every position.
    long_frequencies: tuple[float, ...] = ()
    short_context: int = 0
    axes: tuple[int, ...] = ()  # For each frequency, which of a token's positions turns it.


def read_rotary(config: Config, head_dim: int, partial: bool = False) -> Rotary:
    """Reads RoPE and its scaling. Only a `partial` one may leave the end of each head unturned."""
    rope, type_field = rope_section(config)
    # Dynamic scaling starts only past max_position_embeddings, which is where the context ends.
    rope.expect(type_field, "default", "dynamic", "linear", "llama3", "yarn", "longrope")
    kind = rope.text(type_field, "default")
    _refuse_unknown(rope)
    if not partial:
        config.expect(_PART, 1)
        rope.expect(_PART, 1)
    dim = _turned_size(config, rope, head_dim)
    config.expect("rope_interleaved", False)

    theta = rope.number("rope_theta", config.number("rope_theta", 10000.0))
    context = config.integer("max_position_embeddings")
    original = config.integer(_ORIGINAL, rope.integer(_ORIGINAL, context))
    weight = 0 if kind == "default" else rope.number("mscale_all_dim", 0, allow_zero=True)
    scores = _magnitude(rope.number("factor", context / original), weight) ** 2
    if kind == "longrope":
        long = read_long_rotary(config.with_fields({_ORIGINAL: original}), head_dim)
        return replace(long, score_factor=scores)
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
    return Rotary(_float32s(frequencies), scale, context, scores)


def read_long_rotary(config: Config, head_dim: int) -> Rotary:
    """Reads RoPE as Phi-3 has it: on a part of each head, and plain or with LongRoPE's factors."""
    rope, type_field = rope_section(config)
    rope.expect(type_field, "default", "longrope", "su", "yarn")
    _refuse_unknown(rope)
    dim = _turned_size(config, rope, head_dim)
    theta = rope.number("rope_theta", config.number("rope_theta", 10000.0))
    frequencies = theta ** -(np.arange(0, dim, 2) / dim)
    context = config.integer("max_position_embeddings")
    if rope.text(type_field, "default") == "default":
        return Rotary(_float32s(frequencies), 1.0, context)

    def slowed_by(field: str) -> tuple[float, ...]:
        if len(factors := rope.numbers(field, dim // 2)) > dim // 2:
            rope.refuse(field, f"must be a list of {dim // 2} numbers")
        return _float32s(frequencies / factors)

    original = config.integer(_ORIGINAL, rope.integer(_ORIGINAL, 4096, 2), 2)
    factor = max(1, rope.number("factor", context / original))
    scale = rope.number("attention_factor", math.sqrt(1 + math.log(factor, original)))
    short = Rotary(slowed_by("short_factor"), scale, context)
    if context <= original:
        return short
    return replace(short, long_frequencies=slowed_by("long_factor"), short_context=original)


def read_proportional_rotary(config: Config, head_dim: int) -> Rotary:
    """Reads Gemma 4's RoPE, which pairs a whole head's halves and turns only the first pairs."""
    rope, _ = rope_section(config)
    _refuse_unknown(rope)
    theta = rope.number("rope_theta", config.number("rope_theta", 10000.0))
    frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim) / rope.number("factor", 1)
    frequencies[int(rope.number(_PART, 1) * head_dim // 2) :] = 0
    return Rotary(_float32s(frequencies), 1.0, config.integer("max_position_embeddings"))


def with_axes(rotary: Rotary, config: Config) -> Rotary:
    """Deals the frequencies out to time, height and width in turn, as Qwen3.5 does for images.

    Time keeps those that are left once height and width have had their `mrope_section`.
    """
    rope = rope_section(config)[0].with_defaults({"mrope_section": [11, 11, 10]})
    rope.expect("mrope_interleaved", True)
    shares = rope.numbers("mrope_section", ROPE_AXES, allow_zero=True)
    dealt = (divmod(pair, ROPE_AXES) for pair in range(len(rotary.frequencies)))
    return replace(rotary, axes=tuple(axis if turn < shares[axis] else 0 for turn, axis in dealt))


def _turned_size(config: Config, rope: Config, head_dim: int) -> int:
    dim = int(head_dim * rope.number(_PART, config.number(_PART, 1)))
    if dim % 2 or not 0 < dim <= head_dim:
        (rope if rope.has(_PART) else config).refuse(_PART, "must leave an even part of each head")
    return dim


def _float32s(frequencies: Frequencies) -> tuple[float, ...]:
    return tuple(frequencies.astype(np.float32).tolist())


def _refuse_unknown(rope: Config) -> None:
    for name in sorted(rope.fields.keys() - _FIELDS):
        rope.expect(name, *_NEUTRAL.get(name, ()))


def rope_section(config: Config) -> tuple[Config, str]:
    """Finds RoPE's settings, and the field that names their kind."""
    rope = config.section(
        "rope_scaling" if config.fields.get("rope_scaling") else "rope_parameters"
    )
    return rope, "rope_type" if rope.has("rope_type") else "type"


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
    """Slows the slow waves and keeps the fast ones, with a ramp over the index of the pair."""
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
    if rope.has("attention_factor"):
        return rope.number("attention_factor")
    above, below = (rope.number(n, 0.0, allow_zero=True) for n in ("mscale", "mscale_all_dim"))
    if above and below:
        return _magnitude(factor, above) / _magnitude(factor, below)
    return _magnitude(factor, 1)


def _magnitude(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))
