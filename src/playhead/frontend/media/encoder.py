"""What the engine asks of an encoder, which turns media into embeddings."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol

from playhead.backends.platforms import Platform
from playhead.checkpoint.tensors import Floats
from playhead.errors import SettingsError
from playhead.runtime.plan.model import ModelSpec
from playhead.settings import Settings

NEEDED = ("av", "python_multipart", "soxr", "torch", "transformers")

Part = Mapping[str, Any]  # Of a message's content.


class Opened(NamedTuple):
    """A part that has been read and checked. Only `encode` is slow."""

    digest: str
    tokens: int
    # Gives a row for each token. Results are reused only under an equal cache salt, so that no
    # tenant can learn from timing what another has sent.
    encode: Callable[[str | None], Floats]


class Encoder(Protocol):
    @property
    def part_types(self) -> tuple[str, ...]: ...

    def open(self, parts: list[Part]) -> list[Opened]:
        """All those of one prompt. A bad one raises `RequestError`."""


def load_encoder(
    configured: ModelSpec, settings: Settings, platform: Platform, threads: int
) -> Encoder | None:
    if not configured.model.media:
        return None
    if not all(map(find_spec, NEEDED)):
        raise SettingsError(
            f"{configured.folder.name} takes audio; install Playhead with its 'speech' extra"
        )
    from playhead.frontend.media.granite_speech import GraniteSpeech

    return GraniteSpeech(configured, settings, platform, threads)
