"""`--lora-autoload`: finds an adapter by its name under `--lora-root`, and loads it."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from playhead.adapters.files import CONFIG_FILE, stamp
from playhead.core.instruments import LabelledCounter, MetricRegistry
from playhead.errors import ModelError, PlayheadError, RequestError
from playhead.server.apis.adapters import AdapterHost
from playhead.server.durable_adapters import AdapterTable
from playhead.server.http.access import Access

log = logging.getLogger(__name__)


class _Found(NamedTuple):
    """An adapter's folder or GGUF file, with stamps that change if its files do."""

    path: str
    stamps: object


class Autoloader:
    """Loads each adapter once, however many requests wait for it. One event loop calls it."""

    def __init__(
        self,
        host: AdapterHost,
        table: AdapterTable,
        access: Access,
        is_reserved: Callable[[str], bool],
    ) -> None:
        """`is_reserved` says whether a name stands for something else, even if it is not served."""
        self._host = host
        self._table = table
        self._access = access
        self._is_reserved = is_reserved
        self._loading: dict[str, asyncio.Task[bool]] = {}
        self._refused: dict[str, tuple[_Found, str]] = {}  # Not read again until its files change.
        self._one_at_a_time = asyncio.Lock()  # An admin's load never waits behind a queue of these.
        self.metrics = MetricRegistry()
        self._outcomes = self.metrics.add(
            "playhead_adapter_autoloads", "Loads on first use.", LabelledCounter("outcome")
        )

    async def load(self, names: Sequence[str]) -> bool:
        """Loads the first of `names` that is under the root, and returns whether one was."""
        for name in filter(_is_plain, names):
            if name not in self._loading:
                self._loading[name] = asyncio.create_task(self._load(name))
            if await asyncio.shield(self._loading[name]):
                return True
        return False

    async def _load(self, name: str) -> bool:
        try:
            if self._table.info(name):  # Since the request looked.
                return True
            if self._is_reserved(name):
                return False
            found = await asyncio.to_thread(self._find, name)
            if not found:
                return False
            refused, problem = self._refused.get(name, (None, ""))
            if refused != found:
                problem = await self._read(name, found)
            if problem:
                raise RequestError("model", f"adapter {name!r} cannot be served: {problem}")
            return True
        finally:
            del self._loading[name]

    async def _read(self, name: str, found: _Found) -> str:
        """Loads an adapter, or returns why it cannot be, in words that hold no server's path."""
        self._refused.pop(name, None)
        try:
            async with self._one_at_a_time:
                await self._host.load_adapter(name, found.path, pinned=None, load_inplace=False)
        except (ModelError, RequestError) as error:
            if self._table.info(name):  # An admin was first.
                return ""
            log.warning("adapter %r cannot be loaded: %s", name, error)
            self._outcomes.labels("refused").inc()
            if isinstance(error, RequestError):
                return error.problem
            problem = str(error).replace(found.path, name).removeprefix(f"{name}: ")
            self._refused[name] = found, problem
            return problem
        log.info("adapter %r is loaded from %s", name, found.path)
        self._outcomes.labels("loaded").inc()
        return ""

    def _find(self, name: str) -> _Found | None:
        for relative in (name, f"{name}.gguf"):
            try:
                path = Path(self._access.adapter_path(relative))
                if (path / CONFIG_FILE).is_file():
                    return _Found(str(path), {file: stamp(file) for file in path.iterdir()})
                if path.suffix == ".gguf" and path.is_file():
                    return _Found(str(path), stamp(path))
            except (PlayheadError, OSError):  # It is not there, or a link leads out of the root.
                pass
        return None


def _is_plain(name: str) -> bool:
    """Says whether a name is a path with one spelling, which stays under its first folder."""
    return name.isprintable() and all(part[:1] not in ("", ".") for part in name.split("/"))
