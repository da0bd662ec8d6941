"""What each replica gets of the machine."""

from dataclasses import replace

from playhead.backends.platforms import choose_platform
from playhead.engine.loading import describe_model
from playhead.errors import SettingsError
from playhead.runtime.plan.host import read_host
from playhead.server.config import ServerConfig


def share_out(recipe: ServerConfig, is_local: bool) -> tuple[ServerConfig, dict[str, int]]:
    """Returns one replica's recipe, and its resources as Ray's options for an actor."""
    settings = recipe.settings
    if settings.nnodes > 1:
        raise SettingsError("--dp-size takes no --nnodes: each replica's ranks are on one machine")
    on_gpus = choose_platform(settings.device, settings.backend).has_own_memory
    if is_local:
        # Mistakes and downloads come once, and before Ray starts.
        describe_model(recipe.model, settings).open_weights(show_progress=True)
        host, processes = read_host(), recipe.replicas * settings.tp_size
        settings = replace(settings, threads=settings.threads or max(1, host.cores // processes))
        if not (on_gpus or settings.device_memory):
            settings = replace(settings, device_memory=host.free_memory // processes)
    cpus = (settings.threads or 1) * settings.tp_size
    return replace(recipe, settings=settings), {
        "num_cpus": cpus,
        "num_gpus": settings.tp_size * on_gpus,
    }
