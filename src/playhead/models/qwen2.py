"""Qwen2 and Qwen2.5: biases on queries, keys and values, and a window on the upper layers."""

from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.models.dense import DenseDecoder, Variant
from playhead.models.model import Model

DEFAULTS = {"num_key_value_heads": 32, "sliding_window": 4096, "max_position_embeddings": 32768}


def build(config: Config) -> Model:
    config = config.with_defaults(DEFAULTS)
    return DenseDecoder(config, replace(windowed(config), qkv_bias=True)).build()


def windowed(config: Config) -> Variant:
    if not config.flag("use_sliding_window"):
        return Variant()
    return Variant(
        window=config.integer("sliding_window", 0, least=0),
        first_windowed_layer=config.integer("max_window_layers", 28, least=0),
    )
