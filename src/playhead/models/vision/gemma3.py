"""Gemma 3's images: each is scaled to one square, whose embeddings attend both ways."""

from math import isqrt
from typing import Any, ClassVar

from playhead.checkpoint.config import Config
from playhead.models.vision.base import BILINEAR, Grid, ImageLayout, Size, Vision, siglip_size


class Gemma3Vision(Vision):
    defaults: ClassVar[dict[str, Any]] = {
        "resample": BILINEAR,
        "size": {"height": 224, "width": 224},
    }
    margin = "\n\n"
    two_way = True

    def read(self, tower: Config) -> None:
        config, processor = self.config, self.processor
        tower = tower.with_defaults({"hidden_size": 768, "image_size": 224, "patch_size": 16})
        processor.expect("do_pan_and_scan", False)
        self.mark = self._token("boi_token", 255999)
        self.end = self._token("eoi_token", 256000)
        self.placeholder = self._token("image_token", 262144)
        self.edge = tower.integer("image_size")
        size = processor.section("size")
        if (size.integer("width"), size.integer("height")) != (self.edge, self.edge):
            processor.refuse("size", f"must be the tower's, {self.edge} by {self.edge}")
        self.most_tokens = config.integer("mm_tokens_per_image", 256)
        self.patches_per_token = (self.edge // tower.integer("patch_size")) ** 2 // self.most_tokens
        self.tower = siglip_size(tower, self.text_width)

    def lay_out(self, size: Size) -> ImageLayout:
        side = isqrt(self.most_tokens)
        return ImageLayout([Size(self.edge, self.edge)], [self.mark, Grid(side, side), self.end])

    def _token(self, name: str, default: int) -> int:
        field = f"{name}_id" if self.config.has(f"{name}_id") else f"{name}_index"
        return self.config.integer(field, default, least=0)
