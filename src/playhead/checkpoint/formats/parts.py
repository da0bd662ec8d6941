"""What a format's reader works with: the tensors of one module, checked as they are taken."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from playhead.checkpoint.config import Config
from playhead.checkpoint.quantised import Quantised
from playhead.checkpoint.tensors import FLOAT_DTYPES, Array, Floats, StoredTensor
from playhead.errors import ModelError
from playhead.step import ceil_div

E8M0_DTYPES = ("uint8", "float8_e8m0fnu")
ROUTED_EXPERTS = (r"re:.*\.experts\.[0-9]+\.",)


class Parts:
    """The stored tensors of one linear, such as `qweight` and `scales`, and which are used."""

    def __init__(
        self, source: str, tensors: Mapping[str, StoredTensor], module: str, shape: tuple[int, ...]
    ) -> None:
        self.outputs, self.inputs = shape
        self.used: set[str] = set()
        self._source = source
        self._tensors = tensors
        self.module = module

    def find(self, part: str) -> StoredTensor | None:
        return self._tensors.get(f"{self.module}.{part}")

    def take(
        self, part: str, dtypes: Iterable[str], shape: tuple[int, ...] | None = None
    ) -> StoredTensor:
        stored = self.find(part)
        if stored is None:
            self.refuse(part, "is missing")
        if stored.dtype not in dtypes:
            self.refuse(part, f"is {stored.dtype}; it must be {' or '.join(dtypes)}")
        if shape is not None and stored.shape != shape:
            self.refuse(part, f"is {stored.shape}, but config.json implies {shape}")
        self.accept(part)
        return stored

    def accept(self, *parts: str) -> None:
        """Marks tensors that have no bearing on the weight."""
        self.used.update(f"{self.module}.{part}" for part in parts)

    def words(self, part: str, shape: tuple[int, ...]) -> Callable[[], NDArray[np.uint8]]:
        """Reads the bytes of a tensor of 32-bit words when called."""
        stored = self.take(part, ["int32"], shape)
        return lambda: stored.read().bytes()

    def scales(self, part: str, shape: tuple[int, ...] | None = None) -> Floats:
        scales = self.take(part, FLOAT_DTYPES, shape).read().floats()
        if not np.isfinite(scales).all():
            self.refuse(part, "holds values that are not finite")
        return scales

    def byte_scales(self, part: str, with_e4m3: bool = False) -> tuple[NDArray[np.uint8], str]:
        """Reads scales that are bytes, and names their type."""
        stored = self.take(part, E8M0_DTYPES + ("float8_e4m3fn",) * with_e4m3)
        codes, is_e8m0 = stored.copy().raw, stored.dtype in E8M0_DTYPES
        if (codes if is_e8m0 else codes | 0x80).max(initial=0) == 0xFF:
            self.refuse(part, "holds NaN")
        return codes, "e8m0" if is_e8m0 else "e4m3"

    def groups(self, part: str, size: int) -> NDArray[np.int64]:
        """Finds each input's group: as the tensor lists them if there is one, or else in order."""
        if not self.find(part):
            return np.arange(self.inputs) // size
        listed = self.take(part, ["int32", "int64"], (self.inputs,)).read().raw.astype(np.int64)
        if not 0 <= listed.min() <= listed.max() < ceil_div(self.inputs, size):
            self.refuse(part, "names a group that has no scale")
        return listed

    def refuse(self, part: str, problem: str) -> NoReturn:
        raise ModelError(f"{self._source}: tensor '{self.module}.{part}' {problem}")


class Scheme(NamedTuple):
    """What a config leads one to expect of the linears. Only planning goes by it."""

    dtype: str  # Empty for floats.
    group: int  # -1 for all of the inputs.
    has_zeros: bool = False
    wide_scales: bool = False
    skipped: tuple[str, ...] = ("lm_head",)  # Parts of modules' names, or "re:" and a pattern.
    scale_type: str = "float"  # With "e4m3", the module has a float32 factor too.
    special: tuple[tuple[tuple[str, ...], "Scheme"], ...] = ()  # Modules that have another scheme.

    @property
    def kinds(self) -> set[str]:
        """The number formats in it, as `--quantization` names them."""
        own = {"e8m0": "mxfp4", "e4m3": "nvfp4"}[self.scale_type] if self.dtype == "fp4" else ""
        named = {own or self.dtype}.union(*(scheme.kinds for _, scheme in self.special))
        return named & {"fp8", "mxfp4", "nvfp4"}


UNQUANTISED = Scheme("", -1)


def skipped_modules(config: Config, *fields: str) -> tuple[str, ...]:
    lists = (config.fields.get(field) for field in fields)
    return tuple(str(name) for names in lists if isinstance(names, list) for name in names)


class Format(Protocol):
    """A reader of one quantised format."""

    @property
    def name(self) -> str: ...

    @property
    def scheme(self) -> Scheme: ...

    def open(self, parts: Parts) -> Quantised | None:
        """Describes a linear's quantised weight, or gives None if it was left in floats."""


def split_words(words: Array, width: int) -> NDArray[np.uint8]:
    """Unpacks the numbers in each row of 32-bit words, lowest bits first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if width == 8:
        return octets
    return np.stack([octets & 15, octets >> 4], -1).reshape(len(octets), -1)
