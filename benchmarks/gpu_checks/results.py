"""What a check finds, and how that is written."""

import json
import math
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

_MOST_LISTED = 20  # Failures, in one result.


class Result(NamedTuple):
    name: str
    passed: bool | None  # None for a measurement, or for what was skipped.
    summary: str  # Empty for a result that is only written to the file.
    details: dict[str, Any]


def attempted(name: str, work: Callable[[], Iterable[Result]]) -> Iterator[Result]:
    """Yields the work's results. An exception becomes a failed result, so that the rest goes on."""
    try:
        yield from work()
    except Exception as error:
        yield failure(name, error)


def failure(name: str, error: BaseException) -> Result:
    """The summary says where the error was raised, and the details have the whole traceback."""
    summary = f"{error!r:.400}"
    for place in traceback.extract_tb(error.__traceback__)[-1:]:
        summary += f" at {Path(place.filename).name}:{place.lineno}"
    return Result(name, False, summary, {"traceback": "".join(traceback.format_exception(error))})


class Findings:
    """The worst error that has been seen in each place, with its limit."""

    def __init__(self) -> None:
        self._worst: dict[str, tuple[float, float]] = {}

    def add(self, where: str, error: float, limit: float) -> None:
        error = error if math.isfinite(error) else sys.float_info.max  # NaN fails no comparison.
        self._worst[where] = max((error, limit), self._worst.get(where, (0, 0)))

    def result(self, name: str) -> Result:
        def badness(where: str) -> float:
            error, limit = self._worst[where]
            return error / (limit or 1)

        places = sorted(self._worst, key=badness, reverse=True)
        failed = [where for where in places if self._worst[where][0] > self._worst[where][1]]
        error, limit = self._worst[places[0]]
        details = {
            "error": error,
            "limit": limit,
            "where": places[0],
            "failed": {where: self._worst[where][0] for where in failed[:_MOST_LISTED]},
        }
        return Result(name, not failed, f"{error:.3g} ({places[0]}), limit {limit:.3g}", details)


@dataclass(frozen=True)
class Report:
    """Writes each result at once, so that a crash loses none. Processes may share its file."""

    out: Path | None
    context: dict[str, Any]  # The device's name, the versions and the settings.
    started: float  # The run, by `time.monotonic`.

    def write(self, form: str, layers: int, result: Result) -> None:
        verdict = {True: ": ok", False: ": FAILED", None: ""}[result.passed]
        at = round(time.monotonic() - self.started, 1)
        if result.summary:
            print(f"{at:3.0f}s {form:<11}{result.name}: {result.summary}{verdict}", flush=True)
        if not self.out and "traceback" in result.details:
            print(result.details["traceback"], file=sys.stderr, flush=True)
        if self.out:
            fields = {"form": form, "layers": layers, **result._asdict(), "at": at, **self.context}
            with self.out.open("ab", buffering=0) as file:
                file.write(json.dumps(fields).encode() + b"\n")
