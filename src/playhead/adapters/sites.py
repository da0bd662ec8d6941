"""The modules of a graph, as an adapter sees them."""

from dataclasses import dataclass, field, replace
from typing import Literal

from playhead.checkpoint.drafters import PREFIX
from playhead.graph import ops
from playhead.graph.ops import Graph, Module


@dataclass(frozen=True)
class Site:
    """A module that an adapter may change."""

    module: Module
    kind: Literal["embedding", "head", "linear", "norm"]
    width: int  # Of what the op computes from it. The head's includes the spare ids.
    sharers: list[str]  # The modules that have this weight, its own first.
    parts: list[Module] = field(default_factory=list)  # If the graph has it only in cuts.

    @property
    def has_vocab_rows(self) -> bool:
        return self.kind in ("embedding", "head")


def list_sites(graph: Graph) -> dict[str, Site]:
    sharers: dict[str, list[str]] = {}
    for module in graph.modules():
        sharers.setdefault(module.weight.name, []).append(module.name)

    sites: dict[str, Site] = {}
    head = None if graph.vector_width else graph.projection
    for op in graph.ops:
        for module in op.modules if op.takes_adapters else ():
            if module.name.startswith(PREFIX):  # No adapter was trained with a drafter's.
                continue
            others = [name for name in sharers[module.weight.name] if name != module.name]
            names, rows = [module.name, *others], module.weight.shape[0]
            if cut := module.weight.cut:
                name = _site_name(module)
                whole = Module(name, replace(cut.whole, dtype=module.weight.dtype))
                site = sites.get(name) or Site(whole, "linear", cut.whole.shape[0], [name])
                site.parts.append(module)
            elif isinstance(op, ops.Embed):
                site = Site(module, "embedding", op.outputs[0].width, names)
            elif op is head:
                site = Site(module, "head", op.outputs[0].width, names)
            else:
                site = Site(module, "linear" if module.weight.shape[1:] else "norm", rows, names)
            sites[site.module.name] = site
    return sites


def drafting_modules(graph: Graph) -> set[str]:
    """Names the modules that no logit depends on: an MTP layer's, which PEFT never sees."""
    needed = {value for op in graph.head for value in op.inputs}
    scoring = [module for op in graph.head for module in op.modules]
    for op in reversed(graph.body):
        if needed.intersection(op.outputs):
            needed.update(op.inputs)
            scoring += op.modules
    return set(map(_site_name, graph.modules())) - set(map(_site_name, scoring))


def _site_name(module: Module) -> str:
    cut = module.weight.cut
    return cut.whole.name.removesuffix(".weight") if cut else module.name
