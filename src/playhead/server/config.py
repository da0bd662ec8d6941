"""A server's configuration, in a form that can be sent to a replica or a front-end process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from playhead.frontend.frontend import Frontend
from playhead.server.http.access import Access
from playhead.server.http.tenancy import Tenancy
from playhead.server.response_store import MemoryStore, ResponseStore
from playhead.server.service import Service
from playhead.settings import Settings


@dataclass(frozen=True)
class ServerConfig:
    """The model, its settings and its names. It holds no API key."""

    model: str
    settings: Settings
    names: Sequence[str]
    template_defaults: Mapping[str, Any]
    replicas: int
    prefill_replicas: int = 0  # Those of them that only compute prompts. They are the last.

    def service(
        self,
        engine: Frontend,
        access: Access,
        tenancy: Tenancy,
        responses: ResponseStore | None = None,
    ) -> Service:
        """Returns the routes' state. Where several processes serve, they share `responses`."""
        responses = responses or MemoryStore()
        return Service(
            engine, self.names, access, self.template_defaults, self.replicas, tenancy, responses
        )
