"""A reader's way into the step loop."""

from collections.abc import Callable, Sequence
from functools import partial

from playhead.core.admission import AdmissionQueue
from playhead.core.tracker import Attachment, Reader, RequestTracker
from playhead.messages import Control, Report, Submission


class Connection:
    """Any thread may call it. The loop takes the calls in order, between two steps."""

    def __init__(
        self,
        send: Callable[[Report], None],
        tracker: RequestTracker,
        door: AdmissionQueue,
        on_loop: Callable[[Callable[[], None]], None],
    ) -> None:
        self._reader = Reader(send)
        self._tracker = tracker
        self._door = door
        self._on_loop = on_loop
        door.enter(0, partial(on_loop, partial(tracker.connect, self._reader)))

    def submit(self, submission: Submission, attachments: Sequence[Attachment]) -> None:
        """Raises `EngineError` if the loop has stopped."""
        start = partial(self._tracker.start, self._reader, submission, attachments)
        self._door.enter(len(submission.orders), partial(self._on_loop, start))

    def tell(self, control: Control) -> None:
        self._on_loop(partial(self._tracker.obey, self._reader, control))

    def close(self) -> None:
        """Cancels the requests of a reader that has gone. No other call may follow."""
        self._on_loop(partial(self._tracker.disconnect, self._reader))
