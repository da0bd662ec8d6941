"""Runs tables with no model: an asker whose answer shows the cells that it was given.

`python -m tests.support.tables INPUT OUTPUT [PROMPT]` runs one, and prints its peak memory in KiB.
"""

import asyncio
import csv
import re
import sys
from pathlib import Path

from playhead.server.batch.tables.prompt import PromptTemplate
from playhead.server.batch.tables.run import TableFiles, TableRun
from playhead.server.batch.tables.task import Answer, Task


class EchoAsker:
    """Replies with the prompt. It fails on those in `failing`, and keeps those that it is asked."""

    concurrency = 3

    def __init__(self, task, identity="echo", failing=(), asked=None):
        self.identity, self._task, self._failing, self._asked = identity, task, failing, asked

    async def check(self):
        pass

    async def ask(self, cells):
        prompt = self._task.prompt.fill(cells)
        if self._asked is not None:
            self._asked.append(prompt)
            await asyncio.sleep(0)
        return Answer(error="failed") if prompt in self._failing else Answer(prompt)


def echo(source, output, prompt="<{text}>", identity="echo", failing=(), **files):
    """Runs a table, and returns the prompts that were asked, in order."""
    task, asked = Task(PromptTemplate(prompt)), []
    with TableRun(TableFiles(str(source), str(output), **files), task) as run:
        asyncio.run(run.answer(EchoAsker(task, identity, failing, asked)))
        run.write()
    return asked


def csv_rows(path, delimiter=","):
    with path.open(newline="", encoding="utf-8") as file:
        return [*csv.reader(file, delimiter=delimiter, strict=True)]


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


if __name__ == "__main__":
    source, output, prompt = [*sys.argv[1:], "<{text}>"][:3]
    task = Task(PromptTemplate(prompt))
    with TableRun(TableFiles(source, output), task) as run:
        asyncio.run(run.answer(EchoAsker(task)))
        run.write()
    print(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1], file=sys.stderr)
