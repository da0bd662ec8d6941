"""Divides a machine's cores and memory between the replicas."""

from dataclasses import replace

from playhead.backends.detection import choose_platform
from playhead.engine.loading import describe_model
from playhead.errors import SettingsError
from playhead.runtime.plan.host import read_host
from playhead.server.config import ServerConfig


def share_out(config: ServerConfig, is_local: bool) -> tuple[ServerConfig, dict[str, int]]:
    """Returns one replica's config, and its resources as Ray's options for an actor."""
    settings = config.settings
    if settings.nnodes > 1:
        raise SettingsError("--dp-size takes no --nnodes: each replica's ranks are on one machine")
    on_gpus = choose_platform(settings.device, settings.backend).has_own_memory
    if is_local:
        # Mistakes and downloads come once, and before Ray starts.
        describe_model(config.model, settings).open_weights(show_progress=True)
        host, processes = read_host(), config.replicas * settings.ranks
        settings = replace(settings, threads=settings.threads or max(1, host.cores // processes))
        if not (on_gpus or settings.device_memory):
            settings = replace(settings, device_memory=host.free_memory // processes)
    resources = {
        "num_cpus": (settings.threads or 1) * settings.ranks,
        "num_gpus": settings.ranks if on_gpus else 0,
    }
    return replace(config, settings=settings), resources
