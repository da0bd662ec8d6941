"""`adapter_config.json`: every field that is set is applied, known to be inert, or refused."""

import math
import re
from collections.abc import Callable

from playhead.checkpoint.config import Config

MAX_RANK = 256

_APPLIED = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "use_dora"),
    *("lora_bias", "modules_to_save", "trainable_token_indices", "init_lora_weights"),
    "target_parameters",
}
# They chose which tensors were trained, and the file holds just those.
_SHOWN_BY_TENSORS = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    "ensure_weight_tying",
}
# Bookkeeping, and what matters only in training or beside a field that is refused.
_INERT = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "megatron_config", "megatron_core"),
    *("runtime_config", "qalora_group_size", "loftq_config", "eva_config", "corda_config"),
    *("astra_config", "lora_ga_config", "merge_weights"),
}
_OTHER_COMPUTATIONS = {
    "alora_invocation_tokens": "aLoRA",
    "layer_replication": "replicated layers",
    "use_qalora": "QALoRA",
    "use_bdlora": "BD-LoRA",
}
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_MOST_PATTERNS = 4096

Matcher = Callable[[str], object]


class LoraConfig:
    def __init__(self, config: Config) -> None:
        config.expect("peft_type", "LORA")
        for field, value in config.fields.items():
            if field in _OTHER_COMPUTATIONS and value:
                config.refuse(field, f"is not supported: {_OTHER_COMPUTATIONS[field]} is not LoRA")
            if value and field not in _APPLIED | _SHOWN_BY_TENSORS | _INERT:
                config.refuse(field, "is not known, and may change the computation")
        init = config.fields.get("init_lora_weights") or False
        if (init.lower() if isinstance(init, str) else init) not in _INITS_THAT_KEEP_THE_BASE:
            config.refuse(
                "init_lora_weights",
                "assumes changed base weights; convert the adapter with PEFT's "
                "save_pretrained(path_initial_model_for_weight_conversion=...)",
            )
        self.config = config
        self.dora = config.flag("use_dora")
        self.lora_bias = config.flag("lora_bias")
        self._rank_stabilised = config.flag("use_rslora")
        self._rank, self._alpha = config.integer("r", 8), _alpha(config, "lora_alpha")
        self._ranks = _patterns(config, "rank_pattern", Config.integer)
        self._alphas = _patterns(config, "alpha_pattern", _alpha)
        self._saved = tuple(config.texts("modules_to_save"))
        self._parameters = tuple(f".{name}" for name in config.texts("target_parameters"))

    def rank(self, module: str) -> int:
        name = self._target(module)
        return int(next((rank for matches, rank in self._ranks if matches(name)), self._rank))

    def scale(self, module: str) -> float:
        name = self._target(module)
        alpha = next((alpha for matches, alpha in self._alphas if matches(name)), self._alpha)
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self._rank_stabilised else rank)

    def _target(self, module: str) -> str:
        """What patterns are matched against."""
        return f"{module}.weight" if f".{module}.weight".endswith(self._parameters) else module

    def saves_whole(self, module: str) -> bool:
        return module.endswith(self._saved)

    def trained_tokens(self, modules: list[str]) -> list[int]:
        """The ids whose rows were trained in any of these modules, which share a weight."""
        field = "trainable_token_indices"
        if not isinstance(self.config.fields.get(field), dict):
            return self.config.token_ids(field)
        by_module = self.config.section(field)
        keys = (key for module in modules for key in by_module.fields if module.endswith(key))
        return by_module.token_ids(next(keys, ""))


def _alpha(config: Config, field: str) -> float:
    alpha = config.fields.get(field, 8)
    if type(alpha) not in (int, float) or not abs(alpha) < 1e30:
        config.refuse(field, "must be a number")
    return float(alpha)


def _patterns(
    config: Config, field: str, read: Callable[[Config, str], float]
) -> list[tuple[Matcher, float]]:
    section = config.section(field)
    if len(section.fields) > _MOST_PATTERNS:
        config.refuse(field, f"may hold at most {_MOST_PATTERNS} patterns")
    return [(_matcher(section, key), read(section, key)) for key in section.fields]


def _matcher(section: Config, key: str) -> Matcher:
    """Python's engine can backtrack for hours while it holds the GIL, which would stop every step.

    So it gets only short patterns that Rust's, which runs in linear time, lacks the syntax for.
    """
    pattern = rf"^(.*\.)?({key})$"
    if re.fullmatch(r"\^?[\w.]{1,512}", key):
        return re.compile(pattern).match
    from pydantic_core import SchemaError, SchemaValidator, core_schema  # Only servers have it.

    try:
        schema = core_schema.str_schema(pattern=pattern, regex_engine="rust-regex")
        return SchemaValidator(schema).isinstance_python
    except (SchemaError, UnicodeError):
        repeats, choices = (sum(map(key.count, marks)) for marks in ("*+{", "|?"))
        if repeats > 2 or choices > 6 or re.search(r"\)[*+{]", key):
            section.refuse(key, "is too intricate a pattern; list the modules by name")
    try:
        return re.compile(pattern).match
    except (re.error, RecursionError, OverflowError) as error:
        section.refuse(key, f"is not a valid pattern: {error}")
