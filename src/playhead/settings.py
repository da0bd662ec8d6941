"""What a user may choose when starting an engine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from playhead.backends import BACKENDS
from playhead.backends.platforms import DEVICES
from playhead.checkpoint.formats import FORMAT_ALIASES, FORMATS
from playhead.errors import SettingsError
from playhead.step import MAX_TOP_LOGPROBS

DTYPES = CACHE_DTYPES = ("auto", "bfloat16", "float16", "float32")
ROUNDED_AT_LOAD = ("int8", "int4")
_DRAFTS = {"NGRAM": 16, "STANDALONE": 8, "NEXTN": 3}  # The most in a step, by default.

_RANGES = {
    "context_length": (2, 1 << 24),
    "max_running_requests": (1, 1 << 14),
    "max_queued_requests": (1, 1 << 24),
    "chunked_prefill_size": (1, 1 << 20),
    "max_total_tokens": (16, 1 << 30),
    "tp_size": (1, 256),
    "nnodes": (1, 256),
    "node_rank": (0, 255),
    "threads": (1, 1024),
    "max_loras_per_batch": (1, 1 << 14),
    "max_loaded_loras": (1, 1 << 15),
    "max_lora_rank": (0, 1 << 20),
    "speculative_num_steps": (1, 64),
    "speculative_num_draft_tokens": (2, 65),
    "speculative_ngram_min_match_window_size": (1, 256),
    "speculative_ngram_max_match_window_size": (1, 256),
    "random_seed": (-(1 << 63), 1 << 64),
    "max_logprobs": (0, MAX_TOP_LOGPROBS),
    "device_memory": (1, 1 << 50),
    "cuda_graph_max_bs": (1, 1 << 14),
    "cuda_graph_max_bs_prefill": (1, 1 << 20),
}
_POSITIVE = {
    "mem_fraction_static": 1,
    "gpu_memory_utilization": 1,
    "watchdog_timeout": 1 << 30,
}
_MOST_AUDIO_SECONDS = 1 << 14
_LISTS = {
    "cuda_graph_bs": "cuda_graph_max_bs",
    "cuda_graph_bs_prefill": "cuda_graph_max_bs_prefill",
}
_CHOICES = {
    "backend": BACKENDS,
    "device": DEVICES,
    "dtype": DTYPES,
    "sampling_defaults": ("model", "openai"),
    "chat_template_content_format": ("auto", "string"),
    "kv_cache_dtype": CACHE_DTYPES,
    "quantization": ("auto", *ROUNDED_AT_LOAD, *FORMATS, *FORMAT_ALIASES),
}


class Speculation(NamedTuple):
    method: str
    drafts: int
    matches: tuple[int, int]  # The shortest and the longest n-gram.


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
    backend: str = "auto"
    cpu_kernels: str | None = None
    threads: int | None = None
    quantization: str = "auto"
    max_loras_per_batch: int | None = None
    max_loaded_loras: int | None = None
    max_lora_rank: int | None = None
    device: str = "auto"
    device_memory: int | None = None  # In bytes.
    dtype: str = "auto"
    cuda_graph_max_bs: int | None = None
    cuda_graph_bs: tuple[int, ...] | None = None
    cuda_graph_max_bs_prefill: int | None = None
    cuda_graph_bs_prefill: tuple[int, ...] | None = None
    disable_cuda_graph_padding: bool = False
    enable_torch_compile: bool = False
    enable_deterministic_inference: bool = False
    speculative_algorithm: str | None = None
    speculative_draft_model_path: str | None = None
    speculative_num_steps: int | None = None
    speculative_num_draft_tokens: int | None = None
    speculative_eagle_topk: int | None = None
    speculative_ngram_min_match_window_size: int | None = None
    speculative_ngram_max_match_window_size: int | None = None
    mem_fraction_static: float | None = None
    gpu_memory_utilization: float | None = None
    tokenizer_path: str | None = None
    chat_template: str | None = None
    chat_template_content_format: str = "auto"
    trust_special_tokens: bool = False
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    sampling_defaults: str = "model"
    random_seed: int | None = None
    max_logprobs: int = MAX_TOP_LOGPROBS
    watchdog_timeout: float = 120
    max_audio_seconds: float = 300
    tp_size: int = 1
    nnodes: int = 1
    node_rank: int = 0
    dist_init_addr: str | None = None
    lora_target_modules: Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name, limits in _RANGES.items():
            if getattr(self, name) is not None:
                _check_range(name, getattr(self, name), *limits)
        for name, most in _POSITIVE.items():
            value = getattr(self, name)
            if value is not None and not (type(value) in (int, float) and 0 < value <= most):
                raise SettingsError(f"{_flag(name)} {value!r}: must be above 0 and at most {most}")
        seconds = self.max_audio_seconds  # With 0, no audio is taken.
        if not (type(seconds) in (int, float) and 0 <= seconds <= _MOST_AUDIO_SECONDS):
            raise SettingsError(
                f"--max-audio-seconds {seconds!r}: must be from 0 to {_MOST_AUDIO_SECONDS}"
            )
        for name, largest in _LISTS.items():
            if (sizes := getattr(self, name)) is not None:
                if not isinstance(sizes, list | tuple):
                    raise SettingsError(f"{_flag(name)} {sizes!r}: must be a list of sizes")
                for size in sizes:
                    _check_range(name, size, *_RANGES[largest])
                object.__setattr__(self, name, tuple(sizes))
        if (modules := self.lora_target_modules) is not None:
            if not (isinstance(modules, list | tuple) and all(type(m) is str for m in modules)):
                raise SettingsError(f"--lora-target-modules {modules!r}: must be a list of names")
            object.__setattr__(self, "lora_target_modules", tuple(modules))
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise SettingsError(f"{_flag(name)} {value!r}: must be one of {', '.join(choices)}")
        if self.max_loaded_loras and self.max_loaded_loras < (self.max_loras_per_batch or 0):
            raise SettingsError("--max-loaded-loras must be at least --max-loras-per-batch")
        self._check_speculation()
        if self.tp_size % self.nnodes or self.node_rank >= self.nnodes:
            raise SettingsError("--nnodes must divide --tp-size, and be more than --node-rank")
        if self.nnodes > 1 and not self.dist_init_addr:
            raise SettingsError("--nnodes needs --dist-init-addr, the first node's HOST:PORT")

    @property
    def local_ranks(self) -> int:
        return self.tp_size // self.nnodes

    @property
    def speculation(self) -> Speculation | None:
        implied = "STANDALONE" if self.speculative_draft_model_path else ""
        method = str(self.speculative_algorithm or implied).upper()
        method = "NEXTN" if method == "EAGLE" else method
        if method not in _DRAFTS:
            return None
        given = (self.speculative_num_steps, (self.speculative_num_draft_tokens or 1) - 1)
        shortest = self.speculative_ngram_min_match_window_size or 1
        longest = self.speculative_ngram_max_match_window_size or max(16, shortest)
        drafts = min(filter(None, given), default=_DRAFTS[method])
        return Speculation(method, drafts, (shortest, longest))

    def _check_speculation(self) -> None:
        speculation, path = self.speculation, self.speculative_draft_model_path
        flag = f"--speculative-algorithm {self.speculative_algorithm}"
        if not speculation:
            if self.speculative_algorithm:
                raise SettingsError(f"{flag}: must be one of {', '.join(_DRAFTS)}, EAGLE")
            return
        if self.speculative_eagle_topk not in (None, 1):
            raise SettingsError(
                "--speculative-eagle-topk: must be 1; drafts are a chain, not a tree"
            )
        if speculation.method == "STANDALONE" and not (path and isinstance(path, str)):
            raise SettingsError(f"{flag} needs --speculative-draft-model-path")
        if speculation.matches[0] > speculation.matches[1]:
            raise SettingsError("--speculative-ngram-min-match-window-size is above the largest")

    def without_buckets(self) -> "Settings":
        return replace(
            self,
            cuda_graph_max_bs=None,
            cuda_graph_bs=None,
            cuda_graph_max_bs_prefill=None,
            cuda_graph_bs_prefill=None,
            disable_cuda_graph_padding=False,
        )


def _check_range(name: str, value: object, least: int, most: int) -> None:
    if not (type(value) is int and least <= value <= most):
        raise SettingsError(f"{_flag(name)} {value!r}: must be from {least} to {most}")


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")
