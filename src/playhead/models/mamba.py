"""The Mamba-2 layer that hybrid models put in the place of attention."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

from playhead.checkpoint.config import Config
from playhead.graph.ops import Value, Weight
from playhead.graph.ops.recurrent import MOST_TAPS
from playhead.graph.recorder import Recorder

_NO_LIMIT = (None, math.inf, {"__float__": "Infinity"})


class MambaFields(NamedTuple):
    """What a family's config calls each of the layer's settings."""

    heads: str
    head_dim: str
    groups: str
    state_size: str
    taps: str
    conv_bias: str
    bias: str
    step_limits: str = "time_step_limit"


@dataclass(frozen=True)
class Mamba:
    """The sizes of a Mamba-2 layer."""

    heads: int
    head_dim: int
    groups: int
    state_size: int
    taps: int
    conv_bias: bool
    bias: bool  # Of both projections.
    step_limits: tuple[float, float]

    @classmethod
    def read(cls, config: Config, fields: MambaFields) -> Self:
        heads, groups = config.integer(fields.heads), config.integer(fields.groups)
        if heads % groups:
            config.refuse(fields.groups, f"must divide {fields.heads}")
        if not 1 < (taps := config.integer(fields.taps, 4)) <= MOST_TAPS:
            config.refuse(fields.taps, f"must be from 2 to {MOST_TAPS}")
        return cls(
            heads,
            config.integer(fields.head_dim),
            groups,
            config.integer(fields.state_size),
            taps,
            config.flag(fields.conv_bias, True),
            config.flag(fields.bias),
            _read_step_limits(config, fields.step_limits),
        )

    def record(self, g: Recorder, x: Value, name: str, eps: float) -> Value:
        inner = self.heads * self.head_dim
        widths = [inner, inner + 2 * self.groups * self.state_size, self.heads]
        z, xbc, dt = g.split(g.linear(x, f"{name}.in_proj", sum(widths), self.bias), widths)
        xbc = g.conv([xbc], f"{name}.conv1d", self.taps, self.conv_bias)
        y = g.mamba2(xbc, dt, name, self.groups, self.head_dim, self.step_limits)
        y = self._norm(g, g.gated(z, y), f"{name}.norm", eps)
        return g.linear(y, f"{name}.out_proj", x.width, self.bias)

    def _norm(self, g: Recorder, x: Value, name: str, eps: float) -> Value:
        """Normalises each group alone. The gains span them all."""
        if self.groups == 1:
            return g.rms_norm(x, name, eps)
        gains = Weight(f"{name}.weight", (x.width,))
        return g.elementwise(lambda x, w: x * w, g.rms(x, eps, x.width // self.groups), gains)


def _read_step_limits(config: Config, field: str) -> tuple[float, float]:
    """JSON has no infinity, so configs spell it in several ways."""
    if not config.has(field):
        return 0, math.inf
    limits = config.fields[field]
    is_open = isinstance(limits, list) and len(limits) == 2 and limits[1] in _NO_LIMIT
    given = config.with_fields({field: limits[:1]}) if is_open else config
    found = given.numbers(field, allow_zero=True) + [math.inf] * is_open
    if len(found) != 2 or found[0] > found[1]:
        config.refuse(field, "must be the least step and the greatest")
    return found[0], found[1]
