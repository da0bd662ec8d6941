"""Multi-token prediction (MTP): one more layer, which drafts from the model's last hidden state."""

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
    """Records the model's own graph, and the one that drafts. The MTP layer is `model.layers`.

    The model's own step fills that layer's part of each page, so a cache hit covers it too.
    """

    def mtp_layer(embedded: Value, previous: Value) -> Value:
        embedded = model.norm(embedded, names.embedding_norm)
        previous = model.norm(previous, names.hidden_norm)
        x = model.g.linear(model.g.join(embedded, previous), names.projection, model.width)
        return model.layer(x, model.layers)

    g = model.g = Recorder()
    x = embedded = model.start()
    for i in range(model.layers):
        x = model.layer(x, i)
    hidden = model.final_norm(x)
    previous = g.previous_hidden(model.width, hidden)
    g.save_hidden(hidden, drafts + 1)
    mtp_layer(embedded, previous)
    graph = g.sample(model.logits(g.take_rows(hidden)))

    g = model.g = g.sibling()
    hidden = model.norm(mtp_layer(model.start(), g.previous_hidden(model.width)), names.final_norm)
    g.save_hidden(hidden, drafts + 1)
    return graph, g.sample(model.logits(g.take_rows(hidden)))
