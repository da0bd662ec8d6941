"""How large a step may be, and the rule that set each limit."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from playhead.backends.contract import Backend
from playhead.errors import SettingsError
from playhead.graph.context_parallel import is_context_sharded
from playhead.graph.ops import InputEmbeddings, LatentAttention, SaveHidden
from playhead.graph.state import Recurrent
from playhead.models.model import Model
from playhead.progress import format_bytes
from playhead.runtime.plan import buckets
from playhead.settings import Settings
from playhead.step import ROPE_AXES, Capacity, ceil_div

# docs/performance.md has both sides of this choice. It is two of the kernels' blocks of rows.
_CPU = buckets.Tier(0, tokens=144, requests=64)
_CPU_POOLING = buckets.Tier(0, tokens=576, requests=64)  # No stream waits for its next token.
_HEAD_ROWS = 64
_MOST_HEAD_ROWS = 256  # On a device, where reading the head twice costs more than their logits.
_LATENT_CEILING = 8192  # Absorbed queries make the arena of such a model several times larger.
STEP_ADAPTERS = 32


class Ruled(NamedTuple):
    """A limit, and the rule that set it."""

    value: int
    rule: str


@dataclass(frozen=True)
class Limits:
    """The sizes of a step, which are chosen before the memory is divided."""

    capacity: Capacity  # With only the spare block, and no room for adapters.
    rules: dict[str, str]
    chunk: int  # The tokens in a step if every size were recorded.


def choose_limits(model: Model, settings: Settings, backend: Backend, memory: int) -> Limits:
    trained = model.pooling.max_length if model.pooling else None
    context = _first(
        (settings.context_length, "--context-length"),
        (min(trained or 0, model.context), "the model's max_seq_length"),
        (min(model.context, 1 << 24), "the model's"),
    )
    if context.value > model.context:
        raise SettingsError(
            f"--context-length {context.value}: this model was made for at most "
            f"{model.context} tokens"
        )
    on_cpu = backend.platform.name == "cpu"
    tier = (_CPU_POOLING if model.pooling else _CPU) if on_cpu else buckets.tier_for(memory)
    default = f"the default for {'a CPU' if on_cpu else format_bytes(memory)}"
    asked = settings if backend.pads_steps else settings.without_buckets()

    decode = _largest(asked.cuda_graph_max_bs, asked.cuda_graph_bs, "decode")
    seats = _first(
        (asked.max_running_requests, "--max-running-requests"), decode, (tier.requests, default)
    )
    usual, whole_texts = Ruled(tier.tokens, default), model.graph.takes_whole_texts
    if whole_texts:
        usual = max(usual, Ruled(context.value, "room for the longest text"))
    tokens = _step_tokens(asked, decode, usual, seats.value)
    chunk = asked.chunked_prefill_size or max(tokens.value, tier.tokens)
    is_latent = any(isinstance(op, LatentAttention) for op in model.graph.body)
    is_latent |= is_context_sharded(model.graph)  # A rank has the queries of its whole group.
    if (
        backend.pads_steps
        and is_latent
        and not (asked.cuda_graph_max_bs_prefill or asked.cuda_graph_bs_prefill)
    ):
        tokens = min(
            tokens,
            Ruled(_LATENT_CEILING, "the default ceiling for MLA"),
            key=lambda each: each.value,
        )
    if backend.pads_steps and tokens.value > (asked.max_total_tokens or tokens.value):
        tokens = Ruled(asked.max_total_tokens or 0, "capped by --max-total-tokens")
    if whole_texts and context.value > tokens.value:
        context = Ruled(tokens.value, "capped by the tokens in a step, which holds whole texts")
    if seats.value > tokens.value:  # Or some would wait for ever behind the others.
        seats = Ruled(tokens.value, "capped by the tokens in a step")

    if model.vision and model.vision.two_way and model.vision.most_tokens > tokens.value:
        size = model.vision.most_tokens + seats.value
        tokens = Ruled(size, "room for a whole image beside every running request")

    rows = _HEAD_ROWS if on_cpu else min(max(_HEAD_ROWS, seats.value), _MOST_HEAD_ROWS)
    # Half of the resident adapters, which leaves the other half to pin.
    half = (asked.max_loaded_loras or 2 * STEP_ADAPTERS) // 2
    adapters = asked.max_loras_per_batch or max(1, min(STEP_ADAPTERS, half))
    recurrent = [op for op in model.graph.body if isinstance(op.state, Recurrent)]
    capacity = Capacity(
        tokens.value,
        min(rows, tokens.value),
        seats.value,
        context.value,
        1,
        adapters=adapters,
        recalls=bool(recurrent) and all(isinstance(op, SaveHidden) for op in recurrent),
        supplied_width=next(
            (op.outputs[0].width for op in model.graph.body if isinstance(op, InputEmbeddings)), 0
        ),
        vector_width=model.graph.vector_width,
        whole_texts=whole_texts,
        mask_words=1 if model.graph.vector_width else ceil_div(model.graph.largest_vocab, 32),
        rope_axes=ROPE_AXES if model.graph.has_rope_axes else 1,
        short_context=model.graph.short_context,
    )
    rules = {
        "context_length": context.rule,
        "max_step_tokens": tokens.rule,
        "max_running_requests": seats.rule,
        "buckets": "one recording serves every size",
    }
    if backend.pads_steps:
        capacity, rules["buckets"] = _with_buckets(capacity, asked, decode.value)
    return Limits(capacity, rules, chunk)


def _step_tokens(asked: Settings, decode: Ruled, default: Ruled, seats: int) -> Ruled:
    prefill = _largest(asked.cuda_graph_max_bs_prefill, asked.cuda_graph_bs_prefill, "prefill")
    chunk = Ruled(asked.chunked_prefill_size or 0, "--chunked-prefill-size")
    given = [
        limit for limit in (chunk, prefill.value and max(prefill, decode)) if limit and limit.value
    ]
    if given:
        return min(given)
    room = Ruled(max(2 * seats, decode.value), "room for prompts beside every running request")
    return room if room.value > default.value else default


def _with_buckets(capacity: Capacity, asked: Settings, largest_decode: int) -> tuple[Capacity, str]:
    tokens, rows = capacity.tokens, capacity.rows
    largest_decode = largest_decode or min(capacity.seats, buckets.MOST_DECODE_BUCKET)
    sizes = {size for size in asked.cuda_graph_bs or () if size < largest_decode}
    if asked.disable_cuda_graph_padding:
        largest_decode = capacity.seats
        sizes |= {*range(1, capacity.seats + 1)}
        rule = "every size up to the request limit (--disable-cuda-graph-padding)"
    elif asked.cuda_graph_bs:
        rule = "--cuda-graph-bs-decode"
    else:
        sizes |= {*buckets.decode_buckets(largest_decode)}
        rule = f"the defaults for decode up to {min(largest_decode, tokens)}"
    if asked.cuda_graph_bs_prefill:
        rule += ", then --cuda-graph-bs-prefill"
    elif tokens > largest_decode:
        rule += ", then eight to each doubling"
    sizes |= {*(asked.cuda_graph_bs_prefill or buckets.prefill_buckets(largest_decode, tokens))}

    def up_to(largest: int) -> tuple[int, ...]:
        return (*sorted(size for size in {*sizes, largest_decode} if size < largest), largest)

    pads = not asked.disable_cuda_graph_padding
    row_buckets = up_to(rows) if pads else tuple(range(1, rows + 1))
    return replace(capacity, buckets=up_to(tokens), row_buckets=row_buckets, pads=pads), rule


def _largest(most: int | None, listed: tuple[int, ...] | None, kind: str) -> Ruled:
    return _first(
        (most, f"--cuda-graph-max-bs-{kind}"), (max(listed or [0]), f"--cuda-graph-bs-{kind}")
    )


def _first(*candidates: tuple[int | None, str]) -> Ruled:
    return next((Ruled(value, rule) for value, rule in candidates if value), Ruled(0, ""))
