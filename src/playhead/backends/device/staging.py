"""Repacks new weights in the host's memory, and copies them over those on the device.

The KV cache leaves a device no room for a second copy, and no address changes, so its device graphs
and compiled pieces stay as they are.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from playhead.backends.contract import Layout, ReadWeight, StagedWeights
from playhead.backends.device.loading import Loading
from playhead.backends.device.runtime import Runtime
from playhead.backends.device.weights import DeviceWeights
from playhead.backends.op_table import OpTable
from playhead.backends.platforms import PLATFORMS
from playhead.backends.swapping import check_alike, find_tensors


class WeightStager:
    """A device program's `stage_weights`."""

    def __init__(
        self,
        runtime: Runtime,
        threads: int,
        table: OpTable[Loading, Any],
        loading: Loading,
        lowered: Mapping[int, object],
    ) -> None:
        """`lowered` has what `table` has made of each op, none of which has run yet."""
        self._runtime = runtime
        self._threads = threads
        self._table = table
        self._loading = loading
        self._served = find_tensors([loading.weights, lowered], Tensor)

    def __call__(self, layout: Layout, read: ReadWeight) -> StagedWeights:
        host = Runtime(PLATFORMS["cpu"])
        weights = DeviceWeights(host, read, self._threads)
        loading = replace(self._loading, weights=weights, device=host.device)
        with host.loading():
            lowered = {id(op): self._table.lower(op, loading) for op in layout.ops}
        staged = find_tensors([weights, lowered], Tensor)
        check_alike(self._served, staged, _form)
        # By storage, since the members of a stack are views of it.
        storages = (map(Tensor.untyped_storage, each) for each in (self._served, staged))
        copies = {old.data_ptr(): (old, new) for old, new in zip(*storages, strict=True)}

        def swap() -> None:
            with self._runtime.selected():
                for old, new in copies.values():
                    old.copy_(new)
            self._runtime.mark()()  # Adapters read the weights on another stream.

        return StagedWeights(weights.base_rows, swap)


def _form(tensor: Tensor) -> tuple[object, ...]:
    place = tensor.storage_offset(), tensor.untyped_storage().nbytes()
    return tensor.dtype, tensor.shape, tensor.stride(), *place
