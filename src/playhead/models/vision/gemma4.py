"""Gemma 4's images: each keeps its shape, and is scaled up or down to fill a budget of tokens."""

import math
from typing import Any, ClassVar

from playhead.checkpoint.config import Config
from playhead.models.vision.base import BICUBIC, Grid, ImageLayout, Size, TowerSize, Vision

_BUDGETS = (70, 140, 280, 560, 1120)  # Those that it was trained with.
_TWO_WAY = "use_bidirectional_attention"


class Gemma4Vision(Vision):
    defaults: ClassVar[dict[str, Any]] = {
        "resample": BICUBIC,
        "do_normalize": False,
        "image_mean": 0,
        "image_std": 1,
        "max_soft_tokens": 280,
        "patch_size": 16,
        "pooling_kernel_size": 3,
    }
    two_way_default: ClassVar[str | None] = None

    def read(self, tower: Config) -> None:
        config, processor = self.config, self.processor
        self.mark = self.placeholder = config.integer("image_token_id", 258880, least=0)
        self.start = config.integer("boi_token_id", 255999, least=0)
        self.end = config.integer("eoi_token_id", 258882, least=0)
        self.patch = tower.integer("patch_size", 16)
        self.pooling = tower.integer("pooling_kernel_size", 3)
        processor.expect("patch_size", self.patch)
        processor.expect("pooling_kernel_size", self.pooling)
        processor.expect("max_soft_tokens", *_BUDGETS)
        self.most_tokens = processor.integer("max_soft_tokens")
        text = config.section("text_config").with_defaults({_TWO_WAY: self.two_way_default})
        self.two_way = text.fields[_TWO_WAY] == "vision"
        self.read_tower(tower)

    def read_tower(self, tower: Config) -> None:
        width, inner = tower.integer("hidden_size", 768), tower.integer("intermediate_size", 3072)
        places = 2 * tower.integer("position_embedding_size", 10240)
        parameters = width * (3 * self.patch**2 + places + self.text_width)
        self.tower = TowerSize(
            tower.integer("num_hidden_layers", 16), width, inner * 3 // 2, parameters
        )
        self.patches_per_token = self.pooling**2

    def lay_out(self, size: Size) -> ImageLayout:
        unit, most = self.patch * self.pooling, self.most_tokens
        factor = math.sqrt(most * unit**2 / (size.width * size.height))
        columns, rows = (math.floor(factor * edge / unit) for edge in size)
        if not rows:
            rows, columns = 1, min(size.width // size.height, most)
        elif not columns:
            rows, columns = min(size.height // size.width, most), 1
        parts = self.start, Grid(rows, columns), self.end
        return ImageLayout([Size(columns * unit, rows * unit)], parts)


class Gemma4UnifiedVision(Gemma4Vision):
    """Gemma 4 with no tower: each token is a projection of its own square of pixels."""

    two_way_default = "vision"

    def read_tower(self, tower: Config) -> None:
        width, pixels = tower.integer("mm_embed_dim", 3840), 3 * (self.patch * self.pooling) ** 2
        places = 2 * tower.integer("mm_posemb_size", 1120)
        self.tower = TowerSize(0, width, pixels, width * (pixels + places + self.text_width))
        self.patches_per_token = 1
