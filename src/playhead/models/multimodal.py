"""Models whose config may describe vision and audio towers, beside the text model."""

from collections.abc import Callable
from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.models.model import Model
from playhead.models.vision.base import Size, Vision


def text_part(config: Config) -> tuple[Config, str]:
    """Returns the text model's config, and what its modules' names start with."""
    if not config.has("text_config"):
        return config, ""
    text = config.section("text_config")
    if config.has("tie_word_embeddings"):  # The head is the outer model's.
        text = text.with_fields({"tie_word_embeddings": config.flag("tie_word_embeddings")})
    return text, "language_model."


def seeing(config: Config, kind: type[Vision], build: Callable[[Vision | None], Model]) -> Model:
    """Builds the model for text alone, with a way to build it for images if it has a tower."""
    model = build(None)
    if not (config.has("text_config") and config.has("vision_config")):
        return model

    def with_vision(processor: Config) -> Model:
        vision = kind(config, processor, text_width=model.graph.body[0].outputs[0].width)
        around = [part for part in vision.lay_out(Size(1, 1)).parts if isinstance(part, int)]
        if max(vision.placeholder, vision.mark, *around) >= model.graph.vocab:
            config.section("text_config").refuse("vocab_size", "leaves out an image's tokens")
        return replace(build(vision), vision=vision)

    return replace(model, with_vision=with_vision)
