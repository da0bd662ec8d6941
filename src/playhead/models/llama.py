"""Llama 1 to 3, and the many models that use its layout, such as SmolLM2."""

from playhead.checkpoint.config import Config
from playhead.models.dense import DenseDecoder, Variant
from playhead.models.model import Model


def build(config: Config) -> Model:
    config = config.with_defaults({"max_position_embeddings": 2048})
    bias = config.flag("attention_bias")
    variant = Variant(qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias"))
    return DenseDecoder(config, variant).build()
