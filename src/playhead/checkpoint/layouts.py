"""Brings the layouts that Transformers saves to one: that of the published checkpoints.

Only names and offsets change, so no layout but gpt-oss's costs a copy.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from playhead.checkpoint.spellings import respelled
from playhead.checkpoint.tensors import StoredTensor
from playhead.checkpoint.views import StridedTensor
from playhead.errors import ModelError

# The parts of a multimodal checkpoint that no text passes through.
VISION_TOWERS = (
    *("visual.", "vision_tower.", "vision_adapter.", "vision_projection.", "vision_embedder."),
    *("multi_modal_projector.", "embed_vision.", "vision_model.", "connector."),
)
TOWERS = (*VISION_TOWERS, "audio_tower.", "embed_audio.")

# Releases and classes of Transformers differ in which of these come before a name, and how often.
_PREFIXES = r"(?:model\.|language_model\.|text_model\.)*"
_TEXT_PART = re.compile(
    rf"{_PREFIXES}((?:layers|embed_tokens\w*|norm|embedding_norm|per_layer_\w+|rotary_emb)\..+)"
)
_HEAD = re.compile(rf"{_PREFIXES}(lm_head\..+)")
_OTHER_PART = re.compile(
    rf"{_PREFIXES}((?:{'|'.join(map(re.escape, (*TOWERS, 'encoder.', 'projector.', 'mtp.')))}).+)"
)
# Where the text model's modules are: beside vision or audio in Transformers 5 and 4, in SmolVLM, or
# alone. The last is Nemotron's.
_TEXT_ROOTS = (
    "model.language_model.",
    "language_model.model.",
    "model.text_model.",
    "model.",
    "backbone.",
)
_HEADS = ("lm_head", "language_model.lm_head", "model.lm_head")
_STACK = re.compile(
    r"(?P<experts>.+\.experts)\.(?P<projection>gate_up_proj|up_proj|down_proj)"
    r"(?P<part>|_scale|_scale_inv|_weight_scale|_weight_scale_2|_activation_scale|_input_scale)"
)
# The stacks of gpt-oss, which alone have biases, and the name that each part has for one expert.
_BIASED_PARTS = {
    "": "weight",
    "_bias": "bias",
    "_blocks": "weight_packed",
    "_scales": "weight_scale",
}
_BIASED_STACK = re.compile(
    r"(?P<stack>(?P<experts>.+\.experts)\.(?P<projection>gate_up_proj|down_proj))"
    rf"(?P<part>{'|'.join(_BIASED_PARTS)})"
)
# Mixtral and MiniMax-M2 are published with names that Transformers 5 changes as it loads them.
_OLD_BLOCK = ".block_sparse_moe."
_OLD_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_OLD_EXPERT = re.compile(r"(\.experts\.\d+\.)(w[123])\b")
# Granite's experts and Nemotron's outer modules, as other families have them.
_HYBRID_NAMES = (
    (re.compile(r"(_moe)\.input_linear\.weight"), r"\1.experts.gate_up_proj"),
    (re.compile(r"(_moe)\.output_linear\.weight"), r"\1.experts.down_proj"),
    (re.compile(r"(_moe)\.router(\.layer)?\b"), r"\1.gate"),
    (re.compile(r"^(backbone|model)\.embeddings?\b"), "model.embed_tokens"),
    (re.compile(r"^(backbone|model)\.norm_f\b"), "model.norm"),
    (re.compile(r"^backbone\."), "model."),
)
# A class with a head has its encoder under a prefix, and early checkpoints have TensorFlow's names.
_ENCODER_ROOT = re.compile(r"^(?:bert|roberta)\.")
_OLD_NORM = re.compile(r"(?<=\.LayerNorm\.)(gamma|beta)$")
_MOST_STACKED = 4096  # Above any count of experts that is served.


def in_published_layout(
    source: str, stored: Mapping[str, StoredTensor], root: str
) -> dict[str, StoredTensor]:
    """Renames the tensors, with the text model's under `root`, and splits stacked experts."""
    tensors: dict[str, StoredTensor] = {}
    for stored_name, stored_tensor in respelled(stored):
        stack = _BIASED_STACK.fullmatch(stored_name)
        split = _unstacked_biased if stack and f"{stack['stack']}_bias" in stored else _unstacked
        for name, tensor in split(_renamed(stored_name, root), stored_tensor):
            if name in tensors:
                raise ModelError(f"{source}: tensor {name!r} is stored twice, in two layouts")
            tensors[name] = tensor
    return tensors


