"""The reading end of a job. Closing a stream before its end cancels the work."""

import asyncio
import queue
from typing import Self

from playhead.engine.dispatcher import Dispatcher
from playhead.errors import EngineError
from playhead.frontend.job import Delivery, Job
from playhead.frontend.outputs import Output


class _Reader:
    def __init__(self, job: Job, dispatcher: Dispatcher, engine: object) -> None:
        self.job = job
        self._dispatcher = dispatcher
        self._engine = engine  # It would close if it were collected.
        self._open_choices = 0
        dispatcher.start(job)
        self._open_choices = len(job.choices)

    def close(self) -> None:
        """May be called while another thread or task is waiting for the next output."""
        if self._open_choices:
            self._open_choices = 0
            self._dispatcher.cancel(self.job)

    def _open(self, delivery: Delivery, end: type[Exception]) -> Output:
        if not isinstance(delivery, Output):
            self._open_choices = 0
            raise delivery or end
        if delivery.finish_reason and self._open_choices:
            self._open_choices -= 1
        return delivery

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


class Stream(_Reader):
    def __init__(
        self, job: Job, dispatcher: Dispatcher, engine: object, inbox: queue.SimpleQueue[Delivery]
    ) -> None:
        super().__init__(job, dispatcher, engine)
        self._inbox = inbox

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Output:
        if not self._open_choices:
            raise StopIteration
        return self._open(self._inbox.get(), StopIteration)


class AsyncStream(_Reader):
    def __init__(
        self, job: Job, dispatcher: Dispatcher, engine: object, inbox: asyncio.Queue[Delivery]
    ) -> None:
        super().__init__(job, dispatcher, engine)
        self._inbox = inbox

    @property
    def is_open(self) -> bool:
        return self._open_choices > 0

    @property
    def unread(self) -> int:
        return self._inbox.qsize()

    def abort(self) -> None:
        """Stops the work. Unlike a closed stream, it gets a last output for each choice."""
        self._dispatcher.abort(self.job)

    def abandon(self, error: EngineError) -> None:
        """Stops the work and drops what is unread. The reader gets `error` next."""
        self._dispatcher.cancel(self.job)
        while not self._inbox.empty():
            self._inbox.get_nowait()
        self._inbox.put_nowait(error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        if not self._open_choices:
            raise StopAsyncIteration
        return self._open(await self._inbox.get(), StopAsyncIteration)
