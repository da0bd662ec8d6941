"""BERT, RoBERTa and XLM-RoBERTa: encoders with learnt positions, and a norm after each sum."""

from collections.abc import Callable

from playhead.checkpoint.config import Config
from playhead.graph.ops import Term, Value
from playhead.graph.recorder import Recorder
from playhead.models.model import Model

_DEFAULTS = {
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
}
_ACTIVATIONS: dict[str, Callable[[Term], Term]] = {
    "gelu": Term.exact_gelu,
    "gelu_new": Term.gelu,
    "gelu_pytorch_tanh": Term.gelu,
    "relu": Term.relu,
    "silu": Term.silu,
    "swish": Term.silu,
}
# The heads of pre-training and of other tasks, and buffers that follow from the config.
_SPARE = ("pooler.", "cls.", "lm_head.", "embeddings.position_ids", "embeddings.token_type_ids")
_MOST_LAYERS = 1024


def build(config: Config, shift: int = 0) -> Model:
    """Records the encoder. `models/pooling.py` gives it its head."""
    config = config.with_defaults(_DEFAULTS)
    config.expect("position_embedding_type", "absolute")
    config.expect("is_decoder", False)
    config.expect("add_cross_attention", False)
    config.expect("hidden_act", *_ACTIVATIONS)
    if config.has("auto_map"):
        config.refuse("auto_map", "names a model's own code, which is never run")
    layers, width = config.integer("num_hidden_layers"), config.integer("hidden_size")
    if layers > _MOST_LAYERS:
        config.refuse("num_hidden_layers", f"must be at most {_MOST_LAYERS}")
    if width % config.integer("num_attention_heads"):
        config.refuse("num_attention_heads", "must divide hidden_size")
    positions = config.integer("max_position_embeddings", least=shift + 2)
    tables = {
        "embeddings.position_embeddings": positions,
        "embeddings.token_type_embeddings": config.integer("type_vocab_size"),
    }
    g = Recorder()
    x = g.embed("embeddings.word_embeddings", config.integer("vocab_size"), width)
    x = _norm(g, config, g.add_places(x, tables, shift), "embeddings")
    for i in range(layers):
        x = _layer(g, config, x, f"encoder.layer.{i}")
    return Model(g.emit(g.take_rows(x)), positions - shift, _SPARE, layers=layers)


def build_roberta(config: Config) -> Model:
    """Its positions start after the padding token's id."""
    return build(config, shift=config.integer("pad_token_id", 1, least=0) + 1)


def classify(g: Recorder, config: Config, x: Value) -> Value:
    """Records the head of a class for sequence classification, which reads the first token."""
    dense, last = "pooler.dense", "classifier"
    if config.text("model_type") != "bert":
        dense, last = "classifier.dense", "classifier.out_proj"
    x = g.linear(g.pool_rows(x, "first"), dense, x.width, bias=True, rounds=False)
    return g.linear(g.elementwise(Term.tanh, x), last, 1, bias=True, rounds=False)


def _layer(g: Recorder, config: Config, x: Value, name: str) -> Value:
    width, heads = x.width, config.integer("num_attention_heads")
    q, k, v = (
        g.linear(x, f"{name}.attention.self.{part}", width, bias=True)
        for part in ("query", "key", "value")
    )
    # No later step reads a layer's keys, so all layers take turns in one part of the cache.
    mixed = g.attention(q, k, v, "encoder", heads, (width // heads) ** -0.5, two_way=True)
    x = _output(g, config, x, mixed, f"{name}.attention.output")
    inner = g.linear(x, f"{name}.intermediate.dense", config.integer("intermediate_size"), True)
    inner = g.elementwise(_ACTIVATIONS[config.text("hidden_act", "gelu")], inner, in_mlp=True)
    return _output(g, config, x, inner, f"{name}.output")


def _output(g: Recorder, config: Config, residual: Value, x: Value, name: str) -> Value:
    total = g.add(residual, g.linear(x, f"{name}.dense", residual.width, bias=True))
    return _norm(g, config, total, name)


def _norm(g: Recorder, config: Config, x: Value, parent: str) -> Value:
    return g.layer_norm(x, f"{parent}.LayerNorm", config.number("layer_norm_eps", 1e-12, True))
