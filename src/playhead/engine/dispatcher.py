"""The reader's side of a connection: jobs go to the step loop, and its reports become outputs."""

import logging
import threading
from collections.abc import Sequence
from queue import SimpleQueue
from typing import NamedTuple, Protocol

from playhead.core.loop import StepLoop
from playhead.core.tracker import Attachment
from playhead.engine.outbox import Outbox
from playhead.frontend.choice import Choice
from playhead.frontend.job import Job, Mailbox
from playhead.messages import Abort, Cancel, Checked, Control, End, Report, Submission

log = logging.getLogger(__name__)


class Core(Protocol):
    """A `Connection`, or what stands for one in another process."""

    def submit(self, submission: Submission, attachments: Sequence[Attachment]) -> None: ...

    def tell(self, control: Control) -> None: ...


class _Route(NamedTuple):
    choice: Choice
    mailbox: Mailbox
    streamed: bool


class Dispatcher:
    """Any thread may start, cancel or abort a job. One at a time may call `receive`."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._routes: dict[int, _Route] = {}
        self._outbox = Outbox()
        self._numbering = threading.Lock()
        self._next_number = 0

    def start(self, job: Job) -> None:
        with self._numbering:
            job.numbers = range(self._next_number, self._next_number + len(job.choices))
            self._next_number = job.numbers.stop
        for number, choice in zip(job.numbers, job.choices, strict=True):
            self._routes[number] = _Route(choice, job.mailbox, job.streamed)
        try:
            self._core.submit(Submission(job.numbers, job.arrived, job.orders), job.attachments)
        except Exception:
            for number in job.numbers:
                self._routes.pop(number, None)
            raise

    def cancel(self, job: Job) -> None:
        self._core.tell(Cancel(job.numbers))

    def abort(self, job: Job) -> None:
        """Unlike a cancelled job, it gets a last output for each choice."""
        self._core.tell(Abort(job.numbers))

    def receive(self, report: Report) -> None:
        """Must get every report in order, whether or not anyone is reading the outputs."""
        routes = self._routes
        for number, cached in report.cached_tokens.items():
            routes[number].choice.cached_tokens = cached
        for number, scores in report.prompt_scores.items():
            routes[number].choice.add_scores(scores)
        if report.tokens:
            for number, token in zip(report.numbers, report.tokens, strict=True):
                routes[number].choice.add(token)
            self._pass_on(report)
        for number, end in report.ends.items():
            self._end(routes.pop(number), end)
        if report.failure:
            for mailbox in {route.mailbox for route in routes.copy().values()}:
                self._outbox.add(mailbox, report.failure)
            routes.clear()
        self._outbox.send()

    def _pass_on(self, report: Report) -> None:
        """Streams the new text. A choice's last output waits for its `End`."""
        for number in report.closing:
            self._routes[number].choice.flush()
        stops, ending = {}, {*report.closing, *report.ends}
        for number in dict.fromkeys(report.numbers):
            choice, mailbox, streamed = self._routes[number]
            if choice.stopped:
                stops[number] = choice.generated
            elif streamed and number not in ending:
                self._outbox.add(mailbox, choice.take_output())
        if report.needs_check:
            self._core.tell(Checked(stops))

    def _end(self, route: _Route, end: End) -> None:
        choice, mailbox, _ = route
        if end.reason in ("cancelled", "error"):
            self._outbox.add(mailbox, end.error)
        else:
            choice.flush()
            self._outbox.add(mailbox, choice.take_output("stop" if choice.stopped else end.reason))


def local_dispatcher(loop: StepLoop) -> Dispatcher:
    """A dispatcher for the loop's own process, which makes text on a thread beside the steps.

    Where the steps take the host's own cores, it works between them instead: a thread would gain
    nothing there, and a stop that was found late would cost a whole step.
    """
    if not loop.overlaps_steps:
        between_steps: Dispatcher = Dispatcher(loop.connect(lambda r: between_steps.receive(r)))
        return between_steps
    reports: SimpleQueue[Report] = SimpleQueue()
    dispatcher = Dispatcher(loop.connect(reports.put))

    def receive_all() -> None:
        report = Report()
        while not report.failure:
            report = reports.get()
            try:
                dispatcher.receive(report)
            except Exception:  # The loop's last report then fails the requests.
                log.exception("a step's tokens could not be made into text")
                loop.halt("making text has failed; see the log")

    threading.Thread(target=receive_all, name="playhead-text", daemon=True).start()
    return dispatcher
