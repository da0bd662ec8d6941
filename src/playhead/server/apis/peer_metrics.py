"""Prometheus metrics: the engine's own, and copies under SGLang's and vLLM's names."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric

from playhead.messages import MetricFamily

_SAME_IN_BOTH = (
    *("prompt_tokens", "generation_tokens", "time_to_first_token_seconds"),
    *("inter_token_latency_seconds", "e2e_request_latency_seconds"),
)
# Their names, each with the metric or the rate that it repeats.
_NAMES = {
    **{f"{peer}:{name}": name for peer in ("sglang", "vllm") for name in _SAME_IN_BOTH},
    "sglang:cached_tokens": "cached_tokens",
    "sglang:num_requests": "requests",
    "sglang:num_retracted_requests": "preemptions",
    "sglang:num_running_reqs": "requests_running",
    "sglang:num_queue_reqs": "requests_waiting",
    "sglang:num_used_tokens": "cache_used_tokens",
    "sglang:max_total_num_tokens": "cache_capacity_tokens",
    "sglang:queue_time_seconds": "queue_time_seconds",
    "sglang:token_usage": "usage",
    "sglang:cache_hit_rate": "hit_rate",
    "sglang:gen_throughput": "throughput",
    "sglang:spec_accept_rate": "accept_rate",
    "vllm:request_success": "requests",
    "vllm:num_preemptions": "preemptions",
    "vllm:num_requests_running": "requests_running",
    "vllm:num_requests_waiting": "requests_waiting",
    "vllm:kv_cache_usage_perc": "usage",
    "vllm:gpu_cache_usage_perc": "usage",
    "vllm:prefix_cache_queries": "prompt_tokens",
    "vllm:prefix_cache_hits": "cached_tokens",
    "vllm:prompt_tokens_cached": "cached_tokens",
    "vllm:time_per_output_token_seconds": "inter_token_latency_seconds",
    "vllm:request_queue_time_seconds": "queue_time_seconds",
    "vllm:request_prefill_time_seconds": "prefill_time_seconds",
    "vllm:request_decode_time_seconds": "decode_time_seconds",
    "vllm:request_prompt_tokens": "request_prompt_tokens",
    "vllm:request_generation_tokens": "request_generation_tokens",
    "vllm:request_max_num_generation_tokens": "request_generation_tokens",
    "vllm:spec_decode_num_draft_tokens": "spec_draft_tokens",
    "vllm:spec_decode_num_accepted_tokens": "spec_accepted_tokens",
}
# Each rate's numerator, denominator and description.
_RATES = {
    "usage": (
        "cache_used_tokens",
        "cache_capacity_tokens",
        "The share of the cache that is in use.",
    ),
    "hit_rate": (
        "cached_tokens",
        "prompt_tokens",
        "The share of prompt tokens found in the cache.",
    ),
    "accept_rate": ("spec_accepted_tokens", "spec_draft_tokens", "The share of drafts accepted."),
    "throughput": ("generation_tokens", "seconds", "Tokens generated in a second."),
}
_WINDOW_SECONDS = 10


class PeerMetrics:
    """Renames the engine's metrics, and keeps the readings that SGLang's rates are made from."""

    def __init__(self) -> None:
        self._readings: deque[dict[str, float]] = deque([{"seconds": time.monotonic()}])

    def read(
        self, families: Iterable[MetricFamily], model: str | None, with_adapters: bool
    ) -> Iterator[Metric]:
        """Yields every family. `model` is the copies' label `model_name`, if they get one."""
        own = {
            family.name.removeprefix("playhead_"): _exported(family, with_adapters)
            for family in families
        }
        yield from own.values()
        own |= self._rates(own)
        for theirs, ours in _NAMES.items():
            yield _renamed(own[ours], theirs, model)

    def _rates(self, own: dict[str, Metric]) -> dict[str, Metric]:
        """Computes the ratios. Counters are compared with a scrape at least ten seconds old."""
        now = {name: family.samples[0].value for name, family in own.items() if family.samples}
        now["seconds"] = time.monotonic()
        readings = self._readings
        while len(readings) > 1 and now["seconds"] - readings[1]["seconds"] >= _WINDOW_SECONDS:
            readings.popleft()
        if now["seconds"] - readings[-1]["seconds"] >= 1:
            readings.append(now)
        rates = {}
        for name, (part, whole, meaning) in _RATES.items():
            then = {} if own[part].type == "gauge" else readings[0]
            over, under = (now[each] - then.get(each, 0) for each in (part, whole))
            rates[name] = Metric(name, meaning, "gauge")
            rates[name].add_sample(name, {}, over / under if under else 0)
        return rates


def exposition(families: Iterable[Metric]) -> bytes:
    """Writes metrics in Prometheus's text format."""
    collector: Any = SimpleNamespace(collect=lambda: families)
    return generate_latest(collector)


def _exported(family: MetricFamily, with_adapters: bool) -> Metric:
    metric = Metric(family.name, family.meaning, family.kind)
    for sample in family.samples:
        if with_adapters or "adapter" not in sample.labels:
            metric.add_sample(*sample)
    return metric


def _renamed(family: Metric, name: str, model: str | None) -> Metric:
    renamed = Metric(name, family.documentation, family.type)
    for sample in family.samples:
        labels = {**sample.labels, "model_name": model} if model else {**sample.labels}
        if name.startswith("vllm"):
            labels["engine"] = "0"
            if reason := labels.pop("finish_reason", None):
                labels["finished_reason"] = reason
        renamed.add_sample(name + sample.name.removeprefix(family.name), labels, sample.value)
    return renamed
