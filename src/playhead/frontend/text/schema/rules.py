"""The rules of a Lark grammar as it is built, and those for lists of items and of members."""

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

_NAME = re.compile(r"\b[rT]\d+\b")


class Member(NamedTuple):
    """A key and its value. Only an object's last member may have a free key."""

    rule: str
    required: bool
    free: bool = False  # It may come many times, but counts as one key, since it may repeat it.
    name: str = ""


class Rules:
    """Gives each rule and terminal a name, and keeps only those that the start leads to."""

    def __init__(self) -> None:
        self._bodies: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def reserve(self) -> str:
        """Returns a name for a rule that may refer to itself, to be defined later."""
        name = f"r{len(self._bodies)}"
        self._bodies[name] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._bodies[name] = body

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def lines(self, start: str) -> list[str]:
        reached, pending = {}, [start]
        while pending:
            name = pending.pop()
            if name not in reached:
                reached[name] = body = self._bodies[name]
                pending += _NAME.findall(body) if name.startswith("r") else []
        return [f"start: {start}", *(f"{name}: {body}" for name, body in reached.items())]

    def _named(self, prefix: str, body: str) -> str:
        if body not in self._names:
            name = self._names[body] = f"{prefix}{len(self._bodies)}"
            self._bodies[name] = body
        return self._names[body]

    def array(self, first: Sequence[str], rest: str | None, least: int, most: int | None) -> str:
        """Returns Lark for an array of the `first` items, then `rest`. `most` must allow them."""
        more = None if most is None else most - len(first)
        items = list(first)
        if rest and more != 0:
            items.append(_run(rest, least - len(first), more))
        if not items:
            return 'OPEN_ARRAY "]"'
        body = items.pop()
        while items:
            if len(items) >= least:
                body = self.rule(f"{items.pop()} (COMMA {body})?")
            else:  # With no rule of its own, so that a long tuple does not nest.
                body = f"{items.pop()} COMMA {body}"
        return f"OPEN_ARRAY {body} CLOSE_ARRAY" + ("" if least else ' | OPEN_ARRAY "]"')

    def object(self, members: Sequence[Member], least: int, most: int | None) -> str | None:
        """Returns Lark for an object of `least` to `most` keys, or None if there is none."""
        options = []
        if body := self.members(members, least, most, "COMMA"):
            options.append(f"OPEN_OBJECT {body} CLOSE_OBJECT")
        if not (least or any(member.required for member in members)):
            options.append('OPEN_OBJECT "}"')
        return " | ".join(options) or None

    def members(
        self, members: Sequence[Member], least: int, most: int | None, comma: str
    ) -> str | None:
        """Returns Lark for `least` to `most` members, and one at least, with `comma` between."""

        @cache
        def some(start: int, end: int, least: int, most: int | None) -> str | None:
            """Returns a rule for one or more members of a span. Halving keeps it shallow."""
            required = sum(member.required for member in members[start:end])
            least = max(least, required, 1)
            if least > end - start or (most is not None and least > most):
                return None
            if end - start == 1:
                member = members[start]
                return _run(member.rule, 1, most, comma) if member.free else member.rule
            middle = (start + end) // 2
            needs_left = any(member.required for member in members[start:middle])
            needs_right = any(member.required for member in members[middle:end])
            options = [] if needs_left else [some(middle, end, least, most)]
            counts: list[tuple[int, int | None]] = [(1, None)]
            if most is not None or least > max(required, 1):
                counts = [(n, n) for n in range(1, min(middle - start, most or end) + 1)]
            for count, limit in counts:
                if left := some(start, middle, count, limit):
                    lacking = 0 if limit is None else least - count
                    right = some(middle, end, lacking, None if most is None else most - count)
                    may_end = lacking <= 0 and not needs_right
                    if right:
                        options.append(f"{left} ({comma} {right}){'?' * may_end}")
                    elif may_end:
                        options.append(left)
            body = " | ".join(filter(None, options))
            return self.rule(body) if body else None

        return some(0, len(members), least, most)


def _run(item: str, least: int, most: int | None, comma: str = "COMMA") -> str:
    """Returns Lark for `least` to `most` items with commas between, and one at least."""
    if most == 1:
        return item
    return f"{item} ({comma} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
