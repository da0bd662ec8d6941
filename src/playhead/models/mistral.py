"""Mistral: Llama with a sliding window and no biases."""

from playhead.checkpoint.config import Config
from playhead.models.dense import DenseDecoder, Variant
from playhead.models.model import Model

_DEFAULTS = {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072}


def build(config: Config, root: str = "") -> Model:
    config = config.with_defaults(_DEFAULTS)
    variant = Variant(window=config.integer("sliding_window", 0, least=0), root=root)
    return DenseDecoder(config, variant).build()
