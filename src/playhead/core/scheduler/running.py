"""A request in its seat: how far it has been scheduled, and its next span."""

from dataclasses import dataclass, field

from playhead.core.cache.table import BlockTable
from playhead.core.scheduler.request import Request
from playhead.step import PAGE_SIZE, Admission, Span


@dataclass(eq=False, slots=True)
class Running:
    """A request that has a seat and blocks."""

    request: Request
    seat: int
    table: BlockTable
    scheduled: int  # Positions that are computed, or will be by the steps in flight.
    known: int  # Its tokens, counting those that the steps in flight will draw.
    end: int  # Positions to compute in this seat: the request's, or as far as they stay valid.
    admission: Admission | None
    is_first_seat: bool = True
    last_turn: int = 0  # In a pipeline, a number that rises with each step that it decodes in.
    gap: int = field(init=False)  # Positions that could be scheduled now.

    def __post_init__(self) -> None:
        self.move_to(self.scheduled, self.known)

    def move_to(self, scheduled: int, known: int) -> None:
        self.scheduled, self.known = scheduled, known
        self.gap = min(known, self.end) - scheduled

    def next_tokens(self, room: int) -> int:
        """Returns how much of its gap one span may close, in a step that has `room` tokens left."""
        start = self.scheduled
        end = min(start + min(self.gap, room), self.table.next_stop(start))
        return self.request.uncut.last_cut(end) - start

    @property
    def fewest_tokens(self) -> int:
        """The length of the shortest span that it could have next."""
        return self.request.uncut.next_cut(self.scheduled) - self.scheduled

    def take_span(self, tokens: int, drafts: tuple[int, ...]) -> Span:
        """Schedules its next `tokens` positions, the last of which hold `drafts`."""
        request, start, end = self.request, self.scheduled, self.scheduled + tokens
        rows = max(0, end - max(start, request.next_row))
        repeats = start < len(self.table.shared) * PAGE_SIZE
        admission, self.admission = self.admission, None
        self.move_to(end, max(self.known, end + 1))
        if drafts:
            self.gap = 0  # Where it goes on depends on how many of them are right.
        changes = self.table.take_changes()
        return Span(
            self.seat, start, end, rows, *changes, admission, drafts, request.adapter, repeats
        )

    def take_token(self) -> Span:
        """Schedules a gap of one after its first span, in a third of the time of `take_span`."""
        start = self.scheduled
        self.scheduled = end = start + 1
        self.known = end + 1
        if end == self.end:
            self.gap = 0
        first_page, pages = self.table.take_changes()
        return Span(self.seat, start, end, 1, first_page, pages, None, (), self.request.adapter)
