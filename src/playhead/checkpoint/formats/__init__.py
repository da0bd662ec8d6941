"""One file per quantised format: a module's tensors go in, a `Quantised` comes out."""

from collections.abc import Callable

from playhead.checkpoint.config import Config
from playhead.checkpoint.folder import Folder
from playhead.checkpoint.formats.awq import Awq
from playhead.checkpoint.formats.compressed import CompressedTensors
from playhead.checkpoint.formats.fp8 import Fp8
from playhead.checkpoint.formats.gptq import Gptq
from playhead.checkpoint.formats.parts import Format

FORMATS: dict[str, Callable[[Config], Format]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
}
# Other names for them. Some engines name the kernel that runs a format.
FORMAT_ALIASES = {"awq_marlin": "awq", "gptq_marlin": "gptq", "fbgemm_fp8": "fp8"}

# Where older checkpoints kept these settings.
_OWN_FILES = {"quant_config.json": "awq", "quantize_config.json": "gptq"}


def read_format(folder: Folder, config: Config) -> Format | None:
    for field in ("quantization_config", "compression_config"):
        if config.has(field):
            return _open(config.section(field), None)
    for file, method in _OWN_FILES.items():
        if folder.find(file):
            return _open(Config(folder.read_json(file), f"{folder.name}: {file}"), method)
    return None


def _open(config: Config, default_method: str | None) -> Format:
    method = config.text("quant_method", default_method).lower()
    reader = FORMATS.get(FORMAT_ALIASES.get(method, method))
    if reader is None:
        config.refuse("quant_method", f"is not supported; the known ones are {', '.join(FORMATS)}")
    return reader(config)
