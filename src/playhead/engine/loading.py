"""A recorded model, with its text side."""

from dataclasses import dataclass

from playhead.engine.served import Served, read_served
from playhead.plan.host import Host
from playhead.plan.model import Configured, choose_backend, configure_model, usable_memory
from playhead.plan.settings import Settings
from playhead.runner.loading import Recorded, record_model


@dataclass(frozen=True)
class Loaded(Recorded):
    served: Served


@dataclass(frozen=True)
class Described(Configured):
    """A model as its small files describe it."""

    served: Served


def describe_model(name: str, revision: str | None) -> Described:
    configured = configure_model(name, revision)
    served = read_served(configured.folder, configured.config, configured.model.graph.vocab)
    return Described(**vars(configured), served=served)


def load(name: str, settings: Settings, host: Host, show_progress: bool) -> Loaded:
    backend = choose_backend(settings, host)
    memory = usable_memory(backend.open(), settings, host)
    described = describe_model(name, settings.revision)
    recorded = record_model(described, settings, backend, memory, show_progress)
    return Loaded(**vars(recorded), served=described.served)
