"""Drafters that were trained on one model's hidden states, and that join that model's graphs."""

from playhead.checkpoint.config import Config
from playhead.errors import SettingsError
from playhead.models.drafters import dflash, eagle3
from playhead.models.model import Model

_METHODS = {"EAGLE3": eagle3, "DFLASH": dflash}


def drafter_method(config: Config) -> str | None:
    """Returns the `--speculative-algorithm` that a folder's config is a drafter for, if any."""
    return next((name for name, file in _METHODS.items() if file.describes(config)), None)


def with_drafter(target: Model, config: Config, method: str, drafts: int) -> Model:
    """Returns the target with the drafter's layers in its pages, and a graph that drafts."""
    if (found := drafter_method(config)) not in (None, method):
        raise SettingsError(
            f"--speculative-algorithm {method}: the draft model is for {found}; use that instead"
        )
    if not found:
        known = ", ".join(_METHODS[method].ARCHITECTURES)
        config.refuse("architectures", f"is not supported by {method}, which takes {known}")
    joined: Model = _METHODS[method].join(target, config, drafts)
    return joined
