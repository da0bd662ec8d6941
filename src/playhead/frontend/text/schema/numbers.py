"""The numbers that a schema allows, as terminals that compare them digit by digit."""

import json
import math
import sys
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from playhead.frontend.text.schema.reading import Branch, given
from playhead.frontend.text.terminals import all_of, any_of, compiles

Number = int | float

_WHOLE = "(?:0|[1-9][0-9]*)"
_LARGEST = sys.float_info.max
_LARGEST_EXACT = 2**53  # llguidance holds bounds as doubles.
_LARGEST_STEP = 1 << 24  # It keeps remainders in 32 bits.


class Bound(NamedTuple):
    """A least value. A greatest one is a bound on the number's negative."""

    value: Number
    exclusive: bool

    def admits(self, number: Number) -> bool:
        return number > self.value if self.exclusive else number >= self.value

    def first_integer(self) -> int:
        return math.floor(self.value) + 1 if self.exclusive else math.ceil(self.value)

    def first_double(self) -> Decimal:
        """Returns the least double within the bound, since clients read a fraction as one."""
        double = float(min(max(self.value, -_LARGEST), _LARGEST))
        return Decimal(repr(double if self.admits(double) else math.nextafter(double, math.inf)))

    def first_multiple(self, step: Fraction) -> Fraction:
        steps = _as_written(self.value) / step
        return step * (math.floor(steps) + 1 if self.exclusive else math.ceil(steps))


class Numbers:
    """The integers, or the numbers, that fit every node of a branch."""

    def __init__(self, branch: Branch, whole: bool) -> None:
        self._low = _tightest(given(branch, "minimum"), given(branch, "exclusiveMinimum"), 1)
        self._high = _tightest(given(branch, "maximum"), given(branch, "exclusiveMaximum"), -1)
        steps = [_as_written(step) for step in given(branch, "multipleOf")]
        if whole:
            steps.append(Fraction(1))
        self._step = _common_multiple(steps) if steps else None
        self.has_step = self._step not in (None, 1)

    def admits(self, number: Number) -> bool:
        if self._step and _as_written(number) % self._step:
            return False
        low, high = self._low, self._high
        return (not low or low.admits(number)) and (not high or high.admits(-number))

    def terminal(self) -> str | None:
        """Returns a terminal for the numbers within the bounds, whatever the step, or None."""
        low, high = self._low, self._high
        if not (low or high or self._step):
            return rf"/-?{_WHOLE}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?/"
        first = Decimal(low.first_integer() if low else "-inf")
        last = Decimal(-high.first_integer() if high else "inf")
        options = _signed(first, last, _integers)
        if not (self._step and self._step.denominator == 1):
            first = low.first_double() if low else Decimal("-inf")
            last = high.first_double().copy_negate() if high else Decimal("inf")
            options += _signed(first, last, _fractions)
        return any_of(options) if options else None

    def has_multiples(self) -> bool:
        first, last = self._outermost_multiples()
        return first is None or last is None or first <= last

    def multiples(self) -> str | None:
        """Returns a rule for the step's multiples within the bounds, or None if none can be made.

        Divisibility is too large for a regex, so this alone is left to llguidance's own JSON.
        """
        assert self._step
        first, last = self._outermost_multiples()
        reach = _LARGEST_EXACT // self._step * self._step
        first = None if first is None else max(first, -reach)
        last = None if last is None else min(last, reach)
        schema: dict[str, object] = {"type": "integer" if self._step % 1 == 0 else "number"}
        for keyword, value in (("multipleOf", self._step), ("minimum", first), ("maximum", last)):
            if value is None:
                continue
            if abs(value) > _LARGEST_EXACT or _as_written(float(value)) != value:
                return None
            schema[keyword] = float(value)
        rule = f"%json {json.dumps(schema)}"
        return rule if self._step.numerator < _LARGEST_STEP and compiles(rule) else None

    def _outermost_multiples(self) -> tuple[Fraction | None, Fraction | None]:
        assert self._step
        first = self._low.first_multiple(self._step) if self._low else None
        last = -self._high.first_multiple(self._step) if self._high else None
        return first, last


