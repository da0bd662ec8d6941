"""What the vision families share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from playhead.checkpoint.config import Config

BILINEAR, BICUBIC, LANCZOS = 2, 3, 1  # As Pillow and the processors' configs number them.

_DEFAULTS = {"image_mean": 0.5, "image_std": 0.5, "do_rescale": True, "do_normalize": True}


class Size(NamedTuple):
    """An image's size, in pixels."""

    width: int
    height: int


class Grid(NamedTuple):
    """The embeddings that one run of a tower gives, row after row."""

    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class ImageLayout(NamedTuple):
    """What becomes of an image of some size."""

    sizes: Sequence[Size]  # It is scaled to each in turn.
    parts: Sequence[Grid | int | str]  # In the prompt: embeddings, and ids or text around them.


class TowerSize(NamedTuple):
    """A vision tower's dimensions, from which its memory is planned."""

    layers: int
    width: int
    inner: int  # The MLP's outputs, a gate's included.
    parameters: int  # All that are outside its layers.

    @property
    def weights(self) -> int:
        return self.parameters + self.layers * self.width * (4 * self.width + 2 * self.inner)

    def activations(self, patches: int) -> int:
        """Returns the most numbers that it holds at a time. No attention keeps its scores."""
        return patches * (16 * self.width + 2 * self.inner)


class Vision(ABC):
    """A family's way with images, as its config and its image processor's describe it."""

    defaults: ClassVar[Mapping[str, Any]]  # Of the processor's fields.
    margin: ClassVar[str] = ""  # Text on both sides of an image, which joins the text around it.
    has_axes: ClassVar[bool] = False  # RoPE places its embeddings by row and column.

    two_way = False  # An image's embeddings attend to each other, so one step must hold them.
    mark: int  # The token that the chat template writes for an image.
    placeholder: int  # The token whose places the embeddings take.
    tower: TowerSize
    most_tokens: int  # Of one `Grid`.
    patches_per_token: int

    def __init__(self, config: Config, processor: Config, text_width: int) -> None:
        given = {name: value for name, value in processor.fields.items() if value is not None}
        self.config = config
        self.text_width = text_width
        self.processor = processor = processor.with_fields({**_DEFAULTS, **self.defaults, **given})
        processor.expect("do_resize", True)
        processor.expect("do_center_crop", False)
        processor.expect("resample", *range(6))
        self.resample = processor.integer("resample", least=0)
        self.scale = processor.number("rescale_factor", 1 / 255)
        if not processor.flag("do_rescale"):
            self.scale = 1.0
        self.mean, self.deviation = [0.0], [1.0]
        if processor.flag("do_normalize"):
            self.mean, self.deviation = self._channels("image_mean"), self._channels("image_std")
        self.read(config.section("vision_config"))

    @abstractmethod
    def read(self, tower: Config) -> None:
        """Reads the family's own fields, and sets the attributes above."""

    @abstractmethod
    def lay_out(self, size: Size) -> ImageLayout:
        """Raises `ValueError` for a size that the family cannot take."""

    def _channels(self, field: str) -> list[float]:
        value = self.processor.fields[field]
        listed = self.processor.with_fields(
            {field: value if isinstance(value, list) else [value] * 3}
        )
        return listed.numbers(field, 3, allow_zero=field == "image_mean")[:3]


def siglip_size(tower: Config, projection: int) -> TowerSize:
    """Reads the size of a SigLIP tower. Each of its outputs has `projection` weights after it."""
    width, patch = tower.integer("hidden_size"), tower.integer("patch_size")
    patches = (tower.integer("image_size") // patch) ** 2
    return TowerSize(
        tower.integer("num_hidden_layers", 12),
        width,
        tower.integer("intermediate_size", 3072),
        width * (3 * patch**2 + patches + projection),
    )
