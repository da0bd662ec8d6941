"""One file per architecture: a config goes in, a graph comes out."""

from collections.abc import Callable

from playhead.checkpoint.config import Config
from playhead.models import (
    deepseek,
    gemma3,
    granite,
    granite_speech,
    llama,
    mistral,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
    smollm3,
)
from playhead.models.model import Model

ARCHITECTURES: dict[str, Callable[[Config], Model]] = {
    "LlamaForCausalLM": llama.build,
    "MistralForCausalLM": mistral.build,
    "Qwen2ForCausalLM": qwen2.build,
    "Qwen3ForCausalLM": qwen3.build,
    "Qwen3MoeForCausalLM": qwen3_moe.build,
    "DeepseekV2ForCausalLM": deepseek.build_v2,
    "DeepseekV3ForCausalLM": deepseek.build_v3,
    "Glm4MoeLiteForCausalLM": deepseek.build_glm,
    "Gemma3ForCausalLM": gemma3.build,
    "Gemma3ForConditionalGeneration": gemma3.build_without_vision,
    "GraniteForCausalLM": granite.build,
    "GraniteSpeechForConditionalGeneration": granite_speech.build,
    "Phi3ForCausalLM": phi3.build,
    "SmolLM3ForCausalLM": smollm3.build,
}


def build_model(config: Config) -> Model:
    if names := config.texts("architectures"):
        field, build = "architectures", ARCHITECTURES.get(names[0])
    else:
        by_type = {name.lower(): build for name, build in ARCHITECTURES.items()}
        field = "model_type"
        build = by_type.get(
            config.text(field).removesuffix("_text").replace("_", "") + "forcausallm"
        )
    if build is None:
        if config.has("index_topk"):
            config.refuse(field, "is not supported: it has sparse attention")
        if any("linear" in kind or "mamba" in kind for kind in config.texts("layer_types")):
            config.refuse(field, "is not supported: it has linear attention")
        known = ", ".join(ARCHITECTURES)
        config.refuse(field, f"is not supported; the known architectures are {known}")
    return build(config)
