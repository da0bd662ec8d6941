"""Loads and unloads adapters on every replica."""

import asyncio
from typing import Any

import ray

from playhead.adapters.files import open_adapter, steady_files
from playhead.checkpoint.folder import Folder
from playhead.engine.adapters import Confirm, adapter_files, pin_for_load
from playhead.errors import EngineError, ModelError, PlayheadError
from playhead.frontend.core_client import not_loaded
from playhead.frontend.outputs import AdapterInfo
from playhead.server.replicas.broadcast import Handles, ask_all
from playhead.server.replicas.messages import Entry


class SharedAdapters:
    """The adapters of all the replicas. A change reaches every one, or is undone."""

    def __init__(self, handle: Handles, directory: Any) -> None:
        self.adapters: dict[str, AdapterInfo] = {}
        self.version = 0  # The latest that has reached them all.
        self._handle = handle
        self._directory = directory
        self._written = 0
        self._entries: dict[str, Entry] = {}
        self._changing = asyncio.Lock()

    def listed(self) -> dict[str, AdapterInfo]:
        return self.adapters

    def info(self, name: str) -> AdapterInfo | None:
        return self.adapters.get(name)

    async def load_adapter(
        self, name: str, path: str, *, pinned: bool | None = None, load_inplace: bool = False
    ) -> AdapterInfo:
        async with self._changing:
            pinned = pin_for_load(self.info(name), pinned, load_inplace)
            folder = await asyncio.to_thread(open_adapter, path, load_inplace)
            return await self._load(name, folder, pinned)

    async def unload_adapter(self, name: str) -> None:
        await self.remove(name)

    async def put(self, name: str, folder: Folder, pinned: bool, confirm: Confirm) -> AdapterInfo:
        async with self._changing:
            return await self._load(name, folder, pinned, confirm)

    async def remove(self, name: str) -> None:
        async with self._changing:
            if name not in self._entries:
                raise not_loaded(name)
            del self._entries[name], self.adapters[name]
            await self._publish(name, None)

    async def _load(
        self, name: str, folder: Folder, pinned: bool, confirm: Confirm | None = None
    ) -> AdapterInfo:
        files = await asyncio.to_thread(_snapshot, folder)
        entry = Entry(self._written + 1, folder.name, pinned, files)
        try:
            info = AdapterInfo(name, folder.name, await self._publish(name, entry), pinned)
            if confirm:
                await asyncio.to_thread(confirm, info)
        except PlayheadError:
            await self._publish(name, self._entries.get(name))
            raise
        self._entries[name], self.adapters[name] = entry, info
        return info

    async def _publish(self, name: str, entry: Entry | None) -> str:
        """Writes a change to the directory, has every replica apply it, and returns the digest.

        A replica that is down reads the directory when it is back.
        """
        self._written += 1
        await self._directory.write.remote(self._written, name, entry)
        outcomes = await ask_all(self._handle, "sync", self._written, name)
        for outcome in outcomes:
            if isinstance(outcome, PlayheadError):
                raise outcome
        if entry and not outcomes:
            raise EngineError("no replica is running; retry shortly")
        self.version = self._written
        return str(outcomes[0]) if outcomes else ""


def _snapshot(folder: Folder) -> Any:
    try:
        with steady_files(folder, adapter_files(folder)) as paths:
            return ray.put({name: path.read_bytes() for name, path in paths.items()})
    except OSError as error:
        raise ModelError(f"{folder.name}: cannot be read: {error}") from error