def spell_number(number: Number) -> str:
    """Returns a terminal for the number as given, in full, and as an integer if it is one."""
    spellings = {json.dumps(number), f"{Decimal(repr(number)):f}"}
    if number % 1 == 0:
        spellings = {text for text in spellings if json.loads(text) == number} | {str(int(number))}
    return any_of(map(json.dumps, sorted(spellings)))


def _as_written(number: Number) -> Fraction:
    return Fraction(repr(number))


def _tightest(inclusive: list[Number], exclusive: list[Number], sign: int) -> Bound | None:
    bounds = [Bound(sign * value, False) for value in inclusive]
    bounds += [Bound(sign * value, True) for value in exclusive]
    return max(bounds, default=None)


def _common_multiple(steps: list[Fraction]) -> Fraction:
    numerator = math.lcm(*(step.numerator for step in steps))
    return Fraction(numerator, math.gcd(*(step.denominator for step in steps)))


def _signed(
    first: Decimal, last: Decimal, unsigned: Callable[[Decimal, Decimal], str]
) -> list[str]:
    """Returns terminals for the positive and the negative numbers from `first` to `last`."""
    if first > last or first == Decimal("inf") or last == Decimal("-inf"):
        return []
    options = []
    if last >= 0:
        options.append(unsigned(max(first, Decimal(0)), last))
    if first < 0:
        options.append(f'"-" {unsigned(max(last.copy_negate(), Decimal(0)), first.copy_negate())}')
    return options


def _integers(first: Decimal, last: Decimal) -> str:
    return _between(f"/{_WHOLE}/", first, last)


def _fractions(first: Decimal, last: Decimal) -> str:
    """Returns a terminal for numbers with a point, or an exponent whose decade is in range."""
    options = [_between(rf"/{_WHOLE}\.[0-9]+/", first, last)]
    least = first.adjusted() + (first != 10 ** Decimal(first.adjusted())) if first else -323
    most = last.adjusted() - 1 if last.is_finite() else 307
    if last and least <= most:
        for sign, low, high in (("[+]?", least, most), ("-", -most, -least)):
            if high >= 0:
                exponent = _integers(Decimal(max(low, 0)), Decimal(high))
                options.append(rf"/[1-9](?:\.[0-9]+)?[eE]{sign}0*/ {exponent}")
    return any_of(options)


def _between(form: str, first: Decimal, last: Decimal) -> str:
    parts = [form]
    if first:
        parts.append(_at_least(first))
    if last.is_finite():
        whole, fraction = _digits(last)
        equal = rf"/{whole}\.{fraction}0*/" if fraction else rf"/{whole}(?:\.0+)?/"
        parts.append(any_of([equal, f"~{_at_least(last)}"]) if last else equal)
    return all_of(parts)


def _at_least(bound: Decimal) -> str:
    """Returns a terminal for the numbers with no sign or exponent, from a bound that is above 0."""
    whole, fraction = _digits(bound)
    text = f"{whole}.{fraction}".rstrip("0.")
    options = [f"[1-9][0-9]{{{len(whole)}}}"]
    start = len(text) - len(text.lstrip("0."))
    if start:
        options.append("[1-9]")
    if start > 2:
        options.append(rf"0\.0{{0,{start - 3}}}[1-9]")
    for place in range(start, len(text)):
        if text[place] == ".":
            continue
        # A digit that is greater settles it, and so does the last one if it is equal.
        digit = int(text[place]) + (place < len(text) - 1)
        if digit <= 9:
            before = text[:place].replace(".", r"\.")
            options.append(f"{before}[{digit}-9][0-9]{{{max(len(whole) - place - 1, 0)}}}")
    return f"/(?:{'|'.join(options)})[0-9.]*/"


def _digits(number: Decimal) -> tuple[str, str]:
    whole, _, fraction = f"{number.copy_abs():f}".partition(".")
    return whole, fraction.rstrip("0")
