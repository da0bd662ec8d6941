"""Lays out and checks a prompt's images, and has a vision tower make their embeddings."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from playhead.adapters.tower import TowerAdapter
from playhead.checkpoint.tensors import Floats
from playhead.errors import EngineError, ModelError, RequestError
from playhead.frontend.media.encoder import IsUnwanted, OpenedPart, Part
from playhead.frontend.media.fetching import Fetcher
from playhead.frontend.media.image import FIELD
from playhead.frontend.media.tower_spec import TowerSpec
from playhead.frontend.text.tokenizer import Tokenizer
from playhead.frontend.workers import yield_point
from playhead.models.vision.base import Grid, ImageLayout, Vision
from playhead.runtime.plan.images import EMBEDDING_CACHE_BYTES
from playhead.runtime.plan.model import ModelSpec
from playhead.settings import Settings
from playhead.step import Supplied


class TowerRunner(Protocol):
    """Decodes images and runs a vision tower, which it loads for the first one."""

    spec: TowerSpec  # It is read again after `close`.

    def run(
        self, file: bytes, layout: ImageLayout, adapter: TowerAdapter | None, unwanted: IsUnwanted
    ) -> list[Floats]:
        """Returns the embeddings of each of the layout's grids."""

    def close(self) -> None: ...


class ImageEncoder:
    """The `Encoder` of images."""

    cache_bytes = EMBEDDING_CACHE_BYTES

    def __init__(
        self, vision: Vision, tokenizer: Tokenizer, settings: Settings, tower: TowerRunner
    ) -> None:
        self.tower = tower
        self._vision = vision
        self._tokenizer = tokenizer
        self._settings = settings

    def open(self, parts: list[Part], adapter: TowerAdapter | None) -> list[OpenedPart]:
        from playhead.frontend.media.image_files import measure, read_file  # It imports Pillow.

        most_pixels = self._settings.max_image_pixels
        fetcher = Fetcher(self._settings.allowed_media_domains or ())
        opened = []
        for number, part in enumerate(parts, 1):
            yield_point()
            which = f" (image {number} of {len(parts)})" if len(parts) > 1 else ""
            try:
                file = read_file(part, fetcher, most_pixels)
                layout = self._vision.lay_out(measure(file, most_pixels))
            except RequestError as error:
                raise RequestError(FIELD, error.problem + which) from error
            except ValueError as error:
                raise RequestError(FIELD, f"{error}{which}") from error
            opened.append(self._place(file, layout, adapter, which))
        return opened

    def stage(self, spec: ModelSpec) -> Callable[[], None]:
        staged = self.tower.spec.with_weights_of(spec.folder)

        def install() -> None:
            self.tower.close()
            self.tower.spec = staged

        return install

    def close(self) -> None:
        self.tower.close()

    def _place(
        self, file: bytes, layout: ImageLayout, adapter: TowerAdapter | None, which: str
    ) -> OpenedPart:
        ids: list[int] = []
        grids: dict[int, Grid] = {}  # By the position of the first token.
        for part in layout.parts:
            if isinstance(part, Grid):
                grids[len(ids)] = part
                ids += [self._vision.placeholder] * part.tokens
            elif isinstance(part, str):
                ids += self._tokenizer.encode(part, add_special_tokens=False)
            else:
                ids.append(part)
        ranges = [(start, start + grid.tokens) for start, grid in grids.items()]
        digest = hashlib.sha256(file).hexdigest() + (adapter.digest if adapter else "")
        encode = partial(self._encode, file, layout, adapter, grids, which)
        return OpenedPart(digest, ids, ranges if self._vision.two_way else (), encode)

    def _encode(
        self,
        file: bytes,
        layout: ImageLayout,
        adapter: TowerAdapter | None,
        grids: dict[int, Grid],
        which: str,
        is_unwanted: IsUnwanted,
    ) -> Sequence[Supplied]:
        try:
            results = self.tower.run(file, layout, adapter, is_unwanted)
        except RequestError as error:
            raise RequestError(error.field, error.problem + which) from error
        except ModelError as error:
            raise RequestError(FIELD, f"images cannot be served: {error}") from error
        pairs = zip(grids.items(), results, strict=True)
        return [self._supplied(start, grid, rows) for (start, grid), rows in pairs]

    def _supplied(self, start: int, grid: Grid, rows: Floats) -> Supplied:
        """Keys the prefix cache by the embeddings themselves, so any file of these pixels hits."""
        if rows.shape != (grid.tokens, self._vision.text_width) or not np.isfinite(rows).all():
            raise EngineError("the vision tower's result has the wrong shape, or is not finite")
        digest = hashlib.sha256(repr(grid).encode())
        digest.update(rows.data)
        positions = None
        if self._vision.has_axes:  # Time, height and width.
            positions = np.indices((1, *grid), np.int32).reshape(3, -1).T
        return Supplied(start, digest.hexdigest(), rows, positions)
