"""One file per quantised format: a module's tensors go in, a `Quantised` comes out."""

from collections.abc import Callable

from playhead.checkpoint.config import Config
from playhead.checkpoint.folder import Folder
from playhead.checkpoint.formats.awq import Awq
from playhead.checkpoint.formats.compressed import CompressedTensors
from playhead.checkpoint.formats.fp4 import Mxfp4
from playhead.checkpoint.formats.fp8 import Fp8
from playhead.checkpoint.formats.gptq import Gptq
from playhead.checkpoint.formats.modelopt import open_modelopt
from playhead.checkpoint.formats.parts import Format
from playhead.errors import ModelError

FORMATS: dict[str, Callable[[Config], Format | None]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
    "modelopt": open_modelopt,
}
# Other names for them. Some engines name the kernel that runs a format.
FORMAT_ALIASES = {
    "awq_marlin": "awq",
    "gptq_marlin": "gptq",
    "compressed_tensors": "compressed-tensors",
    "fbgemm_fp8": "fp8",
    "gpt_oss_mxfp4": "mxfp4",
    "modelopt_fp4": "modelopt",
    "modelopt_fp8": "modelopt",
    "modelopt_mixed": "modelopt",
    "modelopt_mxfp8": "modelopt",
    "nvfp4": "modelopt",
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
                settings = settings.with_defaults(
                    {"expert_dtype": section.fields.get("expert_dtype")}
                )
                return _open(folder, settings, "modelopt" if settings.has("quant_algo") else None)
    mlx = config.fields.get("quantization")
    if isinstance(mlx, dict) and "bits" in mlx:
        config.refuse("quantization", "is not supported: it is MLX's format")
    if folder.find(_MODELOPT_FILE):
        return open_modelopt(_read_file(folder, _MODELOPT_FILE))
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


def is_named(format: Format, name: str) -> bool:
    """Whether a value of `--quantization` names a checkpoint's quantiser, or its numbers."""
    return FORMAT_ALIASES.get(name, name) == format.name or name in format.scheme.kinds


def _open(folder: Folder, config: Config, default_method: str | None) -> Format | None:
    method = config.text("quant_method", default_method).lower()
    reader = FORMATS.get(FORMAT_ALIASES.get(method, method))
    if reader is None:
        config.refuse("quant_method", f"is not supported; the known ones are {', '.join(FORMATS)}")
    if reader is open_modelopt and folder.find(_MODELOPT_FILE):
        # config.json may only name the quantiser, or leave out which module has which algorithm.
        is_mixed = config.fields.get("quant_algo") == "MIXED_PRECISION"
        if not config.has("quantized_layers" if is_mixed else "quant_algo"):
            config = _read_file(folder, _MODELOPT_FILE)
    return reader(config)


def _read_file(folder: Folder, file: str) -> Config:
    return Config(folder.read_json(file), f"{folder.name}: {file}")
