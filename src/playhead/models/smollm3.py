"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.models import llama
from playhead.models.dense import DenseDecoder
from playhead.models.model import Model
from playhead.models.rope import Rotary, read_rotary

_DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


class _SmolLm3(DenseDecoder):
    def read_rotaries(self) -> list[Rotary | None]:
        rotary = read_rotary(self.config, self.head_dim)
        return [rotary if self._turns(i) else None for i in range(self.layers)]

    def is_windowed(self, i: int) -> bool:
        return not self._turns(i)

    def _turns(self, i: int) -> bool:
        field = "no_rope_layers"  # Despite its name, 1 means RoPE.
        if not self.config.has(field):
            return (i + 1) % self.config.integer("no_rope_layer_interval", 4) != 0
        return bool(self.config.numbers(field, self.layers, allow_zero=True)[i])


def build(config: Config) -> Model:
    window = config.flag("use_sliding_window") and config.integer("sliding_window", 0, least=0)
    variant = replace(llama.biased(config), window=int(window))
    return _SmolLm3(config.with_defaults(_DEFAULTS), variant).build()
