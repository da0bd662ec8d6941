"""What an op that reads the step is given at each replay."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from playhead.backends.device.lists import StepLists
from playhead.backends.device.memory import StepMemory
from playhead.backends.device.pool import AdapterPool
from playhead.graph.ops import Op
from playhead.step_buffers import StepBuffers


@dataclass(frozen=True)
class Frame:
    """One replay of the body or the head."""

    rows: int  # The bucket.
    part: str
    step: StepBuffers  # The host's, so that no length has to wait for the device.
    tensors: Mapping[str, Tensor]  # The same on the device.
    lists: StepLists
    memory: StepMemory
    pool: AdapterPool

    @property
    def live_rows(self) -> int:
        """The bucket's rows that are not padding."""
        return int(self.step.counts[0 if self.part == "body" else 2])

    def inputs(self, op: Op) -> list[Tensor]:
        return [self.memory.view(value)[: self.rows] for value in op.inputs]

    def outputs(self, op: Op) -> list[Tensor]:
        return [self.memory.view(value)[: self.rows] for value in op.outputs]
