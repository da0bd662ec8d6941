"""DeepSeek-V4: one softmax over a window of keys and over pooled ones, and hyper-connections.

One head is both key and value. Its end is turned by RoPE, so the result is turned back.
"""

from dataclasses import replace
from functools import partial

from playhead.checkpoint.config import Config
from playhead.graph.ops import Routing, Selection, StoredKeys, Value
from playhead.models.dense import Variant
from playhead.models.experts import count_experts, run_experts
from playhead.models.layer_kinds import read_layer_kinds
from playhead.models.model import Model
from playhead.models.mtp import record_graphs
from playhead.models.rope import Rotary, read_rotary, rope_section
from playhead.models.streams import HyperConnected

_DEFAULTS = {
    "max_position_embeddings": 1048576,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 1.5,
    "compress_rope_theta": 160000,
    "num_nextn_predict_layers": 1,
}
_SLIDING, _SELECTING, _POOLING = _KINDS = (
    "sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)
_KIND_OF_RATIO: dict[float, str] = dict(zip((0, 4, 128), _KINDS, strict=True))
_LARGEST_GROUP = 256


class _DeepseekV4(HyperConnected):
    """Its lists of each layer's kind and RoPE end with the MTP layer's."""

    def __init__(self, config: Config) -> None:
        for field in ("num_key_value_heads", "n_shared_experts", "n_group", "topk_group"):
            config.expect(field, 1)
        config.expect("scoring_func", "sqrtsoftplus")
        config.expect("topk_method", "noaux_tc")
        config.expect("norm_topk_prob", True)
        config.expect("attention_bias", False)
        # These two are V4.1's.
        config.expect("q_head_norm", True)
        config.expect("hc_pre_from_prev_sublayer", False)
        self.kinds = [*_read_kinds(config), _SLIDING]
        routing = Routing(
            softplus=True, normalises=True, scale=config.number("routed_scaling_factor")
        )
        super().__init__(config, Variant(mlp_bias=config.flag("mlp_bias")), routing)
        if self.heads % config.integer("o_groups"):
            config.refuse("o_groups", "must divide num_attention_heads")
        self.by_token = self._read_hashed_layers()
        self._angles: dict[tuple[Rotary, int, int], Value] = {}

    def build(self) -> Model:
        return replace(super().build(), spare=("mtp.",))

    def start(self) -> Value:
        self._angles = {}
        return self.embed()

    def layer_name(self, i: int) -> str:
        return super().layer_name(i) if i < self.layers else "mtp.0"

    def final_norm(self, x: Value, root: str = "model") -> Value:
        [x] = self.g.read_streams(x, f"{root}.hc_head_", self.mixing, with_gates=False)
        return self.norm(x, f"{root}.norm")

    def attention(self, x: Value, i: int) -> Value:
        g, config, heads, dim = self.g, self.config, self.heads, self.head_dim
        name, kind = f"{self.layer_name(i)}.self_attn", self.kinds[i]
        latent = g.linear(x, f"{name}.q_a_proj", config.integer("q_lora_rank"))
        key = g.linear(x, f"{name}.kv_proj", dim)
        latent, key = self.norm(latent, f"{name}.q_a_norm"), self.norm(key, f"{name}.kv_norm")
        # MTP pairs each token with the state before it, so it has nothing at position 0.
        first, window = int(i == self.layers), config.integer("sliding_window")
        recent = g.store_keys([self._turned(key, dim, i)], name, first=first, window=window)
        pooled = None if kind == _SLIDING else self._pooled(x, f"{name}.compressor", dim, i)
        selection = None
        if kind == _SELECTING:
            selection = self._select(x, latent, f"{name}.compressor.indexer", i)

        q = g.rms(g.linear(latent, f"{name}.q_b_proj", heads * dim), self.eps, dim)
        query, sinks = [self._turned(q, dim, i)], f"{name}.sinks"
        mixed = g.sparse_attention(query, heads, dim**-0.5, pooled, selection, recent, sinks)
        mixed = self._turned(mixed, dim, i, sign=-1)
        groups, rank = config.integer("o_groups"), config.integer("o_lora_rank")
        inputs = mixed.width // groups
        mixed = g.per_head(mixed, f"{name}.o_a_proj", groups, rank, inputs, range(rank), False)
        return g.linear(mixed, f"{name}.o_b_proj", self.width)

    def _pooled(self, x: Value, name: str, dim: int, i: int, is_index: bool = False) -> StoredKeys:
        """Caches a key for each group of positions, turned as the group's first would be."""
        g, overlap = self.g, self.kinds[i] == _SELECTING
        group = _read_group(self.config, self.kinds[i])
        project = partial(g.linear, x, width=(1 + overlap) * dim, rounds=False)
        k, gates = project(f"{name}.kv_proj"), project(f"{name}.gate_proj")
        k = self.norm(g.pool(k, gates, f"{name}.position_bias", group, overlap), f"{name}.kv_norm")
        k = self._turned(k, dim, i, shift=1 - group)
        return g.store_keys([k], f"{name}.pooled", group, is_index=is_index)

    def _select(self, x: Value, latent: Value, name: str, i: int) -> Selection:
        """Records the indexer, without the constant factors that change no ranking."""
        g, config = self.g, self.config
        heads, dim = config.integer("index_n_heads"), config.integer("index_head_dim")
        weights = g.linear(x, f"{name}.scorer.weights_proj", heads, rounds=False)
        keys = self._pooled(x, name, dim, i, is_index=True)
        q = self._turned(g.linear(latent, f"{name}.q_b_proj", heads * dim), dim, i)
        return g.select(q, weights, keys, config.integer("index_topk"))

    def _turned(self, x: Value, dim: int, i: int, sign: int = 1, shift: int = 0) -> Value:
        rotary = self.rotaries[i]
        assert rotary
        if (which := (rotary, sign, shift)) not in self._angles:
            frequencies = [sign * frequency for frequency in rotary.frequencies]
            self._angles[which] = self.g.angles(frequencies, rotary.scale, shift=shift)
        return self.g.rope(x, self._angles[which], dim, interleaved=True, at_end=True)

    def feed_forward(self, x: Value, i: int) -> Value:
        g, config, name = self.g, self.config, f"{self.layer_name(i)}.mlp"
        count = count_experts(config, "n_routed_experts", "num_local_experts")
        chosen, inner = (
            config.integer("num_experts_per_tok"),
            config.integer("moe_intermediate_size"),
        )
        if chosen > count:
            config.refuse("num_experts_per_tok", "is more than there are to choose from")
        vocab = config.integer("vocab_size") if i in self.by_token else 0
        weights, ids = g.route(x, f"{name}.gate", count, chosen, self.routing, vocab=vocab)
        y = g.combine(run_experts(g, x, ids, name, count, inner, limit=self.gate_limit), weights)
        return g.add(y, self.mlp(x, f"{name}.shared_experts", inner))

    def _with_mtp(self, spare: tuple[str, ...], drafts: int) -> Model:
        """The MTP layer takes all the streams, from before the head has added them up."""

        def mtp_layer(embedded: Value, previous: Value) -> Value:
            g, width = self.g, self.width
            embedded = g.linear(self.norm(embedded, "mtp.0.enorm"), "mtp.0.e_proj", width)
            previous = self.norm(previous, "mtp.0.hnorm", width)
            streams = g.split(previous, [width] * self.mixing.streams)
            x = g.join(
                *(g.add(embedded, g.linear(each, "mtp.0.h_proj", width)) for each in streams)
            )
            return self.layer(x, self.layers)

        own_norm = partial(self.final_norm, root="mtp.0")
        graph, drafting = record_graphs(self, mtp_layer, own_norm, drafts, before_norm=True)
        others = tuple(f"mtp.{i}." for i in range(1, len(spare)))
        return Model(graph, self.context, others, drafting)

    def read_windows(self) -> list[int]:
        return []

    def read_rotaries(self) -> list[Rotary | None]:
        """Layers that pool have their own base, and only they have YaRN, with no magnitude."""
        config, (rope, _) = self.config, rope_section(self.config)
        if rope.has("main") and rope.has("compress"):
            plain, pooling = rope.section("main").fields, rope.section("compress").fields
        else:
            usual = config.integer("qk_rope_head_dim", self.head_dim // 8) / self.head_dim
            plain = {"partial_rotary_factor": config.number("partial_rotary_factor", usual)}
            pooling = {"attention_factor": 1, **rope.fields, **plain}
            pooling["rope_theta"] = config.number("compress_rope_theta")

        def read(fields: object) -> Rotary:
            own = config.with_fields({"rope_scaling": None, "rope_parameters": fields})
            rope, kind = rope_section(own)
            rope.expect(kind, "default", "yarn")
            return read_rotary(own, self.head_dim, partial=True)

        sliding, others = read(plain), read(pooling)
        if (dim := config.integer("index_head_dim")) % 2 or dim < 2 * len(others.frequencies):
            config.refuse("index_head_dim", "must be even, and at least qk_rope_head_dim")
        return [sliding if kind == _SLIDING else others for kind in self.kinds]

    def _read_hashed_layers(self) -> set[int]:
        """Lists the layers whose experts follow from the token's id."""
        config, layers = self.config, self.layers
        if kinds := read_layer_kinds(config, layers, ("hash_moe", "moe"), "mlp_layer_types"):
            return {i for i, kind in enumerate(kinds) if kind == "hash_moe"}
        return set(range(min(layers, config.integer("num_hash_layers", 3, least=0))))


def _read_kinds(config: Config) -> list[str]:
    layers = config.integer("num_hidden_layers")
    if kinds := read_layer_kinds(config, layers, _KINDS):
        return kinds
    ratios = config.numbers("compress_ratios", layers, allow_zero=True)[:layers]
    if not set(ratios) <= _KIND_OF_RATIO.keys():
        config.refuse("compress_ratios", "must give each layer one of: 0, 4, 128")
    return [_KIND_OF_RATIO[ratio] for ratio in ratios]


def _read_group(config: Config, kind: str) -> int:
    """Reads how many positions a kind of layer pools into a key."""
    field, usual = ("compress_rate_csa", 4) if kind == _SELECTING else ("compress_rate_hca", 128)
    section, field = (
        (config, field) if config.has(field) else (config.section("compress_rates"), kind)
    )
    if (group := section.integer(field, usual)) > _LARGEST_GROUP:
        section.refuse(field, f"must be at most {_LARGEST_GROUP}")
    return group


def build(config: Config) -> Model:
    return _DeepseekV4(config.with_defaults(_DEFAULTS)).build()
