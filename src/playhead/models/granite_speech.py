"""granite-speech's language model: Granite, with audio's embeddings for some tokens."""

from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.models import granite
from playhead.models.model import Media, Model

_TO_TRANSCRIBE = "can you transcribe the speech into a written format?"
# Transformers 4 leaves out of a text_config every field that has its default.
_TEXT_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


def build(config: Config) -> Model:
    text = config.section("text_config").with_defaults(_TEXT_DEFAULTS)
    text.expect("model_type", "granite")
    text = text.with_fields({"tie_word_embeddings": config.flag("tie_word_embeddings", True)})
    model = granite.build(text, root="language_model.", takes_embeddings=True)
    field = "audio_token_id" if config.has("audio_token_id") else "audio_token_index"
    placeholder = config.integer(field, 49155, least=0)
    media = Media(placeholder, config.flag("has_lora_adapter", True), _TO_TRANSCRIBE)
    return replace(model, spare=("encoder.", "projector."), media=media)
