"""Adapter changes that are on disk before they take effect, and so outlast the server."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

from playhead.adapters.files import open_adapter
from playhead.adapters.records import LaunchFlag, Load
from playhead.adapters.state import AdapterState
from playhead.checkpoint.folder import Folder
from playhead.engine.adapters import Confirm, adapter_files, pin_for_load
from playhead.errors import ModelError
from playhead.frontend.core_client import not_loaded
from playhead.frontend.outputs import AdapterInfo

T = TypeVar("T")


class AdapterTable(Protocol):
    """The adapters of one engine, or of all the replicas."""

    def listed(self) -> Mapping[str, AdapterInfo]: ...

    def info(self, name: str) -> AdapterInfo | None: ...

    async def put(self, name: str, folder: Folder, pinned: bool, confirm: Confirm) -> AdapterInfo:
        """Loads or swaps. If `confirm` raises, the name keeps what it had."""

    async def remove(self, name: str) -> None: ...


class DurableAdapters:
    """An adapter host that records each change in `state`. `flags` are this launch's, by name."""

    def __init__(
        self,
        table: AdapterTable,
        state: AdapterState,
        flags: Mapping[str, LaunchFlag],
        lora_root: Path | None,
    ) -> None:
        self.state = state
        self.flags = flags
        self._table = table
        self._root = str(lora_root.absolute()) if lora_root else None
        # A script that runs after each start may load or unload these once more, with success.
        self._repeatable = {
            name for name, record in state.records.items() if record.stands_against(flags.get(name))
        }
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._copiers = ThreadPoolExecutor(2, "playhead-copies")

    @property
    def adapters(self) -> Mapping[str, AdapterInfo]:
        return self._table.listed()

    async def load_adapter(
        self, name: str, path: str, *, pinned: bool | None = None, load_inplace: bool = False
    ) -> AdapterInfo:
        return await self._one_at_a_time(name, lambda: self._load(name, path, pinned, load_inplace))

    async def unload_adapter(self, name: str) -> None:
        await self._one_at_a_time(name, lambda: self._unload(name))

    async def restore(self, name: str, load: Load, pinned: bool) -> None:
        """Serves a recorded load again, or raises and leaves the name unserved."""
        root_changed = self._root and self._root != load.lora_root
        if root_changed and not _is_under(load.source, self._root):
            raise ModelError(f"{load.path} is outside --lora-root")

        def check_digest(info: AdapterInfo) -> None:
            if info.digest != load.digest:
                raise ModelError(f"its digest is now {info.digest}, and was {load.digest}")

        folder = self.state.files.open(load.path, load.files)
        await self._table.put(name, folder, pinned, check_digest)

    async def _one_at_a_time(self, name: str, change: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Runs a change once the earlier changes to that name have ended."""

        async def run() -> T:
            async with self._locks.setdefault(name, asyncio.Lock()):
                result = await change()
                self._repeatable.discard(name)
                return result

        # A caller that is cancelled must not leave the record and the table apart.
        return await asyncio.shield(run())

    async def _load(self, name: str, path: str, pinned: bool | None, inplace: bool) -> AdapterInfo:
        pinned = pin_for_load(self._table.info(name), pinned, inplace or name in self._repeatable)
        loop = asyncio.get_running_loop()
        folder = await loop.run_in_executor(self._copiers, open_adapter, path, inplace)
        names = adapter_files(folder)
        copy = await loop.run_in_executor(self._copiers, self.state.copy_in, folder, names)
        source = None if folder.commit else os.path.realpath(folder.path)

        def record(info: AdapterInfo) -> None:
            load = Load(info.path, source, self._root, info.pinned, info.digest, copy.files)
            self.state.record(name, self.flags.get(name), load)

        try:
            # The copy is what is loaded, so what is served is exactly what a restart will find.
            return await self._table.put(name, copy, pinned, record)
        finally:
            await asyncio.to_thread(self.state.files.release, copy.files.values())

    async def _unload(self, name: str) -> None:
        is_served = self._table.info(name) is not None
        if not (is_served or name in self._repeatable or self.state.is_damaged(name)):
            raise not_loaded(name)
        await asyncio.to_thread(self.state.record, name, self.flags.get(name), None)
        if is_served:
            await self._table.remove(name)


def _is_under(source: str | None, root: str | None) -> bool:
    return bool(source and root and Path(source).is_relative_to(os.path.realpath(root)))
