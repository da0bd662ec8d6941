"""`playhead plan`, which shows the memory and the limits that `serve` would choose."""

import argparse
import json
import textwrap
from functools import partial
from typing import Any

from playhead.backends.contract import Backend, DeviceMemory
from playhead.checkpoint.gguf.folder import GgufFolder
from playhead.checkpoint.gguf.weights import GgufWeights
from playhead.checkpoint.weights import Weights
from playhead.cli.bench.costs import decode_cost
from playhead.cli.flags import Commands, add_flag, read_model, read_settings
from playhead.cli.plan_checks import check_as_serve, has_weights
from playhead.cli.plan_ranks import stage_figures, stage_lines
from playhead.cli.serve import add_serve_flags
from playhead.errors import SettingsError
from playhead.graph.blocks import Group
from playhead.progress import format_bytes, printable
from playhead.runtime.plan.cache import concurrency
from playhead.runtime.plan.host import Host, read_host
from playhead.runtime.plan.layouts import MOST_DEVICES, Ranks, smallest_layout
from playhead.runtime.plan.machine import choose_backend, unneeded_flags, usable_memory
from playhead.runtime.plan.model import ModelSpec, configure_draft, configure_model
from playhead.runtime.plan.plan import OutOfMemoryError, Plan, make_plan, price_of_chunk
from playhead.settings import Settings
from playhead.step import PAGE_SIZE

_LIMITS = {
    "context_length": "Context",
    "max_step_tokens": "Tokens in a step",
    "max_running_requests": "Requests in a step",
    "cache_tokens": "Tokens in the cache",
}
_LENGTHS = (1 << 10, 1 << 13, 1 << 16)  # Of the requests whose concurrency is shown.
_MEANINGS = {
    "draft_model": "with its own cache",
    "step": "buffers and scratch",
    "graphs": "an allowance for the device graphs, which share the arena",
    "reserve": "left for everything else",
    "vision_tower": "while it encodes the largest image; --max-images 0 leaves it out",
    "host_tier": "this rank's share of the tier below",
}


