"""Calls to the Hugging Face hub that give up when it stops answering.

Some calls of the hub's client have no time-out, and none can be interrupted. So they run on daemon
threads, which are left behind if they hang and do not keep the process from ending.
"""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import constants, get_session, hf_hub_download, hf_hub_url, hf_raise_for_status
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from playhead.progress import progress_bar

T = TypeVar("T")

ANSWER_SECONDS = 20.0  # For a question, such as which commit a branch is at.
PARALLEL_FILES = 8
_SLOWEST_LINK = 100_000  # Bytes a second.
_POLL_SECONDS = 0.1


class SilentBar(tqdm):
    """Takes the place of the client's own progress bars."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]


def ask(question: Callable[[], T]) -> T:
    """Returns the call's result, or raises `TimeoutError`."""
    answer = _start(question)
    if not wait([answer], ANSWER_SECONDS).done:
        raise TimeoutError(f"the hub did not answer in {ANSWER_SECONDS:g} s")
    return answer.result()


def download(
    repository: str, commit: str, sizes: Mapping[str, int], blobs: Path, show_progress: bool
) -> None:
    """Downloads the files that `sizes` names side by side, under one progress bar.

    `blobs` is where the cache stores their bytes. It grows too while another process has the lock
    on a file and downloads it, which is no hang.
    """
    waiting = sorted(sizes, key=sizes.__getitem__)
    written = dict.fromkeys(sizes, 0)
    received = dict.fromkeys(sizes, 0)

    def work() -> None:
        while True:
            try:
                file = waiting.pop()
            except IndexError:
                return
            bar = _counting_bar(file, written, received)
            hf_hub_download(repository, file, revision=commit, tqdm_class=bar)
            written[file] = sizes[file]

    patience = _patience(sizes)
    shown, activity, deadline = 0, -1, 0.0
    with progress_bar("Downloading", sum(sizes.values()), show_progress) as advance:
        workers = {_start(work) for _ in range(min(PARALLEL_FILES, len(sizes)))}
        try:
            while workers:
                ended, workers = wait(workers, _POLL_SECONDS, FIRST_EXCEPTION)
                for worker in ended:
                    worker.result()
                done = sum(written.values())
                advance(done - shown)
                shown = done
                latest = done + sum(received.values()) + _bytes_in(blobs)
                if latest != activity:
                    activity, deadline = latest, time.monotonic() + patience
                elif workers and time.monotonic() > deadline:
                    raise TimeoutError(f"the hub sent nothing for {patience:.0f} s")
        finally:
            waiting.clear()


def read_range(repository: str, commit: str, file: str, start: int, count: int) -> bytes:
    """Reads some of a file's bytes, and caches none."""
    url = hf_hub_url(repository, file, revision=commit)
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    headers["Range"] = f"bytes={start}-{start + count - 1}"
    with get_session().stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=ANSWER_SECONDS
    ) as response:
        hf_raise_for_status(response)
        skipped = 0 if response.status_code == 206 else start  # A mirror may send the whole file.
        content = bytearray()
        for chunk in response.iter_bytes():
            content += chunk[skipped:]
            skipped = max(0, skipped - len(chunk))
            if len(content) >= count:
                break
    return bytes(content[:count])


def _patience(sizes: Mapping[str, int]) -> float:
    """The seconds without progress that mean a hang. The client reports only whole chunks."""
    chunks = sorted(min(size, constants.DOWNLOAD_CHUNK_SIZE) for size in sizes.values())
    unreported = sum(chunks[-PARALLEL_FILES:])
    return max(ANSWER_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT) + unreported / _SLOWEST_LINK


def _counting_bar(file: str, written: dict[str, int], received: dict[str, int]) -> type[tqdm]:
    class CountingBar(SilentBar):
        def update(self, n: float | None = 1) -> None:
            written[file] += int(n or 0)

        def update_transfer(self, n: float | None = 1) -> None:
            """Counts bytes as they arrive. Xet storage writes them long after."""
            received[file] += int(n or 0)

        def set_transfer_postfix_str(self, postfix: str, refresh: bool = False) -> None:
            """Does nothing. Xet storage calls it on any bar that has `update_transfer`."""

    return CountingBar


def _bytes_in(folder: Path) -> int:
    total = 0
    for path in folder.glob("*"):
        with suppress(OSError):  # A finished download is renamed.
            total += path.stat().st_size
    return total


def _start(call: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="playhead-hub", daemon=True).start()
    return future
