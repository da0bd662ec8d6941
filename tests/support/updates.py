"""Checkpoints as a trainer would leave them."""

import shutil

import torch
from safetensors.torch import load_file, save_file


def save_edited(source, target, edit):
    """Copies a model, with what `edit` makes of the dict of its tensors."""
    tensors = load_file(source / "model.safetensors")
    edit(tensors)
    shutil.copytree(source, target, dirs_exist_ok=True)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return target


def save_trained(source, target, seed=0):
    """Moves each of a model's floats by about a tenth of itself."""
    generator = torch.Generator().manual_seed(seed)

    def train(tensors):
        for name, tensor in sorted(tensors.items()):
            if tensor.is_floating_point() and tensor.element_size() > 1:
                factors = 1 + 0.1 * torch.randn(tensor.shape, generator=generator)
                tensors[name] = (tensor * factors).to(tensor.dtype)

    return save_edited(source, target, train)
