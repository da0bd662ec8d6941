"""One file per quantised format: a module's tensors go in, a `Quantised` comes out."""

import fnmatch
from collections.abc import Callable

from playhead.checkpoint.config import Config
from playhead.checkpoint.folder import Folder
from playhead.checkpoint.formats.awq import Awq
from playhead.checkpoint.formats.compressed import CompressedTensors
from playhead.checkpoint.formats.fp8 import Fp8
from playhead.checkpoint.formats.gptq import Gptq
from playhead.checkpoint.formats.parts import Format, skipped_modules
from playhead.errors import ModelError

FORMATS: dict[str, Callable[[Config], Format]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
}
# Other names for them. Some engines name the kernel that runs a format.
FORMAT_ALIASES = {
    "awq_marlin": "awq",
    "gptq_marlin": "gptq",
    "compressed_tensors": "compressed-tensors",
    "fbgemm_fp8": "fp8",
    "modelopt": "fp8",
}

# Files that hold these settings where config.json does not, with the method that each implies.
_OWN_FILES = {
    "quant_config.json": "awq",
    "quantize_config.json": "gptq",
    "quantization_config.json": None,
}
_MODELOPT_FILE = "hf_quant_config.json"
_UNSERVED_FILES = {"quanto_qmap.json": "Quanto", "quantization_map.json": "Quanto"}


def read_format(folder: Folder, config: Config) -> Format | None:
    """Finds how a checkpoint is quantised, wherever its quantiser wrote that down."""
    for section in (config, config.section("text_config")):
        for field in ("quantization_config", "compression_config"):
            if (settings := section.section(field)).fields:
                return _open(folder, settings, "modelopt" if settings.has("quant_algo") else None)
    mlx = config.fields.get("quantization")
    if isinstance(mlx, dict) and "bits" in mlx:
        config.refuse("quantization", "is not supported: it is MLX's format")
    if folder.find(_MODELOPT_FILE):
        return _open_modelopt(_read_file(folder, _MODELOPT_FILE))
    for file, method in _OWN_FILES.items():
        if folder.find(file):
            return _open(folder, _read_file(folder, file), method)
    for file, quantiser in _UNSERVED_FILES.items():
        if file in folder.names():
            raise ModelError(
                f"{folder.name}: {file} says that {quantiser} quantised it, which is not "
                f"supported; the known methods are {', '.join(FORMATS)}"
            )
    return None


def _open(folder: Folder, config: Config, default_method: str | None) -> Format | None:
    method = config.text("quant_method", default_method).lower()
    if method == "modelopt":
        is_apart = not config.has("quant_algo") and folder.find(_MODELOPT_FILE)
        return _open_modelopt(_read_file(folder, _MODELOPT_FILE) if is_apart else config)
    reader = FORMATS.get(FORMAT_ALIASES.get(method, method))
    if reader is None:
        config.refuse("quant_method", f"is not supported; the known ones are {', '.join(FORMATS)}")
    return reader(config)


def _open_modelopt(config: Config) -> Format | None:
    """Opens the FP8 of NVIDIA's Model Optimizer, and refuses its other algorithms."""
    if config.has("quantization"):
        config = config.section("quantization")
    if "quant_algo" not in config.fields:
        config.refuse("quant_algo", "is required")
    config.expect("quant_algo", "FP8", "FP8_PER_CHANNEL_PER_TOKEN")
    if config.has("quant_algo"):
        globs = skipped_modules(config, "exclude_modules", "ignore")
    elif config.has("kv_cache_quant_algo"):  # No weight is quantised, but the cache has scales.
        globs = ("*",)
    else:  # It writes nulls for a model that it has only pruned or distilled.
        return None
    patterns = [f"re:{fnmatch.translate(glob)}" for glob in globs]
    return Fp8(config.with_fields({"ignored_layers": patterns}))


def _read_file(folder: Folder, file: str) -> Config:
    return Config(folder.read_json(file), f"{folder.name}: {file}")
