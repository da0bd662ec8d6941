"""Runs a node other than node 0: it only starts its ranks, and waits for them."""

from playhead.runtime.parallel.handshake import shared_secret
from playhead.runtime.parallel.processes import FollowerConfig, FollowerProcesses, meeting_point
from playhead.runtime.plan.host import read_host
from playhead.runtime.plan.machine import choose_backend, thread_count
from playhead.runtime.plan.model import configure_model
from playhead.settings import Settings


def run_node(model: str, settings: Settings) -> bool:
    """Runs this node's ranks. Returns True if rank 0 stopped them, and False if one failed."""
    secret = shared_secret(settings)
    address = meeting_point(settings)
    host = read_host()
    spec = configure_model(model, settings, runs_tower=False)
    spec.open_weights(show_progress=True)  # Any download happens once, here.
    processes = FollowerProcesses(choose_backend(settings, host).platform, settings)
    first = settings.node_rank * settings.local_ranks
    folder = str(spec.folder.path)
    threads = thread_count(settings, host)
    try:
        for rank in range(first, first + settings.local_ranks):
            processes.start(FollowerConfig(rank, *address, secret, folder, threads))
        return processes.wait()
    finally:
        processes.close()
