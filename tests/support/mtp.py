"""An MTP layer in plain PyTorch, around Transformers' own decoder layer. It saves none itself."""

import copy

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support.checkpoints import HYBRIDS, MLA, edit_json, randomise, save_checkpoint
from tests.support.reference import load_reference

_QWEN_NAMES = {
    "enorm.weight": "mtp.pre_fc_norm_embedding.weight",
    "hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
    "eh_proj.weight": "mtp.fc.weight",
    "shared_head.norm.weight": "mtp.norm.weight",
}


class Mtp(nn.Module):
    """DeepSeek-V3's definition, which is also Qwen's: the last layer with attention is copied."""

    def __init__(self, model):
        super().__init__()
        width, norm = model.config.hidden_size, model.model.norm
        self.enorm, self.hnorm = copy.deepcopy(norm), copy.deepcopy(norm)
        self.shared_head = nn.ModuleDict({"norm": copy.deepcopy(norm)})
        self.eh_proj = nn.Linear(2 * width, width, bias=False)
        attending = [layer for layer in model.model.layers if hasattr(layer, "self_attn")]
        self.block = copy.deepcopy(attending[-1])

    def forward(self, model, ids, before):
        """`ids` are [batch, position], and `before` the state at the position before each."""
        embedded = model.model.embed_tokens(ids)
        x = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(before)], -1))
        angles = model.model.rotary_emb(x, torch.arange(ids.shape[1])[None])
        causal = torch.full((ids.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        return self.shared_head.norm(
            self.block(x, attention_mask=causal, position_embeddings=angles)
        )


@torch.no_grad()
def draft_logprobs(model, mtp, tokens, drafts):
    """Of what follows the tokens, and then each draft but the last."""
    ids, before, rows = list(tokens[1:]), model.model(torch.tensor([tokens[:-1]]))[0], []
    for draft in drafts:
        hidden = mtp(model, torch.tensor([ids]), before)[:, -1:]
        rows.append(model.lm_head(hidden)[0, 0].log_softmax(-1))
        ids, before = [*ids, draft], torch.cat([before, hidden], 1)
    return rows


def add_mtp(folder, model, mtp):
    """Adds the layer to a checkpoint, under the names that its family publishes it by."""
    state = {name.removeprefix("block."): tensor for name, tensor in mtp.state_dict().items()}
    stacks = (state.pop(f"mlp.experts.{kind}_proj", ()) for kind in ("gate_up", "down"))
    for i, (both, down) in enumerate(zip(*stacks, strict=True)):
        for kind, weight in zip(("gate", "up", "down"), (*both.chunk(2), down), strict=True):
            state[f"mlp.experts.{i}.{kind}_proj.weight"] = weight
    if model.config.model_type.startswith("qwen"):
        tensors = {_QWEN_NAMES.get(n, f"mtp.layers.0.{n}"): t for n, t in state.items()}
    else:
        state["embed_tokens.weight"] = model.model.embed_tokens.weight.data
        state["shared_head.head.weight"] = model.lm_head.weight.data
        layer = f"model.layers.{model.config.num_hidden_layers}"
        tensors = {f"{layer}.{name}": tensor for name, tensor in state.items()}
        edit_json(folder / "config.json", num_nextn_predict_layers=1)
    path = folder / "model.safetensors"
    save_file(load_file(path) | {name: tensor.clone() for name, tensor in tensors.items()}, path)


def save_with_mtp(folder, architecture="DeepseekV3", **fields):
    sizes = HYBRIDS.get(architecture, MLA)
    model = load_reference(save_checkpoint(folder, architecture, **sizes | fields))
    mtp = randomise(Mtp(model), seed=1)
    add_mtp(folder, model, mtp)
    return model, mtp
