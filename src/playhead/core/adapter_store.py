"""Every loaded LoRA adapter's weights, by digest. They are read beside the steps."""

import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from weakref import WeakKeyDictionary, WeakValueDictionary

from playhead.adapters.files import CONFIG_FILE
from playhead.adapters.patch import Adapter, BaseRows, make_patches
from playhead.adapters.peft import PeftAdapter, read_peft
from playhead.adapters.spool import Spool, Spooled
from playhead.adapters.stack import stack
from playhead.checkpoint.folder import Folder
from playhead.checkpoint.tensors import Floats
from playhead.core.adapter_cache import AdapterVersion, Packed
from playhead.core.loop import StepLoop
from playhead.errors import ModelError, RequestError
from playhead.graph.ops import Graph, Weight
from playhead.progress import format_bytes
from playhead.runtime.loading import RecordedModel

_Remake = Callable[[BaseRows], Adapter]

_FUSED_MODULES = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}


class AdapterStore:
    """Keeps a copy of each version on disk, and hands it to the step loop's `AdapterCache`."""

    def __init__(self, model: RecordedModel, loop: StepLoop, built_in: Folder | None) -> None:
        """`built_in` holds the model's own adapter for requests with media, if it has one."""
        self.spool = Spool()
        self._model = model
        self._loop = loop
        self._versions: WeakValueDictionary[str, AdapterVersion] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._built_in: AdapterVersion | None = None
        self._stacked: WeakKeyDictionary[AdapterVersion, AdapterVersion] = WeakKeyDictionary()
        if built_in:
            self._built_in, packed = self.add(built_in.name, read_peft(built_in, model.whole_graph))
            self.hold(self._built_in, False, packed)

    @contextmanager
    def reading(self, folder: Folder) -> Iterator[PeftAdapter]:
        """Yields a checked adapter for `add`. One at a time bounds the memory and cores taken."""
        with self._lock:
            self._loop.admission.check_open()
            yield read_peft(folder, self._model.whole_graph)

    def add(self, source: str, peft: PeftAdapter) -> tuple[AdapterVersion, Packed]:
        """Returns an adapter's version, and its weights as the backend has packed them."""
        backend = self._model.runner.slots.backend
        if version := self._versions.get(peft.digest):
            return version, Packed(version.spooled, backend.prepare(version.spooled.read()))
        graph, reads_base = self._model.whole_graph, False

        def base_rows(weight: Weight, first: int, end: int) -> Floats:
            nonlocal reads_base
            reads_base = True
            return backend.base_rows(weight, first, end)

        adapter = make_patches(source, peft, graph, base_rows)
        remake = partial(_patches, source, self.spool.store(peft), graph) if reads_base else None
        return self._store(source, peft.digest, adapter, remake)

    @contextmanager
    def rebased(self, folder: Folder, base_rows: BaseRows) -> Iterator[Callable[[], None]]:
        """Patches the adapters anew for a folder's weights, and holds off loads meanwhile.

        It yields the call, for the loop's thread, that puts the new patches in use.
        """
        resident, cache = self._model.runner.slots.resident, self._loop.adapter_cache
        with self._lock:
            self._check_built_in(folder)
            remade = []
            for version in [*self._versions.values()]:
                if version.remake:
                    self._loop.admission.check_open()
                    source = f"adapter {version.digest[:12]} on {folder.name}"
                    (spooled, weights), size = self._pack(source, version.remake(base_rows))
                    kept = weights if version.digest in resident else None
                    remade.append((version, spooled, size, kept))

            def swap() -> None:
                for each in remade:
                    cache.replace(*each)

            yield swap

    def hold(self, version: AdapterVersion, pinned: bool, packed: Packed) -> None:
        """Makes a version available to any request that is submitted afterwards."""
        self._loop.call(partial(self._loop.adapter_cache.hold, version, pinned, packed))

    def release(self, version: AdapterVersion, pinned: bool) -> None:
        self._loop.call(partial(self._loop.adapter_cache.release, version, pinned))

    def with_built_in(self, named: AdapterVersion | None) -> AdapterVersion | None:
        """Returns the model's own adapter and `named` as one version, or whichever exists."""
        built_in = self._built_in
        if built_in is None:
            return named
        if named is None or named is built_in:  # vLLM has users load the built-in one by a name.
            return built_in
        if stacked := self._stacked.get(named):
            return stacked
        with self._lock:
            if named not in self._stacked:
                self._stacked[named] = self._stack(built_in, named)
            return self._stacked[named]

    def _stack(self, built_in: AdapterVersion, named: AdapterVersion) -> AdapterVersion:
        digest = hashlib.sha256(f"{built_in.digest}+{named.digest}".encode()).hexdigest()
        graph, remake = self._model.whole_graph, None
        if built_in.remake or named.remake:
            remake = partial(_stacked, _recipe(built_in), _recipe(named), graph)
        try:
            both = stack(built_in.spooled.read(), named.spooled.read(), graph)
            version, _ = self._store("with the model's own", digest, both, remake)
        except ModelError as error:
            raise RequestError("adapter", f"cannot be used with audio: {error}") from error
        return version

    def _check_built_in(self, folder: Folder) -> None:
        if not (self._built_in and folder.find(CONFIG_FILE)):
            return
        if read_peft(folder, self._model.whole_graph).digest != self._built_in.digest:
            raise ModelError(
                f"{folder.name}: its adapter for audio is not the served one; load that as an "
                "adapter, or start a server on the folder instead"
            )

    def _store(
        self, source: str, digest: str, adapter: Adapter, remake: _Remake | None
    ) -> tuple[AdapterVersion, Packed]:
        packed, size = self._pack(source, adapter)
        version = self._versions[digest] = AdapterVersion(digest, packed.source, size, remake)
        return version, packed

    def _pack(self, source: str, adapter: Adapter) -> tuple[Packed, int]:
        backend = self._model.runner.slots.backend
        packed = backend.prepare(adapter)
        size = backend.size(packed)
        pool = self._model.plan.layout.capacity.adapter_bytes
        if size > pool:
            raise ModelError(
                f"{source}: it takes {format_bytes(size)}, but the device's pool for adapters has "
                f"{format_bytes(pool)}; a higher --max-lora-rank makes that larger"
            )
        return Packed(self.spool.store(adapter), packed), size


def _patches(source: str, peft: Spooled[PeftAdapter], graph: Graph, base: BaseRows) -> Adapter:
    return make_patches(source, peft.read(), graph, base)


def _stacked(first: _Remake, second: _Remake, graph: Graph, base: BaseRows) -> Adapter:
    return stack(first(base), second(base), graph)


def _recipe(version: AdapterVersion) -> _Remake:
    """Returns what makes a version's patches, and does not keep the version alive."""
    spooled = version.spooled
    return version.remake or (lambda base: spooled.read())


def check_targets(source: str, adapter: PeftAdapter, listed: Sequence[str] | None) -> None:
    """Refuses an adapter that changes a module outside `--lora-target-modules`.

    vLLM would leave those updates out, and so give other replies.
    """
    allowed = set(listed or ["all"])
    for fused, parts in _FUSED_MODULES.items():
        if fused in allowed:
            allowed.update(parts)
    for module, trained in adapter.modules.items():
        if trained.rank and not allowed & {"all", *module.split(".")}:
            raise ModelError(
                f"{source}: it changes {module}, which --lora-target-modules leaves out"
            )
