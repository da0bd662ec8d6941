"""Pauses the step loop, and finds the moment at which its weights may change."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from playhead.core.admission import AdmissionQueue
from playhead.core.scheduler.request import Request
from playhead.core.scheduler.scheduler import Scheduler
from playhead.core.tracker import Client, RequestTracker
from playhead.messages import Abort, Control, CoreRequest, PauseMode, StopsChecked, Submission

# Starts to encode again any images or audio of a job that older weights have encoded.
RefreshMedia = Callable[[Submission], Future[None] | None]


@dataclass(eq=False)
class _Held:
    """A job that has arrived, and that the scheduler does not know of yet."""

    client: Client
    submission: Submission
    refreshing: Future[None] | None = None


class _Change(NamedTuple):
    """What is to be done once no step is running."""

    action: Callable[[], None]
    done: Future[int]  # Gets the number of requests that had begun, and have not ended.
    is_pause: bool


class PauseGate:
    """Stands between the front ends and the tracker. Only the loop's thread calls it.

    During a pause, and while a change waits, new jobs are held here. Earlier ones run to their
    ends, unless a pause has frozen them.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        tracker: RequestTracker,
        admission: AdmissionQueue,
        wake: Callable[[], None],
    ) -> None:
        self.is_frozen = False  # No step may start.
        self.refresh_media: RefreshMedia = lambda submission: None
        self._scheduler = scheduler
        self._tracker = tracker
        self._admission = admission
        self._wake = wake
        self._is_pausing = False
        self._held: list[_Held] = []
        self._changes: list[_Change] = []

    @property
    def is_holding(self) -> bool:
        """Whether new jobs must wait."""
        return self._is_pausing or bool(self._changes)

    def held_prompts(self) -> list[int]:
        """Returns the length of each held request's prompt. Any thread may call it."""
        return [len(each.prompt) for held in [*self._held] for each in held.submission.requests]

    def submit(self, client: Client, submission: Submission) -> None:
        held = _Held(client, submission)
        if self.is_holding or not self._start(held):
            self._held.append(held)

    def apply(self, client: Client, control: Control) -> None:
        if self._held and not isinstance(control, StopsChecked):
            ids = control.request_ids
            self._let_in(
                lambda held: (
                    held.client is client and any(id in ids for id in held.submission.request_ids)
                )
            )
        self._tracker.apply(client, control)

    def disconnect(self, client: Client) -> None:
        self._let_in(lambda held: held.client is client)
        self._tracker.disconnect(client)

    def abort_all(self) -> None:
        """Aborts every reply. Embeddings and labels have no partial result, and are left to end."""
        self._let_in(lambda held: all(map(_is_reply, held.submission.requests)))
        self._tracker.abort(_is_reply)

    def pause(self, mode: PauseMode, done: Future[int]) -> None:
        def settle() -> None:
            if mode == "retract":
                self._scheduler.retract()
            self._admission.set_paused(True)

        self._is_pausing, self.is_frozen = True, mode in ("retract", "in_place")
        if not (self.is_frozen or self._scheduler.idle):  # It may thaw an earlier pause's requests.
            self._admission.set_paused(False)
        if mode == "abort":
            self.abort_all()
        self._changes.append(_Change(settle, done, True))

    def resume(self, done: Future[int]) -> None:
        """Ends the pause, and any that is still waiting for requests to end."""
        self._is_pausing = self.is_frozen = False
        self._admission.set_paused(False)
        pauses = [each.done for each in self._changes if each.is_pause]
        self._changes = [each for each in self._changes if not each.is_pause]
        for each in (*pauses, done):
            each.set_result(0)

    def when_still(self, action: Callable[[], None], done: Future[int]) -> None:
        """Runs `action` once the requests that have arrived have ended, or are frozen."""
        self._changes.append(_Change(action, done, False))

    def between_steps(self) -> None:
        scheduler = self._scheduler
        while self._changes and (not scheduler.in_flight if self.is_frozen else scheduler.idle):
            self._changes[0].action()
            self._admission.note_progress()
            self._changes.pop(0).done.set_result(len(scheduler.running) + len(scheduler.waiting))
        if self._held and not self.is_holding:
            self._held = [held for held in self._held if not self._start(held)]

    def close(self) -> None:
        """Fails the changes that wait, once the admission queue has closed."""
        while self._changes:
            self._changes.pop().done.set_exception(self._admission.error())

    def _start(self, held: _Held) -> bool:
        """Gives the tracker a job, unless its media must first go through the new encoder."""
        if held.refreshing and not held.refreshing.done():
            return False
        ended = held.refreshing
        has_failed = ended and (ended.cancelled() or ended.exception())
        if not has_failed and (refreshing := self.refresh_media(held.submission)):
            held.refreshing = refreshing
            refreshing.add_done_callback(lambda _: self._wake())
            return False
        self._tracker.start(held.client, held.submission)
        if has_failed:
            self._tracker.apply(held.client, Abort(held.submission.request_ids))
        return True

    def _let_in(self, is_chosen: Callable[[_Held], bool]) -> None:
        """Gives the tracker the held jobs that are about to be ended, before any step."""
        chosen = [*filter(is_chosen, self._held)]
        self._held = [held for held in self._held if not is_chosen(held)]
        for held in chosen:
            self._tracker.start(held.client, held.submission)


def _is_reply(request: CoreRequest | Request) -> bool:
    return not (request.parts or request.segments)
