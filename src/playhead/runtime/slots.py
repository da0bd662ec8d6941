"""Which resident adapter is in which of the backend's slots."""

from collections.abc import Iterable

from playhead.backends.contract import AdapterSlots
from playhead.step import BASE_SLOT, Capacity


class SlotTable:
    """Gives each LoRA adapter of a step a slot, in place of one that the step does not need."""

    def __init__(self, backend: AdapterSlots, capacity: Capacity) -> None:
        self.backend = backend
        self.resident: dict[str, object] = {}  # By digest; the one used longest ago first.
        self._slots: dict[str, int] = {}
        self._empty = list(range(BASE_SLOT + 1, BASE_SLOT + 1 + capacity.adapters))
        self._room = capacity.adapter_bytes

    def drop(self, adapter: str) -> None:
        if adapter in self._slots:
            self._vacate(adapter)
        self.resident.pop(adapter, None)

    def fill(self, adapters: Iterable[str | None]) -> list[int]:
        """Returns the slot of each. They must be resident, and fit the slots and their room."""
        listed = list(adapters)
        needed = dict.fromkeys(filter(None, listed))
        for adapter in needed:
            prepared = self.resident[adapter] = self.resident.pop(adapter)
            if adapter not in self._slots:
                size = self.backend.size(prepared)
                while not self._empty or size > self._room:
                    self._vacate(next(other for other in self._slots if other not in needed))
                self._slots[adapter] = self._empty.pop()
                self._room -= size
                self.backend.set(self._slots[adapter], prepared)
        return [self._slots[adapter] if adapter else BASE_SLOT for adapter in listed]

    def _vacate(self, adapter: str) -> None:
        self._empty.append(self._slots.pop(adapter))
        self._room += self.backend.size(self.resident[adapter])
        self.backend.set(self._empty[-1], None)
