"""The models that are checked and measured, and the choices that one run of a model has."""

from dataclasses import dataclass, field, replace
from typing import Any

from playhead import Settings

GROUP = 128  # Inputs that share a scale.
# For `backends.triton.tiles` in the interpreter, which runs programs one by one, idle ones too.
# With these, toy steps split their keys and expand MLA's latents as real ones do.
TINY_TILES = {"PROGRAMS": 16, "LEAST_KEYS": 16, "ABSORBED_SPAN": 4}


@dataclass(frozen=True)
class Form:
    model_type: str
    sizes: dict[str, Any]
    quantization: dict[str, Any] | None = None
    dtype: str = "bfloat16"
    adapters: int = 0  # It is measured without adapters, and then with so many in use.
    by_layer: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # Lists that repeat.
    settings: dict[str, Any] = field(default_factory=dict)
    context: int = 1024  # About that of each stream that decodes.

    @property
    def is_fp8(self) -> bool:
        return (self.quantization or {}).get("quant_method") == "fp8"


@dataclass(frozen=True)
class Load:
    """A step in which each of some streams computes `tokens`, after `cached` are in its cache."""

    streams: int
    tokens: int
    cached: int = 0


CHECKS = ("accuracy", "determinism")  # Each starts an engine of its own.

LOADS = {
    "decode-1": Load(1, 1),
    "decode-64": Load(64, 1),
    "decode-256": Load(256, 1),
    "prefill": Load(1, 8192),
}
_DECODED = 32  # Decode starts so far before its form's context, and goes on for some tens of steps.
_TINY_LOADS = dict(
    zip(LOADS, (Load(1, 1, 16), Load(2, 1, 16), Load(3, 1, 16), Load(1, 8)), strict=True)
)


@dataclass(frozen=True)
class Case:
    """One form as it is run."""

    name: str  # In `FORMS`.
    device: str
    layers: int | None = None  # None: all that the model has.
    tiny: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # They override the form's.
    loads: tuple[str, ...] = tuple(LOADS)
    all_buckets: bool = False  # Or only those that the loads need, which start sooner.
    profiles: bool = True  # Whether each load's slowest kernels are listed.
    checks: tuple[str, ...] = CHECKS

    @property
    def form(self) -> Form:
        return FORMS[self.name]

    @property
    def dtype(self) -> str:
        """Triton's interpreter truncates to bfloat16 where a GPU rounds, so it gets float16."""
        return "float16" if self.tiny else self.form.dtype

    def load(self, name: str) -> Load:
        load = (_TINY_LOADS if self.tiny else LOADS)[name]
        if self.tiny or load.tokens > 1:
            return load
        return replace(load, cached=self.form.context - _DECODED)

    @property
    def overrides(self) -> dict[str, Any]:
        """The fields of `Settings` that take the place of a run's own."""
        return self.form.settings | self.settings

    @property
    def has_fp8_cache(self) -> bool:
        return Settings(**self.overrides).has_fp8_cache

    def config(self) -> dict[str, Any]:
        fields = dict(self.form.sizes)
        if self.tiny:
            fields |= {name: size for name, size in _TINY.items() if fields.get(name)}
        layers = fields["num_hidden_layers"] = self.layers or fields["num_hidden_layers"]
        fields |= {name: [*each * layers][:layers] for name, each in self.form.by_layer.items()}
        if "linear_num_key_heads" in fields:  # Three recurrent layers in four, and one of two.
            period = ["linear_attention"] * min(3, max(1, layers - 1)) + ["full_attention"]
            fields["layer_types"] = (period * layers)[:layers]
        if "kv_lora_rank" in fields:
            fields["num_key_value_heads"] = fields["num_attention_heads"]
        if {"first_k_dense_replace", "moe_intermediate_size"} <= fields.keys():
            fields["first_k_dense_replace"] = min(fields["first_k_dense_replace"], layers - 1)
        return fields | {"max_position_embeddings": 16384}


def _sizes(
    vocab: int, hidden: int, inner: int, layers: int, heads: int, key_heads: int
) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
    }


