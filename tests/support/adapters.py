"""Adapters that PEFT makes and saves, with weights that move the logprobs."""

import warnings

import peft
import torch

from tests.support.reference import load_reference

LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def save_adapter(folder, base, seed=0, vocab=None, strength=0.3, save=(), **options):
    """`base` is a folder or a model. With `vocab`, the embeddings are resized first."""
    torch.manual_seed(seed)
    model = base if isinstance(base, torch.nn.Module) else load_reference(base)
    if vocab:
        held = model.config.vocab_size
        model.resize_token_embeddings(vocab, mean_resizing=False)
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight.data[held:].normal_(std=table.weight.shape[1] ** -0.5)
    config = peft.LoraConfig(**{"r": 8, "lora_alpha": 16, "target_modules": LINEARS, **options})
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, config)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.data += _noise(name, parameter) * strength
        model.save_pretrained(folder, **dict(save))
    return folder


def _noise(name, parameter):
    noise = torch.randn(parameter.shape)
    if "lora_embedding" in name:
        return noise / 8
    if "lora_B.default.weight" in name:
        return noise / 4
    return noise / parameter.shape[1] ** 0.5 if parameter.dim() == 2 else noise / 2


def adapted_reference(base, folder, vocab=None):
    """What PEFT makes of the saved folder."""
    model = base if isinstance(base, torch.nn.Module) else load_reference(base)
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(model, folder).eval()
