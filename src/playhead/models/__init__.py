"""One file per architecture: a config goes in, a graph comes out."""

from collections.abc import Callable

from playhead.checkpoint.config import Config
from playhead.models import (
    bert,
    deepseek,
    deepseek_v4,
    deepseek_v32,
    gemma3,
    gemma4,
    glm4_moe,
    glm5_next,
    gpt_oss,
    granite,
    granite_speech,
    granitemoehybrid,
    idefics3,
    lfm2,
    llama,
    minimax_m2,
    ministral3,
    mistral,
    mixtral,
    muse_glimmer,
    muse_spark,
    nemotron_h,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    smollm3,
)
from playhead.models.model import Model

ARCHITECTURES: dict[str, Callable[[Config], Model]] = {
    "LlamaForCausalLM": llama.build,
    "MistralForCausalLM": mistral.build,
    "MinistralForCausalLM": mistral.build,
    "Ministral3ForCausalLM": ministral3.build,
    "Mistral3ForConditionalGeneration": ministral3.build_wrapped,
    "MixtralForCausalLM": mixtral.build,
    "Qwen2ForCausalLM": qwen2.build,
    "Qwen3ForCausalLM": qwen3.build,
    "Qwen3MoeForCausalLM": qwen3_moe.build,
    "Qwen3_5ForCausalLM": qwen3_5.build,
    "Qwen3_5ForConditionalGeneration": qwen3_5.build,
    "Qwen3_5MoeForCausalLM": qwen3_5_moe.build,
    "Qwen3_5MoeForConditionalGeneration": qwen3_5_moe.build,
    "Qwen3NextForCausalLM": qwen3_next.build,
    "DeepseekV2ForCausalLM": deepseek.build_v2,
    "DeepseekV3ForCausalLM": deepseek.build_v3,
    "DeepseekV32ForCausalLM": deepseek_v32.build_v32,
    "GlmMoeDsaForCausalLM": deepseek_v32.build_glm,
    "Glm4MoeLiteForCausalLM": deepseek.build_glm,
    "Glm4MoeForCausalLM": glm4_moe.build,
    "GptOssForCausalLM": gpt_oss.build,
    "Glm5NextForConditionalGeneration": glm5_next.build,
    "DeepseekV4ForCausalLM": deepseek_v4.build,
    "MiniMaxM2ForCausalLM": minimax_m2.build,
    "Gemma3ForCausalLM": gemma3.build,
    "Gemma3ForConditionalGeneration": gemma3.build,
    "Gemma4ForCausalLM": gemma4.build,
    "Gemma4ForConditionalGeneration": gemma4.build,
    "Gemma4UnifiedForCausalLM": gemma4.build_unified,
    "Gemma4UnifiedForConditionalGeneration": gemma4.build_unified,
    "GraniteForCausalLM": granite.build,
    "GraniteMoeHybridForCausalLM": granitemoehybrid.build,
    "GraniteSpeechForConditionalGeneration": granite_speech.build,
    "Idefics3ForConditionalGeneration": idefics3.build,
    "SmolVLMForConditionalGeneration": idefics3.build,
    "Lfm2ForCausalLM": lfm2.build,
    "MuseGlimmerForConditionalGeneration": muse_glimmer.build,
    "MuseSparkForConditionalGeneration": muse_spark.build,
    "NemotronHForCausalLM": nemotron_h.build,
    "Phi3ForCausalLM": phi3.build,
    "SmolLM3ForCausalLM": smollm3.build,
}
# By `model_type`, whatever head their class has.
ENCODERS: dict[str, Callable[[Config], Model]] = {
    "bert": bert.build,
    "roberta": bert.build_roberta,
    "xlm-roberta": bert.build_roberta,
    "camembert": bert.build_roberta,
}


def build_model(config: Config) -> Model:
    if encoder := ENCODERS.get(config.text("model_type", "")):
        return encoder(config)
    names = config.texts("architectures")
    field = "architectures" if names else "model_type"
    build = _by_class(names[0]) if names else _by_type(config.text(field))
    if build and names and not config.has("auto_map"):
        # Where the two disagree, Transformers goes by the type, unless the folder has its own code.
        build = _by_type(config.text("model_type", "")) or build
    if build is None:
        if config.has("index_topk"):
            config.refuse(field, "is not supported: it has another kind of sparse attention")
        if any("linear" in kind or "mamba" in kind for kind in config.texts("layer_types")):
            config.refuse(field, "is not supported: it has another kind of linear attention")
        known = ", ".join([*ARCHITECTURES, *ENCODERS])
        config.refuse(field, f"is not supported; the known architectures are {known}")
    return build(config)


def _by_class(name: str) -> Callable[[Config], Model] | None:
    """Finds a class's builder. FSDP prefixes its name, and one without a head is an `XModel`."""
    name = _plain(name).removeprefix("fsdp")
    for head in ("model", "forsequenceclassification"):
        if name.endswith(head):
            return _by_type(name.removesuffix(head))
    return next((build for known, build in ARCHITECTURES.items() if _plain(known) == name), None)


def _by_type(model_type: str) -> Callable[[Config], Model] | None:
    family = _plain(model_type).removesuffix("text")
    return _by_class(f"{family}ForCausalLM") or _by_class(f"{family}ForConditionalGeneration")


def _plain(name: str) -> str:
    return name.lower().replace("_", "")