_QWEN3_1_7B = _sizes(151936, 2048, 6144, 28, 16, 8) | {"head_dim": 128, "tie_word_embeddings": True}
_LLAMA3_1_8B = _sizes(128256, 4096, 14336, 32, 32, 8)
_QWEN2_5_14B = _sizes(152064, 5120, 13824, 48, 40, 8)
_GEMMA3_4B = _sizes(262208, 2560, 10240, 34, 8, 4) | {
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 1024,
}
_DEEPSEEK_V2_LITE = _sizes(102400, 2048, 10944, 27, 16, 16) | {
    "first_k_dense_replace": 1,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 64,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
}
_QWEN3_30B_A3B = _sizes(151936, 2048, 6144, 48, 32, 4) | {
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_QWEN3_5_9B = _sizes(248320, 4096, 12288, 32, 16, 4) | {
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_GPT_OSS_20B = _sizes(201088, 2880, 2880, 24, 64, 8) | {
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
}

# These have a large model's attention or recurrent layers, as one rank of four holds them if they
# have many heads. Their MLPs are small, since other forms have those.
_DEEPSEEK_V32 = _sizes(32000, 7168, 2048, 2, 32, 32) | {
    "first_k_dense_replace": 1000,
    "n_routed_experts": 8,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}
_GLM5_3_FLASH = _DEEPSEEK_V32 | {
    "hidden_size": 4096,
    "num_attention_heads": 16,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_kpool": 4,
    "linear_num_heads": 16,
    "linear_head_dim": 128,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "pad_token_id": 0,
}
_DEEPSEEK_V4_FLASH = _sizes(32000, 4096, 2048, 2, 16, 1) | {
    "head_dim": 512,
    "q_lora_rank": 1024,
    "qk_rope_head_dim": 64,
    "o_groups": 2,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "num_hash_layers": 0,
    "n_routed_experts": 8,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
}
_NEMOTRON3_NANO = _sizes(32000, 2688, 1856, 2, 32, 2) | {
    "head_dim": 128,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "chunk_size": 32,  # Only Transformers reads it, and takes much memory for a large one.
}
_WINDOWS = {"layer_types": ("sliding_attention", "full_attention")}
_MAMBA_LAYERS = {"layers_block_type": ("linear_attention", "full_attention")}
_GLM_LAYERS = {
    "layer_types": ("linear_attention", "indexed_attention"),
    "indexer_types": ("full",),
    "mlp_layer_types": ("dense",),
}
_V4_LAYERS: dict[str, tuple[Any, ...]] = {"compress_ratios": (4, 128)}

_TINY = _sizes(300, 128, 128, 1, 2, 1) | {
    **dict.fromkeys(("head_dim", "query_pre_attn_scalar", "kv_lora_rank"), 64),
    **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 16),
    **dict.fromkeys(("n_routed_experts", "num_experts", "num_local_experts"), 4),
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "sliding_window": 6,
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
    "linear_num_key_heads": 1,
    **dict.fromkeys(("linear_num_value_heads", "linear_num_heads", "n_groups"), 2),
    **dict.fromkeys(("linear_head_dim", "mamba_head_dim", "ssm_state_size", "index_head_dim"), 16),
    **dict.fromkeys(("mamba_num_heads", "index_topk"), 4),
    **dict.fromkeys(("q_lora_rank", "o_lora_rank"), 32),
    "index_n_heads": 16,
    "index_kpool": 2,
    "hc_sinkhorn_iters": 3,
}

_GPTQ = {"quant_method": "gptq", "group_size": GROUP, "sym": True}
_AWQ = {"quant_method": "awq", "group_size": GROUP, "bits": 4, "zero_point": True}
_FP8 = {"quant_method": "fp8"}  # With a scale for each output.
_FP8_BLOCKS = _FP8 | {"weight_block_size": [GROUP, GROUP]}
_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}
_MXFP4 = _NVFP4 | {"quant_algo": "W4A8_MXFP4_FP8", "exclude_modules": ["lm_head", "*self_attn*"]}
_FP8_CACHE = {"kv_cache_dtype": "fp8_e4m3"}

