"""Qwen3: each head's queries and keys are normalised."""

from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.models import qwen2
from playhead.models.dense import DenseDecoder
from playhead.models.model import Model


def build(config: Config) -> Model:
    config = config.with_defaults({**qwen2.DEFAULTS, "head_dim": 128})
    bias = config.flag("attention_bias")
    variant = replace(qwen2.windowed(config), qkv_bias=bias, output_bias=bias, head_norms=True)
    return DenseDecoder(config, variant).build()
