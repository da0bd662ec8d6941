"""Granite: Llama, with a multiplier on the embedding, the scores, the residuals and the logits."""

from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.graph.ops import Value
from playhead.models import llama
from playhead.models.dense import DenseDecoder
from playhead.models.model import Model


class Granite(DenseDecoder):
    """The dense decoder with Granite's four multipliers."""

    def embed(self) -> Value:
        return self.g.scale(super().embed(), self.config.number("embedding_multiplier", 1))

    def score_scale(self) -> float:
        return self.config.number("attention_multiplier", 1)

    def layer(self, x: Value, i: int) -> Value:
        name = self.layer_name(i)
        x = self._add(x, self.attention(self.norm(x, f"{name}.input_layernorm"), i))
        return self._add(x, self.feed_forward(self.norm(x, f"{name}.post_attention_layernorm"), i))

    def logits(self, x: Value) -> Value:
        return self.g.scale(super().logits(x), 1 / self.config.number("logits_scaling", 1))

    def _add(self, residual: Value, x: Value) -> Value:
        return self.g.add(residual, self.g.scale(x, self.config.number("residual_multiplier", 1)))


def build(config: Config, root: str = "", takes_embeddings: bool = False) -> Model:
    variant = replace(llama.biased(config), root=root, takes_embeddings=takes_embeddings)
    return Granite(config.with_defaults(llama.DEFAULTS), variant).build()
