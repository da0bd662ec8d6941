"""The objects that messages name by a `Handle`: matchers, adapters' weights and embeddings."""

from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from playhead.messages import Handle


class HandleTable:
    """Keeps each object for as long as the handle that `add` returned. Any thread may use it."""

    def __init__(self) -> None:
        self._objects: WeakKeyDictionary[Handle, object] = WeakKeyDictionary()
        self._keys = count()

    def add(self, value: object) -> Handle:
        handle = Handle(next(self._keys))
        self._objects[handle] = value
        return handle

    def __getitem__(self, handle: Handle) -> Any:
        return self._objects[handle]

    def __len__(self) -> int:
        return len(self._objects)
