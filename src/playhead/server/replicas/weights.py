"""Updates the weights of every replica or of none, and pauses them together.

The ingress writes what all should serve to the directory, and has each replica catch up with it.
One that starts later does the same, before it takes a request.
"""

import asyncio
from dataclasses import replace
from typing import Any

from playhead.engine.core import EngineCore
from playhead.engine.weight_updates import StagedFolder
from playhead.errors import EngineError, ModelError
from playhead.frontend.weight_commands import (
    ForgetMedia,
    Outcome,
    Pause,
    RenameWeights,
    Resume,
    UpdateWeights,
    WeightCommand,
)
from playhead.server.replicas.broadcast import ask_all
from playhead.server.replicas.messages import WeightRecord

_PATIENCE_SECONDS = 24 * 3600  # A replica waits for its longest reply.


class SharedWeights:
    """The ingress's side. Commands take turns, and each ends once it has reached every replica."""

    def __init__(self, handle: Any, directory: Any) -> None:
        self.record = WeightRecord()  # The latest that has reached them all.
        self._handle = handle
        self._directory = directory
        self._changing = asyncio.Lock()

    async def run_command(self, command: WeightCommand) -> Outcome:
        return await asyncio.shield(self._run(command))

    async def is_paused(self) -> bool:
        return self.record.pause is not None

    async def _run(self, command: WeightCommand) -> Outcome:
        async with self._changing:
            record = self.record
            match command:
                case UpdateWeights():
                    staged = await self._stage(command.model_path)
                    version = RenameWeights(command.weight_version or staged.default_version)
                    record = replace(record, updates=record.updates + 1, update=command)
                    record = replace(record, sample=staged.sample, version=version)
                case RenameWeights():
                    record = replace(record, version=command)
                case Pause() | Resume():
                    record = replace(record, pause=command if isinstance(command, Pause) else None)
                case ForgetMedia():
                    pass
            record = replace(record, serial=record.serial + 1)
            await self._directory.write_weights.remote(record)
            try:
                outcomes: list[Outcome] = await self._ask("sync_weights", command)
            finally:
                self.record = record
        paused = sum(each.paused_requests for each in outcomes)
        return Outcome(record.version.new_version, paused, any(each.converted for each in outcomes))

    async def _stage(self, path: str) -> StagedFolder:
        try:
            staged: list[StagedFolder] = await self._ask("stage_weights", path)
            if not staged:
                raise EngineError("no replica is running; retry shortly")
            if len({each.sample for each in staged}) > 1:
                raise ModelError(f"{path}: the replicas find different weights there")
        except Exception:  # Whatever it is, a replica that has staged loads no adapter until then.
            await ask_all(self._handle, "discard_weights")
            raise
        return staged[0]

    async def _ask(self, method: str, argument: object) -> list[Any]:
        answers = await ask_all(self._handle, method, argument, seconds=_PATIENCE_SECONDS)
        for answer in answers:
            if isinstance(answer, BaseException):
                raise answer
        return answers


class ReplicaWeights:
    """A replica's side."""

    def __init__(self, core: EngineCore, directory: Any) -> None:
        self.record = WeightRecord()  # The latest that it has applied.
        self._core = core
        self._directory = directory
        self._staged = ""  # The sample of the files that it has staged.
        self._syncing = asyncio.Lock()

    async def stage(self, path: str) -> StagedFolder:
        self._staged = ""
        staged = await asyncio.wrap_future(self._core.updater.stage(path))
        self._staged = staged.sample
        return staged

    async def discard(self) -> None:
        self._staged = ""
        await asyncio.wrap_future(self._core.updater.discard())

    async def catch_up(self) -> Outcome:
        """Applies the directory's record, until that is the one that it has."""
        outcome = Outcome(self.record.version.new_version)
        async with self._syncing:
            while (wanted := await self._directory.weights.remote()).serial > self.record.serial:
                outcome = await self._apply(wanted)
                self.record = wanted
        return outcome

    async def _apply(self, wanted: WeightRecord) -> Outcome:
        core, version = self._core, wanted.version.new_version
        outcome = Outcome(version)
        if wanted.pause != self.record.pause:
            outcome = await core.run_command(wanted.pause or Resume())
        if wanted.update and wanted.updates != self.record.updates:
            path = wanted.update.model_path
            if self._staged != wanted.sample and (await self.stage(path)).sample != wanted.sample:
                await self.discard()
                raise ModelError(
                    f"{path} no longer has version {version}; update the weights again"
                )
            self._staged = ""
            update = replace(wanted.update, weight_version=version)
            outcome = await asyncio.wrap_future(core.updater.commit(update))
        elif wanted.version != self.record.version:
            outcome = await core.run_command(wanted.version)
        return outcome
