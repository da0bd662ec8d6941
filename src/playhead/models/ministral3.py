"""Ministral 3 and Devstral 2: Mistral, with queries that grow with their position."""

from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.checkpoint.layouts import TOWERS
from playhead.graph.ops import Term, Value
from playhead.models import mistral
from playhead.models.dense import DenseDecoder, Variant
from playhead.models.model import Model
from playhead.models.multimodal import text_part
from playhead.models.rope import Rotary, read_rotary, rope_section

_BETA = "llama_4_scaling_beta"
_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
}


class _Ministral3(DenseDecoder):
    def project_heads(self, x: Value, name: str) -> list[Value]:
        q, k, v = super().project_heads(x, name)
        rope, _ = rope_section(self.config)
        beta = rope.number(_BETA, allow_zero=True)
        period = rope.integer("original_max_position_embeddings")

        def scaled(q: Term, position: Term) -> Term:
            # The half keeps a rounded reciprocal from moving a period's first position.
            periods = ((position + 0.5) * (1 / period)).floor()
            return q * (1 + beta * (1 + periods).log())

        return [self.g.elementwise(scaled, q, "position") if beta else q, k, v]

    def read_rotaries(self) -> list[Rotary | None]:
        rope, _ = rope_section(self.config)
        rest = {n: v for n, v in rope.fields.items() if n not in (_BETA, "max_position_embeddings")}
        config = self.config.with_fields({"rope_parameters": rest, "rope_scaling": None})
        return [read_rotary(config, self.head_dim)] * self.layers


def build(config: Config, root: str = "") -> Model:
    config.expect("layer_types")  # Transformers skips it here, and other engines apply it.
    variant = Variant(window=config.integer("sliding_window", 0, least=0), root=root)
    return _Ministral3(config.with_defaults(_DEFAULTS), variant).build()


def build_wrapped(config: Config) -> Model:
    """Builds the text model of a `mistral3` config, which Mistral Small 3.1 also has."""
    text, root = text_part(config)
    text.expect("model_type", "ministral3", "mistral")
    is_ministral3 = text.text("model_type", "mistral") == "ministral3"
    return replace((build if is_ministral3 else mistral.build)(text, root), spare=TOWERS)
