"""`adapter_config.json`: every field that is set is applied, known to be inert, or refused."""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from playhead.adapters.patterns import PatternError, first_matches
from playhead.checkpoint.config import Config

MAX_RANK = 256

_APPLIED = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "use_dora"),
    *("lora_bias", "modules_to_save", "trainable_token_indices", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("target_parameters", "ensure_weight_tying"),
}
# What matters only in training, or beside a field that is refused. PEFT loads the biases that the
# file holds whatever `bias` says, and works out the modules to tie afresh.
_INERT = {
    *("task_type", "auto_mapping", "revision", "inference_mode", "fan_in_fan_out", "bias"),
    *("megatron_config", "megatron_core", "runtime_config", "qalora_group_size", "loftq_config"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "velora_config"),
    *("monteclora_config", "merge_weights", "modules_to_tie", "target_modules_to_tie"),
    *("base_model", "model_type", "architectures", "learning_rate", "max_seq_length", "seed"),
}
# The notes that PEFT and trainers leave, such as peft_version, unsloth_fixed and lorap_emb_lr.
_BOOKKEEPING = re.compile(
    r"(unsloth|axolotl|llama_?factory|swift|torchtune|trl|tinker|lorap|loraplus|train(ed|er|ing))"
    r"(_.*)?|_.*|(.*_)?(version|name|path|class|library|dtype|dropout|lr|steps?|epochs?|dataset"
    r"|date|timestamp|created(_at|_by)?|author|license|description|notes?|comment|metadata)"
)
_OTHER_COMPUTATIONS = {
    "alora_invocation_tokens": "aLoRA",
    "layer_replication": "replicated layers",
    "use_qalora": "QALoRA",
    "use_bdlora": "BD-LoRA",
    "arrow_config": "Arrow's routing",
    "kasa_config": "KaSA",
}
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_MOST_PATTERNS = 4096


class Update(NamedTuple):
    """The rank of one module's low-rank update, and the factor that it is multiplied by."""

    rank: int
    scale: float


class LoraConfig:
    """The checked contents of `adapter_config.json`."""

    def __init__(self, config: Config) -> None:
        config.expect("peft_type", "LORA")
        for field, value in config.fields.items():
            if field in _OTHER_COMPUTATIONS and value:
                config.refuse(field, f"is not supported: {_OTHER_COMPUTATIONS[field]} is not LoRA")
            if value and field not in _APPLIED | _INERT and not _BOOKKEEPING.fullmatch(field):
                config.refuse(
                    field, "is not known, and may change the computation; if not, delete it"
                )
        init = config.fields.get("init_lora_weights", True) or False
        if (init.lower() if isinstance(init, str) else init) not in _INITS_THAT_KEEP_THE_BASE:
            config.refuse(
                "init_lora_weights",
                "assumes changed base weights; convert the adapter with PEFT's "
                "save_pretrained(path_initial_model_for_weight_conversion=...)",
            )
        self.config = config
        self.starts_random = not init  # Otherwise an update that was never trained is zero.
        self.dora = config.flag("use_dora")
        self.lora_bias = config.flag("lora_bias")
        self._rank_stabilised = config.flag("use_rslora")
        self._rank, self._alpha = config.integer("r", 8), _alpha(config, "lora_alpha")
        self._saved = tuple(config.texts("modules_to_save"))
        self._parameters = tuple(f".{name}" for name in config.texts("target_parameters"))

    def updates(self, modules: Sequence[str]) -> dict[str, Update]:
        """Finds the rank and the scale of each of these modules."""
        targets = [f"{m}.weight" if self.targets_parameter(f"{m}.weight") else m for m in modules]
        ranks = self._by_pattern("rank_pattern", Config.integer, targets)
        alphas = self._by_pattern("alpha_pattern", _alpha, targets)
        updates = {}
        for module, target in zip(modules, targets, strict=True):
            rank, alpha = int(ranks.get(target, self._rank)), alphas.get(target, self._alpha)
            divisor = math.sqrt(rank) if self._rank_stabilised else rank
            updates[module] = Update(rank, alpha / divisor)
        return updates

    def targets_parameter(self, parameter: str) -> bool:
        return f".{parameter}".endswith(self._parameters)

    def saves_whole(self, module: str) -> bool:
        return module.endswith(self._saved)

    def trained_tokens(self, modules: list[str]) -> list[int]:
        """Lists the ids whose rows were trained in any of these modules, which share a weight."""
        field = "trainable_token_indices"
        if not isinstance(self.config.fields.get(field), dict):
            return self.config.token_ids(field)
        by_module = self.config.section(field)
        keys = (key for module in modules for key in by_module.fields if module.endswith(key))
        return by_module.token_ids(next(keys, ""))

    def match(self, field: str, patterns: Sequence[str], names: Sequence[str]) -> dict[str, int]:
        """Calls `first_matches`, and blames `field` for a pattern that cannot be matched."""
        if len(patterns) > _MOST_PATTERNS:
            self.config.refuse(field, f"may hold at most {_MOST_PATTERNS} patterns")
        try:
            return first_matches(patterns, names)
        except PatternError as error:
            self.config.refuse(field, f"cannot be matched ({error}); list the modules by name")

    def _by_pattern(
        self, field: str, read: Callable[[Config, str], float], names: Sequence[str]
    ) -> dict[str, float]:
        section = self.config.section(field)
        values = [read(section, key) for key in section.fields]
        found = self.match(field, [rf"(.*\.)?({key})" for key in section.fields], names)
        return {name: values[index] for name, index in found.items()}


def _alpha(config: Config, field: str) -> float:
    alpha = config.fields.get(field, 8)
    if type(alpha) not in (int, float) or not abs(alpha) < 1e30:
        config.refuse(field, "must be a number")
    return float(alpha)
