"""NVIDIA Model Optimizer's exports: FP8 and FP4, or a mixture of them by module."""

import fnmatch
from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.checkpoint.formats.fp4 import GROUP_SIZES, MXFP4, NVFP4, open_fp4
from playhead.checkpoint.formats.fp8 import MXFP8, open_fp8
from playhead.checkpoint.formats.parts import UNQUANTISED, Parts, Scheme, skipped_modules
from playhead.checkpoint.quantised import Quantised

_FP8 = Scheme("fp8", -1, wide_scales=True)
# Algorithms that differ only in how they round activations are one here.
_SCHEMES = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), _FP8),
    **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), _FP8._replace(group=128)),
    "MXFP8": MXFP8,
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "NVFP4_AWQ"), NVFP4),
    "W4A8_MXFP4_FP8": MXFP4,
}
_MIXED = "MIXED_PRECISION"


class ModelOpt:
    name = "modelopt"

    def __init__(self, config: Config) -> None:
        if not config.has("quant_algo"):  # Only the cache has scales.
            self.scheme = UNQUANTISED
            return
        if config.text("quant_algo").upper() == _MIXED:
            scheme = UNQUANTISED._replace(special=_by_module(config))
        else:
            scheme = _scheme(config)
        self.scheme = scheme._replace(skipped=_excluded(config))

    def open(self, parts: Parts) -> Quantised | None:
        stored = parts.find("weight")
        if stored and stored.dtype == "uint8":
            parts.accept("input_scale")
            found: Quantised | None = open_fp4(parts, "weight", "weight_scale", "weight_scale_2")
        else:
            found = open_fp8(parts, [(128, 128), (1, MXFP8.group)])
        # AWQ multiplies a module's inputs by these, unless they were folded into the module before.
        if found and parts.find("pre_quant_scale"):
            return replace(found, input_scales=parts.scales("pre_quant_scale", (parts.inputs,)))
        return found


def open_modelopt(config: Config) -> ModelOpt | None:
    """Opens the settings, as config.json or hf_quant_config.json has them."""
    if config.has("quantization"):
        config = config.section("quantization")
    if "quant_algo" not in config.fields:
        config.refuse("quant_algo", "is required")
    # It writes nulls for a model that it has only pruned or distilled.
    fields = ("quant_algo", "kv_cache_quant_algo", "kv_cache_scheme")
    return ModelOpt(config) if any(map(config.has, fields)) else None


def _scheme(config: Config) -> Scheme:
    scheme = _SCHEMES.get(config.text("quant_algo").upper())
    if scheme is None:
        known = ", ".join([*_SCHEMES, _MIXED])
        config.refuse("quant_algo", f"is not supported; the known ones are {known}")
    config.expect("has_zero_point", False)
    config.expect("weight_scale_encoding")
    if scheme.dtype != "fp4":
        return scheme
    config.expect("group_size", *GROUP_SIZES)
    return scheme._replace(group=config.integer("group_size", scheme.group))


def _by_module(config: Config) -> tuple[tuple[tuple[str, ...], Scheme], ...]:
    layers = config.section("quantized_layers")
    if not layers.fields:
        config.refuse("quantized_layers", f"must list the modules of a {_MIXED} checkpoint")
    modules: dict[Scheme, list[str]] = {}
    for module in layers.fields:
        modules.setdefault(_scheme(layers.section(module)), []).append(module)
    return tuple((tuple(names), scheme) for scheme, names in modules.items())


def _excluded(config: Config) -> tuple[str, ...]:
    """Lists the modules left in floats. The wildcards, of which there are hundreds, become one."""
    entries = skipped_modules(config, "exclude_modules", "ignore")
    globs = {entry for entry in entries if "*" in entry or "?" in entry}
    pattern = ("re:" + "|".join(map(fnmatch.translate, sorted(globs))),) if globs else ()
    return *(entry for entry in entries if entry not in globs), *pattern
