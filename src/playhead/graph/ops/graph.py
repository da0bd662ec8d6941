"""A model's step as a value: two flat lists of coarse ops."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

from playhead.graph.ops.attention import Angles, Attention
from playhead.graph.ops.base import Op
from playhead.graph.ops.linear import Embed, Linear
from playhead.graph.ops.pooling import AddPlaces, Emit, PoolRows
from playhead.graph.ops.sparse import StoreKeys
from playhead.graph.ops.values import Module, Value, Weight


@dataclass(frozen=True)
class Graph:
    """The body runs over all of a step's tokens, and the head over the rows that need logits."""

    body: tuple[Op, ...]
    head: tuple[Op, ...]
    # Of a pipeline's stage: the body's values from the stage before, those for the next, and the
    # graph that it was cut from.
    received: tuple[Value, ...] = ()
    sent: tuple[Value, ...] = ()
    source: "Graph | None" = field(default=None, compare=False, repr=False)

    @property
    def whole(self) -> "Graph":
        """The graph of all the stages together."""
        return self.source or self

    @property
    def ops(self) -> tuple[Op, ...]:
        return self.body + self.head

    @property
    def vocab(self) -> int:
        embedding = next(op for op in self.whole.body if isinstance(op, Embed))
        return embedding.modules[0].weight.shape[0]

    @property
    def largest_vocab(self) -> int:
        """The ids that an adapter may have, which is the width of any logits."""
        return self.vocab if self.vector_width else self.whole.head[-1].inputs[0].width

    @property
    def vector_width(self) -> int:
        """The width of its results if those are vectors, or 0 if it draws tokens."""
        last = self.whole.head[-1]
        return last.inputs[0].width if isinstance(last, Emit) else 0

    @property
    def takes_whole_texts(self) -> bool:
        """Whether a text must be in one step, since it is pooled or its tokens see each other."""
        is_encoder = any(isinstance(op, AddPlaces) for op in self.body)
        return is_encoder or any(isinstance(op, PoolRows) for op in self.head)

    @property
    def projection(self) -> Op:
        """The linear that makes the logits."""
        return next(op for op in reversed(self.whole.head) if isinstance(op, Linear))

    @property
    def cached_per_token(self) -> int:
        paged = {op.layer: op.state for op in self.body if isinstance(op, Attention | StoreKeys)}
        return sum(state.numbers // state.group for state in paged.values())

    @property
    def short_context(self) -> int:
        """LongRoPE's original length, or 0. Only a graph that is not yet lowered knows it."""
        return max((op.short_context for op in self.body if isinstance(op, Angles)), default=0)

    @property
    def has_rope_axes(self) -> bool:
        return any(op.axes for op in self.body if isinstance(op, Angles))

    def modules(self) -> Iterator[Module]:
        for op in self.ops:
            yield from op.modules

    def weights(self) -> list[Weight]:
        """Returns each weight once, however many modules share it."""
        found = (weight for module in self.modules() for weight in (module.weight, module.bias))
        return list(dict.fromkeys(weight for weight in found if weight))

    def pruned(self) -> Self:
        """Returns it without the ops whose results reach neither the head nor a later step."""
        kept, needed = [], {value for op in self.head for value in op.inputs}
        for op in reversed(self.body):
            if op.state or not op.outputs or needed.intersection(op.outputs):
                needed.update(op.inputs)
                kept.append(op)
        return replace(self, body=tuple(reversed(kept)))

    def map_modules(self, change: Callable[[Module], Module]) -> Self:
        def changed(ops: tuple[Op, ...]) -> tuple[Op, ...]:
            return tuple(replace(op, modules=tuple(map(change, op.modules))) for op in ops)

        return replace(self, body=changed(self.body), head=changed(self.head))

    def __str__(self) -> str:
        body, head = ("".join(f"  {op}\n" for op in ops) for ops in (self.body, self.head))
        return f"body:\n{body}head:\n{head}"
