"""Starts a front-end process, and ends it."""

import pickle
import socket
import subprocess
import sys
import threading
from contextlib import suppress

from playhead.server.frontends.accepting import Share
from playhead.server.frontends.texts import PackedText
from playhead.server.frontends.worker import WorkerConfig

# Pickles name modules, so it must find the same ones as this process. Under -m it would also
# hold its own module twice.
_START = """
import sys
sys.path[:] = sys.argv[5:]
from playhead.server.frontends.worker import main
main()
"""


class WorkerProcess:
    """A front end's process. It imports its modules while the model loads."""

    def __init__(self, share: Share) -> None:
        self.connection, theirs = socket.socketpair()
        with theirs:
            shared = share.listener.fileno(), share.counts_fd, theirs.fileno()
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, *map(str, (share.place, *shared)), *sys.path],
                stdin=subprocess.PIPE,
                pass_fds=shared,
                start_new_session=True,  # Ctrl-C is for the supervisor, which drains first.
            )
        self.pid = self._child.pid

    def configure(self, config: WorkerConfig, text: PackedText) -> None:
        """Sends the settings and the text side from a thread, as the process may be busy."""
        pipe, data = self._child.stdin, pickle.dumps((config, text))
        assert pipe

        def write() -> None:
            with suppress(OSError, ValueError):  # It has ended, which its channel shows.
                pipe.write(data)
                pipe.flush()

        threading.Thread(target=write, daemon=True).start()

    def end(self) -> int:
        """Kills it if it is still running, and returns its exit status."""
        self._child.kill()
        status = self._child.wait()
        assert self._child.stdin
        with suppress(OSError):
            self._child.stdin.close()
        return status
