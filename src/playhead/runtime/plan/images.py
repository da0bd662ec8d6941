"""Whether a model is served with images, and the memory that its vision tower then takes."""

import json
from importlib.util import find_spec

from playhead.checkpoint.config import Config
from playhead.checkpoint.folder import Folder
from playhead.errors import ModelError
from playhead.graph.ops import ITEM_BYTES
from playhead.models.model import Model
from playhead.models.vision.base import Vision
from playhead.settings import Settings

VISION_PACKAGES = ("PIL", "torch", "transformers")
EMBEDDING_CACHE_BYTES = 256 << 20

_PROCESSOR = "preprocessor_config.json"
_PROCESS_BYTES = 400 << 20  # Of Python with PyTorch and Transformers.
_PIXEL_BYTES = 8  # Two copies of a decoded image.


def with_images(
    model: Model, folder: Folder, settings: Settings, runs_tower: bool
) -> tuple[Model, str]:
    """Returns the model that takes images. Or else returns it as it is, with the reason.

    A fault in its image processor never keeps a model from serving text, unless a flag caused it.
    """
    if not model.with_vision:
        return model, "this model takes no images"
    if not settings.max_images:
        return model, "this server takes no images (--max-images 0)"
    if runs_tower and not all(map(find_spec, VISION_PACKAGES)):
        return model, "for images, install Playhead with its 'vision' extra"
    try:
        return model.with_vision(_read_processor(folder, settings)), ""
    except ModelError as error:
        if settings.mm_processor_kwargs:
            raise
        return model, f"images cannot be served: {error}"


def _read_processor(folder: Folder, settings: Settings) -> Config:
    file = "processor_config.json"
    fields = folder.read_json(file, optional=True).get("image_processor")
    if not isinstance(fields, dict):
        file, fields = _PROCESSOR, folder.read_json(_PROCESSOR)
    changes = json.loads(settings.mm_processor_kwargs or "{}")
    source = f"{folder.name}: {file}{' with --mm-processor-kwargs' * bool(changes)}"
    return Config(fields | changes, source)


def tower_dtype(activations: str) -> str:
    """Returns a tower's type, given the language model's. Gemma's would overflow in float16."""
    return "bfloat16" if activations == "bfloat16" else "float32"


def tower_bytes(vision: Vision, settings: Settings, context: int, dtype: str, on_host: bool) -> int:
    """Returns the most that a tower takes of the device's memory, while it encodes an image."""
    size, tower = ITEM_BYTES[tower_dtype(dtype)], vision.tower
    working = 4 * tower.activations(min(vision.most_tokens, context) * vision.patches_per_token)
    if on_host:
        working = max(working, settings.max_image_pixels * _PIXEL_BYTES)
        working += _PROCESS_BYTES + EMBEDDING_CACHE_BYTES
    return size * tower.weights + working
