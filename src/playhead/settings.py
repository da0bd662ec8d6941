"""The engine's settings. Each is declared here once, with its range, its default and its help."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from playhead.backends import BACKENDS
from playhead.backends.platforms import DEVICES
from playhead.checkpoint.formats import FORMAT_ALIASES, FORMATS
from playhead.errors import SettingsError
from playhead.options import (
    Amount,
    Bytes,
    Choice,
    Fraction,
    Integer,
    JsonObject,
    Names,
    Seconds,
    Section,
    Sizes,
    Text,
    Tokens,
    option,
    options_of,
    switch,
)
from playhead.step import LONGEST_BLOCK, MAX_TOP_LOGPROBS, MOST_DRAFTS

ROUNDED_AT_LOAD = ("int8", "int4")
TRAINED_DRAFTERS = ("EAGLE3", "DFLASH")  # The algorithms whose drafter reads hidden states.
SERVER_QUEUE_LIMIT = 1024  # `playhead serve`'s default. An engine alone has no limit.
HICACHE_RATIO = 2
HICACHE_DISK_BYTES = 16 << 30
BOOTSTRAP_PORT = 8998  # As SGLang has it.

PRIORITIES = -(1 << 63), (1 << 63) - 1

_PEER = re.compile(
    r"(?:([\w-]{1,63}(?:\.[\w-]{1,63})*\.?)|\[([\w:.%]+)\])(?::(\d{1,5}))?", re.ASCII
)
_DTYPES = ("auto", "bfloat16", "float16", "float32")
_FP8 = ("fp8", "fp8_e4m3")
_DECODE_SIZE = Integer(1, 1 << 14)
_PREFILL_SIZE = Integer(1, 1 << 20)
# The most in a step, by default. DFlash's config has its own number.
_DRAFTS = {"NGRAM": 16, "STANDALONE": 8, "NEXTN": 3, "EAGLE3": 3, "DFLASH": 0}


class Speculation(NamedTuple):
    """The speculative decoding that the `speculative_*` settings ask for, with defaults applied."""

    method: str
    drafts: int  # 0 leaves it to the drafter's config.
    matches: tuple[int, int]  # The shortest and the longest n-gram.


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the `playhead serve` flag of the same name. None leaves it to Playhead."""

    revision: str | None = option(Section.MODEL, Text("REV"), "a branch, tag or commit on the hub")
    hf_overrides: str | None = option(
        Section.MODEL, JsonObject(), "fields that replace those of the model's config.json"
    )
    tokenizer_path: str | None = option(Section.MODEL, Text("MODEL"), "default: the model's")
    quantization: str = option(
        Section.MODEL,
        Choice(("auto", *ROUNDED_AT_LOAD, *FORMATS, *FORMAT_ALIASES, "gguf"), "KIND"),
        "int8 or int4 quantise at load (default: as stored)",
        default="auto",
        usual=True,
    )
    runner: str = option(
        Section.MODEL,
        Choice(("auto", "generate", "pooling")),
        "pooling serves embeddings or scores (default: by the model's files)",
        default="auto",
    )
    convert: str = option(
        Section.MODEL,
        Choice(("auto", "none", "embed", "classify")),
        "embed pools its hidden states; classify makes it a reranker",
        default="auto",
    )
    pooler_config: str | None = option(
        Section.MODEL, JsonObject(), "pooling_type (CLS, MEAN or LAST) and use_activation"
    )

    context_length: int | None = option(
        Section.LIMITS, Tokens(2, 1 << 24), "prompt plus reply (default: the model's)", usual=True
    )
    max_running_requests: int | None = option(
        Section.LIMITS, Integer(1, 1 << 14), "requests in one step (default: by device)", usual=True
    )
    chunked_prefill_size: int | None = option(
        Section.LIMITS, Tokens(1, 1 << 20), "tokens in one step (default: by device)", usual=True
    )
    max_total_tokens: int | None = option(
        Section.LIMITS, Tokens(16, 1 << 30), "KV cache size (default: by free memory)", usual=True
    )
    device_memory: int | None = option(
        Section.LIMITS, Bytes(1, 1 << 50), "use no more, such as 80GiB", usual=True
    )
    mem_fraction_static: float | None = option(
        Section.LIMITS, Fraction(), "the share of memory for the weights and the KV cache"
    )
    gpu_memory_utilization: float | None = option(
        Section.LIMITS, Fraction(), "the share of memory for everything"
    )

    device: str = option(
        Section.ENGINE,
        Choice(DEVICES),
        "auto takes a CUDA or XPU device if there is one",
        default="auto",
        usual=True,
    )
    backend: str = option(
        Section.ENGINE, Choice(BACKENDS), "auto is the device's fastest", default="auto"
    )
    dtype: str = option(
        Section.ENGINE,
        Choice(_DTYPES),
        "of activations; float32 rounds none, and auto is the checkpoint's or a CPU's fastest",
        default="auto",
    )
    kv_cache_dtype: str = option(
        Section.ENGINE,
        Choice((*_DTYPES, *_FP8)),
        "auto: 16 bits on a CPU, --dtype on a device",
        default="auto",
    )
    threads: int | None = option(
        Section.ENGINE, Integer(1, 1024), "default: the cores that this process may use", usual=True
    )
    cpu_kernels: str | None = option(
        Section.ENGINE, Text("NAME"), "such as avx2 (default: the fastest)"
    )
    disable_radix_cache: bool = switch(Section.ENGINE, "turn prefix caching off")
    disable_cuda_graph: bool = switch(Section.ENGINE, "launch ops one by one, to debug")
    enable_torch_compile: bool = switch(Section.ENGINE, "for the torch backend")
    enable_deterministic_inference: bool = switch(
        Section.ENGINE, "on a GPU, the same bits in any batch, at some cost in speed"
    )

    enable_hierarchical_cache: bool = switch(
        Section.TIERS, "keep a device's prefixes in host memory too"
    )
    hicache_ratio: float | None = option(
        Section.TIERS,
        Amount(1 << 16, "F"),
        f"that memory over the KV cache's (default: {HICACHE_RATIO})",
    )
    hicache_size: float | None = option(
        Section.TIERS, Amount(1 << 20, "GB"), "that memory in gigabytes instead"
    )
    hicache_dir: str | None = option(
        Section.TIERS, Text("DIR"), "keep prefixes there, for after a restart too"
    )
    hicache_disk_size: int | None = option(
        Section.TIERS,
        Bytes(1 << 12, 1 << 60),
        f"the most to keep there (default: {HICACHE_DISK_BYTES >> 30}GiB)",
    )

    tp_size: int = option(
        Section.SCALING,
        Integer(1, 256),
        "shard the model over this many devices",
        default=1,
        usual=True,
    )
    ep_size: int = option(
        Section.SCALING,
        Integer(1, 256),
        "deal whole experts out to this many groups of the --tp-size devices",
        default=1,
    )
    pp_size: int = option(
        Section.SCALING,
        Integer(1, 64),
        "cut the model by layer into this many stages, each on --tp-size devices",
        default=1,
    )
    decode_context_parallel_size: int = option(
        Section.SCALING,
        Integer(1, 256),
        "shard a latent KV cache by position over this many of the --tp-size devices",
        default=1,
    )
    nnodes: int = option(
        Section.SCALING, Integer(1, 256), "the machines that those devices are on", default=1
    )
    node_rank: int = option(
        Section.SCALING, Integer(0, 255), "this machine's number, from 0", default=0
    )
    dist_init_addr: str | None = option(
        Section.SCALING, Text("HOST:PORT"), "where node 0 meets the others"
    )

    disaggregation_mode: str | None = option(
        Section.DISAGGREGATION,
        Choice(("prefill", "decode")),
        "compute prompts for other servers, or have them computed",
    )
    disaggregation_peers: Sequence[str] | None = option(
        Section.DISAGGREGATION, Names(), "for decode: each prefill server's HOST:BOOTSTRAP_PORT"
    )
    disaggregation_bootstrap_port: int | None = option(
        Section.DISAGGREGATION,
        Integer(0, 65535),
        f"for prefill: where decode servers call (default: {BOOTSTRAP_PORT})",
    )
    disaggregation_host: str | None = option(
        Section.DISAGGREGATION, Text("HOST"), "the address of that port (default: --host)"
    )

    enable_priority_scheduling: bool = switch(
        Section.PRIORITY, "a request with a higher `priority` goes first, as in SGLang"
    )
    schedule_low_priority_values_first: bool = switch(Section.PRIORITY, "with that, a lower one")
    scheduling_policy: str = option(
        Section.PRIORITY,
        Choice(("fcfs", "priority")),
        "priority: a lower one goes first, as in vLLM",
        default="fcfs",
    )
    default_priority_value: int = option(
        Section.PRIORITY, Integer(*PRIORITIES), "for a request with none (default: 0)", default=0
    )
    priority_scheduling_preemption_threshold: int = option(
        Section.PRIORITY,
        Integer(0, PRIORITIES[1]),
        "the lead that takes a running request's seat (default: {default})",
        default=10,
    )
    disable_priority_preemption: bool = switch(Section.PRIORITY, "no lead does")

    cuda_graph_max_bs: int | None = option(Section.BUCKETS, _DECODE_SIZE, "the largest for decode")
    cuda_graph_bs: tuple[int, ...] | None = option(
        Section.BUCKETS, Sizes(_DECODE_SIZE), "every size for decode"
    )
    cuda_graph_max_bs_prefill: int | None = option(
        Section.BUCKETS, _PREFILL_SIZE, "the largest of all"
    )
    cuda_graph_bs_prefill: tuple[int, ...] | None = option(
        Section.BUCKETS, Sizes(_PREFILL_SIZE), "every size for prefill"
    )
    disable_cuda_graph_padding: bool = switch(Section.BUCKETS, "cut steps to fit instead")

    speculative_algorithm: str | None = option(
        Section.SPECULATION, Text("NAME"), "NGRAM, STANDALONE, NEXTN, EAGLE3 or DFLASH", usual=True
    )
    speculative_draft_model_path: str | None = option(
        Section.SPECULATION, Text("MODEL"), "for STANDALONE, EAGLE3 and DFLASH", usual=True
    )
    speculative_num_steps: int | None = option(
        Section.SPECULATION, Integer(1, MOST_DRAFTS), "the most drafts for a request in a step"
    )
    speculative_num_draft_tokens: int | None = option(
        Section.SPECULATION, Integer(2, 1 << 16), "that number, plus one"
    )
    speculative_dflash_block_size: int | None = option(
        Section.SPECULATION, Integer(2, LONGEST_BLOCK), "the same, for DFLASH (default: its own)"
    )
    speculative_eagle_topk: int | None = option(
        Section.SPECULATION, Integer(0, 1 << 16), "drafts are a chain whatever it is"
    )
    speculative_ngram_min_match_window_size: int | None = option(
        Section.SPECULATION, Integer(1, 256), "tokens that must match (default: 1)"
    )
    speculative_ngram_max_match_window_size: int | None = option(
        Section.SPECULATION, Integer(1, 256), "tokens that are compared (default: 16)"
    )

    lora_target_modules: Sequence[str] | None = option(
        Section.ADAPTERS, Names(), "refuse adapters on other modules"
    )
    max_loras_per_batch: int | None = option(
        Section.ADAPTERS, Integer(1, 1 << 14), "adapters in one step (default: 32)"
    )
    max_loaded_loras: int | None = option(
        Section.ADAPTERS, Integer(1, 1 << 15), "adapters in memory (default: 64)"
    )
    max_lora_rank: int | None = option(
        Section.ADAPTERS, Integer(0, 1 << 20), "not a limit: it sizes a device's pool for adapters"
    )

    chat_template: str | None = option(
        Section.REQUESTS, Text("FILE"), "default: the model's", usual=True
    )
    chat_template_content_format: str = option(
        Section.REQUESTS,
        Choice(("auto", "string")),
        "string always joins a message's parts",
        default="auto",
    )
    trust_special_tokens: bool = switch(
        Section.REQUESTS, "let a message's text spell control tokens"
    )
    tool_call_parser: str | None = option(
        Section.REQUESTS, Text("NAME"), "default: by the chat template", usual=True
    )
    reasoning_parser: str | None = option(
        Section.REQUESTS, Text("NAME"), "split reasoning out: auto, qwen3, ...", usual=True
    )
    sampling_defaults: str = option(
        Section.REQUESTS, Choice(("model", "openai")), "openai ignores the model's", default="model"
    )
    max_logprobs: int = option(
        Section.REQUESTS,
        Integer(0, MAX_TOP_LOGPROBS),
        "top logprobs for a token (default: {default})",
        default=MAX_TOP_LOGPROBS,
    )
    logprobs_mode: str = option(
        Section.REQUESTS,
        Choice(("raw_logprobs", "processed_logprobs")),
        "the model's own, or those that a token was drawn from (default: {default})",
        default="raw_logprobs",
    )
    return_tokens_as_token_ids: bool = switch(
        Section.REQUESTS, "name each token in logprobs as token_id:N"
    )
    max_audio_seconds: float = option(
        Section.REQUESTS,
        Seconds(1 << 14, may_be_zero=True),
        "in a request (default: {default}); 0 takes no audio",
        default=300,
    )
    max_images: int = option(
        Section.REQUESTS,
        Integer(0, 1 << 12),
        "in a request (default: {default}); 0 takes no images",
        default=32,
    )
    max_image_pixels: int = option(
        Section.REQUESTS,
        Integer(1, 1 << 27),
        "in an image's file (default: {default})",
        default=1 << 26,
    )
    mm_processor_kwargs: str | None = option(
        Section.REQUESTS, JsonObject(), "replaces fields of the image processor's config"
    )
    allowed_media_domains: Sequence[str] | None = option(
        Section.REQUESTS, Names(), "hosts that images may be fetched from (default: none)"
    )
    random_seed: int | None = option(
        Section.REQUESTS, Integer(-(1 << 63), 1 << 64), "seeds the requests that have no seed"
    )

    max_queued_requests: int | None = option(
        Section.SERVER,
        Integer(1, 1 << 24),
        f"more get 429 (default: {SERVER_QUEUE_LIMIT})",
        usual=True,
    )
    watchdog_timeout: float = option(
        Section.SERVER, Seconds(1 << 30), "for a step (default: {default})", default=120
    )
    # An engine starts none of them: it only leaves them their memory.
    api_server_count: int = option(
        Section.SERVER,
        Integer(0, 128),  # A slip should not start thousands.
        "other processes for HTTP and text (default: {default})",
        default=0,
    )

    def __post_init__(self) -> None:
        for declared in options_of(Settings):
            checked = declared.check(getattr(self, declared.name))
            object.__setattr__(self, declared.name, checked)
        if self.max_loaded_loras and self.max_loaded_loras < (self.max_loras_per_batch or 0):
            raise SettingsError("--max-loaded-loras must be at least --max-loras-per-batch")
        self._check_speculation()
        self._check_tiers()
        if self.prefill_addresses and self.disaggregation_mode != "decode":
            raise SettingsError("--disaggregation-peers needs --disaggregation-mode decode")
        higher_first = self.enable_priority_scheduling > self.schedule_low_priority_values_first
        if higher_first and self.scheduling_policy == "priority":
            raise SettingsError(
                "--enable-priority-scheduling runs higher priorities first, and "
                "--scheduling-policy priority lower ones; give one of them"
            )
        if self.tp_size % self.ep_size:
            raise SettingsError(
                f"--ep-size {self.ep_size} must divide --tp-size {self.tp_size}, whose devices "
                f"share the experts out; --tp-size {self.ep_size} gives each its own"
            )
        if self.ranks % self.nnodes or self.node_rank >= self.nnodes:
            raise SettingsError(
                "--nnodes must divide --tp-size times --pp-size, and be more than --node-rank"
            )
        if self.tp_size % self.dcp_size:
            raise SettingsError(
                f"--decode-context-parallel-size {self.dcp_size} must divide --tp-size "
                f"{self.tp_size}: it shards the cache over those devices, and adds none"
            )
        if self.nnodes > 1 and not self.dist_init_addr:
            raise SettingsError("--nnodes needs --dist-init-addr, the first node's HOST:PORT")

    @property
    def ranks(self) -> int:
        """The number of processes that each hold a part of the model on a device."""
        return self.tp_size * self.pp_size

    @property
    def dcp_size(self) -> int:
        """The number of ranks that share out a cache's positions, by SGLang's short name."""
        return self.decode_context_parallel_size

    @property
    def local_ranks(self) -> int:
        """The number of ranks on each machine."""
        return self.ranks // self.nnodes

    @property
    def has_tiers(self) -> bool:
        return bool(self.enable_hierarchical_cache or self.hicache_size or self.hicache_dir)

    @property
    def shares_blocks(self) -> bool:
        """Whether the cache's blocks may pass to or from another process."""
        return bool(self.hicache_dir or self.disaggregation_mode)

    @property
    def bootstrap_address(self) -> tuple[str, int] | None:
        """Where a prefill server listens for decode servers, if it does."""
        if self.disaggregation_mode != "prefill" or self.disaggregation_bootstrap_port is None:
            return None
        return self.disaggregation_host or "127.0.0.1", self.disaggregation_bootstrap_port

    @property
    def prefill_addresses(self) -> list[tuple[str, int]]:
        """The host and the port of each of `disaggregation_peers`."""
        addresses = []
        for peer in self.disaggregation_peers or ():
            found = _PEER.fullmatch(peer)
            port = int(found[3] or BOOTSTRAP_PORT) if found else 0
            if not (found and 0 < port < 1 << 16):
                raise SettingsError(
                    f"--disaggregation-peers {peer!r:.200}: must be HOST:PORT, with a prefill "
                    "server's --disaggregation-bootstrap-port"
                )
            addresses.append((found[1] or found[2], port))
        return addresses

    @property
    def has_fp8_cache(self) -> bool:
        return self.kv_cache_dtype in _FP8

    @property
    def speculation(self) -> Speculation | None:
        """The speculative decoding to run, or None if it is off."""
        implied = "STANDALONE" if self.speculative_draft_model_path else ""
        method = str(self.speculative_algorithm or implied).upper()
        if method == "EAGLE":
            method = "NEXTN"
        if method not in _DRAFTS:
            return None
        shortest = self.speculative_ngram_min_match_window_size or 1
        longest = self.speculative_ngram_max_match_window_size or max(16, shortest)
        return Speculation(method, self._most_drafts(method), (shortest, longest))

    def urgency(self, priority: int | None) -> int:
        """Returns a request's `priority` as a number of which lower always goes first."""
        value = self.default_priority_value if priority is None else priority
        if self.enable_priority_scheduling:
            return value if self.schedule_low_priority_values_first else -value
        return value if self.scheduling_policy == "priority" else 0

    def _most_drafts(self, method: str) -> int:
        steps, tokens = self.speculative_num_steps, self.speculative_num_draft_tokens
        if method == "DFLASH" and (block := self.speculative_dflash_block_size or tokens):
            steps, tokens = None, block  # SGLang takes a block for one step.
        elif (self.speculative_eagle_topk or 1) > 1:  # The tokens are a tree's, and not its depth.
            steps = steps or _DRAFTS[method]
        limits = [steps, tokens and tokens - 1]  # SGLang counts the token that is not a draft.
        return min(min(filter(None, limits), default=_DRAFTS[method]), MOST_DRAFTS)

    def _check_tiers(self) -> None:
        if self.hicache_dir is not None:
            if not (isinstance(self.hicache_dir, str | os.PathLike) and self.hicache_dir):
                raise SettingsError(f"--hicache-dir {self.hicache_dir!r}: must name a folder")
            object.__setattr__(self, "hicache_dir", os.fspath(self.hicache_dir))
        elif self.hicache_disk_size:
            raise SettingsError("--hicache-disk-size needs --hicache-dir, the folder to fill")
        if self.has_tiers and self.disable_radix_cache:
            raise SettingsError(
                "--enable-hierarchical-cache and --hicache-dir keep the prefixes that "
                "--disable-radix-cache turns off; leave one out"
            )

    def _check_speculation(self) -> None:
        speculation, path = self.speculation, self.speculative_draft_model_path
        flag = f"--speculative-algorithm {self.speculative_algorithm}"
        if not speculation:
            if self.speculative_algorithm:
                raise SettingsError(f"{flag}: must be one of {', '.join(_DRAFTS)}, EAGLE")
            return
        if speculation.method in ("STANDALONE", *TRAINED_DRAFTERS) and not (
            path and isinstance(path, str)
        ):
            raise SettingsError(f"{flag} needs --speculative-draft-model-path")
        if speculation.matches[0] > speculation.matches[1]:
            raise SettingsError("--speculative-ngram-min-match-window-size is above the largest")

    def without_buckets(self) -> "Settings":
        """Returns a copy in which every setting for CUDA graph sizes is at its default."""
        return replace(
            self,
            cuda_graph_max_bs=None,
            cuda_graph_bs=None,
            cuda_graph_max_bs_prefill=None,
            cuda_graph_bs_prefill=None,
            disable_cuda_graph_padding=False,
        )
