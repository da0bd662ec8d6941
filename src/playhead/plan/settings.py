"""What a user may choose when starting an engine."""

from dataclasses import dataclass

from playhead.backends import BACKENDS
from playhead.checkpoint.formats import FORMAT_ALIASES, FORMATS
from playhead.errors import SettingsError

CACHE_DTYPES = ("auto", "float16", "float32")
ROUNDED_AT_LOAD = ("int8", "int4")

_RANGES = {
    "context_length": (2, 1 << 24),
    "max_running_requests": (1, 1 << 14),
    "max_queued_requests": (1, 1 << 24),
    "chunked_prefill_size": (1, 1 << 20),
    "max_total_tokens": (16, 1 << 30),
    "threads": (1, 1024),
    "max_loras_per_batch": (1, 1 << 14),
    "max_loaded_loras": (1, 1 << 15),
}
_CHOICES = {
    "backend": BACKENDS,
    "kv_cache_dtype": CACHE_DTYPES,
    "quantization": ("auto", *ROUNDED_AT_LOAD, *FORMATS, *FORMAT_ALIASES),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the `playhead serve` flag of the same name. None leaves it to Playhead."""

    revision: str | None = None
    context_length: int | None = None
    max_running_requests: int | None = None
    max_queued_requests: int | None = None
    chunked_prefill_size: int | None = None
    max_total_tokens: int | None = None
    kv_cache_dtype: str = "auto"
    disable_radix_cache: bool = False
    disable_cuda_graph: bool = False
    backend: str = "cpu"
    cpu_kernels: str | None = None
    threads: int | None = None
    quantization: str = "auto"
    max_loras_per_batch: int | None = None
    max_loaded_loras: int | None = None

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (type(value) is int and least <= value <= most):
                raise SettingsError(f"{_flag(name)} {value!r}: must be from {least} to {most}")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise SettingsError(f"{_flag(name)} {value!r}: must be one of {', '.join(choices)}")
        if self.max_loaded_loras and self.max_loaded_loras < (self.max_loras_per_batch or 0):
            raise SettingsError("--max-loaded-loras must be at least --max-loras-per-batch")


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")
