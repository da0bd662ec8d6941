"""The list of adapters that the ingress writes and the replicas read."""

import asyncio

from playhead.server.replicas.messages import Entry


class AdapterDirectory:
    """A Ray actor that keeps each adapter's last change. It dies with the ingress."""

    def __init__(self) -> None:
        self._version = 0
        # Each name's last change, with its version, oldest first. None is an unload.
        self._changes: dict[str, tuple[int, Entry | None]] = {}
        self._failure = ""

    async def write(self, version: int, name: str, entry: Entry | None) -> None:
        self._version = version
        self._changes.pop(name, None)
        self._changes[name] = (version, entry)

    async def changes(self, since: int) -> tuple[int, dict[str, Entry | None]]:
        """Returns the latest version, and the changes that a replica at `since` has yet to make."""
        newer = []
        for name, (version, entry) in reversed(self._changes.items()):
            if version <= since:
                break
            newer.append((name, entry))
        return self._version, dict(reversed(newer))

    async def note_failure(self, failure: str) -> None:
        self._failure = failure

    async def failure(self) -> str:
        """Returns why a replica could not start, if one has said."""
        return self._failure

    async def outlive(self) -> None:
        """Never returns, so its caller gets an error as soon as this actor has died."""
        await asyncio.Future()
