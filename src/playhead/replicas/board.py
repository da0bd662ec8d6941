"""What the front and the replicas share. It is an actor that dies with the front."""

import asyncio

from playhead.replicas.messages import Entry


class Board:
    def __init__(self) -> None:
        self._version = 0
        self._entries: dict[str, Entry] = {}
        self._failure = ""

    async def write(self, version: int, name: str, entry: Entry | None) -> None:
        self._version = version
        self._entries.pop(name, None)
        self._entries |= {name: entry} if entry else {}

    async def read(self) -> tuple[int, dict[str, Entry]]:
        """The adapters that every replica should have."""
        return self._version, dict(self._entries)

    async def note_failure(self, failure: str) -> None:
        self._failure = failure

    async def failure(self) -> str:
        """Why a replica could not start."""
        return self._failure

    async def outlive(self) -> None:
        """Never returns, so its caller gets an error as soon as the board has died."""
        await asyncio.Future()
