"""Loads and unloads adapters on every replica."""

import asyncio
from typing import Any

import ray

from playhead.adapters.files import CONFIG_FILE, WEIGHTS_FILE, find_weights, open_adapter
from playhead.engine.outputs import AdapterInfo
from playhead.engine.registry import not_loaded, pin_for_load
from playhead.errors import EngineError, ModelError, PlayheadError
from playhead.replicas.broadcast import ask_all
from playhead.replicas.messages import Entry
from playhead.text.template import TEMPLATE_FILES
from playhead.text.tokenizer import TOKENIZER_FILES

_FILES = (CONFIG_FILE, WEIGHTS_FILE, "generation_config.json", *TOKENIZER_FILES, *TEMPLATE_FILES)


class SharedAdapters:
    """With an engine's methods for adapters. A change reaches every replica, or is undone."""

    def __init__(self, handle: Any, board: Any) -> None:
        self.adapters: dict[str, AdapterInfo] = {}
        self.version = 0  # The latest that has reached them all.
        self._handle = handle
        self._board = board
        self._written = 0
        self._entries: dict[str, Entry] = {}
        self._changing = asyncio.Lock()

    async def load_adapter(
        self, name: str, path: str, *, pinned: bool | None = None, load_inplace: bool = False
    ) -> AdapterInfo:
        async with self._changing:
            old = self._entries.get(name)
            pinned = pin_for_load(self.adapters.get(name), pinned, load_inplace)
            entry = Entry(self._written + 1, path, pinned, await asyncio.to_thread(_snapshot, path))
            try:
                digest = await self._publish(name, entry)
            except PlayheadError:
                await self._publish(name, old)
                raise
            self._entries[name] = entry
            self.adapters[name] = AdapterInfo(name, path, digest, pinned)
            return self.adapters[name]

    async def unload_adapter(self, name: str) -> None:
        async with self._changing:
            if name not in self._entries:
                raise not_loaded(name)
            del self._entries[name], self.adapters[name]
            await self._publish(name, None)

    async def _publish(self, name: str, entry: Entry | None) -> str:
        """A replica that is down reads the board when it is back."""
        self._written += 1
        await self._board.write.remote(self._written, name, entry)
        outcomes = await ask_all(self._handle, "sync", self._written, name)
        if failure := next((each for each in outcomes if isinstance(each, PlayheadError)), None):
            raise failure
        if entry and not outcomes:
            raise EngineError("no replica is running; retry shortly")
        self.version = self._written
        return str(outcomes[0]) if outcomes else ""


def _snapshot(path: str) -> Any:
    folder = open_adapter(path)
    if folder.find(CONFIG_FILE):
        find_weights(folder)  # For its advice on a pickle.
    try:
        return ray.put({name: file.read_bytes() for name in _FILES if (file := folder.find(name))})
    except OSError as error:
        raise ModelError(f"{path}: cannot be read: {error}") from error
