"""Qwen3-Next: Qwen3.5-MoE, with the delta rule's projections joined and grouped by key head."""

from playhead.checkpoint.config import Config
from playhead.graph.ops import Value
from playhead.models import qwen3_5_moe
from playhead.models.experts import is_sparse_layer
from playhead.models.model import Model


class _Qwen3Next(qwen3_5_moe.Qwen35Moe):
    def project_delta(self, x: Value, name: str) -> tuple[list[Value], Value, Value, Value]:
        g, groups = self.g, self.delta_key_heads
        heads = self.delta_heads // groups
        widths = [self.key_dim, self.key_dim, heads * self.value_dim, heads * self.value_dim]
        qkvz = g.linear(x, f"{name}.in_proj_qkvz", groups * sum(widths))
        ba = g.linear(x, f"{name}.in_proj_ba", groups * 2 * heads, rounds=False)
        q, k, v, z = g.split(qkvz, widths, groups)
        b, a = g.split(ba, [heads, heads], groups)
        return [q, k, v], z, b, a

    def has_experts(self, i: int) -> bool:
        return is_sparse_layer(self.config, i)


def build(config: Config) -> Model:
    return _Qwen3Next(config, qwen3_5_moe.DEFAULTS).build()
