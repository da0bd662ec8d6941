"""Adapters by name. Loading runs on the caller's thread, beside the steps."""

import asyncio
import hashlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary, WeakValueDictionary

from playhead.adapters.files import CONFIG_FILE, WEIGHTS_FILE, open_adapter
from playhead.adapters.patch import Adapter, make_patches
from playhead.adapters.peft import PeftAdapter, read_peft
from playhead.adapters.spool import Spool
from playhead.adapters.stack import stack
from playhead.checkpoint.folder import Folder
from playhead.core.adapter_cache import Version
from playhead.core.loop import StepLoop
from playhead.core.metrics import AdapterCounters
from playhead.engine.loading import LoadedModel
from playhead.errors import ModelError, RequestError, UnknownAdapterError
from playhead.frontend.outputs import AdapterInfo
from playhead.frontend.served import AdapterTexts, ServedModel
from playhead.frontend.text.grammar import Compiler
from playhead.frontend.text.template import TEMPLATE_FILES
from playhead.frontend.text.tokenizer_files import TOKENIZER_FILES
from playhead.progress import format_bytes

MAX_ADAPTERS = 10_000
MAX_NAME_LENGTH = 512
# All that is read from an adapter's folder.
ADAPTER_FILES = (
    CONFIG_FILE,
    WEIGHTS_FILE,
    "generation_config.json",
    *TOKENIZER_FILES,
    *TEMPLATE_FILES,
)

# Called when a load has passed every check and is about to take effect. It may raise to stop it.
Confirm = Callable[[AdapterInfo], None]

_JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


@dataclass(frozen=True)
class Named:
    """What an adapter's name stood for when a job looked it up."""

    info: AdapterInfo
    version: Version
    served: ServedModel
    compiler: Compiler  # Of the step loop's process, which makes the masks.
    counters: AdapterCounters


class AdapterNames:
    """What each adapter's name stands for now. Any thread may read it."""

    def __init__(self) -> None:
        self._named: dict[str, Named] = {}

    def listed(self) -> dict[str, AdapterInfo]:
        return {name: named.info for name, named in self._named.copy().items()}

    def __contains__(self, name: str) -> bool:
        return name in self._named

    def get(self, name: str) -> Named | None:
        return self._named.get(name)

    def info(self, name: str) -> AdapterInfo | None:
        named = self.get(name)
        return named.info if named else None

    def find(self, name: str) -> Named:
        if named := self.get(name):
            return named
        raise not_loaded(name)

    def assign(self, name: str, named: Named | None) -> None:
        if named:
            self._named[name] = named
        else:
            self._named.pop(name, None)


