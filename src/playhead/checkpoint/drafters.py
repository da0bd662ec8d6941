"""Lists a trained drafter's tensors under names that can stand beside those of its target."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from playhead.checkpoint.folder import Folder
from playhead.checkpoint.formats.parts import Format, Parts, Scheme
from playhead.checkpoint.quantised import Quantised
from playhead.checkpoint.shards import list_stored_tensors
from playhead.checkpoint.tensors import StoredTensor, Tensor
from playhead.errors import ModelError
from playhead.graph.passes import SPARE_IDS

PREFIX = "drafter."
EMBEDDING, HEAD = f"{PREFIX}embed_tokens", f"{PREFIX}lm_head"  # Either may be left to the target.
COLUMNS = f"{PREFIX}d2t"
MASK_FILE = "mask_embedding.pt"

_RENAMES = (
    (re.compile(r"^model\."), ""),
    (re.compile(r"^midlayer\."), "layers.0."),
    (re.compile(r"^encoder\.fc\."), "fc."),
    (re.compile(r"^encoder\.output_norm_enc\."), "hidden_norm."),
    (re.compile(r"_codebook$"), "_codebook.weight"),
)
_FOR_TRAINING = ("t2d", "verifier_lm_head.", "verifier_norm.")
_CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale")  # A drafter's keys are held unscaled.
_MOST_KERNEL_ROWS = 64


def list_drafter_tensors(
    folder: Folder, vocab: int, show_progress: bool = False
) -> dict[str, StoredTensor]:
    """`vocab` is the target's. From the hub, this downloads."""
    if MASK_FILE in folder.names():
        raise ModelError(f"{folder.name}: {MASK_FILE} is not supported: it is a pickle")
    tensors: dict[str, StoredTensor] = {}
    for name, stored in list_stored_tensors(folder, show_progress).items():
        for pattern, new in _RENAMES:
            name = pattern.sub(new, name)
        if not (name.startswith(_FOR_TRAINING) or name.endswith(_CACHE_SCALES)):
            tensors |= _unstacked(PREFIX + name, stored)
    offsets = tensors.pop(COLUMNS, None)
    if offsets and offsets.shape != (vocab,):
        head = tensors.get(f"{HEAD}.weight")
        if offsets.dtype not in ("int32", "int64") or (head and offsets.shape != head.shape[:1]):
            raise ModelError(f"{folder.name}: tensor 'd2t' must have an integer for each logit")
        place = offsets.path, offsets.stamp, offsets.start, offsets.size
        tensors[COLUMNS] = _Columns(*place, "float32", (vocab + SPARE_IDS,), offsets, vocab)
    return tensors


def _unstacked(name: str, stored: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """Splits DFlash2's kernels, [side, tap, channel], into a vector for each side and tap."""
    is_kernel = name.endswith(".base_kernel") and len(stored.shape) == 3 and stored.size
    if not (is_kernel and stored.shape[0] * stored.shape[1] <= _MOST_KERNEL_ROWS):
        yield name, stored
        return
    sides, taps, channels = stored.shape
    rows = replace(stored, shape=(sides * taps, channels))
    for row in range(sides * taps):
        vector = replace(rows.rows(row, row + 1), shape=(channels,))
        yield f"{name}.{row // taps}.{row % taps}", vector


@dataclass(frozen=True)
class _Columns(StoredTensor):
    """For each of the target's ids, its column among the drafter's logits, or -1.

    What is stored is the other way round: column i is for the id i + `d2t`[i].
    """

    offsets: StoredTensor
    vocab: int

    def read(self) -> Tensor:
        offsets = self.offsets.copy().raw.ravel()
        ids = np.arange(len(offsets)) + offsets
        if not ((ids >= 0) & (ids < self.vocab)).all():
            raise ModelError(
                f"{self.path}: tensor 'd2t' names ids outside the model's {self.vocab}, so the "
                "drafter was trained for another model"
            )
        columns = np.full(self.shape, -1, np.float32)
        columns[ids] = np.arange(len(ids))
        return Tensor("float32", columns)

    copy = read


def same_tensor(tensors: Mapping[str, StoredTensor], one: str, other: str) -> bool:
    """Whether two tensors are stored, with the same bytes."""
    a, b = tensors.get(one), tensors.get(other)
    if not (a and b and a.size and (a.dtype, a.shape) == (b.dtype, b.shape)):
        return False
    rows = 1024  # At a time, so that two that differ are told apart at once.
    return all(
        np.array_equal(a.rows(i, i + rows).copy().bytes(), b.rows(i, i + rows).copy().bytes())
        for i in range(0, a.shape[0], rows)
    )


@dataclass(frozen=True)
class JointFormat:
    """Reads a target's linears and its drafter's, each in its own checkpoint's format."""

    target: Format | None
    drafter: Format | None

    @property
    def name(self) -> str:
        return self._either.name

    @property
    def scheme(self) -> Scheme:
        return self._either.scheme

    def open(self, parts: Parts) -> Quantised | None:
        own = self.drafter if parts.module.startswith(PREFIX) else self.target
        return own.open(parts) if own else None

    @property
    def _either(self) -> Format:
        format = self.target or self.drafter
        assert format
        return format
