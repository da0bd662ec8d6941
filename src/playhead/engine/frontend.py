"""The half of an engine that turns prompts into jobs, in the core's process or in another."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from playhead.engine.core import CoreClient
from playhead.engine.dispatcher import Dispatcher
from playhead.engine.streams import AsyncStream
from playhead.errors import RequestError
from playhead.frontend.budget import LogprobBudget
from playhead.frontend.job import Delivery, Job, Mailbox, RequestBuilder
from playhead.frontend.params import SamplingParams
from playhead.frontend.prompts import PromptReader
from playhead.frontend.rows import check_prompts
from playhead.frontend.served import Prompt
from playhead.frontend.text.grammar import UncompiledError


class Frontend:
    """Checks, encodes and starts requests. It is all that the routes know of an engine."""

    def __init__(self, core: CoreClient, dispatcher: Dispatcher) -> None:
        facts = core.facts
        self.core = core
        self.dispatcher = dispatcher
        self.model = facts.name
        self.settings = facts.settings
        placeholder = facts.media.placeholder if facts.media else None
        self._reader = PromptReader(facts.plan.layout.capacity.context, core.encoder, placeholder)
        self._workshop = RequestBuilder(core, self._reader)
        # Slow work waits for its like here, not on the threads that encode every prompt.
        self._compilers = ThreadPoolExecutor(2, "playhead-grammars")
        self._encoders = ThreadPoolExecutor(2, "playhead-media")

    async def submit(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams,
        streamed: bool = True,
        *,
        adapter: str | None = None,
        budget: LogprobBudget | None = None,
    ) -> AsyncStream:
        """Raises for a bad request before any output. Close the stream, or use it in `with`."""
        prompts = check_prompts(prompts)
        async with self.core.expecting(count_choices(prompts, params)):
            start = await self.prepare(prompts, params, streamed, adapter=adapter, budget=budget)
            return start()

    async def prepare(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        streamed: bool,
        *,
        adapter: str | None,
        budget: LogprobBudget | None,
        model_defaults: bool = True,
    ) -> Callable[[], AsyncStream]:
        """Checks and encodes a request, and returns a function that starts it.

        The caller keeps the request's places in the queue meanwhile, with `core.expecting`.
        """
        inbox: asyncio.Queue[Delivery] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        given = prompts, params, Mailbox(inbox.put_nowait, loop), streamed, adapter
        workshop = replace(self._workshop, model_defaults=model_defaults, budget=budget)
        slow = self.core.encoder and any(map(self._reader.has_media, prompts))
        quick = replace(workshop, only_known_grammars=True)
        try:
            job = await loop.run_in_executor(
                self._encoders if slow else None, self._make_job, *given, quick
            )
        except UncompiledError:
            job = await loop.run_in_executor(self._compilers, self._make_job, *given, workshop)
        return partial(AsyncStream, job, self.dispatcher, self, inbox)

    def _make_job(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        mailbox: Mailbox,
        streamed: bool,
        adapter: str | None,
        workshop: RequestBuilder | None = None,
    ) -> Job:
        if not isinstance(adapter, str | None):
            raise RequestError("adapter", f"must be one name, not {type(adapter).__name__}")
        named = None if adapter is None else self.core.registry.find(adapter)
        return Job(workshop or self._workshop, prompts, params, mailbox, streamed, named)


def count_choices(prompts: Sequence[Prompt], params: SamplingParams) -> int:
    if not isinstance(params, SamplingParams):
        raise RequestError("params", f"must be one SamplingParams, not {type(params).__name__}")
    return len(prompts) * params.n