def other_spellings(module: str) -> list[str]:
    """Lists a module's names in each class that Transformers may have loaded its model as."""
    if module in _HEADS:
        return list(_HEADS)
    root = next((root for root in _TEXT_ROOTS if module.startswith(root)), None)
    return [other + module.removeprefix(root) for other in _TEXT_ROOTS] if root else [module]


def with_usual_names(name: str) -> str:
    """Respells a name of Mixtral, MiniMax, Granite or Nemotron as other families have it."""
    for old_name, usual in _HYBRID_NAMES:
        name = old_name.sub(usual, name)
    if _OLD_BLOCK in name:
        name = name.replace(_OLD_BLOCK, ".mlp.")
        name = _OLD_EXPERT.sub(lambda old: old[1] + _OLD_PROJECTIONS[old[2]], name)
    return name.replace(".mlp.e_score_correction_bias", ".mlp.gate.e_score_correction_bias")


def without_head_class(name: str) -> str:
    """Names a tensor or a module as the class without a head does, if that is an encoder."""
    name = _ENCODER_ROOT.sub("", name)
    return _OLD_NORM.sub(lambda old: "weight" if old[1] == "gamma" else "bias", name)


def _renamed(name: str, root: str) -> str:
    name = without_head_class(name)
    if text := _TEXT_PART.fullmatch(with_usual_names(name)):
        return f"{root}model.{text[1]}"
    if head := _HEAD.fullmatch(name):
        return root + head[1]
    other = _OTHER_PART.fullmatch(name)
    return other[1] if other else name


def _unstacked_biased(name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """Splits one of gpt-oss's stacks, in which the gate has the even outputs and up the odd.

    Float weights are [expert, input, output]. All else has the outputs before the inputs.
    """
    stack = _BIASED_STACK.fullmatch(name)
    assert stack
    part, axes = stack["part"], {"_bias": 2, "_blocks": 4}.get(stack["part"], 3)
    if not (len(tensor.shape) == axes and tensor.size and tensor.shape[0] <= _MOST_STACKED):
        yield name, tensor
        return
    count, rows, *rest = tensor.shape
    shape = (rows, math.prod(rest)) if rest else (rows,)
    outputs = rows if part else math.prod(rest)
    projections = ["down_proj"] if stack["projection"] == "down_proj" else ["gate_proj", "up_proj"]
    for expert in range(count):
        own = replace(tensor.rows(expert, expert + 1), shape=shape)
        for first, projection in enumerate(projections):
            kept = range(first, outputs, len(projections))
            is_whole = part and len(kept) == outputs
            piece = own if is_whole else StridedTensor.of(own, kept, transposed=not part)
            yield f"{stack['experts']}.{expert}.{projection}.{_BIASED_PARTS[part]}", piece


def _unstacked(name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """Splits a tensor that holds all of a layer's experts. Any other is yielded as it is."""
    stack = _STACK.fullmatch(name)
    if stack and stack["part"] in ("_activation_scale", "_input_scale"):
        return  # Activations are not rounded to FP8 or FP4 here.
    if stack and stack["part"] == "_weight_scale_2" and len(tensor.shape) in (1, 2):
        tensor = replace(tensor, shape=tensor.shape + (1,) * (3 - len(tensor.shape)))
    if not (stack and len(tensor.shape) == 3 and tensor.size and tensor.shape[0] <= _MOST_STACKED):
        yield name, tensor
        return
    count, rows, columns = tensor.shape
    is_joined = stack["projection"] == "gate_up_proj"
    projections = ["gate_proj", "up_proj"] if is_joined else [stack["projection"]]
    # The gate's rows come first. One row of scales serves both halves.
    height = rows // 2 if is_joined and rows % 2 == 0 else rows
    part = stack["part"].removeprefix("_weight")
    all_rows = replace(tensor, shape=(count * rows, columns))
    for expert in range(count):
        for half, projection in enumerate(projections):
            first = expert * rows + half * (rows - height)
            piece = all_rows.rows(first, first + height)
            yield f"{stack['experts']}.{expert}.{projection}.weight{part}", piece
