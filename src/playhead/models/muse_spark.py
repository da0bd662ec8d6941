"""Muse Spark's text: Muse Glimmer, with gated residuals, and experts in a narrower space."""

from playhead.checkpoint.config import Config
from playhead.graph.ops import Routing, Term, Value, Weight
from playhead.models import muse_glimmer
from playhead.models.experts import count_experts, route, run_experts
from playhead.models.layer_kinds import read_layer_kinds
from playhead.models.model import Model

_DEFAULTS = muse_glimmer.DEFAULTS | {
    "num_key_value_heads": 16,
    "head_dim": 64,
    "max_position_embeddings": 1048576,
    "rope_theta": 5e5,
    "qk_scale_factor": 5.4730064863875,
    "output_multiplier": 32**-0.5,
    "num_experts_per_tok": 8,
}
_LEAST_KEPT = 1e-3  # Of the residual's variance.


class _MuseSpark(muse_glimmer.MuseGlimmer):
    def layer(self, x: Value, i: int) -> Value:
        name = self.layer_name(i)
        y = self.attention(self.norm(x, f"{name}.input_layernorm"), i)
        x = self.blend(x, self.g.rms(y, self.post_eps), f"{name}.post_attention_residual_gate")
        y = self.feed_forward(self.norm(x, f"{name}.pre_feedforward_layernorm"), i)
        y = self.scaled_then_normed(y, f"{name}.post_feedforward_layernorm", self.width)
        return self.blend(x, y, f"{name}.post_feedforward_residual_gate")

    def blend(self, x: Value, y: Value, name: str) -> Value:
        """Returns sqrt(1 - b²) x + b y, with a learnt b for each channel."""
        temperature = self.config.number("residual_gate_temperature", 0.3)

        def blended(x: Term, y: Term, gate: Term) -> Term:
            b = (gate * (1 / temperature)).sigmoid()
            return (1 - b * b).clamp(low=_LEAST_KEPT).sqrt() * x + b * y

        return self.g.elementwise(blended, x, y, Weight(f"{name}.gate", (self.width,)))

    def scaled_then_normed(self, x: Value, name: str, size: int) -> Value:
        """Returns rms((1 + w) x), for each run of `size` columns."""
        gains = Weight(f"{name}.weight", (x.width,), offset=1, repeats=x.width // size)
        return self.g.rms(self.g.elementwise(lambda x, w: x * w, x, gains), self.post_eps, size)

    def attend(self, q: Value, k: Value, v: Value, i: int) -> Value:
        return self.g.rms(super().attend(q, k, v, i), self.eps, self.head_dim)

    def feed_forward(self, x: Value, i: int) -> Value:
        g, config, name = self.g, self.config, f"{self.layer_name(i)}.mlp"
        if self._is_dense(i):
            return super().feed_forward(x, i)
        count = count_experts(config, "num_local_experts")
        narrow, inner = config.integer("moe_hidden_size"), config.integer("moe_intermediate_size")
        scale = config.number("routed_scaling_factor", 1)
        routing = Routing(sigmoid=True, normalises=True, scale=scale)
        to_route = g.scale(x, config.number("output_multiplier"))
        weights, ids = route(g, to_route, name, config, count, routing)
        x = self.norm(g.linear(x, f"{name}.pre_expert_proj", narrow), f"{name}.pre_expert_norm")
        each = run_experts(g, x, ids, name, count, inner)
        each = self.scaled_then_normed(each, f"{name}.experts.post_expert_norm", narrow)
        return g.linear(g.combine(each, weights), f"{name}.post_expert_proj", self.width)

    def _is_dense(self, i: int) -> bool:
        kinds = read_layer_kinds(self.config, self.layers, ("dense", "sparse"), "mlp_layer_types")
        return bool(kinds) and kinds[i] == "dense"


def build(config: Config) -> Model:
    model = _MuseSpark(config, _DEFAULTS)
    model.config.expect("num_shared_experts", 0)  # The release has it, and Transformers skips it.
    return model.build()
