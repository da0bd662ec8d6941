"""How many drafts each request gets: as many as make tokens come fastest, going by measurement."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

_SAMPLES = 5
_FRESH_STEPS = 32  # A step without drafts is timed at least this often, to compare with.
_KEPT_STEPS = 256
_MARGIN = 1.05  # Timings are noisy, so a smaller gain is not believed.
_FADING = 0.98  # For each step, so that drafts that have failed are tried again in time.


@dataclass
class Tally:
    """Draft tokens that were checked, and those that were right. Recent ones count more."""

    right: float = 0
    checked: float = 0
    step: int = 0

    def add(self, right: int, checked: int, step: int) -> None:
        kept = 0.9 * _FADING ** (step - self.step)
        self.right, self.checked = kept * self.right + right, kept * self.checked + checked
        self.step = step

    def chance(self, prior: float, step: int) -> float:
        kept = float(_FADING ** (step - self.step))
        return (kept * self.right + 2 * prior) / (kept * self.checked + 2)


class Policy:
    """Times steps and drafting, and chooses the drafts' lengths from those times."""

    def __init__(self, step_tokens: int, by_block: bool = False) -> None:
        """A drafter takes a pass for each draft, or `by_block` a block's work for each request."""
        self.step = 0
        self.step_tokens = step_tokens
        self._by_block = by_block
        self._timings: dict[int, deque[tuple[int, int, float]]] = {}  # Step, tokens, seconds.
        # The step and the seconds of a pass: by the number of its blocks, or all under 1.
        self._drafting: dict[int, deque[tuple[int, float]]] = {}

    def note_step(self, tokens: int, seconds: float) -> None:
        self.step += 1
        timings = self._timings.setdefault(_size_class(tokens), deque(maxlen=_SAMPLES))
        timings.append((self.step, tokens, seconds))

    def note_drafting(self, lengths: Sequence[int], seconds: float) -> None:
        blocks, passes = (sum(map(bool, lengths)), 1) if self._by_block else (1, max(lengths))
        timings = self._drafting.setdefault(_size_class(blocks), deque(maxlen=_SAMPLES))
        timings.append((self.step, seconds / passes))

    def choose(self, tokens: int, chances: Sequence[float], most: Sequence[int]) -> list[int]:
        """Returns each request's drafts, beside `tokens` others. Its nth is worth chance^n."""
        plain = self._timings.get(_size_class(tokens), ())
        if len(plain) < 3 or self.step - plain[-1][0] > _FRESH_STEPS:  # type: ignore[misc]
            return [0] * len(most)
        depths = np.arange(1, max(most) + 1)
        gains = np.where(depths <= np.array(most)[:, None], np.array(chances)[:, None] ** depths, 0)
        room = max(0, min(sum(most), self.step_tokens - tokens))
        best = np.argsort(-gains, axis=None, kind="stable")[:room]
        owners, depth = np.divmod(best, len(depths))

        seconds = self._seconds(tokens + np.arange(room + 1))
        if self._by_block:  # A request's first draft pays for its whole block.
            seconds[1:] += self._seconds_to_draft(np.cumsum(depth == 0))
        else:
            seconds[1:] += self._seconds_to_draft(1) * np.maximum.accumulate(depth + 1)
        rates = (tokens + np.append(0, gains.flat[best].cumsum())) / seconds
        rates[0] *= _MARGIN
        return [*np.bincount(owners[: rates.argmax()], minlength=len(most)).tolist()]

    def _seconds(self, sizes: np.ndarray) -> np.ndarray:
        """Predicts steps' times. Past the largest seen they are flat, so that more gets tried."""
        recent = [t for _, t in sorted(self._timings.items()) if self.step - t[-1][0] < _KEPT_STEPS]
        known = [median(tokens for _, tokens, _ in timings) for timings in recent]
        seconds = [median(taken for _, _, taken in timings) for timings in recent]
        rising = np.minimum.accumulate(seconds[::-1])[::-1]  # A slow small step was bad luck.
        return np.asarray(np.interp(sizes, known, rising.clip(1e-9)))

    def _seconds_to_draft(self, blocks: np.ndarray | int) -> np.ndarray:
        """Returns a pass's least time, fading, because longer ones also caught up with a prompt."""
        known = sorted(self._drafting)
        least = [
            min(seconds * 0.995 ** (self.step - at) for at, seconds in self._drafting[size])
            for size in known
        ]
        # Fewer blocks than have been timed may cost less in proportion, so they get tried.
        return np.asarray(np.interp(blocks, [0, *known], np.maximum.accumulate([0, *least])))


def _size_class(tokens: int) -> int:
    """Rounds a step's size down to one of four in each doubling."""
    shift = max(0, tokens.bit_length() - 3)
    return tokens >> shift << shift
