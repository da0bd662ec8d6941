"""A backend's table from op class to the function that lowers it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from playhead.errors import SettingsError
from playhead.graph.ops import Op

Context = TypeVar("Context")  # Where a row's function finds weights and memory.
Lowered = TypeVar("Lowered")


@dataclass(frozen=True)
class OpTable(Generic[Context, Lowered]):
    """A subclass needs a row of its own, since it computes something else than its base."""

    backend: str
    rows: Mapping[type[Op], Callable[[Any, Context], Lowered]]

    def check(self, ops: Iterable[Op]) -> None:
        """Refuses ops that have no row. A backend calls this before it reads a weight."""
        if missing := {type(op).__name__ for op in ops if type(op) not in self.rows}:
            raise SettingsError(
                f"the {self.backend} backend has no kernel for {' or '.join(sorted(missing))}, "
                "which this model needs; use another --backend"
            )

    def lower(self, op: Op, context: Context) -> Lowered:
        return self.rows[type(op)](op, context)
