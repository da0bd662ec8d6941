"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with an indexer, which selects the keys to attend to."""

from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.models import deepseek
from playhead.models.latent import Mla, SparseMla, read_sharing
from playhead.models.layer_kinds import read_layer_kinds
from playhead.models.model import Model

_V32 = deepseek.V3 | {
    "max_position_embeddings": 163840,
    "index_topk": 2048,
    "index_head_dim": 128,
    "index_n_heads": 64,
}
_GLM = _V32 | {
    "max_position_embeddings": 202752,
    "q_lora_rank": 2048,
    "n_group": 1,
    "topk_group": 1,
    "rms_norm_eps": 1e-5,
    "index_n_heads": 32,
    "indexer_rope_interleave": True,
}


class _Sparse(deepseek.LatentDecoder):
    def __init__(self, config: Config) -> None:
        config.expect("rope_interleave", True)
        config.expect("index_kpool", 1)
        super().__init__(config, deepseek.v3_routing(config))
        # A layer that shares may still store the indexer that it was trained with.
        self._idle = tuple(f"{name}.indexer." for name in self._sharing())

    def build(self) -> Model:
        model = super().build()
        return replace(model, spare=(*model.spare, *self._idle))

    def _with_mtp(self, spare: tuple[str, ...], drafts: int) -> Model:
        return super()._with_mtp((*spare, *self._idle), drafts)

    def _sharing(self) -> list[str]:
        """Names the attention modules that take an earlier one's selection."""
        shared = (i for i, is_shared in enumerate(read_sharing(self.config)) if is_shared)
        return [f"{self.layer_name(i)}.self_attn" for i in shared]

    def read_mla(self) -> Mla:
        """An MTP layer always has its own indexer."""
        sharing = frozenset(self._sharing())
        interleaved = self.config.flag("indexer_rope_interleave")
        return SparseMla(self.config, deepseek.LATENT_EPS, self.rotaries[0], sharing, interleaved)

    def read_windows(self) -> list[int]:
        read_layer_kinds(self.config, self.layers, ("indexed_attention",))
        return [0] * self.layers


def build_v32(config: Config) -> Model:
    return _Sparse(config.with_defaults(_V32)).build()


def build_glm(config: Config) -> Model:
    return _Sparse(config.with_defaults(_GLM)).build()
