"""The two sets of names that GLM-5.3-Flash and DeepSeek-V4 each have: the hub's and Transformers'.

The graphs have GLM's as it is published, and DeepSeek-V4's modules as Transformers holds them.
"""

import re
from collections.abc import Iterator, Mapping

from playhead.checkpoint.tensors import StoredTensor

_Rules = list[tuple[re.Pattern[str], str]]


def _rules(replacements: Mapping[str, str]) -> _Rules:
    return [(re.compile(pattern), new) for pattern, new in replacements.items()]


_HYPER_CONNECTED = re.compile(r"\.(hc_attn_fn|attn_hc\.fn)$")
_RULES = _rules(
    {
        r"\.(attn|ffn)_hc\.(fn|base|scale)$": r".hc_\1_\2",
        r"^(?:model\.)?hc_head(?:\.hc)?_(fn|base|scale)$": r"model.hc_head_\1",
        r"\.index_kpool_compress_gate$": r"\g<0>.weight",
    }
)
_IS_V4_AS_PUBLISHED = re.compile(r"\.attn\.wq_a\.")
_V4_RULES = _rules(
    {
        r"^(?:model\.)?embed\.": "model.embed_tokens.",
        r"^head\.": "lm_head.",
        r"\.attn_norm\.": ".input_layernorm.",
        r"\.ffn_norm\.": ".post_attention_layernorm.",
        r"\.attn\.": ".self_attn.",
        r"\.ffn\.": ".mlp.",
        r"\.gate\.bias$": ".gate.e_score_correction_bias",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
        r"\.w([qo]_[ab]|kv|gate)\.": r".\1_proj.",
        r"\.q_norm\.": ".q_a_norm.",
        r"(\.compressor|\.self_attn)\.norm\.": r"\1.kv_norm.",
        r"\.attn_sink$": ".sinks",
        r"\.ape$": ".position_bias",
        r"\.indexer\.weights_proj\.": ".indexer.scorer.weights_proj.",
        r"\.self_attn\.indexer\.(compressor\.)?": ".self_attn.compressor.indexer.",
        r"_proj\.scale$": "_proj.weight_scale_inv",
    }
)
_JOINED_FILTERS = ".self_attn.conv1d.weight"


def respelled(stored: Mapping[str, StoredTensor]) -> Iterator[tuple[str, StoredTensor]]:
    """Yields the tensors of those two families under the graphs' names, and others' as they are."""
    if not any(map(_HYPER_CONNECTED.search, stored)):
        yield from stored.items()
        return
    rules = _V4_RULES + _RULES if any(map(_IS_V4_AS_PUBLISHED.search, stored)) else _RULES
    for stored_name, tensor in stored.items():
        name = without_forget_gate(stored_name)
        for pattern, new in rules:
            name = pattern.sub(new, name)
        if name.endswith(_JOINED_FILTERS) and tensor.size and tensor.shape[:1] >= (3,):
            yield from _filters_apart(name, tensor)
        else:
            yield name, tensor


def without_forget_gate(name: str) -> str:
    """Leaves out the module that Transformers puts around the parts of GLM's decay."""
    return name.replace(".self_attn.forget_gate.", ".self_attn.")


def _filters_apart(name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    module, count = name.removesuffix("conv1d.weight"), tensor.shape[0]
    for i, kind in enumerate("qkv"):
        yield f"{module}{kind}_conv1d.weight", tensor.rows(i * count // 3, (i + 1) * count // 3)
