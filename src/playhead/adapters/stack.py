"""Two adapters as one, for a request that needs both the model's own and a named one."""

from dataclasses import replace

import numpy as np

from playhead.adapters.config import MAX_RANK
from playhead.adapters.patch import Adapter, Patch, halved
from playhead.errors import ModelError
from playhead.graph.ops import Graph


def stack(own: Adapter, named: Adapter, graph: Graph) -> Adapter:
    """Joins two adapters as PEFT does: the low-rank updates add, and DoRA scales their sum."""
    patches, table = {**own.patches, **named.patches}, graph.body[0].modules[0].name
    for module in own.patches.keys() & named.patches.keys():
        first, second = own.patches[module], named.patches[module]
        patches[module] = _stacked(module, first, second, is_table=module == table)
    return Adapter(named.vocab, patches)


def _stacked(module: str, first: Patch, second: Patch, is_table: bool) -> Patch:
    others = (first.weight, first.rows, first.output_scale, first.bias)
    if first.up is None or first.down is None or any(each is not None for each in others):
        raise ModelError(f"both adapters change {module}, and the model's own is not plain LoRA")
    if second.up is None or second.down is None:
        return replace(second, down=first.down, up=first.up, scale=first.scale)
    if (rank := first.up.shape[1] + second.up.shape[1]) > MAX_RANK:
        raise ModelError(f"with the model's own, its rank is {rank}; the largest is {MAX_RANK}")
    ups = [first.up.astype(np.float32) * first.scale, second.up.astype(np.float32) * second.scale]
    up, scale = halved(np.concatenate(ups, 1))
    down = np.concatenate([first.down, second.down], int(is_table))
    return replace(second, down=down, up=up, scale=scale)
