"""The rows of `generate_many` and `choose_many`: each prompt, with what is its own."""

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import replace
from typing import Any

from playhead.errors import RequestError
from playhead.frontend.choosing import ChoosingBuilder, ChoosingJob, Decision, one_prompt
from playhead.frontend.core_client import AdapterEntry, CoreClient, not_loaded
from playhead.frontend.job import Job, RequestBuilder
from playhead.frontend.labels import check_labels
from playhead.frontend.outputs import Completion, Output
from playhead.frontend.params import SamplingParams
from playhead.frontend.prompts import Prompt, as_list, check_prompt, list_prompts

Adapters = str | Iterable[str | None] | None  # One for all rows, or one for each.
Choices = Iterable[str] | Iterable[Iterable[str]]  # The same.


class PromptRows:
    """A call's prompts and their adapters. A bad row raises only when it is asked for.

    It is made on the caller's thread, since it reads the caller's iterators.
    """

    def __init__(self, core: CoreClient, prompts: object, adapter: object) -> None:
        self._prompts: list[Prompt | RequestError | None] = list_prompts(prompts)
        for row, prompt in enumerate(self._prompts):
            try:
                self._prompts[row] = check_prompt(prompt)
            except RequestError as error:
                self._prompts[row] = error.about(error.field)  # Without its traceback.
        self._names = for_each_row("adapter", adapter, len(self), "a name")
        # Looked up now, so that all rows have one version even if it is swapped or unloaded.
        named = {name for name in self._names if isinstance(name, str)}
        self._adapters = {name: core.registry.get(name) for name in named}

    def __len__(self) -> int:
        return len(self._prompts)

    def peek(self, row: int) -> tuple[Prompt, AdapterEntry | None]:
        return self._resolve(self._prompts[row], self._names[row])

    def take(self, row: int) -> tuple[Prompt, AdapterEntry | None]:
        """Returns a row for the last time, and lets go of it."""
        prompt, self._prompts[row] = self._prompts[row], None
        return self._resolve(prompt, self._names[row])

    def _resolve(
        self, prompt: Prompt | RequestError | None, name: object
    ) -> tuple[Prompt, AdapterEntry | None]:
        assert prompt is not None
        if isinstance(prompt, RequestError):
            raise prompt
        if name is None:
            return prompt, None
        if not isinstance(name, str):
            raise RequestError("adapter", f"must be a name, or None for the base, not {name!r:.50}")
        if entry := self._adapters[name]:
            return prompt, entry
        raise not_loaded(name)


class GenerationRows:
    """The `Rows` of `generate_many`."""

    def __init__(self, core: CoreClient, prompts: object, params: object, adapter: object) -> None:
        self._core = core
        self._rows = PromptRows(core, prompts, adapter)
        self._params = for_each_row("params", params, len(self), "a SamplingParams")

    def __len__(self) -> int:
        return len(self._rows)

    def check(self, row: int) -> None:
        prompt, adapter = self._rows.peek(row)
        params = self._params[row]
        if isinstance(params, SamplingParams):  # Drawing a seed would change later rows' seeds.
            params = replace(params, seed=0)
        RequestBuilder(self._core, params, adapter).build([prompt])

    def build(self, row: int) -> Job:
        prompt, adapter = self._rows.take(row)
        return RequestBuilder(self._core, self._params[row], adapter).build([prompt], renders=True)

    def read(self, job: Job, outputs: list[Output]) -> Completion:
        return job.completions(outputs)[0]


class ChoosingRows:
    """The `Rows` of `choose_many`."""

    def __init__(self, core: CoreClient, prompts: object, choices: object, adapter: object) -> None:
        self._core = core
        self._params = SamplingParams()
        self._rows = PromptRows(core, prompts, adapter)
        given = as_list("choices", choices, "a list of labels, or such a list for each prompt")
        if not given or any(isinstance(each, str) for each in given):
            self._labels = [check_labels(given)] * len(self)
        else:  # An iterator would be empty when its row is built, having been checked.
            given = [[*each] if isinstance(each, Iterator) else each for each in given]
            self._labels = for_each_row("choices", given, len(self), "a list of labels")

    def __len__(self) -> int:
        return len(self._rows)

    def check(self, row: int) -> None:
        self._build(row, *self._rows.peek(row))

    def build(self, row: int) -> Job:
        return self._build(row, *self._rows.take(row))

    def read(self, job: Job, outputs: list[Output]) -> Decision:
        assert isinstance(job, ChoosingJob)
        return job.result()

    def _build(self, row: int, prompt: Prompt, adapter: AdapterEntry | None) -> Job:
        builder = ChoosingBuilder(self._core, self._params, adapter)
        return builder.build_choosing(one_prompt(prompt, None), check_labels(self._labels[row]))


def for_each_row(field: str, given: object, rows: int, one: str) -> list[Any]:
    """Returns a value for each row, given one for all of them or a collection of as many."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [given] * rows
    expected = f"{one}, or a list with one for each prompt"
    if isinstance(given, Set | Mapping):
        raise RequestError(field, f"must be {expected}, not {type(given).__name__}")
    values = as_list(field, given, expected, most=rows + 1)  # It may never end.
    if len(values) != rows:
        found = len(values) if len(values) < rows else "more"
        raise RequestError(field, f"must be {expected}; there are {rows} prompts, and {found} here")
    return values
