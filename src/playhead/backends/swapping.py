"""Finds the tensors that lowered ops hold, so that new weights can take their places.

Lowering the same ops with other weights gives the same objects in the same order, whatever each op
derives from its weights. So no op needs code of its own for an update.
"""

import gc
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from playhead.errors import ModelError


def find_tensors(root: object, kinds: type | tuple[type, ...]) -> list[Any]:
    """Lists each object of these kinds that `root` leads to, once, in a fixed order."""
    found, left = [], [root]
    seen: dict[int, object] = {}
    while left:
        if id(each := left.pop()) not in seen:
            seen[id(each)] = each
            if isinstance(each, kinds):
                found.append(each)
            else:
                left += _parts(each)
    return found


def check_alike(old: Sequence[Any], new: Sequence[Any], form: Callable[[Any], Hashable]) -> None:
    """Raises unless each new tensor has the form of the old one at its place."""
    if [*map(form, old)] != [*map(form, new)]:
        raise ModelError(
            "its weights are arranged in another way than the served ones, as with other cache "
            "scales or another order of quantised inputs; start a server on it instead"
        )


def _parts(holder: object) -> Iterable[object]:
    """Returns what a container, a function or one of the backends' own objects refers to."""
    match holder:
        case list() | tuple():
            return holder
        case dict():
            return holder.values()
        case partial():
            return holder.func, holder.args, holder.keywords
        case MethodType():
            return [holder.__self__]
        case FunctionType():
            return gc.get_referents(*holder.__closure__ or ())  # A cell may be empty.
    is_own = type(holder).__module__.startswith("playhead.backends.")
    return getattr(holder, "__dict__", {}).values() if is_own else ()
