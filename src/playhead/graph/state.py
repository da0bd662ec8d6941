"""The kinds of state that an op can keep for a sequence between steps."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Paged:
    """So many numbers for each token, in the KV cache's type."""

    numbers: int
    window: int = 0  # Only this many of the last tokens are read; 0 for all.


@dataclass(frozen=True)
class Recurrent:
    """So many pieces of so many float32s for each sequence. A piece is contiguous."""

    pieces: int
    floats: int


State = Paged | Recurrent
