"""Calls a method of every replica that is running."""

import asyncio
from typing import Any, NamedTuple

import ray

from playhead.errors import EngineError


class Handles(NamedTuple):
    """Ray Serve's handles of the replicas that answer requests, and of any that only prefill."""

    serving: Any
    prefill: Any = None


async def ask_all(
    handles: Handles, method: str, *arguments: object, seconds: float = 600
) -> list[Any]:
    """Returns an answer, or else an `EngineError`, for each replica that has not died."""
    asked = (_ask(each, method, arguments, seconds) for each in handles if each is not None)
    return [answer for answers in await asyncio.gather(*asked) for answer in answers]


async def _ask(
    handle: Any, method: str, arguments: tuple[object, ...], seconds: float
) -> list[Any]:
    try:
        asked = handle.broadcast(method, *arguments)
        answers = await asked.results_async(timeout_s=seconds, return_exceptions=True)
    except (TimeoutError, ray.serve.exceptions.RayServeException):
        return []
    return [
        EngineError("a replica has given no answer; see the log")
        if isinstance(each, ray.exceptions.RayError | TimeoutError)
        else each
        for each in answers
        if not isinstance(each, ray.exceptions.RayActorError)
    ]
