"""One rank of tensor parallelism, as the ops' sharding rules see it."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace

import numpy as np

from playhead.errors import SettingsError
from playhead.graph.ops.values import Columns, Value
from playhead.step import ceil_div

Claims = Mapping[Value, Columns]


@dataclass(frozen=True)
class Rank:
    """A value is whole on a rank, or only some of its columns are there, or it is a partial sum."""

    index: int
    count: int
    experts_in: Mapping[Value, int]  # Of the values that hold several experts' results in a row.
    used: Set[Value]  # The values that some op reads.
    columns: dict[Value, Columns] = field(default_factory=dict)
    partial_sums: set[Value] = field(default_factory=set)
    expert_groups: int = 1  # Of consecutive ranks. Each group holds other experts.

    @property
    def in_expert_group(self) -> "Rank":
        """This rank among those that hold the same experts, each some of their inner columns."""
        size = self.count // self.expert_groups
        return replace(self, index=self.index % size, count=size, expert_groups=1)

    def experts(self, count: int) -> range:
        """Returns its group's experts. The plan sizes rank 0, so no group has more than its own."""
        if count < self.expert_groups:
            raise SettingsError(
                f"--ep-size {self.expert_groups} is more than a layer's {count} experts; lower it"
            )
        group = self.index * self.expert_groups // self.count
        own = np.array_split(np.arange(count), self.expert_groups)[group]
        return range(int(own[0]), int(own[-1]) + 1)

    def width(self, value: Value) -> int:
        return len(self.columns[value]) if value in self.columns else value.width

    def even(self, size: int) -> Columns:
        """Returns its share of `size` columns."""
        return np.arange(self.index * size // self.count, (self.index + 1) * size // self.count)

    def heads(self, heads: int, dim: int) -> Columns:
        """Returns the columns of its heads. With more ranks than heads, several hold each."""
        first = self.index * heads // self.count
        return first * dim + np.arange(self.head_count(heads) * dim)

    def head_count(self, heads: int) -> int:
        return max(1, heads // self.count)

    def aligned(self, size: int) -> Columns:
        """Returns its share in whole groups of a quantised matrix, where that is nearly even."""
        if size < self.count:
            raise SettingsError(f"--tp-size {self.count} is more than an MLP's {size} columns")
        fits = (u for u in (128, 32) if size % (u * self.count) == 0 or size >= 8 * u * self.count)
        unit = next(fits, 1)
        units = np.array_split(np.arange(ceil_div(size, unit)), self.count)[self.index]
        return np.arange(units[0] * unit, min(size, (units[-1] + 1) * unit))

    def inner(self, *values: Value) -> Claims:
        """Claims for all the values its share of an MLP's inner columns, or of each expert's."""
        experts = self.experts_in.get(values[0], 1)
        inner = values[0].width // experts
        own = self.in_expert_group if values[0] in self.experts_in else self
        columns = np.arange(experts)[:, None] * inner + own.aligned(inner)
        return dict.fromkeys(values, columns.ravel())

    def alike(self, *values: Value) -> Claims:
        """Claims for all the values the columns that one has. A narrower one has one for a head."""
        known = next((value for value in values if value in self.columns), None)
        if known is None:
            return {}
        widest = max(value.width for value in values)
        size = widest // known.width
        own = (self.columns[known][:, None] * size + np.arange(size)).ravel()
        return {v: np.unique(own // (widest // v.width)) for v in values if v.width > 1}

    def joined(self, whole: Value, parts: tuple[Value, ...], heads: int = 1) -> Claims:
        """Claims either way, for a value in which each head has a run of each part."""
        stride, sizes = whole.width // heads, [part.width // heads for part in parts]
        runs = [*zip(parts, np.cumsum([0, *sizes]), sizes, strict=False)]
        if whole in self.columns:
            head, at = np.divmod(self.columns[whole], stride)
            return {
                part: (head * size + at - start)[(at >= start) & (at < start + size)]
                for part, start, size in runs
            }
        known = [run for run in runs if run[0] in self.columns]
        if not known or any(part in self.used and part not in self.columns for part in parts):
            return {}
        found = []
        for part, start, size in known:
            head, at = np.divmod(self.columns[part], size)
            found.append(head * stride + start + at)
        # A part that nothing reads goes with the others' heads.
        own_heads = np.unique(np.concatenate(found) // stride)[:, None]
        for part, start, size in runs:
            if part not in self.columns:
                found.append((own_heads * stride + start + np.arange(size)).ravel())
        return {whole: np.sort(np.concatenate(found))}
