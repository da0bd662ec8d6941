"""SmolVLM and Idefics3: Llama, with an image's embeddings for some tokens."""

from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.models import llama
from playhead.models.dense import DenseDecoder
from playhead.models.model import Model
from playhead.models.multimodal import seeing
from playhead.models.vision.base import Vision
from playhead.models.vision.idefics3 import Idefics3Vision

# Transformers 4 leaves out of a text_config every field that has its default.
_TEXT_DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


def build(config: Config) -> Model:
    text = config.section("text_config").with_defaults(_TEXT_DEFAULTS)
    text.expect("model_type", "llama")
    text = text.with_fields({"tie_word_embeddings": config.flag("tie_word_embeddings")})

    def build_text(vision: Vision | None) -> Model:
        variant = replace(llama.biased(text), root="language_model.", takes_embeddings=bool(vision))
        return replace(DenseDecoder(text, variant).build(), spare=("vision_model.", "connector."))

    return seeing(config, Idefics3Vision, build_text)
