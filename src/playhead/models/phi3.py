"""Phi-3 and Phi-4: projections stored joined, RoPE on part of a head, and LongRoPE."""

from playhead.checkpoint.config import Config
from playhead.graph.ops import Value
from playhead.models.dense import DenseDecoder, Variant
from playhead.models.model import Model
from playhead.models.rope import Rotary, read_long_rotary

_DEFAULTS = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}


class _Phi3(DenseDecoder):
    def __init__(self, config: Config) -> None:
        super().__init__(config, Variant(window=config.integer("sliding_window", 0, least=0)))

    def project_heads(self, x: Value, name: str) -> list[Value]:
        widths = [count * self.head_dim for count in (self.heads, self.key_heads, self.key_heads)]
        return self.g.split(self.g.linear(x, f"{name}.qkv_proj", sum(widths)), widths)

    def mlp(self, x: Value, name: str, inner: int) -> Value:
        g = self.g
        gate, up = g.split(g.linear(x, f"{name}.gate_up_proj", 2 * inner), [inner, inner])
        return g.linear(g.gated(gate, up), f"{name}.down_proj", self.width)

    def read_rotaries(self) -> list[Rotary | None]:
        return [read_long_rotary(self.config, self.head_dim)] * self.layers


def build(config: Config) -> Model:
    return _Phi3(config.with_defaults(_DEFAULTS)).build()
