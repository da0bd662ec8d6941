"""gpt-oss: attention with sinks, and clamped experts in which every linear has a bias."""

from playhead.checkpoint.config import Config
from playhead.graph.ops import Routing, Term, Value
from playhead.models.dense import DenseDecoder, Variant
from playhead.models.experts import count_experts
from playhead.models.model import Model

_DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class _GptOss(DenseDecoder):
    def is_windowed(self, i: int) -> bool:
        return i % 2 == 0

    def attend(self, q: Value, k: Value, v: Value, i: int) -> Value:
        g, name, rotary = self.g, f"{self.layer_name(i)}.self_attn", self.rotaries[i]
        assert rotary
        q, k = (g.rope(x, self.angles[rotary], self.head_dim) for x in (q, k))
        scale, window = self.score_scale(), self.windows[i]
        return g.attention(q, k, v, name, self.key_heads, scale, window, sinks=f"{name}.sinks")

    def feed_forward(self, x: Value, i: int) -> Value:
        g, config, name = self.g, self.config, f"{self.layer_name(i)}.mlp"
        count = count_experts(config, "num_local_experts", "num_experts")
        chosen, inner = config.integer("num_experts_per_tok"), config.integer("intermediate_size")
        if chosen > count:
            config.refuse("num_experts_per_tok", "is more than there are to choose from")
        alpha, limit = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0)
        routing = Routing(normalises=True)
        weights, ids = g.route(x, f"{name}.router", count, chosen, routing, bias=True)

        def project(inputs: Value, kind: str, shape: tuple[int, int]) -> Value:
            modules = [f"{name}.experts.{j}.{kind}" for j in range(count)]
            return g.experts(inputs, ids, modules, shape, bias=True)

        def activation(gate: Term, up: Term) -> Term:
            gate = gate.clamp(high=limit)
            return (up.clamp(-limit, limit) + 1) * (gate * (gate * alpha).sigmoid())

        gate, up = (project(x, kind, (inner, x.width)) for kind in ("gate_proj", "up_proj"))
        hidden = g.elementwise(activation, gate, up, in_mlp=True)
        return g.combine(project(hidden, "down_proj", (x.width, inner)), weights)


def build(config: Config) -> Model:
    has_rope = config.has("rope_parameters") or config.has("rope_scaling")
    config = config.with_defaults(_DEFAULTS | ({} if has_rope else {"rope_parameters": _YARN}))
    bias, window = config.flag("attention_bias", True), config.integer("sliding_window", 0, least=0)
    return _GptOss(config, Variant(qkv_bias=bias, output_bias=bias, window=window)).build()
