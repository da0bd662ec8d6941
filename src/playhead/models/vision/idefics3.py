"""SmolVLM's images: square tiles, each named by its row and column, and then the whole, shrunk."""

from typing import Any, ClassVar

from playhead.checkpoint.config import Config
from playhead.models.vision.base import LANCZOS, Grid, ImageLayout, Size, Vision, siglip_size
from playhead.step import round_up

_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"
_LONGEST_EDGE = 4096


class Idefics3Vision(Vision):
    defaults: ClassVar[dict[str, Any]] = {
        "resample": LANCZOS,
        "size": {"longest_edge": 4 * 364},
        "max_image_size": {"longest_edge": 364},
        "do_image_splitting": True,
    }

    def read(self, tower: Config) -> None:
        config, processor = self.config, self.processor
        tower = tower.with_defaults({"hidden_size": 1152, "image_size": 224, "patch_size": 32})
        self.mark = self.placeholder = config.integer("image_token_id", 128257, least=0)
        self.edge = processor.section("size").integer("longest_edge")
        self.tile = processor.section("max_image_size").integer("longest_edge")
        self.splits = processor.flag("do_image_splitting")
        shrinking = config.integer("scale_factor", 2)
        side, left = divmod(self.tile // tower.integer("patch_size"), shrinking)
        if left or not side:
            processor.refuse("max_image_size", "must hold whole groups of scale_factor patches")
        self.grid = Grid(side, side)
        self.most_tokens, self.patches_per_token = self.grid.tokens, shrinking**2
        self.tower = siglip_size(tower, self.patches_per_token * self.text_width)

    def lay_out(self, size: Size) -> ImageLayout:
        def both_ways(long: int, short: int) -> Size:
            return Size(long, short) if size.width >= size.height else Size(short, long)

        def shorter(long: int, like: Size) -> int:
            """Keeps an aspect ratio, rounded as Transformers rounds it."""
            ratio = like.width / like.height
            return int(long / ratio if like.width >= like.height else long * ratio)

        fitted = both_ways(self.edge, max(1, round_up(shorter(self.edge, size), 2)))
        if self.edge > _LONGEST_EDGE:
            fitted = both_ways(_LONGEST_EDGE, max(1, shorter(_LONGEST_EDGE, fitted)))
        tiled = Size(self.tile, self.tile)
        if self.splits:
            long = round_up(max(fitted), self.tile)
            tiled = both_ways(long, round_up(max(1, shorter(long, fitted)), self.tile))

        parts: list[Grid | int | str] = []
        text = ""
        if max(tiled) > self.tile:
            for row in range(tiled.height // self.tile):
                for column in range(tiled.width // self.tile):
                    parts += [f"{text}{_AROUND}<row_{row + 1}_col_{column + 1}>", self.grid]
                    text = ""
                text = "\n"
            text = "\n\n"
        return ImageLayout([fitted, tiled], [*parts, text + _AROUND + _WHOLE, self.grid, _AROUND])
