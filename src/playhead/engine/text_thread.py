"""The thread that turns a core's reports into text, for a front end in the core's own process."""

import logging
import threading
from queue import SimpleQueue

from playhead.engine.core import EngineCore
from playhead.frontend.dispatcher import Dispatcher
from playhead.messages import Report

log = logging.getLogger(__name__)

_CLOSE_POLL_SECONDS = 0.1


def local_dispatcher(core: EngineCore) -> Dispatcher:
    """Connects a dispatcher in the core's own process. It detokenises on a thread beside the steps.

    That thread gets the GIL when the next replay starts, so text and HTTP do not delay the replay.
    Where steps do not overlap, the loop waits for a check of stop strings: a stop that was found
    late would cost a whole step.
    """
    loop = core.loop  # The thread must not keep the core, which closes when it is collected.
    reports: SimpleQueue[Report] = SimpleQueue()
    checked = threading.Semaphore(0)
    waits = not loop.overlaps_steps

    def send(report: Report) -> None:
        reports.put(report)
        # Not past a close, which that thread may itself be doing, when it collects the engine.
        while waits and report.needs_check and not loop.admission.closed:
            if checked.acquire(timeout=_CLOSE_POLL_SECONDS):
                return

    dispatcher = Dispatcher(core.connect(send))

    def receive_all() -> None:
        report = Report()
        while not report.failure:
            report = reports.get()
            try:
                dispatcher.receive(report)
            except BaseException:  # Rust's panics are not an `Exception`.
                log.exception("a step's tokens could not be made into text")
                # The loop's last report then fails the requests.
                loop.halt("making text has failed; see the log")
            if waits and report.needs_check:
                checked.release()

    threading.Thread(target=receive_all, name="playhead-text", daemon=True).start()
    return dispatcher
