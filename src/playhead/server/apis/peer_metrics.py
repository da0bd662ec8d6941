"""Prometheus metrics: the engine's own, and copies under SGLang's and vLLM's names."""

import time
from collections import deque

from playhead.messages import MetricFamily, Sample
from playhead.server.service import Service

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

    def __init__(self, service: Service) -> None:
        self._service = service
        self._readings: deque[dict[str, float]] = deque([{"seconds": time.monotonic()}])

    async def read(self, sees_names: bool) -> list[MetricFamily]:
        """Returns the engine's families, and then the copies."""
        engine, name = self._service.engine, self._service.names[0]
        # A name that was chosen for clients is no secret. The default is a path, or a repository.
        model = name if sees_names or name != engine.model else None
        families = await engine.metrics()
        own = {family.name.removeprefix("playhead_"): family for family in families}
        own |= self._rates(own)
        return [*families, *(_renamed(own[ours], theirs, model) for theirs, ours in _NAMES.items())]

    def _rates(self, own: dict[str, MetricFamily]) -> dict[str, MetricFamily]:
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
            then = {} if own[part].kind == "gauge" else readings[0]
            over, under = (now[each] - then.get(each, 0) for each in (part, whole))
            rate = Sample(name, {}, over / under if under else 0)
            rates[name] = MetricFamily(name, meaning, "gauge", [rate])
        return rates


def _renamed(family: MetricFamily, name: str, model: str | None) -> MetricFamily:
    samples = []
    for sample in family.samples:
        labels = {**sample.labels, "model_name": model} if model else {**sample.labels}
        if name.startswith("vllm"):
            labels["engine"] = "0"
            if reason := labels.pop("finish_reason", None):
                labels["finished_reason"] = reason
        samples.append(Sample(name + sample.name.removeprefix(family.name), labels, sample.value))
    return MetricFamily(name, family.meaning, family.kind, samples)
