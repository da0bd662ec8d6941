"""Sets up logging in a server's process."""

import logging

from playhead.progress import log_handler


def start_logging(level: str, http_level: str | None) -> None:
    handler = log_handler("%(asctime)s %(levelname)s %(message)s")
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("playhead").setLevel(level.upper())
    if http_level:
        logging.getLogger("playhead.requests").setLevel(http_level.upper())
