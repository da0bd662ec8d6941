"""The tenant that a front end is working for. Every job and every look-up of an adapter asks it."""

from collections.abc import Sequence
from contextvars import ContextVar

from playhead.frontend.dispatcher import AsyncStream
from playhead.frontend.job import Job
from playhead.messages import PrefillHint


class Tenant:
    """A caller with no name and no limits. A server's subclass applies those of an API key."""

    name = ""
    prefill_hint: PrefillHint | None = None  # Of the call that it is making.

    def allows(self, adapter: str) -> bool:
        """Says whether an adapter exists for this tenant, if it is loaded."""
        return True

    def check_base_model(self) -> None:
        """Raises unless the tenant may run the model with no adapter."""

    def note_missing(self, adapters: Sequence[str]) -> None:
        """Called when a request fails because no adapter has any of these names."""

    async def admit(self, job: Job) -> None:
        """Raises if a job that has been built may not run now."""

    def note_start(self, stream: AsyncStream, adapter: str | None) -> None:
        """Called when a job has started."""


# Tasks and `asyncio.to_thread` inherit it. A thread of any other executor does not.
current_tenant = ContextVar("tenant", default=Tenant())  # noqa: B039  # It has no state.
