"""A machine other than the first: it only starts its ranks, and waits for them."""

from playhead.runtime.parallel.admission import shared_secret
from playhead.runtime.parallel.processes import Orders, Processes, meeting_point
from playhead.runtime.plan.host import read_host
from playhead.runtime.plan.machine import choose_backend, thread_count
from playhead.runtime.plan.model import configure_model
from playhead.settings import Settings


def run_node(model: str, settings: Settings) -> bool:
    """Returns whether rank 0 stopped them, as against a failure."""
    secret, address = shared_secret(settings), meeting_point(settings)
    host, configured = read_host(), configure_model(model, settings)
    configured.open_weights(show_progress=True)  # Any download happens once, here.
    processes = Processes(choose_backend(settings, host).platform, settings)
    first, folder = settings.node_rank * settings.local_ranks, str(configured.folder.path)
    try:
        for rank in range(first, first + settings.local_ranks):
            processes.start(Orders(rank, *address, secret, folder, thread_count(settings, host)))
        return processes.wait()
    finally:
        processes.close()
