"""Multi-head latent attention (MLA), over all keys or over those that an indexer selects."""

from functools import partial

from playhead.checkpoint.config import Config
from playhead.graph.ops import Selection, Value
from playhead.graph.recorder import Recorder
from playhead.models.rope import Rotary

_INDEX_EPS = 1e-6
_LARGEST_GROUP = 256
_MOST_SELECTED = 1 << 20


class Mla:
    """Records a model's MLA layers. `kv_b_proj` is absorbed into the queries and the results."""

    def __init__(self, config: Config, eps: float, rotary: Rotary | None) -> None:
        """`eps` is of the norms inside attention. Without `rotary`, no part of a head is turned."""
        config.expect("num_key_value_heads", config.integer("num_attention_heads"))
        self.config, self.eps = config, eps
        self.heads = config.integer("num_attention_heads")
        self.plain = config.integer("qk_nope_head_dim")
        self.turned = config.integer("qk_rope_head_dim") if rotary else 0
        self.scale = (self.plain + self.turned) ** -0.5 * (rotary.score_factor if rotary else 1)

    def record(
        self, g: Recorder, x: Value, name: str, angles: Value | None, first_key: int = 0
    ) -> Value:
        """Records the module `name`. Positions before `first_key` are never seen."""
        config, heads, plain, turned = self.config, self.heads, self.plain, self.turned
        rank, value = config.integer("kv_lora_rank"), config.integer("v_head_dim")
        bias, query_rank = config.flag("attention_bias"), config.integer("q_lora_rank", 0, least=0)
        if query_rank:
            q = g.linear(x, f"{name}.q_a_proj", query_rank, bias)
        else:
            q = g.linear(x, f"{name}.q_proj", heads * (plain + turned))
        key = [g.linear(x, f"{name}.kv_a_proj_with_mqa", rank + turned, bias)]
        if turned:
            key = g.split(key[0], [rank, turned])
        key[0] = g.rms_norm(key[0], f"{name}.kv_a_layernorm", self.eps)
        if query_rank:
            q = g.rms_norm(q, f"{name}.q_a_layernorm", self.eps)
            self.index(g, x, q, name, angles, first_key)
            q = g.linear(q, f"{name}.q_b_proj", heads * (plain + turned))

        query = [q]
        if angles:
            query, paired = g.split(q, [plain, turned], heads), config.flag("rope_interleave")
            for parts in (query, key):
                parts[1] = g.rope(parts[1], angles, turned, paired)
        per_head = partial(g.per_head, module=f"{name}.kv_b_proj", heads=heads, size=plain + value)
        query[0] = per_head(query[0], inputs=rank, rows=range(plain), transposed=True)
        mixed = self.attend(g, query, key, name, first_key)
        mixed = per_head(mixed, inputs=rank, rows=range(plain, plain + value), transposed=False)
        return g.linear(mixed, f"{name}.o_proj", x.width, bias)

    def index(
        self, g: Recorder, x: Value, q: Value, name: str, angles: Value | None, first_key: int
    ) -> None:
        """Records the layer's indexer, which dense attention lacks. `q` is the queries' latent."""

    def attend(
        self, g: Recorder, query: list[Value], key: list[Value], name: str, first_key: int
    ) -> Value:
        """Attends with the parts that meet in the latent space, and then the turned ones."""
        (q, q_tail), (latent, k_tail) = query, key
        return g.latent_attention(q, latent, k_tail, q_tail, name, self.scale, first_key)


class SparseMla(Mla):
    """MLA over the keys that an indexer selects: DeepSeek's sparse attention, and GLM's."""

    def __init__(
        self,
        config: Config,
        eps: float,
        rotary: Rotary | None,
        sharing: frozenset[str] = frozenset(),
        interleaved: bool = False,
        pools: bool = False,
    ) -> None:
        """The modules in `sharing` have no indexer, and take the last one's selection.

        The indexer's RoPE may be `interleaved`. If it `pools`, it scores groups of positions.
        """
        super().__init__(config, eps, rotary)
        self.sharing, self.interleaved, self.pools = sharing, interleaved, pools
        self.group = config.integer("index_kpool") if pools else 1
        self.dim, self.budget = config.integer("index_head_dim"), config.integer("index_topk")
        self.selection: Selection | None = None
        if not config.integer("q_lora_rank", 0, least=0):
            config.refuse("q_lora_rank", "must be set, since the indexer reads the queries' latent")
        if self.group > _LARGEST_GROUP:
            config.refuse("index_kpool", f"must be at most {_LARGEST_GROUP}")
        if not self.group <= self.budget <= _MOST_SELECTED:
            config.refuse("index_topk", f"must be from {self.group} to {_MOST_SELECTED}")
        if self.dim < self.turned:
            config.refuse("index_head_dim", "must be at least qk_rope_head_dim")

    def index(
        self, g: Recorder, x: Value, q: Value, name: str, angles: Value | None, first_key: int
    ) -> None:
        """The scores' constant factors are left out, since they change no ranking."""
        if name in self.sharing:
            return
        name, heads, dim = f"{name}.indexer", self.config.integer("index_n_heads"), self.dim
        # These are small, and an error in them would select other keys.
        project = partial(g.linear, x, rounds=False)
        k, weights = project(f"{name}.wk", dim), project(f"{name}.weights_proj", heads)
        gates = project(f"{name}.index_kpool_compress_gate", dim) if self.pools else None
        k = g.layer_norm(k, f"{name}.k_norm", _INDEX_EPS)
        q = g.linear(q, f"{name}.wq_b", heads * dim)
        if angles:
            q, k = (g.rope(each, angles, dim, self.interleaved) for each in (q, k))
        if gates:
            k = g.pool(k, gates, f"{name}.index_kpool_compress_ape", self.group, first=first_key)
        keys = g.store_keys([k], name, self.group, first_key, is_index=True)
        self.selection = g.select(q, weights, keys, self.budget // self.group)

    def attend(
        self, g: Recorder, query: list[Value], key: list[Value], name: str, first_key: int
    ) -> Value:
        assert self.selection
        keys = g.store_keys(key, name, first=first_key)
        sees_open_group = self.pools and self.config.flag("index_kpool_always_select_tail")
        recent = keys if sees_open_group else None
        return g.sparse_attention(query, self.heads, self.scale, keys, self.selection, recent)


def read_sharing(config: Config) -> list[bool]:
    """Reads whether each layer takes an earlier one's selection, in any of GLM's three ways."""
    layers, field = config.integer("num_hidden_layers"), "indexer_types"
    if config.has(field):
        kinds = list(config.texts(field))
    elif config.has("index_topk_pattern"):
        field = "index_topk_pattern"
        is_text = isinstance(config.fields[field], str)
        listed = config.text(field) if is_text else config.texts(field)
        kinds = [{"F": "full", "S": "shared"}.get(kind, kind) for kind in listed]
    else:
        field, every = "index_skip_topk_offset", config.integer("index_topk_freq", 1, least=0) or 1
        offset = config.integer(field, 2, least=0)
        kinds = ["shared" if max(i - offset + 1, 0) % every else "full" for i in range(layers)]
    if len(kinds) != layers or not set(kinds) <= {"full", "shared"}:
        config.refuse(field, "must give each layer one of: full (F), shared (S)")
    if kinds[0] == "shared":
        config.refuse(field, "must give the first layer an indexer")
    return [kind == "shared" for kind in kinds]