def add_command(commands: Commands) -> None:
    parser = commands.add_parser(
        "plan",
        help="show the memory and the limits that serve would choose",
        usage="playhead plan MODEL [serve's options] [--json] [--smallest-layout]",
        description="Needs only config.json: no weights, and with --device-memory no device.",
    )
    add_flag(parser, "--json", "print it as JSON", action="store_true")
    add_flag(
        parser,
        "--smallest-layout",
        "also find the fewest devices that would do, as it does when the model does not fit",
        action="store_true",
    )
    add_serve_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    name, settings, host = read_model(args), read_settings(args), read_host()
    backend = choose_backend(settings, host)
    available = _memory(settings, backend, host)
    configured = configure_model(name, settings)
    draft = configure_draft(configured, settings)
    check_as_serve(args, configured, draft, settings)
    weights = weights_at_hand(configured)
    model = configured.bind(weights)
    drafter = draft.bind(weights_at_hand(draft)) if draft else None
    smallest = partial(smallest_layout, configured, weights, drafter, settings, backend, available)
    try:
        plan = make_plan(model, settings, backend, available, drafter)
    except OutOfMemoryError as error:
        # More ranks on one CPU would share the same memory.
        if not (backend.platform.has_own_memory or settings.device_memory or args.smallest_layout):
            raise
        raise SettingsError(f"{error}. {_suggestion(smallest())}") from error
    chunk, price = price_of_chunk(model, settings, backend, available.total)
    report = {
        "model": name,
        "weights_from": "the tensors" if weights else "config.json",
        "pooling_task": model.pooling and model.pooling.task,
        "device": backend.platform.name,
        "backend": backend.name,
        "available_memory": available.free,
        **_figures(plan),
        "host_tier": {
            "bytes": plan.host_tier,
            "tokens": plan.tokens_in(plan.host_tier // settings.tp_size),
        },
        "decode_cost": _decode_figures(plan, backend),
        "chunked_prefill_size": chunk,
        "bytes_to_raise_ceiling": price,
        "unneeded_flags": unneeded_flags(settings, backend, model.graph),
        "stages": stage_figures(plan, model.cuts, settings, backend),
    }
    if args.smallest_layout:
        found = smallest()
        report["smallest_layout"] = found and found._asdict()
    print(json.dumps(report, indent=2) if args.json else _as_text(report))
    return 0


def _suggestion(found: Ranks | None) -> str:
    if not found:
        return f"No layout of up to {MOST_DEVICES} such devices holds it with a whole context"
    return f"The smallest layout that holds it with a whole context is {found}"


def weights_at_hand(configured: ModelSpec) -> Weights | None:
    if isinstance(gguf := configured.folder, GgufFolder) and not configured.drafter:
        return GgufWeights(gguf, gguf.name, gguf.tensors(download=False))  # The header is enough.
    folders = [each.folder for each in (configured, configured.drafter) if each]
    is_local = all(not folder.commit and has_weights(folder) for folder in folders)
    return configured.open_weights() if is_local else None


def _memory(settings: Settings, backend: Backend, host: Host) -> DeviceMemory:
    if size := settings.device_memory:
        return DeviceMemory(size, size)
    try:
        found = backend.open() if backend.platform.has_own_memory else None
    except SettingsError as error:
        raise SettingsError(f"{error}; --device-memory 80GiB plans without one") from error
    return usable_memory(found, settings, host)


def _figures(plan: Plan) -> dict[str, Any]:
    layout, capacity = plan.layout, plan.layout.capacity
    lengths = [length for length in _LENGTHS if length < capacity.context]
    return {
        "dtype": layout.dtype,
        "kv_cache_dtype": layout.cache_dtype,
        "memory": vars(plan.memory) | {"total": plan.memory.total},
        "context_length": capacity.context,
        "max_step_tokens": capacity.tokens,
        "max_running_requests": capacity.seats,
        "cache_tokens": plan.cache_tokens,
        "full_requests": concurrency(capacity, capacity.context),
        "longest_request": plan.longest_request,
        "concurrency": {str(length): concurrency(capacity, length) for length in lengths},
        "block_bytes": layout.blocks.size,
        "cache_blocks": capacity.blocks - 1,
        "cache_groups": [group._asdict() for group in layout.blocks.groups],
        "max_loras_per_batch": capacity.adapters,
        "buckets": capacity.buckets,
        "rules": plan.rules,
    }


def _decode_figures(plan: Plan, backend: Backend) -> dict[str, int]:
    length = min(_LENGTHS[0], plan.layout.capacity.context)
    cost = decode_cost(plan.layout, length, backend.bytes_read)
    operations = cost.flops + cost.integer_ops
    return {"length": length, "bytes": round(cost.bytes), "operations": round(operations)}


def _as_text(report: dict[str, Any]) -> str:
    rules = report["rules"]
    meanings = _MEANINGS | {
        "weights": f"sized from {report['weights_from']}",
        "cache": report["kv_cache_dtype"],
        "adapters": rules["adapters"],
        "arena": report["dtype"],
        "total": f"of {format_bytes(report['available_memory'])}",
    }
    name = printable(report["model"])
    lines = [f"{name} on {report['device']}, with the {report['backend']} backend", ""]
    for part, size in report["memory"].items():
        if size or part not in ("graphs", "draft_model", "vision_tower", "host_tier"):
            lines.append(
                _row(part.replace("_", " ").capitalize(), format_bytes(size), meanings[part])
            )
    lines += ["", *(_row(label, f"{report[key]:,}", rules[key]) for key, label in _LIMITS.items())]
    if report["longest_request"] < report["context_length"]:
        lines.append(_row("Longest request", f"{report['longest_request']:,}", "the cache's limit"))
    lines.append(_row("Full contexts at once", report["full_requests"], "in the cache, unshared"))
    for length, requests in report["concurrency"].items():
        lines.append(_row(f"  of {int(length):,} tokens", requests, "").rstrip())
    block = report["block_bytes"]
    lines.append(
        _row("Blocks in the cache", f"{report['cache_blocks']:,}", f"of {_kibibytes(block)}")
    )
    lines += [_group_row(Group(**group), block) for group in report["cache_groups"]]
    if (tier := report["host_tier"])["bytes"]:
        meaning = f"for {tier['tokens']:,} tokens, on rank 0's host: {rules['host_tier']}"
        lines.append(_row("Tier in host memory", format_bytes(tier["bytes"]), meaning))
    length, read, operations = report["decode_cost"].values()
    meaning = f"with {operations / 1e9:,.2f} G operations, for one request of {length:,} tokens"
    if not report["pooling_task"]:
        lines.append(_row("Read for each token", format_bytes(read), meaning))
    lines.append(_row("Buckets", len(report["buckets"]) or "none", rules["buckets"]))
    sizes = " ".join(map(str, report["buckets"]))
    lines += textwrap.wrap(sizes, 80, initial_indent="  ", subsequent_indent="  ")
    if report["memory"]["graphs"]:
        largest = report["max_step_tokens"]
        lines.append(
            f"Every step, of up to {largest:,} tokens, replays a device graph: none is eager."
        )
    if price := report["bytes_to_raise_ceiling"]:
        lines.append(
            f"Raising the largest step to the chunk size, {report['chunked_prefill_size']:,}, "
            f"would take {format_bytes(price)} ({price:,} bytes)."
        )
    lines += [f"Unneeded: {note}" for note in report["unneeded_flags"]]
    lines += stage_lines(report["stages"], report["max_step_tokens"])
    if "smallest_layout" in report:
        found = report["smallest_layout"]
        lines += ["", f"{_suggestion(found and Ranks(**found))}."]
    return "\n".join(lines)


def _group_row(group: Group, block_bytes: int) -> str:
    label = {"full": "full attention", "window": f"window of {group.window:,}"}
    size = group.blocks * block_bytes
    unit = "request or snapshot" if group.kind == "recurrent" else f"{PAGE_SIZE} tokens"
    layers = f"{group.layers} op{'s' * (group.layers > 1)}"
    meaning = f"for each {unit}: {layers}, filling {group.used_bytes / size:.0%}"
    return _row(f"  {label.get(group.kind, group.kind)}", _kibibytes(size), meaning)


def _kibibytes(size: int) -> str:
    """Formats a block's size, which whole MiB would round too far."""
    return f"{size / 1024:,.0f} KiB" if 1 << 20 <= size < 1 << 24 else format_bytes(size)


def _row(label: str, figure: object, meaning: str) -> str:
    return f"{label:<22}{figure!s:>10}  {meaning}"
