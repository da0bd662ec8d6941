"""What a trainer may ask of an engine, as plain data that any process can send to the core."""

from dataclasses import dataclass
from typing import NamedTuple, get_args

from playhead.errors import RequestError
from playhead.messages import PauseMode

MAX_VERSION_LENGTH = 256


@dataclass(frozen=True)
class UpdateWeights:
    """Replaces the weights with those of a folder."""

    model_path: str
    weight_version: str | None = None  # None: a name is made from the folder's files.
    abort_all_requests: bool = False
    flush_cache: bool = True  # Whether requests that a pause has frozen are computed again.

    def __post_init__(self) -> None:
        if not self.model_path or not self.model_path.isprintable():
            raise RequestError("model_path", "must be the name of a model's folder")
        if self.weight_version is not None:
            _check_version("weight_version", self.weight_version)


@dataclass(frozen=True)
class RenameWeights:
    """Gives the served weights another version."""

    new_version: str
    abort_all_requests: bool = False

    def __post_init__(self) -> None:
        _check_version("new_version", self.new_version)


@dataclass(frozen=True)
class Pause:
    """Holds new requests until `Resume`. The mode says what becomes of the running ones."""

    mode: PauseMode

    def __post_init__(self) -> None:
        if self.mode not in get_args(PauseMode):
            raise RequestError("mode", f"must be one of {', '.join(get_args(PauseMode))}")


@dataclass(frozen=True)
class Resume:
    """Ends a pause."""


@dataclass(frozen=True)
class ForgetMedia:
    """Drops the embeddings of recent images and audio."""


WeightCommand = UpdateWeights | RenameWeights | Pause | Resume | ForgetMedia


class Outcome(NamedTuple):
    """The state of an engine after a command."""

    weight_version: str
    paused_requests: int = 0  # Those that had begun, and will go on after the pause.
    converted: bool = False  # The update's floats were rounded or widened to the served type.


def pause_for(mode: str, clear_cache: bool = True) -> Pause:
    """Reads either engine's name for a mode. `keep` is vLLM's, and has two meanings."""
    if mode == "keep":
        mode = "retract" if clear_cache else "in_place"
    return Pause(mode)  # type: ignore[arg-type]


def _check_version(field: str, version: object) -> None:
    if not (
        isinstance(version, str)
        and 0 < len(version) <= MAX_VERSION_LENGTH
        and version.isprintable()
    ):
        raise RequestError(field, f"must be text of 1 to {MAX_VERSION_LENGTH} printable characters")