# The checked forms have real widths. With fewer words and experts they all fit one GPU at once.
_FEW_WORDS = {"vocab_size": 32000}
_SMALL_QWEN3 = _QWEN3_1_7B | _FEW_WORDS
# The end of the last layer never runs on many rows, so the first layer needs experts too.
_SMALL_DEEPSEEK = _DEEPSEEK_V2_LITE | {"n_routed_experts": 32, "first_k_dense_replace": 0}
_SMALL_QWEN3_MOE = _QWEN3_30B_A3B | _FEW_WORDS | {"num_experts": 32}
_FEW_KEYS = {"index_topk": 256}  # So that most of the long prompts' keys are left out.

# Between them they reach every kind of layer and of weight.
CHECKED_FORMS = {
    "bf16": Form("qwen3", _QWEN3_1_7B),
    "awq": Form("qwen2", _QWEN2_5_14B | _FEW_WORDS, _AWQ, "float16"),
    "fp8-blocks": Form("qwen3", _SMALL_QWEN3, _FP8_BLOCKS),
    "mla": Form("deepseek_v2", _SMALL_DEEPSEEK | _FEW_WORDS),
    "fp8": Form("qwen3", _SMALL_QWEN3, _FP8),
    "window": Form("gemma3_text", _GEMMA3_4B | _FEW_WORDS, by_layer=_WINDOWS),
    "experts": Form("qwen3_moe", _SMALL_QWEN3_MOE, _AWQ),
    "hybrid": Form("qwen3_5_text", _QWEN3_5_9B | _FEW_WORDS),
    "sparse": Form("deepseek_v32", _DEEPSEEK_V32 | _FEW_KEYS),
    "streams": Form("glm5_next_text", _GLM5_3_FLASH | _FEW_KEYS, by_layer=_GLM_LAYERS),
    "mamba": Form("nemotron_h", _NEMOTRON3_NANO, by_layer=_MAMBA_LAYERS),
    "mxfp4": Form(
        "gpt_oss", _GPT_OSS_20B | _FEW_WORDS | {"num_local_experts": 8}, _MXFP4, by_layer=_WINDOWS
    ),
    "nvfp4": Form("qwen3_moe", _SMALL_QWEN3_MOE, _NVFP4),
    "fp8-cache": Form("qwen3", _SMALL_QWEN3, settings=_FP8_CACHE),
    "fp8-latents": Form(
        "deepseek_v2", _SMALL_DEEPSEEK | _FEW_WORDS | {"n_routed_experts": 8}, settings=_FP8_CACHE
    ),
    "int4": Form("qwen3", _SMALL_QWEN3, _GPTQ | {"bits": 4}),
    "int8": Form("qwen3", _SMALL_QWEN3, _GPTQ | {"bits": 8}),
}
MEASURED_FORMS = {
    "8b-bf16": Form("llama", _LLAMA3_1_8B),
    "14b-awq": Form("qwen2", _QWEN2_5_14B, _AWQ, "float16", adapters=8),
    "v2-lite": Form("deepseek_v2", _DEEPSEEK_V2_LITE),
    "9b-hybrid": Form("qwen3_5_text", _QWEN3_5_9B),
    "8b-fp8": Form("llama", _LLAMA3_1_8B, _FP8_BLOCKS),
}
# With these, `--kernels` reaches every kind of op and of weight.
KERNEL_FORMS = MEASURED_FORMS | {
    "8b-nvfp4": Form("llama", _LLAMA3_1_8B | _FEW_WORDS, _NVFP4, settings=_FP8_CACHE),
    "gpt-oss": Form("gpt_oss", _GPT_OSS_20B | _FEW_WORDS, _MXFP4, by_layer=_WINDOWS),
    "nemotron": Form("nemotron_h", _NEMOTRON3_NANO, by_layer=_MAMBA_LAYERS),
    "v3.2": Form("deepseek_v32", _DEEPSEEK_V32, context=8192),
    "glm-flash": Form("glm5_next_text", _GLM5_3_FLASH, by_layer=_GLM_LAYERS, context=8192),
    "v4-flash": Form("deepseek_v4", _DEEPSEEK_V4_FLASH, by_layer=_V4_LAYERS, context=8192),
}
FORMS = CHECKED_FORMS | KERNEL_FORMS
