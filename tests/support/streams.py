"""The MTP layers of GLM-5.3-Flash and DeepSeek-V4, around Transformers' own modules.

Transformers has neither. Each is as `tests.support.mtp.draft_logprobs` takes it, with its `target`.
"""

import copy
import json
import re
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.masking_utils import create_compression_mask

from tests.support.checkpoints import edit_json, randomise


def _causal(length, window=None):
    distance = torch.arange(length)[:, None] - torch.arange(length)
    is_seen = (distance >= 0) & (distance < (window or length))
    return torch.zeros(length, length).masked_fill(~is_seen, -torch.inf)[None, None]


class GlmMtp(nn.Module):
    """An indexed layer with a plain residual. If it `shares`, drafts see the first one's keys."""

    def __init__(self, model, shares):
        super().__init__()
        text = model.model.language_model
        width, indexed = text.config.hidden_size, text.layers[0]
        self.enorm, self.hnorm, self.input_layernorm, self.post_attention_layernorm, last = (
            copy.deepcopy(text.norm) for _ in range(5)
        )
        self.shared_head = nn.ModuleDict({"norm": last})
        self.eh_proj = nn.Linear(2 * width, width, bias=False)
        self.self_attn = copy.deepcopy(indexed.self_attn)
        self.mlp = copy.deepcopy(text.layers[-1].mlp)
        randomise(self, seed=1)
        if shares:
            self.self_attn.indexer.register_forward_hook(self._share)

        def hidden_states(ids):
            self.first_draft = ids.shape[1] - 1
            return text(ids)

        self.target = SimpleNamespace(model=hidden_states, lm_head=model.lm_head, text=text)

    def _share(self, module, inputs, selected):
        selected[:, -1] = selected[:, self.first_draft]

    def forward(self, target, ids, before):
        embedded = target.text.embed_tokens(ids)
        x = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(before)], -1))
        mask = create_compression_mask(
            config=target.text.config, inputs_embeds=x, attention_mask=None, cache=None
        )
        x = x + self.self_attn(self.input_layernorm(x), mask)[0]
        return self.shared_head.norm(x + self.mlp(self.post_attention_layernorm(x)))

    def add_to(self, folder):
        layer = f"model.language_model.layers.{self.target.text.config.num_hidden_layers}"
        _add(folder, {f"{layer}.{name}": tensor for name, tensor in self.state_dict().items()})


class V4Mtp(nn.Module):
    """A layer with only a window, which takes and gives all the streams."""

    def __init__(self, model):
        super().__init__()
        text, config = model.model, copy.deepcopy(model.config)
        config.layer_types, config.mlp_layer_types = ["sliding_attention"], ["moe"]
        self.enorm, self.hnorm, self.norm = (copy.deepcopy(text.norm) for _ in range(3))
        width = config.hidden_size
        self.e_proj, self.h_proj = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.block, self.hc_head = type(text.layers[0])(config, 0), copy.deepcopy(text.hc_head)
        randomise(self, seed=1)

        def streams(ids):
            found = []
            with text.hc_head.register_forward_pre_hook(lambda _, given: found.extend(given)):
                text(ids)
            return found

        def head(streams):
            return model.lm_head(self.norm(self.hc_head(streams)))

        self.target = SimpleNamespace(model=streams, lm_head=head, text=text)

    def forward(self, target, ids, before):
        text, positions = target.text, torch.arange(ids.shape[1])[None]
        embedded = self.e_proj(self.enorm(text.embed_tokens(ids)))
        return self.block(
            embedded[:, :, None] + self.h_proj(self.hnorm(before)),
            attention_mask={"sliding_attention": _causal(ids.shape[1], text.config.sliding_window)},
            position_ids=positions,
            position_embeddings={"main": text.rotary_emb(embedded, positions, "main")},
        )

    def add_to(self, folder):
        _add(folder, {f"mtp.0.{_published(n)}": t for n, t in self.state_dict().items()})


_V4_NAMES = {
    r"^block\.": "",
    r"hc_head\.hc": "hc_head",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn\.(q_a|q_b|kv|o_a|o_b)_proj": r"attn.w\1",
    r"self_attn\.q_a_norm": "attn.q_norm",
    r"self_attn\.sinks": "attn.attn_sink",
    "self_attn": "attn",
    r"^mlp": "ffn",
    "e_score_correction_bias": "bias",
}


def _published(name):
    for held, published in _V4_NAMES.items():
        name = re.sub(held, published, name)
    return name


def edit_text_config(folder, remove=(), **fields):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    kept = {name: value for name, value in text.items() if name not in remove}
    edit_json(folder / "config.json", text_config=kept | fields)


def _add(folder, tensors):
    path = folder / "model.safetensors"
    save_file(load_file(path) | {name: tensor.clone() for name, tensor in tensors.items()}, path)
