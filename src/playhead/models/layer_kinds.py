"""Reads the lists in which a config gives each layer a kind."""

from collections.abc import Collection

from playhead.checkpoint.config import Config

# As releases spell them. Transformers renames these when it loads a config.
_OLDER_SPELLINGS = {
    "attention": "full_attention",
    "mamba": "linear_attention",
    "deepseek_sparse_attention": "indexed_attention",
}


def read_layer_kinds(
    config: Config, layers: int, known: Collection[str], field: str = "layer_types"
) -> list[str]:
    """Returns each layer's kind in today's spelling, or an empty list if the field is absent."""
    kinds = [_OLDER_SPELLINGS.get(kind, kind) for kind in config.texts(field)]
    if config.has(field) and (len(kinds) != layers or not set(kinds) <= set(known)):
        config.refuse(field, f"must give each layer one of: {', '.join(known)}")
    return kinds
