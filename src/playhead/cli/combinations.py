"""Flags whose meaning depends on their value or on other flags, settled once all are parsed."""

import argparse
import json
import os
import re

from playhead.cli.disaggregation import settle_roles
from playhead.cli.speculation import algorithm_for, passed_over_keys
from playhead.errors import SettingsError
from playhead.step import MAX_TOP_LOGPROBS

_VLLM_MASTER_PORT = 29501
_MEDIA_COUNT = re.compile(r'(audio|image)"?\s*[=:]\s*(?:\{[^}]*"count"\s*:\s*)?(\d+)')


def add_dependent_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of SGLang's and vLLM's that `settle` reads. `--help` does not show them."""
    for switch in ("--enable-dp-attention", "--enable-expert-parallel", "--headless"):
        parser.add_argument(switch, action="store_true", help=argparse.SUPPRESS)
    for flag in ("--master-addr", "--limit-mm-per-prompt", "--structured-outputs-config"):
        parser.add_argument(flag, help=argparse.SUPPRESS)
    for flag in ("--hicache-storage-backend", "--kv-transfer-config"):
        parser.add_argument(flag, help=argparse.SUPPRESS)
    parser.add_argument(
        "--master-port", type=int, default=_VLLM_MASTER_PORT, help=argparse.SUPPRESS
    )


def settle(args: argparse.Namespace) -> list[str]:
    """Applies or refuses each such flag. Returns the notices for those that are passed over."""
    if args.master_addr and not args.dist_init_addr:
        args.dist_init_addr = f"{args.master_addr}:{args.master_port}"
    if args.speculative_algorithm:
        named = args.speculative_algorithm
        args.speculative_algorithm = algorithm_for(named) or named.upper()
    if args.speculative_draft_model_path == "[ngram]":  # As vLLM once named the method.
        args.speculative_algorithm, args.speculative_draft_model_path = "NGRAM", None
    if getattr(args, "allow_credentials", False) and not args.allowed_origins:
        raise SettingsError("--allow-credentials needs --allowed-origins, the pages that may call")
    return [
        *_dp_attention(args),
        *_expert_parallel(args),
        *_expert_groups(args),
        *_front_ends(args),
        *settle_roles(args),
        *_headless(args),
        *_storage_backend(args),
        *_revision(args),
        *_logprob_limit(args),
        *_media_limit(args),
        *_structured_outputs(args),
        *_draft_tree(args),
        *passed_over_keys(args.speculative_config),
    ]


def _draft_tree(args: argparse.Namespace) -> list[str]:
    if (args.speculative_eagle_topk or 1) == 1:
        return []
    return [
        f"--speculative-eagle-topk {args.speculative_eagle_topk} is taken as 1: drafts are a chain "
        "and not a tree, which changes no reply"
    ]


def _dp_attention(args: argparse.Namespace) -> list[str]:
    if not args.enable_dp_attention:
        return []
    notice = "--enable-dp-attention is not supported, and is ignored: attention is split by head"
    if getattr(args, "dp_size", 1) == 1:
        return [notice]
    args.dp_size = 1  # With this switch, SGLang's --dp-size divides the devices of --tp-size.
    return [f"{notice}, over --tp-size devices with no replicas"]


def _expert_parallel(args: argparse.Namespace) -> list[str]:
    if not args.enable_expert_parallel:
        return []
    replicas = getattr(args, "dp_size", 1)
    devices = (args.tp_size or 1) * replicas
    args.ep_size = args.ep_size or devices
    if replicas == 1:  # A --tp-size that was not given stays so: `generate`'s records hash it.
        return []
    # With this switch, vLLM's replicas share one copy of the experts, which need not fit in one.
    args.tp_size, args.dp_size = devices, 1
    return [
        f"--dp-size {replicas} with --enable-expert-parallel is taken as --tp-size {args.tp_size} "
        f"--ep-size {args.ep_size} and no replicas: attention is split by head"
    ]


def _expert_groups(args: argparse.Namespace) -> list[str]:
    """A launch line that is cut down to fewer devices often keeps its --ep-size."""
    asked, ranks = args.ep_size or 1, args.tp_size or 1
    if asked == ranks or asked % ranks:
        return []
    args.ep_size = ranks
    return [f"--ep-size {asked} is taken as {ranks}: it adds no devices to --tp-size {ranks}"]


def _front_ends(args: argparse.Namespace) -> list[str]:
    if getattr(args, "api_server_count", None) and (args.dp_size > 1 or args.ray_address):
        args.api_server_count = 0
        return ["--api-server-count is ignored with replicas: each makes its own text"]
    return []


def _headless(args: argparse.Namespace) -> list[str]:
    if not args.headless:
        return []
    if not args.node_rank:
        raise SettingsError("--headless is not supported on node 0, which always serves HTTP")
    return ["--headless is not needed: a node whose --node-rank is above 0 serves no HTTP"]


def _storage_backend(args: argparse.Namespace) -> list[str]:
    if not (kind := args.hicache_storage_backend):
        return []
    if kind != "file":
        raise SettingsError(
            f"--hicache-storage-backend {kind} is not supported: prefixes are kept in files, in "
            "the folder of --hicache-dir"
        )
    if not args.hicache_dir:
        raise SettingsError("--hicache-storage-backend file needs --hicache-dir, their folder")
    return ["--hicache-storage-backend file is not needed: --hicache-dir is enough"]


def _revision(args: argparse.Namespace) -> list[str]:
    model = args.model or args.model_path or ""
    if not (args.revision and os.path.isdir(os.path.expanduser(model))):  # noqa: PTH111, PTH112
        return []
    # Not refused: the records of `generate` hash the flag, so a run must be able to resume with it.
    return [f"--revision is ignored: {model} is a folder, and is read as it is"]


def _logprob_limit(args: argparse.Namespace) -> list[str]:
    asked = getattr(args, "max_logprobs", None) or 0
    if asked != -1 and asked <= MAX_TOP_LOGPROBS:  # vLLM's -1 is no limit.
        return []
    args.max_logprobs = MAX_TOP_LOGPROBS
    return [
        f"--max-logprobs {asked} is not supported: a request for over {MAX_TOP_LOGPROBS} gets 400"
    ]


def _media_limit(args: argparse.Namespace) -> list[str]:
    counts = {kind: int(n) for kind, n in _MEDIA_COUNT.findall(args.limit_mm_per_prompt or "")}
    if "image" in counts and getattr(args, "max_images", None) is None:
        args.max_images = counts["image"]
    if counts.get("audio") == 0:
        args.max_audio_seconds = 0
    elif "audio" in counts:
        return [
            "--limit-mm-per-prompt's count of clips is ignored: --max-audio-seconds limits audio"
        ]
    return []


def _structured_outputs(args: argparse.Namespace) -> list[str]:
    flag = "--structured-outputs-config"
    if not args.structured_outputs_config:
        return []
    try:
        config = dict(json.loads(args.structured_outputs_config))
    except (ValueError, TypeError, RecursionError) as error:
        raise SettingsError(f"{flag}: must be a JSON object") from error
    notices = []
    for key, value in config.items():
        if key == "reasoning_parser" and "reasoning_parser" in args:
            args.reasoning_parser = args.reasoning_parser or value or None
        elif key in ("backend", "disable_fallback"):
            notices.append(f"{flag}.{key} is not needed: grammars always go through llguidance")
        elif value:
            raise SettingsError(f"{flag}.{key} is not supported: say it in each request's schema")
    return notices
