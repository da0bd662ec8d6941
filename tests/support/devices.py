"""A stand-in for a GPU, made of the CPU and Triton's interpreter.

Like a real one, it runs nothing until it is waited for, and its graphs keep only the launches with
their arguments as they were at capture. Anything that would wait for it during a step raises, as do
an allocation during a capture, and a write to a staging buffer whose copy is still queued.
The machine has two, and each thread starts on the first.
"""

import threading
import weakref
from collections import deque
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from playhead.backends.device import runtime
from playhead.backends.triton.launches import KernelLaunch
from tests.support.engines import open_engine

QUEUED = {"mm", "addmm", "add", "copy_", "index_put_"}
# These look at no values.
HARMLESS = {"__get__", "__len__", "__getitem__", "split", "view", "narrow", "as_strided", "stride"}
HARMLESS |= {"empty", "element_size", "new_empty", "flatten", "unflatten", "transpose"}
HARMLESS |= {"contiguous", "is_contiguous"}


class Peak(TorchDispatchMode):
    """The most bytes that were ever held by tensors made under it."""

    def __init__(self):
        super().__init__()
        self.held, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {storage.data_ptr() for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            if storage.data_ptr() not in given:
                self.held[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self.held.pop, storage.data_ptr(), None)
        self.peak = max(self.peak, sum(self.held.values()))
        return result


def _storages(tree):
    return [x.untyped_storage() for x in tree_leaves(tree) if torch.is_tensor(x)]


class HostSyncError(AssertionError):
    pass


class CaptureError(AssertionError):
    pass


class StagingError(AssertionError):
    pass


class StandIn(TorchFunctionMode):
    def __init__(self, monkeypatch, name="xpu", graphs=True, memory=2 << 30):
        super().__init__()
        self.name = name
        self.queue = deque()
        self.graphs = []
        self.copies_to_device = 0
        self.used = set()  # The indices of the devices that any call has gone to.
        self.is_capturing = self.is_waited_for = False
        self._target = None
        self._thread = threading.local()
        self.module = module = SimpleNamespace(
            is_available=lambda: True,
            device_count=lambda: 2,
            current_device=lambda: getattr(self._thread, "index", 0),
            set_device=partial(setattr, self._thread, "index"),
            device=self._on_device,
            get_device_name=lambda index=None: self._use(index) or "stand-in",
            mem_get_info=lambda index=None: self._use(index) or (memory, memory),
            empty_cache=lambda: self._use() or self._forbid_in_capture("empty_cache"),
            synchronize=lambda: self._use() or self._run_until(),
            Event=self._event,
            Stream=self._use,
            stream=lambda stream: self._use() or nullcontext(),
        )
        if graphs:
            module.CUDAGraph = module.XPUGraph = self._graph
            module.graph = self._capture
            module.graph_pool_handle = object
        modules, call = torch.get_device_module, KernelLaunch.__call__
        device_of, staging, copy = runtime.device_of, runtime.Runtime.staging, runtime.Runtime.copy
        monkeypatch.setattr(
            torch, "get_device_module", cache(lambda n=None: module if n == name else modules(n))
        )
        monkeypatch.setattr(runtime, "device_of", lambda p: torch.device("cpu", device_of(p).index))
        monkeypatch.setattr(KernelLaunch, "__call__", lambda each: self.launch(partial(call, each)))
        monkeypatch.setattr(runtime.Runtime, "staging", lambda *given: self._note(staging(*given)))
        monkeypatch.setattr(
            runtime.Runtime, "copy", lambda *given: self._watch(*given[1:]) or copy(*given)
        )

    def launch(self, work):
        self._use()
        work() if self._target is None else self._target.append(work)

    def live_graphs(self):
        return [graph for graph in self.graphs if graph.launches]

    def open_engine(self, folder, **settings):
        engine = open_engine(folder, device=self.name, **settings)
        start = engine.core.model.runner._start

        def start_later(step, rows, body, head, masking):
            with self._launching(self.queue):
                return start(step, rows, body, head, masking and partial(self._waiting, masking))

        engine.core.model.runner._start = start_later
        return engine

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, call = function.__name__, partial(function, *args, **kwargs or {})
        if name in QUEUED:
            if not (name.endswith("_") or "out" in (kwargs or {})):
                self._forbid_in_capture(name)
            self.copies_to_device += name == "copy_" and self._is_staged(args[1])
            self.launch(call)
            return args[0]
        indexed_by_values = name == "__getitem__" and torch.is_tensor(args[1])
        if indexed_by_values or not (name in HARMLESS or self._is_staged(args[0])):
            raise HostSyncError(f"{name} was called on the device's memory during a step")
        result = call()
        if self.is_capturing:
            given = {storage.data_ptr() for storage in _storages(args)}
            if any(storage.data_ptr() not in given for storage in _storages(result)):
                self._forbid_in_capture(name)
        return result

    def _forbid_in_capture(self, name):
        """PyTorch would allow an allocation, but from a pool that the plan does not count."""
        if self.is_capturing:
            raise CaptureError(f"{name} allocated or freed memory during a capture")

    def _watch(self, source, target):
        """The host's side of a copy must stay as it is now until the device has reached it."""
        self._use()
        with torch._C.DisableTorchFunction():
            on_host = (target if self._is_staged(target) else source).numpy()
        before = on_host.tobytes()

        def check():
            if on_host.tobytes() != before:
                self.queue.clear()  # So that the engine can be closed.
                raise StagingError("a staging buffer was written while its copy was pending")

        self.launch(check)

    def _waiting(self, masking):
        """Masks follow from the last step's tokens, so they may wait for that step."""
        target, self._target = self._target, None
        with torch._C.DisableTorchFunction():
            masks = masking()
        self._target = target
        return masks

    def _note(self, staged):
        self._use()
        with torch._C.DisableTorchFunction():
            staged.untyped_storage().is_staging = True
        return staged

    def _is_staged(self, tensor):
        with torch._C.DisableTorchFunction():
            return torch.is_tensor(tensor) and hasattr(tensor.untyped_storage(), "is_staging")

    def _use(self, index=None):
        self.used.add(self.module.current_device() if index is None else index)

    @contextmanager
    def _on_device(self, index):
        before = self.module.current_device()
        self.module.set_device(index)
        try:
            yield
        finally:
            self.module.set_device(before)

    @contextmanager
    def _launching(self, target):
        self._target = target
        try:
            with self:
                yield
        finally:
            self._target = None

    def _graph(self):
        graph = SimpleNamespace(launches=[])
        graph.replay = lambda: [self.launch(work) for work in graph.launches]
        graph.reset = graph.launches.clear
        self.graphs.append(graph)
        return graph

    @contextmanager
    def _capture(self, graph, pool, stream, capture_error_mode=None):
        self.is_capturing = True
        try:
            with self._launching(graph.launches):
                yield
        finally:
            self.is_capturing = False

    def _event(self):
        def mark():
            pass

        return SimpleNamespace(
            record=lambda: self._use() or self.queue.append(mark),
            synchronize=lambda: self._run_until(mark),
        )

    def _run_until(self, mark=None):
        if self._target is not None:
            raise HostSyncError("the device was waited for during a step")
        self.is_waited_for = True
        while self.queue and (mark is None or mark in self.queue):
            self.queue.popleft()()
        self.is_waited_for = False
