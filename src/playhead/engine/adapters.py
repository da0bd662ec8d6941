"""LoRA adapters by name. A name joins weights, for the core, and a tokenizer, for the front end."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from playhead.adapters.files import CONFIG_FILE, WEIGHTS_FILE, open_adapter
from playhead.adapters.tower import TowerAdapter
from playhead.checkpoint.folder import Folder
from playhead.core.adapter_cache import AdapterVersion, CountedAdapter
from playhead.core.adapter_store import AdapterStore, check_targets
from playhead.core.loop import StepLoop
from playhead.engine.grammars import CompilerCache
from playhead.engine.loading import LoadedModel
from playhead.errors import RequestError
from playhead.frontend.core_client import AdapterEntry, AdapterNames
from playhead.frontend.outputs import AdapterInfo
from playhead.frontend.served_model import AdapterTexts
from playhead.frontend.text.template import TEMPLATE_FILES
from playhead.frontend.text.tokenizer_files import TOKENIZER_FILES
from playhead.messages import AdapterRef
from playhead.models.sentence_transformers import list_pipeline_files

MAX_ADAPTERS = 10_000
MAX_NAME_LENGTH = 512

# Called when a load has passed every check and is about to take effect. It may raise to stop it.
Confirm = Callable[[AdapterInfo], None]


class AdapterRegistry(AdapterNames):
    """Loads, swaps and unloads adapters on the caller's thread, while steps run."""

    def __init__(self, model: LoadedModel, loop: StepLoop, compilers: CompilerCache) -> None:
        super().__init__()
        media = model.spec.model.media
        built_in = model.spec.folder if media and media.has_adapter else None
        self.store = AdapterStore(model, loop, built_in)
        # Not asyncio's default executor: waiting loads would take the threads that encode prompts.
        self.load_threads = ThreadPoolExecutor(2, "playhead-loads")
        self._loop = loop
        self._compilers = compilers
        self._texts = AdapterTexts(model.served_model, model.spec)
        self._target_modules = model.served_model.settings.lora_target_modules
        self._max_pinned = model.plan.resident_adapters - model.plan.layout.capacity.adapters
        self._pinned: set[str] = set()
        self._lock = threading.Lock()  # Held while a name changes.

    def load(
        self,
        name: str,
        path: str | Folder,
        pinned: bool | None,
        replace: bool,
        confirm: Confirm | None = None,
    ) -> AdapterInfo:
        pinned = self._check_load(name, pinned, replace)
        folder = path if isinstance(path, Folder) else open_adapter(path, replace)
        with self.store.reading(folder) as peft:
            check_targets(folder.name, peft, self._target_modules)
            served_model = self._texts.read(folder, peft.vocab)
            version, packed = self.store.add(folder.name, peft)
            tower = self.store.spool.store(peft.tower) if peft.tower else None

        info = AdapterInfo(name, folder.name, version.digest, pinned)
        with self._lock:
            self._check_load(name, pinned, replace)
            if confirm:
                confirm(info)
            old = self.get(name)
            self.store.hold(version, pinned, packed)  # Before any request can find the name.
            counters = self._loop.metrics.add_adapter(name)
            weights = self._refer_to(CountedAdapter(version, counters, tower))
            compiler = self._loop.handles.add(self._compilers.get(served_model))
            self.assign(name, AdapterEntry(info, served_model, weights, compiler))
            if old:
                self._release(old)
            if pinned:
                self._pinned.add(name)
        return info

    def unload(self, name: str) -> None:
        with self._lock:
            self._release(self.find(name))
            self.assign(name, None)
            self._loop.metrics.remove_adapter(name)

    async def put(self, name: str, folder: Folder, pinned: bool, confirm: Confirm) -> AdapterInfo:
        """Loads or swaps on a thread. If `confirm` raises, the name keeps what it had."""
        load = partial(self.load, name, folder, pinned, replace=True, confirm=confirm)
        return await asyncio.get_running_loop().run_in_executor(self.load_threads, load)

    async def remove(self, name: str) -> None:
        """Unloads on a thread, since another name's `confirm` may hold the lock."""
        await asyncio.to_thread(self.unload, name)

    def version(self, weights: AdapterRef) -> AdapterVersion:
        adapter: CountedAdapter = self._loop.handles[weights.handle]
        return adapter.version

    def with_digest(self, digest: str) -> AdapterRef | None:
        """Returns the loaded weights with this digest: a name's, or the model's own for audio."""
        refs = [self.for_media(None), *(entry.weights for entry in self._entries.copy().values())]
        return next((ref for ref in refs if ref and ref.digest == digest), None)

    def tower(self, weights: AdapterRef) -> TowerAdapter | None:
        """Returns an adapter's part in the vision tower, or raises if images cannot have it."""
        adapter: CountedAdapter = self._loop.handles[weights.handle]
        tower = adapter.tower.read() if adapter.tower else None
        if tower and tower.problem:
            raise RequestError("adapter", f"{tower.problem}; for images, merge it into the model")
        return tower

    def for_media(self, named: AdapterRef | None) -> AdapterRef | None:
        """Returns what a request with media runs with. Its tokens count under `named`."""
        version, counters, _ = self._loop.handles[named.handle] if named else (None, None, None)
        version = self.store.with_built_in(version)
        return self._refer_to(CountedAdapter(version, counters)) if version else None

    def _refer_to(self, adapter: CountedAdapter) -> AdapterRef:
        return AdapterRef(adapter.version.digest, self._loop.handles.add(adapter))

    def _release(self, entry: AdapterEntry) -> None:
        self._pinned.discard(entry.info.name)
        self.store.release(self.version(entry.weights), entry.info.pinned)

    def _check_load(self, name: str, pinned: bool | None, replace: bool) -> bool:
        """Raises if the load is not allowed now. Returns whether the adapter is to be pinned."""
        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
            raise RequestError("name", f"must be 1 to {MAX_NAME_LENGTH} printable characters")
        pinned = pin_for_load(self.info(name), pinned, replace)
        if name not in self and len(self._entries) >= MAX_ADAPTERS:
            raise RequestError("name", f"{MAX_ADAPTERS} adapters are loaded; unload one first")
        if pinned and name not in self._pinned and len(self._pinned) >= self._max_pinned:
            raise RequestError(
                "pinned",
                f"at most {self._max_pinned} adapters can be pinned: --max-loaded-loras less "
                "--max-loras-per-batch, which leaves the others room to run",
            )
        return pinned


def adapter_files(folder: Folder) -> Iterator[str]:
    """Names all that is read from an adapter's folder. It reads nothing until it is iterated."""
    yield from (CONFIG_FILE, WEIGHTS_FILE, "generation_config.json")
    yield from (*TOKENIZER_FILES, *TEMPLATE_FILES, *list_pipeline_files(folder))


def pin_for_load(old: AdapterInfo | None, pinned: bool | None, replace: bool) -> bool:
    """Returns whether a load over `old` pins. Unless the load says otherwise, a pin stays."""
    if old and not replace:
        raise RequestError("name", f"{old.name!r} is loaded already; load_inplace replaces it")
    if pinned is None:
        return bool(old and old.pinned)
    return pinned
