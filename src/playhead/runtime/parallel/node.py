"""Runs a node other than node 0: it only starts its ranks, and waits for them."""

import threading
from contextlib import closing, suppress

from playhead.errors import SettingsError
from playhead.runtime.parallel.handshake import Place, Purpose, join, shared_secret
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
    dismissed = threading.Event()

    def await_rank_0s_end() -> None:
        """A frozen rank cannot notice that end, so this process must."""
        with suppress(SettingsError):  # The ranks fail to join too, and say why.
            channel = join(*address, Place(Purpose.NODE, first), secret)
            with closing(channel), suppress(OSError):
                channel.receive()
            dismissed.set()

    threading.Thread(target=await_rank_0s_end, daemon=True).start()
    try:
        for rank in range(first, first + settings.local_ranks):
            processes.start(FollowerConfig(rank, *address, secret, folder, threads))
        processes.wait(dismissed)
        return processes.failed() is None
    finally:
        processes.close()
