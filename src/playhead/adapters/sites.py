"""The modules of a graph, as an adapter sees them."""

from dataclasses import dataclass
from typing import Literal

from playhead.graph import ops
from playhead.graph.ops import Graph, Module


@dataclass(frozen=True)
class Site:
    module: Module
    kind: Literal["embedding", "head", "linear", "norm"]
    width: int  # Of what the op computes from it. The head's includes the spare ids.
    sharers: list[str]  # The modules that have this weight, its own first.

    @property
    def has_vocab_rows(self) -> bool:
        return self.kind in ("embedding", "head")


def list_sites(graph: Graph) -> dict[str, Site]:
    logits = graph.head[-1].inputs
    sharers: dict[str, list[str]] = {}
    for module in graph.modules():
        sharers.setdefault(module.weight.name, []).append(module.name)

    sites = {}
    for op in graph.ops:
        for module in op.modules:
            others = [name for name in sharers[module.weight.name] if name != module.name]
            names, rows = [module.name, *others], module.weight.shape[0]
            if isinstance(op, ops.Embed):
                site = Site(module, "embedding", op.outputs[0].width, names)
            elif op.outputs == logits:
                site = Site(module, "head", logits[0].width, names)
            else:
                site = Site(module, "linear" if module.weight.shape[1:] else "norm", rows, names)
            sites[module.name] = site
    return sites
