"""Qwen3: each head's queries and keys are normalised."""

from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.models import qwen2
from playhead.models.dense import DenseDecoder, Variant
from playhead.models.model import Model


def build(config: Config) -> Model:
    config = config.with_defaults({**qwen2.DEFAULTS, "head_dim": 128})
    return DenseDecoder(config, variant(config)).build()


def variant(config: Config) -> Variant:
    bias = config.flag("attention_bias")
    return replace(qwen2.windowed(config), qkv_bias=bias, output_bias=bias, head_norms=True)
