"""A server's log, as text or JSON. Writing to it never waits for whoever reads standard error."""

import io
import json
import logging
import os
import select
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime
from queue import SimpleQueue
from typing import NamedTuple, TextIO

from playhead.progress import PrintableFormatter

MAX_UNWRITTEN_BYTES = 4 << 20  # Lines beyond this are dropped, and counted.

_FLUSH_SECONDS = 1

log = logging.getLogger(__name__)


class LogSettings(NamedTuple):
    """The flags that start with `--log-`."""

    level: str
    http_level: str | None
    format: str


def start_logging(settings: LogSettings) -> None:
    """Sends the log, and all else that is written to `sys.stderr`, through a thread of its own.

    Call `logging.shutdown` before `os._exit`, or the last lines may be lost.
    """
    formatter = _formatter(settings.format)
    stream = BackgroundStream(2, formatter)
    sys.stderr = JsonLines(stream) if settings.format == "json" else stream
    handler = _Handler(stream)
    handler.setFormatter(formatter)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("playhead").setLevel(settings.level.upper())
    if settings.http_level:
        logging.getLogger("playhead.requests").setLevel(settings.http_level.upper())


def _formatter(format: str) -> logging.Formatter:
    if format == "json":
        return _JsonFormatter()
    return PrintableFormatter("%(asctime)s %(levelname)s %(message)s")


class _JsonFormatter(logging.Formatter):
    """Writes a record as one line of JSON, in ASCII, with the `fields` of its `extra`."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class JsonLines(io.TextIOBase):
    """A stream that makes a JSON record of each line that is printed to it."""

    def __init__(self, stream: TextIO | io.TextIOBase, level: int = logging.INFO) -> None:
        self._stream = stream
        self._level = level
        self._unended = ""

    def fileno(self) -> int:
        return self._stream.fileno()

    def write(self, text: str) -> int:
        *lines, self._unended = (self._unended + text).split("\n")
        for line in filter(str.strip, lines):
            self._stream.write(_line(_JsonFormatter(), "stderr", self._level, line))
        return len(text)


class BackgroundStream(io.TextIOBase):
    """A stream that a thread writes to a file descriptor, or drops if that is too far behind."""

    encoding = "utf-8"

    def __init__(self, descriptor: int, formatter: logging.Formatter) -> None:
        self._descriptor = descriptor
        self._formatter = formatter
        self._queue: SimpleQueue[bytes | threading.Event] = SimpleQueue()
        self._lock = threading.RLock()  # A finaliser may print while it is held.
        self._unwritten = 0
        self._dropped = 0
        threading.Thread(target=self._write_all, name="playhead-log", daemon=True).start()

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        with self._lock:
            if self._unwritten + len(data) > MAX_UNWRITTEN_BYTES:
                self._dropped += text.count("\n")
            else:
                self._unwritten += len(data)
                self._queue.put(data)
        return len(text)

    def wait(self, seconds: float) -> None:
        """Waits a while for what has been written so far to leave the process."""
        self._queue.put(written := threading.Event())
        written.wait(seconds)

    def _write_all(self) -> None:
        while True:
            item = self._queue.get()
            if isinstance(item, threading.Event):
                item.set()
                continue
            self._write_out(item)
            with self._lock:
                self._unwritten -= len(item)
                if self._dropped and not self._unwritten:
                    message = f"{self._dropped} lines were dropped: the log was read too slowly"
                    self._dropped = 0
                    self.write(_line(self._formatter, __name__, logging.WARNING, message))

    def _write_out(self, data: bytes) -> None:
        with suppress(OSError):  # The reader has gone, or the disk is full.
            while data:
                select.select([], [self._descriptor], [])  # Its owner may have set O_NONBLOCK.
                data = data[os.write(self._descriptor, data) :]


class _Handler(logging.Handler):
    """Waits for the stream only in `flush`, which `logging` calls at exit."""

    def __init__(self, stream: BackgroundStream) -> None:
        super().__init__()
        self._stream = stream

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._stream.write(self.format(record) + "\n")
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        self._stream.wait(_FLUSH_SECONDS)


def _line(formatter: logging.Formatter, logger: str, level: int, message: str) -> str:
    return formatter.format(logging.LogRecord(logger, level, "", 0, message, None, None)) + "\n"
