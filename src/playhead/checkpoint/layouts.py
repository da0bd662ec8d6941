"""Brings the layouts that Transformers saves to one: that of the published checkpoints.

Only names and offsets change, so no layout costs a copy.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from playhead.errors import ModelError

if TYPE_CHECKING:
    from playhead.checkpoint.tensors import StoredTensor

# Releases and classes of Transformers differ in how many times they put `model.` in a name.
_TEXT_PART = re.compile(
    r"(?:model\.)*(?P<tower>language_model\.)?(?:model\.)*"
    r"(?P<rest>(?:layers|embed_tokens|norm|rotary_emb|lm_head)\..+)"
)
_MEDIA_PART = re.compile(r"model\.((?:vision_tower|multi_modal_projector|encoder|projector)\..+)")
_STACK = re.compile(
    r"(?P<experts>.+\.experts)\.(?P<projection>gate_up_proj|down_proj)"
    r"(?P<part>|_scale_inv|_activation_scale)"
)
_MOST_STACKED = 4096  # Above any count of experts that is served.


def in_published_layout(source: str, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    has_tower = any("language_model." in name for name in stored)
    tensors: dict[str, StoredTensor] = {}
    for stored_name, stored_tensor in stored.items():
        for name, tensor in _unstacked(_renamed(stored_name, has_tower), stored_tensor):
            if name in tensors:
                raise ModelError(f"{source}: tensor {name!r} is stored twice, in two layouts")
            tensors[name] = tensor
    return tensors


def _renamed(name: str, has_tower: bool) -> str:
    if media := _MEDIA_PART.fullmatch(name):
        return media[1]
    if not (text := _TEXT_PART.fullmatch(name)):
        return name
    if text["rest"].startswith("lm_head."):
        return f"language_model.{text['rest']}" if has_tower else text["rest"]
    return f"{text['tower'] or ''}model.{text['rest']}"


def _unstacked(name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """Splits a tensor that holds all of a layer's experts. Any other is yielded as it is."""
    stack = _STACK.fullmatch(name)
    if stack and stack["part"] == "_activation_scale":
        return  # Activations are not rounded to FP8 here.
    if not (stack and len(tensor.shape) == 3 and tensor.size and tensor.shape[0] <= _MOST_STACKED):
        yield name, tensor
        return
    count, rows, columns = tensor.shape
    is_joined = stack["projection"] == "gate_up_proj"
    projections = ["gate_proj", "up_proj"] if is_joined else ["down_proj"]
    # The gate's rows come first. One row of scales serves both halves.
    height = rows // 2 if is_joined and rows % 2 == 0 else rows
    all_rows = replace(tensor, shape=(count * rows, columns))
    for expert in range(count):
        for half, projection in enumerate(projections):
            first = expert * rows + half * (rows - height)
            piece = all_rows.rows(first, first + height)
            yield f"{stack['experts']}.{expert}.{projection}.weight{stack['part']}", piece
