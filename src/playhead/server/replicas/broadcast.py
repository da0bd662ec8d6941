"""Calls a method of every replica that is running."""

from typing import Any

import ray

from playhead.errors import EngineError


async def ask_all(handle: Any, method: str, *arguments: object, seconds: float = 600) -> list[Any]:
    """Returns an answer, or else an `EngineError`, for each replica that has not died."""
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