class Registry(AdapterNames):
    def __init__(self, loaded: LoadedModel, loop: StepLoop) -> None:
        super().__init__()
        self.spool = Spool()
        self.loader = ThreadPoolExecutor(2, "playhead-loads")
        self._loaded = loaded
        self._loop = loop
        self._texts = AdapterTexts(loaded.served)
        self._pinned: set[str] = set()
        self._versions: WeakValueDictionary[str, Version] = WeakValueDictionary()
        self._reading = threading.Lock()  # One at a time bounds the memory and the cores it takes.
        self._naming = threading.Lock()
        self._own: Version | None = None
        self._with_own: WeakKeyDictionary[Version, Version] = WeakKeyDictionary()
        if (media := loaded.configured.model.media) and media.has_adapter:
            self._own, _, prepared = self._read(loaded.configured.folder)
            loop.call(partial(loop.residents.hold, self._own, False, prepared))

    def load(
        self,
        name: str,
        path: str | Folder,
        pinned: bool | None,
        replace: bool,
        confirm: Confirm | None = None,
    ) -> AdapterInfo:
        pinned = self._check(name, pinned, replace)
        folder = path if isinstance(path, Folder) else open_adapter(path, replace)
        version, served, prepared = self._read(folder)

        info = AdapterInfo(name, folder.name, version.digest, pinned)
        with self._naming:
            self._check(name, pinned, replace)
            if confirm:
                confirm(info)
            old = self._named.get(name)
            # Queued before any request can find the name.
            self._loop.call(partial(self._loop.residents.hold, version, pinned, prepared))
            counters = self._loop.metrics.add_adapter(name)
            self.assign(name, Named(info, version, served, served.compiler, counters))
            if old:
                self._release(old)
            if pinned:
                self._pinned.add(name)
        return info

    async def put(self, name: str, folder: Folder, pinned: bool, confirm: Confirm) -> AdapterInfo:
        load = partial(self.load, name, folder, pinned, replace=True, confirm=confirm)
        return await asyncio.get_running_loop().run_in_executor(self.loader, load)

    async def remove(self, name: str) -> None:
        """Unloads on a thread, since another name's `confirm` may hold the lock."""
        await asyncio.to_thread(self.unload, name)

    def for_media(self, named: Version | None) -> Version | None:
        """What a request that has media runs with: the model's own adapter, and the named one."""
        if not (self._own and named) or named is self._own:  # vLLM has users load it by a name.
            return self._own or named
        if both_kept := self._with_own.get(named):
            return both_kept
        with self._reading:
            if named not in self._with_own:
                digest = hashlib.sha256(f"{self._own.digest}+{named.digest}".encode()).hexdigest()
                try:
                    both = stack(
                        self._own.spooled.read(), named.spooled.read(), self._loaded.whole_graph
                    )
                    self._with_own[named], _ = self._keep("with the model's own", digest, both)
                except ModelError as error:
                    raise RequestError("adapter", f"cannot be used with audio: {error}") from error
            return self._with_own[named]

    def _read(self, folder: Folder) -> tuple[Version, ServedModel, object]:
        graph = self._loaded.whole_graph
        with self._reading:
            self._loop.door.check_open()
            backend = self._loaded.runner.slots.backend
            peft = read_peft(folder, graph)
            is_own = folder is self._loaded.configured.folder
            if not is_own:
                check_targets(folder.name, peft, self._loaded.served.settings.lora_target_modules)
            served = self._loaded.served if is_own else self._texts.read(folder, peft.vocab)
            if version := self._versions.get(peft.digest):
                return version, served, backend.prepare(version.spooled.read())
            adapter = make_patches(folder.name, peft, graph, backend.base_rows)
            version, prepared = self._keep(folder.name, peft.digest, adapter)
            return version, served, prepared

    def _keep(self, source: str, digest: str, adapter: Adapter) -> tuple[Version, object]:
        backend = self._loaded.runner.slots.backend
        prepared = backend.prepare(adapter)
        size = self._checked_size(source, backend.size(prepared))
        version = self._versions[digest] = Version(digest, self.spool.store(adapter), size)
        return version, prepared

    def unload(self, name: str) -> None:
        with self._naming:
            self._release(self.find(name))
            self.assign(name, None)
            self._loop.metrics.remove_adapter(name)

    def _release(self, named: Named) -> None:
        self._pinned.discard(named.info.name)
        self._loop.call(partial(self._loop.residents.release, named.version, named.info.pinned))

    def _checked_size(self, path: str, size: int) -> int:
        if size > (pool := self._loaded.plan.layout.capacity.adapter_bytes):
            raise ModelError(
                f"{path}: it takes {format_bytes(size)}, but the device's pool for adapters has "
                f"{format_bytes(pool)}; a higher --max-lora-rank makes that larger"
            )
        return size

    def _check(self, name: str, pinned: bool | None, replace: bool) -> bool:
        """Returns whether it is to be pinned."""
        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
            raise RequestError("name", f"must be 1 to {MAX_NAME_LENGTH} printable characters")
        pinned = pin_for_load(self.info(name), pinned, replace)
        if name not in self._named and len(self._named) >= MAX_ADAPTERS:
            raise RequestError("name", f"{MAX_ADAPTERS} adapters are loaded; unload one first")
        plan = self._loaded.plan
        room = plan.resident_adapters - plan.layout.capacity.adapters
        if pinned and name not in self._pinned and len(self._pinned) >= room:
            raise RequestError(
                "pinned",
                f"at most {room} adapters can be pinned: --max-loaded-loras less "
                "--max-loras-per-batch, which leaves the others room to run",
            )
        return pinned


def pin_for_load(old: AdapterInfo | None, pinned: bool | None, replace: bool) -> bool:
    """Whether a load over `old` pins. Unless it says otherwise, a pin stays."""
    if old and not replace:
        raise RequestError("name", f"{old.name!r} is loaded already; load_inplace replaces it")
    return bool(old and old.pinned) if pinned is None else pinned


def not_loaded(name: str) -> UnknownAdapterError:
    return UnknownAdapterError("adapter", f"{name!r:.200} is not loaded")


def check_targets(source: str, adapter: PeftAdapter, listed: Sequence[str] | None) -> None:
    """vLLM would leave the other modules' updates out, and so give other replies."""
    allowed = {part for name in listed or ["all"] for part in (name, *_JOINED.get(name, ()))}
    for module, trained in adapter.modules.items():
        if trained.rank and not allowed & {"all", *module.split(".")}:
            raise ModelError(
                f"{source}: it changes {module}, which --lora-target-modules leaves out"
            )
