"""Multi-token prediction (MTP): one more layer, which drafts from the model's last hidden state."""

from collections.abc import Callable
from typing import NamedTuple

from playhead.graph.ops import Graph, Value
from playhead.graph.recorder import Recorder
from playhead.models.dense import DenseDecoder


class MtpModules(NamedTuple):
    """The names of the modules around the layer."""

    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


def record_with_mtp(model: DenseDecoder, names: MtpModules, drafts: int) -> tuple[Graph, Graph]:
    """Records the graphs of a model whose MTP layer has DeepSeek-V3's form."""

    def mtp_layer(embedded: Value, previous: Value) -> Value:
        embedded = model.norm(embedded, names.embedding_norm)
        previous = model.norm(previous, names.hidden_norm)
        x = model.g.linear(model.g.join(embedded, previous), names.projection, model.width)
        return model.layer(x, model.layers)

    return record_graphs(model, mtp_layer, lambda x: model.norm(x, names.final_norm), drafts)


def record_graphs(
    model: DenseDecoder,
    mtp_layer: Callable[[Value, Value], Value],
    own_norm: Callable[[Value], Value],
    drafts: int,
    before_norm: bool = False,
) -> tuple[Graph, Graph]:
    """Records the model's own graph, and the one that drafts. The MTP layer is `model.layers`.

    It takes a token's embedding and the hidden state before it, from after the final norm or
    `before_norm`. The model's own step fills its part of each page, so a cache hit covers it too.
    """

    def sample(hidden: Value, norm: Callable[[Value], Value]) -> Graph:
        rows = model.g.take_rows(hidden)
        return model.g.sample(model.logits(norm(rows) if before_norm else rows))

    g = model.g = Recorder()
    x = embedded = model.start()
    for i in range(model.layers):
        x = model.layer(x, i)
    hidden = x if before_norm else model.final_norm(x)
    previous = g.previous_hidden(hidden.width, hidden)
    g.save_hidden(hidden, drafts + 1)
    mtp_layer(embedded, previous)
    graph = sample(hidden, model.final_norm)

    g = model.g = g.sibling()
    x = mtp_layer(model.start(), g.previous_hidden(hidden.width))
    hidden = x if before_norm else own_norm(x)
    g.save_hidden(hidden, drafts + 1)
    return graph, sample(hidden, own_norm)
