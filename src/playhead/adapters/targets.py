"""Checks that an adapter's file holds what its config says was trained.

PEFT builds the modules from the config and drops any other tensor without a word, while vLLM goes
by the tensors. Where the two would differ, nobody can say which was meant, so it is refused.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NoReturn

from playhead.adapters.config import LoraConfig
from playhead.adapters.experts import stacked_parameter
from playhead.adapters.keys import OTHER_NAMES, same_tensor, trained_name
from playhead.adapters.sites import Site
from playhead.checkpoint.layouts import other_spellings
from playhead.checkpoint.tensors import StoredTensor

_DEFAULT_TARGETS = ["q_proj", "v_proj"]  # PEFT's, for a null.
_FIRST_NUMBER = re.compile(r"\.(\d+)\.")


def check_against_config(
    config: LoraConfig,
    sites: Mapping[str, Site],
    tensors: Mapping[str, StoredTensor],
    keys: Mapping[str, Mapping[str, str]],
    updated: Collection[str],
) -> None:
    """Refuses an adapter whose config and tensors disagree.

    `keys` has each module's keys by role. The `updated` modules have a low-rank update.
    """
    check = _Check(config, sites, {m: keys[m] for m in keys if m in sites}, updated)
    check.low_rank_updates()
    check.saved_modules()
    check.tied_copies(tensors)
    check.wrapped_weights()
    check.trained_tokens()


class _Check:
    """Works out which modules PEFT would adapt or save, to compare with the file's tensors."""

    def __init__(
        self,
        config: LoraConfig,
        sites: Mapping[str, Site],
        keys: Mapping[str, Mapping[str, str]],
        updated: Collection[str],
    ) -> None:
        self._lora = config
        self._config = config.config
        self._sites = sites
        self._keys = keys
        self._updated = updated
        # PEFT has written its version since 0.18. Older releases laid some tensors out otherwise.
        self._is_recent = self._config.has("peft_version")
        tables = [name for name, site in sites.items() if site.has_vocab_rows]
        is_tied = self._config.flag("ensure_weight_tying") and len(sites[tables[0]].sharers) > 1
        self._tied = sites[tables[0]].sharers if is_tied else []
        self._embedding = tables[0]
        self._names = {module: self._names_of(module) for module in sites}
        self._saved = self._find_saved()
        self._left_out = self._find_left_out()

    def low_rank_updates(self) -> None:
        for module in self._updated:
            if field := self._left_out.get(module):
                self._refuse(field, f"leaves out {module}, but the file has an update for it")
        for module in self._sites:
            if module in self._updated or module in self._left_out or module in self._saved:
                continue
            if module in self._tied and any(table in self._updated for table in self._tied):
                self._refuse("ensure_weight_tying", f"needs an update for {module} in the file")
            if self._lora.starts_random and self._config.has("target_modules"):
                problem = f"would give {module} a random update, since the file has none for it"
                self._refuse("init_lora_weights", problem)

    def saved_modules(self) -> None:
        for module, site in self._sites.items():
            roles = self._keys.get(module, {}).keys()
            if module not in self._saved:
                if roles & {"own_weight", "own_bias"} and not self._lora.saves_whole(module):
                    self._refuse("modules_to_save", f"leaves out {module}, which the file holds")
                continue
            if module in self._updated:
                if self._is_recent or "base_weight" not in roles:
                    self._refuse("modules_to_save", f"has {module}, which also has an update")
                continue
            for part in ("weight", "bias") if site.module.bias else ("weight",):
                if not roles & {part, f"own_{part}"}:
                    self._refuse("modules_to_save", f"needs {module}.{part}, which the file lacks")

    def tied_copies(self, tensors: Mapping[str, StoredTensor]) -> None:
        """Checks that tied modules' saved weights agree: PEFT loads both into one copy."""
        saved = [self._keys[module] for module in self._tied if module in self._saved]
        copies = [key for keys in saved if (key := keys.get("own_weight", keys.get("weight")))]
        if len(copies) == 2 and not same_tensor(tensors[copies[0]], tensors[copies[1]]):
            self._refuse("ensure_weight_tying", f"is set, but {' and '.join(copies)} differ")

    def wrapped_weights(self) -> None:
        """Checks that `base_layer` is in the keys of the targeted modules only, as PEFT needs."""
        for module, keys in self._keys.items() if self._is_recent else ():
            is_wrapped = module not in self._left_out and module not in self._saved
            for role, key in keys.items():
                in_base_layer = ".base_layer." in key and ".token_adapter." not in key
                if in_base_layer and not is_wrapped:
                    self._refuse("target_modules", f"leaves out {module}, but the file has {key!r}")
                if role in ("weight", "bias") and module in self._updated:
                    self._refuse("target_modules", f"has {module}, so PEFT would ignore {key!r}")

    def trained_tokens(self) -> None:
        field = "trainable_token_indices"
        listed = self._config.fields.get(field) or {}
        if isinstance(listed, dict):
            chosen = {module for module in self._sites if self._is_listed(module, listed)}
        else:
            chosen = {self._embedding}
        held = {module for module, keys in self._keys.items() if "token_rows" in keys}
        for module in sorted(chosen - held):
            site = self._sites[module]
            if not (site.kind == "head" and held.intersection(site.sharers)):
                self._refuse(field, f"needs the trained rows of {module}, which the file lacks")
        for module in sorted(held):
            if not chosen.intersection(self._sites[module].sharers):
                self._refuse(field, f"leaves out {module}, but the file has trained rows for it")

    def _names_of(self, module: str) -> list[str]:
        """Lists what the config may call a module: the name in its keys, or without keys, any."""
        keys = self._keys.get(module)
        if not keys and module not in self._updated:
            return [module] if "lm_head" in self._sites else other_spellings(module)
        names = {module, trained_name(min(keys.values()))} if keys else {*other_spellings(module)}
        # Trainers that stack experts name them together.
        for stacked in [*filter(None, map(stacked_parameter, names))]:
            names |= {stacked, stacked.rpartition(".")[0]}
        return sorted(names)

    def _is_listed(self, module: str, entries: Collection[str]) -> bool:
        return any(end in entries for name in self._names[module] for end in _endings(name))

    def _find_saved(self) -> set[str]:
        """Finds the modules in `modules_to_save`, whose entries may name whole blocks."""
        entries, saved = set(self._config.texts("modules_to_save")), set()
        for module, names in self._names.items() if entries else ():
            roles = self._keys.get(module, {}).keys()
            if stacked_parameter(module) and not roles & {"weight", "own_weight"}:
                # Transformers 5 stacks experts, so their projections are not modules to PEFT.
                names = [module.rpartition(".")[0]]
            parents = (parent for name in names for parent in _beginnings(name))
            if any(end in entries for parent in parents for end in _endings(parent)):
                saved.add(module)
        return saved.union(self._tied) if saved.intersection(self._tied) else saved

    def _find_left_out(self) -> dict[str, str]:
        """Finds the modules that PEFT gives no update, each with the field that says so."""
        targeted = self._targeted()
        left_out = {module: "target_modules" for module in self._sites if module not in targeted}
        left_out |= dict.fromkeys(targeted - self._in_layers(targeted), "layers_to_transform")
        left_out |= dict.fromkeys(self._named_by("exclude_modules", targeted), "exclude_modules")
        if any(table not in left_out for table in self._tied):
            left_out = {m: field for m, field in left_out.items() if m not in self._tied}
        if self._config.has("target_parameters"):
            left_out = {m: field for m, field in left_out.items() if not self._is_parameter(m)}
        return left_out

    def _targeted(self) -> set[str]:
        modules = {module for module, site in self._sites.items() if site.kind != "norm"}
        if "target_modules" not in self._config.fields:  # Then only the tensors can say.
            return modules
        targets = self._config.fields["target_modules"]
        if targets is None:
            return {module for module in modules if self._is_listed(module, _DEFAULT_TARGETS)}
        if isinstance(targets, str) and targets.lower() == "all-linear":
            # Tinker counts the head among them, under its own name.
            linear = {module for module in modules if self._sites[module].kind == "linear"}
            return linear | {m for m in modules if self._is_listed(m, ["unembed_tokens"])}
        return self._named_by("target_modules", modules)

    def _named_by(self, field: str, modules: Collection[str]) -> set[str]:
        """Finds the modules that a field names, by a regular expression or by the ends of names."""
        value = self._config.fields.get(field)
        if isinstance(value, str):
            return self._matching(field, [value], modules)
        entries = set(self._config.texts(field))
        entries |= {OTHER_NAMES[entry] for entry in entries & OTHER_NAMES.keys()}
        return {module for module in modules if self._is_listed(module, entries)}

    def _matching(self, field: str, patterns: Sequence[str], modules: Collection[str]) -> set[str]:
        names = sorted(name for module in modules for name in self._names[module])
        matched = self._lora.match(field, patterns, names)
        return {m for m in modules if any(name in matched for name in self._names[m])}

    def _in_layers(self, modules: set[str]) -> set[str]:
        field = "layers_to_transform"
        layers = self._config.fields.get(field)
        if layers in (None, []):
            return modules
        layers = layers if isinstance(layers, list) else [layers]
        if not all(type(layer) is int for layer in layers):
            self._config.refuse(field, "must be a layer's number, or a list of them")
        numbers = set(map(str, layers))
        if lists := self._config.fields.get("layers_pattern"):
            lists = [lists] if isinstance(lists, str) else self._config.texts("layers_pattern")
            patterns = [rf"(.*\.)?{name}\.({'|'.join(sorted(numbers))})\..*" for name in lists]
            inside = self._matching("layers_pattern", patterns, modules)
        else:
            inside = {m for m in modules if (at := _FIRST_NUMBER.search(m)) and at[1] in numbers}
        # A module that is listed by its whole name is targeted in any layer.
        targets = self._config.fields.get("target_modules")
        whole = set(targets) if isinstance(targets, list) else set()
        return inside | {module for module in modules if whole.intersection(self._names[module])}

    def _is_parameter(self, module: str) -> bool:
        names = [f"{name}.weight" for name in self._names[module]]
        names += filter(None, map(stacked_parameter, self._names[module]))
        return any(map(self._lora.targets_parameter, names))

    def _refuse(self, field: str, problem: str) -> NoReturn:
        self._config.refuse(field, f"{problem}; give the config that was saved with these weights")


def _endings(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[i:]) for i in range(len(parts))]


def _beginnings(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: i + 1]) for i in range(len(parts))]
