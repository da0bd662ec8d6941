"""granite-speech's language model: Granite, with audio's embeddings for some tokens."""

from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.models import granite
from playhead.models.model import Media, Model

_TO_TRANSCRIBE = "can you transcribe the speech into a written format?"


def build(config: Config) -> Model:
    text = config.section("text_config")
    text.expect("model_type", "granite")
    text = text.with_fields({"tie_word_embeddings": config.flag("tie_word_embeddings", True)})
    model = granite.build(text, root="language_model.", takes_embeddings=True)
    placeholder = config.integer("audio_token_index", 49155, least=0)
    media = Media(placeholder, config.flag("has_lora_adapter", True), _TO_TRANSCRIBE)
    return replace(model, spare=("encoder.", "projector."), media=media)
