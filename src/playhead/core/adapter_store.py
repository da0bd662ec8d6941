"""Every loaded LoRA adapter's weights, by digest. They are read beside the steps."""

import hashlib
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from weakref import WeakKeyDictionary, WeakValueDictionary

from playhead.adapters.patch import Adapter, make_patches
from playhead.adapters.peft import PeftAdapter, read_peft
from playhead.adapters.spool import Spool
from playhead.adapters.stack import stack
from playhead.checkpoint.folder import Folder
from playhead.core.adapter_cache import AdapterVersion
from playhead.core.loop import StepLoop
from playhead.errors import ModelError, RequestError
from playhead.progress import format_bytes
from playhead.runtime.loading import RecordedModel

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

    def add(self, source: str, peft: PeftAdapter) -> tuple[AdapterVersion, object]:
        """Returns an adapter's version, and its weights as the backend has packed them."""
        backend = self._model.runner.slots.backend
        if version := self._versions.get(peft.digest):
            return version, backend.prepare(version.spooled.read())
        adapter = make_patches(source, peft, self._model.whole_graph, backend.base_rows)
        return self._store(source, peft.digest, adapter)

    def hold(self, version: AdapterVersion, pinned: bool, packed: object) -> None:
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
        try:
            both = stack(built_in.spooled.read(), named.spooled.read(), self._model.whole_graph)
            version, _ = self._store("with the model's own", digest, both)
        except ModelError as error:
            raise RequestError("adapter", f"cannot be used with audio: {error}") from error
        return version

    def _store(self, source: str, digest: str, adapter: Adapter) -> tuple[AdapterVersion, object]:
        backend = self._model.runner.slots.backend
        packed = backend.prepare(adapter)
        size = backend.size(packed)
        pool = self._model.plan.layout.capacity.adapter_bytes
        if size > pool:
            raise ModelError(
                f"{source}: it takes {format_bytes(size)}, but the device's pool for adapters has "
                f"{format_bytes(pool)}; a higher --max-lora-rank makes that larger"
            )
        version = AdapterVersion(digest, self.spool.store(adapter), size)
        self._versions[digest] = version
        return version, packed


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
