"""Playhead serves open language models, and every step is a replay.

The names in `__all__`, as `docs/python.md` describes them, are the public API. The subpackages are
internal.
"""

from typing import TYPE_CHECKING

from playhead.errors import (
    EngineError,
    ModelError,
    OverloadedError,
    ParseError,
    PlayheadError,
    RequestError,
    SettingsError,
    UnknownAdapterError,
)
from playhead.frontend.choosing import Decision
from playhead.frontend.media.audio import Audio
from playhead.frontend.media.image import Image
from playhead.frontend.model_tokenizer import ModelTokenizer
from playhead.frontend.outputs import AdapterInfo, Completion, Output
from playhead.frontend.params import SamplingParams
from playhead.frontend.pooling import PoolingParams
from playhead.frontend.prompts import Infill
from playhead.frontend.text.template import Chat
from playhead.settings import Settings
from playhead.step import ScoredToken

if TYPE_CHECKING:
    from playhead.engine.async_engine import AsyncEngine
    from playhead.engine.engine import Engine
else:

    def __getattr__(name: str) -> type:
        """Late, so that `make gpu-check` runs where the server's packages are not installed."""
        if name not in ("AsyncEngine", "Engine"):
            raise AttributeError(f"module 'playhead' has no attribute {name!r}")
        from playhead.engine.async_engine import AsyncEngine
        from playhead.engine.engine import Engine

        return Engine if name == "Engine" else AsyncEngine


__all__ = [
    "AdapterInfo",
    "AsyncEngine",
    "Audio",
    "Chat",
    "Completion",
    "Decision",
    "Engine",
    "EngineError",
    "Image",
    "Infill",
    "ModelError",
    "ModelTokenizer",
    "Output",
    "OverloadedError",
    "ParseError",
    "PlayheadError",
    "PoolingParams",
    "RequestError",
    "SamplingParams",
    "ScoredToken",
    "Settings",
    "SettingsError",
    "UnknownAdapterError",
]
