"""The forms in which a message holds an image. This file needs none of the `vision` extra."""

import os
from dataclasses import dataclass
from typing import Any

IMAGE_PARTS = ("image_url", "input_image", "image")
FIELD = "image_url"
MAX_IMAGE_BYTES = 32 << 20


@dataclass(frozen=True, eq=False)
class Image:
    """A picture: a file's path or bytes, a Pillow image, or an array as [row, column, channel]."""

    source: bytes | str | os.PathLike[str] | Any
