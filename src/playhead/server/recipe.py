"""All that a server is started with, whether it is the only one or a replica."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI

from playhead.engine.engine import AsyncEngine
from playhead.plan.settings import Settings
from playhead.server.access import Access
from playhead.server.adapters import AdapterHost
from playhead.server.app import create_app
from playhead.server.guard import Traffic
from playhead.server.service import Service


@dataclass(frozen=True)
class Recipe:
    model: str
    settings: Settings
    names: Sequence[str]
    template_defaults: Mapping[str, Any]
    replicas: int

    def app(
        self,
        engine: AsyncEngine,
        access: Access,
        traffic: Traffic,
        adapters: AdapterHost | None = None,
    ) -> FastAPI:
        engine.loaded.served.compiler.prepare()
        service = Service(engine, self.names, access, self.template_defaults, self.replicas)
        return create_app(service, traffic, adapters)
