"""The state that all routes share."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from playhead.errors import RequestError
from playhead.frontend.dispatcher import AsyncStream
from playhead.frontend.frontend import Frontend
from playhead.frontend.served_model import ServedModel
from playhead.frontend.tenant import current_tenant
from playhead.server.http.access import Access
from playhead.server.http.errors import ApiError
from playhead.server.http.tenancy import Tenancy
from playhead.server.response_store import MemoryStore, ResponseStore


@dataclass(frozen=True)
class Service:
    """The engine, the names that it is served under, and the requests that are running."""

    engine: Frontend
    names: Sequence[str]
    access: Access = field(default_factory=Access)
    template_defaults: Mapping[str, Any] = field(default_factory=dict)
    replicas: int = 1  # How many the server has, this one included.
    tenancy: Tenancy = field(default_factory=Tenancy)
    responses: ResponseStore = field(default_factory=MemoryStore)
    # Each running request, with the ids by which it may be aborted.
    running: WeakKeyDictionary[AsyncStream, Sequence[str]] = field(
        default_factory=WeakKeyDictionary
    )

    def adapter_named(self, model: str | None) -> str | None:
        """Returns the adapter that `model` picks, or None for the base. Whole names come first."""
        if not model or model in self.names:
            return None
        tenant = current_tenant.get()
        assert tenant.name or not self.access.key_file, "this thread lacks the request's context"
        names = [*dict.fromkeys([model, *(model.removeprefix(f"{base}:") for base in self.names)])]
        for name in names:
            if self.engine.has_adapter(name):
                return name
        tenant.note_missing(names)
        message = f"model {model[:200]!r} is not served here; /v1/models lists those that are"
        raise ApiError(404, message, "model", "model_not_found")

    def pick_adapter(self, model: str | None, lora_path: str | None) -> str | None:
        """Returns the adapter that either of a request's fields picks, or None for the base."""
        named = self.adapter_named(model)
        if named and lora_path and named != lora_path:
            raise RequestError("lora_path", "names another adapter than model does")
        return self.engine.find_adapter(lora_path).name if lora_path else named

    def served_model(self, model: str | None) -> ServedModel:
        """Returns the tokenizer and the chat template that go with a request's `model`."""
        return self.engine.served_model(self.adapter_named(model))

    async def is_paused(self) -> bool:
        try:
            return (await self.engine.status()).is_paused
        except ApiError:  # The core's process has gone.
            return False

    async def abort(self, ids: Container[str] | None) -> int:
        """Aborts the requests with these ids, or all for None. Returns how many they were."""
        chosen = [
            stream
            for stream, own in self.running.items()
            if stream.is_open and (ids is None or any(id in ids for id in own))
        ]
        for stream in chosen:
            stream.abort()
        return len(chosen)
