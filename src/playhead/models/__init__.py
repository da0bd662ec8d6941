"""One file per architecture: a config goes in, a graph comes out."""

from collections.abc import Callable

from playhead.checkpoint.config import Config
from playhead.models import llama, mistral, qwen2, qwen3
from playhead.models.model import Model

ARCHITECTURES: dict[str, Callable[[Config], Model]] = {
    "LlamaForCausalLM": llama.build,
    "MistralForCausalLM": mistral.build,
    "Qwen2ForCausalLM": qwen2.build,
    "Qwen3ForCausalLM": qwen3.build,
}


def build_model(config: Config) -> Model:
    if names := config.texts("architectures"):
        field, build = "architectures", ARCHITECTURES.get(names[0])
    else:
        by_type = {name.lower(): build for name, build in ARCHITECTURES.items()}
        field = "model_type"
        build = by_type.get(config.text(field).replace("_", "") + "forcausallm")
    if build is None:
        known = ", ".join(ARCHITECTURES)
        config.refuse(field, f"is not supported; the known architectures are {known}")
    return build(config)
