"""Replaces a running engine's weights, and pauses it.

An update has two halves. Staging reads, checks and packs everything beside the steps, and changes
nothing, so any refusal leaves the old weights. The swap runs between two steps, and reads no file.
"""

import logging
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from playhead.checkpoint.locate import open_folder
from playhead.core.adapter_store import AdapterStore
from playhead.core.handles import HandleTable
from playhead.core.loop import StepLoop
from playhead.engine.loading import LoadedModel
from playhead.errors import ModelError
from playhead.frontend.media.encoding_queue import EncodingQueue
from playhead.frontend.weight_commands import (
    ForgetMedia,
    Outcome,
    Pause,
    RenameWeights,
    Resume,
    UpdateWeights,
    WeightCommand,
)
from playhead.messages import ServedWeights, Submission
from playhead.runtime.daemon_threads import DaemonThreads
from playhead.runtime.identity import ModelIdentity
from playhead.runtime.parallel.identity import sample_checkpoint
from playhead.runtime.reloading import refusing_failures

log = logging.getLogger(__name__)

T = TypeVar("T")

_VERSION_DIGITS = 12


class StagedFolder(NamedTuple):
    """Names the weights that have been staged."""

    sample: str  # Equal wherever the files are.
    default_version: str


@dataclass(frozen=True)
class _Staged:
    """All that a swap needs."""

    names: StagedFolder
    identity: str
    converted: bool
    swaps: list[Callable[[], None]]
    locks: ExitStack  # No adapter loads until it is closed.


class WeightUpdater:
    """Runs a trainer's commands. Any thread may call it, and updates take turns."""

    def __init__(
        self,
        name: str,
        model: LoadedModel,
        loop: StepLoop,
        adapters: AdapterStore,
        encoding: EncodingQueue | None,
    ) -> None:
        self._name = name
        self._model = model
        self._loop = loop
        self._adapters = adapters
        self._encoding = encoding
        self._thread = DaemonThreads(1, "playhead-updates")
        weakref.finalize(self, self._thread.close)
        self._staged: _Staged | None = None
        if encoding:
            loop.gate.refresh_media = partial(_refresh_media, encoding, loop.handles)

    def submit(self, command: WeightCommand) -> Future[Outcome]:
        gate = self._loop.gate
        match command:
            case UpdateWeights():
                return self._in_turn(partial(self._update, command))
            case RenameWeights():
                return self._in_turn(partial(self._rename, command))
            case Pause():  # A paused server looks healthy, so its log must say why it is silent.
                log.info("pausing, in mode %s", command.mode)
                return self._on_loop(partial(gate.pause, command.mode))
            case Resume():
                log.info("resuming")
                return self._on_loop(gate.resume)
            case ForgetMedia():
                return self._on_loop(self._forget_media)

    def stage(self, path: str) -> Future[StagedFolder]:
        """Does the first half of an update, for replicas. `commit` or `discard` must follow."""
        return self._in_turn(partial(self._stage, path))

    def commit(self, command: UpdateWeights) -> Future[Outcome]:
        return self._in_turn(partial(self._commit, command))

    def discard(self) -> Future[None]:
        return self._in_turn(self._discard)

    def _update(self, command: UpdateWeights) -> Outcome:
        self._stage(command.model_path)
        return self._commit(command)

    def _stage(self, path: str) -> StagedFolder:
        self._discard()
        model, reader = self._model, self._model.checkpoints
        check_open = self._loop.admission.check_open
        check_open()
        program = model.runner.program
        with refusing_failures(path), ExitStack() as locks:
            folder = open_folder(path, reader.settings.revision if path == self._name else None)
            checkpoint = reader.open(folder, check_open)
            files, sample = ModelIdentity(checkpoint.spec), sample_checkpoint(folder)
            swaps = [self._encoding.stage(checkpoint.spec)] if self._encoding else []
            if model.leader:
                weights = model.leader.stage_weights(checkpoint, sample)
            else:
                weights = checkpoint.stage(program)
            identity = files.digest(checkpoint.layout, reader.settings, model.backend)
            adapters = locks.enter_context(self._adapters.rebased(folder, weights.base_rows))
            swaps += [weights.swap, adapters]
            names = StagedFolder(sample, identity[:_VERSION_DIGITS])
            self._staged = _Staged(names, identity, bool(checkpoint.dtypes), swaps, locks.pop_all())
        return names

    def _commit(self, command: UpdateWeights) -> Outcome:
        staged, loop = self._staged, self._loop
        assert staged
        version = command.weight_version or staged.names.default_version

        def swap() -> None:
            for each in staged.swaps:
                each()
            loop.renew_cache(staged.identity, command.flush_cache)
            loop.name_weights(ServedWeights(version, command.model_path))

        try:
            outcome = self._when_still(swap, command.abort_all_requests)
        finally:
            self._discard()
        log.info("the weights are now those of %r, version %r", command.model_path, version)
        return outcome._replace(converted=staged.converted)

    def _discard(self) -> None:
        if staged := self._staged:
            self._staged = None
            staged.swaps.clear()  # They hold a whole copy of the weights.
            staged.locks.close()

    def _rename(self, command: RenameWeights) -> Outcome:
        weights = self._loop.weights._replace(version=command.new_version)
        rename = partial(self._loop.name_weights, weights)
        return self._when_still(rename, command.abort_all_requests)

    def _forget_media(self, done: Future[int]) -> None:
        if self._encoding:
            self._encoding.forget()
        done.set_result(0)

    def _when_still(self, action: Callable[[], None], abort: bool) -> Outcome:
        gate = self._loop.gate

        def start(done: Future[int]) -> None:
            if abort:
                gate.abort_all()
            gate.when_still(action, done)

        return self._on_loop(start).result()

    def _in_turn(self, work: Callable[[], T]) -> Future[T]:
        self._loop.admission.check_open()
        return self._thread.submit(partial(_freeing_on_failure, work))

    def _on_loop(self, start: Callable[[Future[int]], None]) -> Future[Outcome]:
        """Has the loop start what ends a future. Raises if the loop has stopped."""
        loop, done, outcome = self._loop, Future[int](), Future[Outcome]()

        def finish(_: object) -> None:
            if error := done.exception():
                outcome.set_exception(error)
            else:
                outcome.set_result(Outcome(loop.weights.version, done.result()))

        outcome.set_running_or_notify_cancel()  # A caller that leaves does not stop it.
        done.add_done_callback(finish)
        loop.admission.enter(0, "", partial(loop.call, partial(start, done)))
        return outcome


def _freeing_on_failure(work: Callable[[], T]) -> T:
    """Runs `work`. A refusal's traceback would hold the staged weights while it is kept."""
    try:
        return work()
    except ModelError as error:
        cause: BaseException | None = error
        while cause:
            cause.__traceback__ = None
            cause = cause.__context__
        raise


def _refresh_media(
    encoding: EncodingQueue, handles: HandleTable, submission: Submission
) -> Future[None] | None:
    requests = submission.requests
    parts = {handles[ref.handle]: each.cache_salt for each in requests for ref in each.media}
    return encoding.refresh(parts)
