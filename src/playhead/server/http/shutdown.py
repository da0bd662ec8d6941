"""Graceful shutdown: running requests get a while to finish before the engine is closed."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)

GOODBYE_SECONDS = 2  # For the last replies to be written.
_LAST_STEP_SECONDS = 20  # After the drain. A step that takes longer is taken to be stuck.


async def drain(
    count_active: Callable[[], Awaitable[int]],
    seconds: float,
    is_forced: Callable[[], bool],
    close: Callable[[], None],
) -> None:
    """Waits a while for the requests that are active, and then closes the engine."""
    deadline = time.monotonic() + seconds
    if active := await count_active():
        log.warning("finishing %d requests; Ctrl-C stops them now", active)
    while active and not is_forced() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
        active = await count_active()
    last_resort = threading.Timer(_LAST_STEP_SECONDS, _give_up)
    last_resort.start()
    try:
        await asyncio.to_thread(close)
    finally:
        last_resort.cancel()


def _give_up() -> None:
    log.error("the last step has not ended after %d s; exiting without it", _LAST_STEP_SECONDS)
    logging.shutdown()
    os._exit(1)
