"""DFlash and DFlash2: a few layers that draft a whole block of tokens in one pass.

The pages hold keys of the target's hidden states. A block is the last token and then masks. Its own
keys go into the places after those, which the target's next steps write again.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from operator import add

from playhead.checkpoint.config import Config
from playhead.checkpoint.drafters import PREFIX
from playhead.graph.ops import Graph, Term, Value, Weight
from playhead.graph.ops.drafting import MOST_CANDIDATES
from playhead.models.dense import Variant
from playhead.models.drafters.decoder import DrafterDecoder, flattened
from playhead.models.model import Model
from playhead.step import LONGEST_BLOCK, DraftBlock

_SECOND = ("DFlash2DraftModel", "Qwen3DFlash2DraftModel", "DFlash2Speculator")
_MUSE = "MuseGlimmerAssistantModel"
ARCHITECTURES = ("DFlashDraftModel", "DFlashSpeculator", *_SECOND, _MUSE)

_MOST_TAPS = 5  # That fit in one formula.
_MUSE_DEFAULTS = {
    "hidden_size": 6656,
    "intermediate_size": 19968,
    "num_hidden_layers": 5,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000,
    "sliding_window": 2048,
    "is_causal": False,
    "mask_token_id": 201818,
    "target_layer_ids": [1, 13, 25, 37, 49],
}
# Fields of other trainers' variants, with the values at which each changes nothing.
_PLAIN = {
    "attention_mode": ("gqa",),
    "projector_type": ("dflash", "dflash2"),
    "sample_from_anchor": (False,),
    "shift_label": (False,),
    "is_neox_style": (True,),
    "rope_is_neox_style": (True,),
    "use_gemma_norm": (False,),
    "use_hc": (False,),
    "mtp_t1_residual": (False,),
    "attention_value_scale": (1,),
    "attention_sink_bias": (False,),
    "add_swa_attention_sink_bias": (False,),
}


def describes(config: Config) -> bool:
    return any(name in ARCHITECTURES for name in config.texts("architectures"))


def join(target: Model, config: Config, drafts: int) -> Model:
    """With `drafts` of 0, a block has the size that the drafter was trained with."""
    config = flattened(config, "dflash_config")
    if _MUSE in config.texts("architectures"):
        config = config.with_defaults({**_MUSE_DEFAULTS, "use_swa": not config.has("layer_types")})
    size = drafts + 1 if drafts else min(config.integer("block_size", 16, least=2), LONGEST_BLOCK)
    dflash = _DFlash(target, config)
    if any(0 < window < size for window in dflash.windows):
        config.refuse("sliding_window", f"must be at least the block's {size} tokens")
    if (mask := config.integer("mask_token_id", least=0)) >= dflash.vocab:
        config.refuse("mask_token_id", f"is not among the model's {dflash.vocab} ids")
    if config.has("aux_hidden_state_layer_ids"):  # As speculators counts them.
        taps = dflash.read_taps("aux_hidden_state_layer_ids", False, ())
    else:
        taps = dflash.read_taps("target_layer_ids", True, _spread(dflash.layers, target.layers))
    return replace(dflash.joined(taps), block=DraftBlock(size, mask))


def _spread(count: int, layers: int) -> list[int]:
    """Returns the layers that the first releases read: evenly from the second to the third last."""
    if count == 1:
        return [layers // 2]
    return [round(1 + i * (layers - 4) / (count - 1)) for i in range(count)]


class _DFlash(DrafterDecoder):
    def __init__(self, target: Model, config: Config) -> None:
        for field, values in _PLAIN.items():
            config.expect(field, *values)
        kinds, bias = config.texts("layer_types"), config.flag("attention_bias")
        self.slides = "sliding_attention" in kinds
        self.stated = config  # The decoder's own config has lost `is_causal`.
        window = 0
        if self.slides or config.flag("use_swa"):
            field = "swa_window_size" if config.has("swa_window_size") else "sliding_window"
            window = config.integer(field)
        variant = Variant(qkv_bias=bias, output_bias=bias, head_norms=True, window=window)
        super().__init__(target, config, variant)
        self.is_second = any(name in _SECOND for name in config.texts("architectures"))

    def read_windows(self) -> list[int]:
        return super().read_windows() if self.slides else [self.variant.window] * self.layers

    def is_causal(self, i: int) -> bool:
        """Whether a token of the block sees only those before it, as in a sliding layer."""
        config = self.stated
        slides = self.slides and bool(self.windows[i])
        if config.has("speculators_model_type"):
            slides = slides and not config.flag("sliding_window_non_causal", True)
        return config.flag("is_causal", config.flag("causal", slides))

    def fill(self, hidden: list[Value]) -> None:
        g = self.g
        joined = g.join(*hidden) if len(hidden) > 1 else hidden[0]
        context = self.norm(g.linear(joined, f"{PREFIX}fc", self.width), f"{PREFIX}hidden_norm")
        self.start()
        for i in range(self.layers):
            self.store(context, i)

    def draft(self) -> Graph:
        g, config = self.g, self.config
        x = g.scale(self.start(), config.number("input_embedding_scale", 1))
        for i in range(self.layers):
            x = self.layer(x, i)
        # A mask's row gives the token at its own place, but a draw is for the place after its row.
        x = g.take_rows(g.shift(x, -1))
        if not self.is_second:
            return g.sample(self.logits(self.final_norm(x)))
        if (count := config.integer("selector_top_k")) > min(MOST_CANDIDATES, self.vocab):
            config.refuse("selector_top_k", f"must be at most {min(MOST_CANDIDATES, self.vocab)}")
        name, rank = f"{PREFIX}candidate_selector", config.integer("selector_rank")
        # Normed once for each, or the two linears would merge, and the head is the target's too.
        hidden = g.linear(self.final_norm(x), f"{name}.hidden_projection", rank)
        return g.choose_path(self.logits(self.final_norm(x)), hidden, name, self.vocab, count)

    def layer(self, x: Value, i: int) -> Value:
        g, name = self.g, self.layer_name(i)
        attend = partial(self.mix, i=i, two_way=not self.is_causal(i))
        y = self.norm(x, f"{name}.input_layernorm")
        x = g.add(x, self._between_convs(attend, y, f"{name}.attention_conv"))
        y = self.norm(x, f"{name}.post_attention_layernorm")
        return g.add(x, self._between_convs(partial(self.feed_forward, i=i), y, f"{name}.mlp_conv"))

    def _between_convs(self, part: Callable[[Value], Value], x: Value, name: str) -> Value:
        """Runs a part of a layer. DFlash2 convolves its input and its result along the block."""
        if not self.is_second:
            return part(x)
        g, config = self.g, self.config
        if (taps := config.integer("conv_kernel_size")) > _MOST_TAPS:
            config.refuse("conv_kernel_size", f"must be at most {_MOST_TAPS}")
        groups, left = divmod(self.width, config.integer("conv_group_size"))
        if left:
            config.refuse("conv_group_size", "must divide hidden_size")
        projected = g.linear(x, f"{name}.kernel_projection", 2 * taps * groups)
        changes = g.split(projected, [groups] * (2 * taps))
        y = part(self._convolve(x, changes[:taps], f"{name}.base_kernel.0"))
        return self._convolve(y, changes[taps:], f"{name}.base_kernel.1")

    def _convolve(self, x: Value, changes: list[Value], kernel: str) -> Value:
        """Returns the sum over taps j of (kernel[j] + changes[j]) times the row j tokens before."""

        def convolved(*terms: Term) -> Term:
            taps = zip(terms[::3], terms[1::3], terms[2::3], strict=True)
            total: Term = reduce(add, ((base + change) * row for base, change, row in taps))
            return total

        operands: list[Value | Weight] = []
        for j, change in enumerate(changes):
            operands += [Weight(f"{kernel}.{j}", (x.width,)), change, self.g.shift(x, j)]
        return self.g.elementwise(convolved, *operands)
