"""Finds the text model in a config that may also describe vision and audio towers."""

from playhead.checkpoint.config import Config


def text_part(config: Config) -> tuple[Config, str]:
    """Returns the text model's config, and what its modules' names start with."""
    if not config.has("text_config"):
        return config, ""
    text = config.section("text_config")
    if config.has("tie_word_embeddings"):  # The head is the outer model's.
        text = text.with_fields({"tie_word_embeddings": config.flag("tie_word_embeddings")})
    return text, "language_model."
