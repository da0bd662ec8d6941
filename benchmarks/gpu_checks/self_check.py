"""Lets an engine start although its own check of the kernels fails, and reports each mismatch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from gpu_checks.results import Result, failure
from playhead.backends.triton.self_check.run import SelfCheck
from playhead.backends.triton.self_check.step import ADAPTER_SLOT


@contextmanager
def self_check_reported(write: Callable[[Result], None]) -> Iterator[None]:
    """Otherwise the first mismatch would cost a form all of its other results."""
    run, check = SelfCheck.run, SelfCheck._check
    failed: list[Result] = []

    def check_and_go_on(self: SelfCheck, *case: Any) -> None:
        try:
            check(self, *case)
        except Exception as error:
            failed.append(failure("the start's own check", error))
            self.frame.pool.set(ADAPTER_SLOT, None)

    def run_and_report(self: SelfCheck, show_progress: bool) -> None:
        record = self._record_of_pass()
        try:
            run(self, show_progress)
        finally:
            if failed:
                failed[0].details["failed"] = [result.summary for result in failed]
                write(failed[0])
                failed.clear()
                if record:
                    record.unlink(missing_ok=True)

    with patch.multiple(SelfCheck, run=run_and_report, _check=check_and_go_on):
        yield
