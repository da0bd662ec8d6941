"""Llama 1 to 3, and the many models that use its layout, such as SmolLM2."""

from playhead.checkpoint.config import Config
from playhead.models.dense import DenseDecoder, Variant
from playhead.models.model import Model

DEFAULTS = {"max_position_embeddings": 2048}


def build(config: Config) -> Model:
    return DenseDecoder(config.with_defaults(DEFAULTS), biased(config)).build()


def biased(config: Config) -> Variant:
    bias = config.flag("attention_bias")
    return Variant(qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias"))
