"""Qwen3.5's images: each keeps about its own size, and RoPE gives a token its row and column."""

import math
from typing import Any, ClassVar

from playhead.checkpoint.config import Config
from playhead.models.vision.base import BICUBIC, Grid, ImageLayout, Size, TowerSize, Vision

_MOST_ASPECT_RATIO = 200


class Qwen35Vision(Vision):
    defaults: ClassVar[dict[str, Any]] = {
        "resample": BICUBIC,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    }
    has_axes = True

    def read(self, tower: Config) -> None:
        processor, size = self.processor, self.processor.section("size")
        self.mark = self.placeholder = self.config.integer("image_token_id", 248056, least=0)
        self.patch = tower.integer("patch_size", 16)
        self.merged = tower.integer("spatial_merge_size", 2)
        self.frames = tower.integer("temporal_patch_size", 2)
        tower.expect("deepstack_visual_indexes", [])
        processor.expect("patch_size", self.patch)
        processor.expect("merge_size", self.merged)
        processor.expect("temporal_patch_size", self.frames)
        self.least_pixels = processor.integer("min_pixels", size.integer("shortest_edge", 56**2))
        self.most_pixels = processor.integer("max_pixels", size.integer("longest_edge", 1003520))
        self.patches_per_token = self.merged**2
        self.most_tokens = (
            max(self.least_pixels, self.most_pixels) // (self.patch * self.merged) ** 2
        )

        width = tower.integer("hidden_size", 1152)
        inputs = 3 * self.frames * self.patch**2 + tower.integer("num_position_embeddings", 2304)
        merged = width * self.patches_per_token
        parameters = width * inputs + merged * (merged + self.text_width)
        inner = tower.integer("intermediate_size", 4304)
        self.tower = TowerSize(tower.integer("depth", 27), width, inner, parameters)

    def lay_out(self, size: Size) -> ImageLayout:
        if max(size) > _MOST_ASPECT_RATIO * min(size):
            raise ValueError(f"one side may be at most {_MOST_ASPECT_RATIO} times the other")
        unit, pixels = self.patch * self.merged, size.width * size.height
        columns, rows = (round(edge / unit) for edge in size)
        if columns * rows * unit**2 > self.most_pixels:
            excess = math.sqrt(pixels / self.most_pixels)
            columns, rows = (max(1, math.floor(edge / excess / unit)) for edge in size)
        elif columns * rows * unit**2 < self.least_pixels:
            lack = math.sqrt(self.least_pixels / pixels)
            columns, rows = (math.ceil(edge * lack / unit) for edge in size)
        return ImageLayout([Size(columns * unit, rows * unit)], [Grid(rows, columns)])
