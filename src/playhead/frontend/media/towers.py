"""Each family's vision tower, as Transformers' modules, and the way that pixels go into it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any, ClassVar

import numpy as np
import torch
from PIL.Image import Image as Picture
from torch import Tensor, nn

from playhead.models.vision.base import Vision
from playhead.models.vision.gemma3 import Gemma3Vision
from playhead.models.vision.gemma4 import Gemma4UnifiedVision, Gemma4Vision
from playhead.models.vision.idefics3 import Idefics3Vision
from playhead.models.vision.qwen3_5 import Qwen35Vision


class Tower(nn.Module, ABC):
    """A tower and its projection, with the modules' names that the checkpoint has."""

    # Prefixes that published checkpoints have, and what Transformers has in their place.
    renamed: ClassVar[Mapping[str, str]] = {}

    def __init__(self, vision: Any) -> None:
        super().__init__()
        self.vision = vision

    def config(self, kind: Any) -> Any:
        return kind.from_dict(
            {k: v for k, v in self.vision.config.fields.items() if "quantiz" not in k}
        )

    @abstractmethod
    def embeddings(self, picture: Picture) -> Iterator[Tensor]:
        """Yields the rows of each grid, for a picture that has been scaled as its layout says."""

    def pixels(self, picture: Picture) -> Tensor:
        """Returns a picture as [row, column, channel], in the tower's range and on its device."""
        vision, weight = self.vision, next(self.parameters())
        levels = (np.arange(256) * vision.scale).astype(np.float32)[:, None]
        table = (levels - np.float32(vision.mean)) / np.float32(vision.deviation)
        pixels = np.broadcast_to(table, (256, 3))[np.asarray(picture), range(3)]
        return torch.from_numpy(pixels).to(weight.device, weight.dtype)


class Idefics3Tower(Tower):
    def __init__(self, vision: Idefics3Vision) -> None:
        super().__init__(vision)
        modeling = _modeling("idefics3")
        config = self.config(modeling.Idefics3Config)
        self.vision_model = modeling.Idefics3VisionTransformer(config.vision_config)
        self.connector = modeling.Idefics3Connector(config)

    def embeddings(self, picture: Picture) -> Iterator[Tensor]:
        for tile in self._tiles(picture):
            hidden = self.vision_model(self.pixels(tile).permute(2, 0, 1)[None]).last_hidden_state
            yield self.connector(hidden)[0]

    def _tiles(self, picture: Picture) -> Iterator[Picture]:
        edge = self.vision.tile
        if max(picture.size) > edge:
            for top in range(0, picture.height, edge):
                for left in range(0, picture.width, edge):
                    yield picture.crop((left, top, left + edge, top + edge))
        yield picture.resize((edge, edge), self.vision.resample)


class Gemma3Tower(Tower):
    renamed: ClassVar[Mapping[str, str]] = {"vision_tower.vision_model.": "vision_tower."}

    def __init__(self, vision: Gemma3Vision) -> None:
        super().__init__(vision)
        modeling = _modeling("gemma3")
        config = self.config(modeling.Gemma3Config)
        self.vision_tower = _modeling("siglip").SiglipVisionModel(config.vision_config)
        self.multi_modal_projector = modeling.Gemma3MultiModalProjector(config)

    def embeddings(self, picture: Picture) -> Iterator[Tensor]:
        hidden = self.vision_tower(self.pixels(picture).permute(2, 0, 1)[None]).last_hidden_state
        yield self.multi_modal_projector(hidden)[0]


class Gemma4Tower(Tower):
    def __init__(self, vision: Gemma4Vision) -> None:
        super().__init__(vision)
        modeling = _modeling("gemma4")
        config = self.config(modeling.Gemma4Config)
        self.vision_tower = modeling.Gemma4VisionModel(config.vision_config)
        self.embed_vision = modeling.Gemma4MultimodalEmbedder(
            config.vision_config, config.text_config
        )

    def embeddings(self, picture: Picture) -> Iterator[Tensor]:
        patches, places = _patches(self.pixels(picture), self.vision.patch)
        yield self.embed_vision(self.vision_tower(patches, places).last_hidden_state)


class Gemma4UnifiedTower(Tower):
    renamed: ClassVar[Mapping[str, str]] = {
        "vision_embedder.": "embed_vision.",
        "embed_vision.embedding_": "embed_vision.multimodal_embedder.embedding_",
    }

    def __init__(self, vision: Gemma4UnifiedVision) -> None:
        super().__init__(vision)
        modeling = _modeling("gemma4_unified")
        config = self.config(modeling.Gemma4UnifiedConfig)
        kind = modeling.Gemma4UnifiedVisionEmbedder
        self.embed_vision = kind(config.vision_config, config.text_config)

    def embeddings(self, picture: Picture) -> Iterator[Tensor]:
        edge = self.vision.patch * self.vision.pooling
        yield self.embed_vision(*_patches(self.pixels(picture), edge)).pooler_output[0]


class Qwen35Tower(Tower):
    """The dense models and those with experts have the same tower."""

    def __init__(self, vision: Qwen35Vision) -> None:
        super().__init__(vision)
        modeling, fields = _modeling("qwen3_5"), vision.config.section("vision_config").fields
        fields = {name: value for name, value in fields.items() if name != "model_type"}
        self.visual = modeling.Qwen3_5VisionModel(modeling.Qwen3_5VisionConfig(**fields))

    def embeddings(self, picture: Picture) -> Iterator[Tensor]:
        patch, merged = self.vision.patch, self.vision.merged
        rows, columns = picture.height // patch, picture.width // patch
        pixels = self.pixels(picture).view(rows // merged, merged, patch, -1, merged, patch, 3)
        # The patches of one token lie together, and each is a still video: [channel, frame, y, x].
        pixels = pixels.permute(0, 3, 1, 4, 6, 2, 5).reshape(rows * columns, 3, 1, patch**2)
        patches = pixels.expand(-1, -1, self.vision.frames, -1).flatten(1)
        grid = torch.tensor([[1, rows, columns]], device=patches.device)
        yield self.visual(patches, grid_thw=grid).pooler_output


_TOWERS: Mapping[type[Vision], type[Tower]] = {
    Idefics3Vision: Idefics3Tower,
    Gemma3Vision: Gemma3Tower,
    Gemma4Vision: Gemma4Tower,
    Gemma4UnifiedVision: Gemma4UnifiedTower,
    Qwen35Vision: Qwen35Tower,
}


def build_tower(vision: Vision) -> Tower:
    """Returns a tower whose weights are still to be set."""
    with import_module("transformers.initialization").no_init_weights():
        return _TOWERS[type(vision)](vision)


def _modeling(family: str) -> Any:
    """Imports one family's modules. Each takes a while, so none is imported at start."""
    return import_module(f"transformers.models.{family}.modeling_{family}")


def _patches(pixels: Tensor, edge: int) -> tuple[Tensor, Tensor]:
    """Returns a picture's squares, row after row, and each one's column and row, as a batch."""
    rows, columns = len(pixels) // edge, pixels.shape[1] // edge
    squares = pixels.view(rows, edge, columns, edge, 3).transpose(1, 2)
    index = torch.arange(rows * columns, device=pixels.device)
    places = torch.stack([index % columns, index // columns], -1)
    return squares.reshape(1, rows * columns, -1), places[None]
