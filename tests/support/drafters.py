"""Random EAGLE-3 and DFlash checkpoints, and their drafts in PyTorch from the published maths.

`states` are always the target's residuals, as Transformers gives them: item i enters layer i.
"""

import json
import zlib

import torch
from safetensors.torch import save_file
from torch.nn.functional import linear, pad, silu

from tests.support.checkpoints import SIZES, VOCAB

WIDTH, HEADS, KEY_HEADS, DIM, INNER = SIZES["hidden_size"], 4, 2, 12, 50
LAYER = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KEY_HEADS,
    "head_dim": DIM,
    "rms_norm_eps": 1e-3,
    "rope_theta": 300.0,
    "max_position_embeddings": 16,  # Published ones have far less than their targets too.
}
MASK = 325
DRAFT_VOCAB = 100


class Drafter:
    """A config, and tensors that are drawn as the maths first asks for them."""

    def __init__(self, config):
        self.config, self.tensors = config, {}

    def save(self, folder, **changes):
        folder.mkdir(exist_ok=True)
        self.touch_every_tensor()
        (folder / "config.json").write_text(json.dumps(self.config | changes))
        save_file(self.tensors, folder / "model.safetensors")
        return folder

    def tensor(self, name, *shape):
        if name not in self.tensors:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            noise = torch.randn(shape, generator=generator)
            is_matrix = len(shape) == 2 and "codebook" not in name
            drawn = noise / shape[1] ** 0.5 if is_matrix else 0.3 * noise + ("norm" in name)
            self.tensors[name] = drawn.bfloat16()
        return self.tensors[name].float()

    def project(self, x, name, outputs, bias=False):
        added = self.tensor(f"{name}.bias", outputs) if bias else None
        return linear(x, self.tensor(f"{name}.weight", outputs, x.shape[-1]), added)

    def norm(self, x, name):
        scale = (x.square().mean(-1, keepdim=True) + LAYER["rms_norm_eps"]).rsqrt()
        return x * scale * self.tensor(f"{name}.weight", x.shape[-1])

    def mlp(self, x, name):
        gate, up = (self.project(x, f"{name}.{part}_proj", INNER) for part in ("gate", "up"))
        return self.project(silu(gate) * up, f"{name}.down_proj", WIDTH)

    def attend(self, x, earlier, name, head_norms, causal, window=None, bias=False):
        """The rows of `x` follow those of `earlier`, and attend over both."""
        both, place = torch.cat([earlier, x]), torch.arange(len(earlier) + len(x))
        angles = place[:, None, None] * LAYER["rope_theta"] ** -(torch.arange(0, DIM, 2) / DIM)

        def heads(part, count):
            y = self.project(both, f"{name}.{part}_proj", count * DIM, bias).view(-1, count, DIM)
            if part != "v":
                a, b = (self.norm(y, f"{name}.{part}_norm") if head_norms else y).chunk(2, -1)
                turned = torch.complex(a, b) * torch.polar(torch.ones(1), angles)
                y = torch.cat([turned.real, turned.imag], -1)
            return y.repeat_interleave(HEADS // count, 1)

        q, k, v = heads("q", HEADS)[len(earlier) :], heads("k", KEY_HEADS), heads("v", KEY_HEADS)
        age = place[len(earlier) :, None] - place
        unseen = (age < 0) & causal | (age.abs() >= (window or len(place)))
        scores = torch.einsum("qhd,khd->hqk", q, k).masked_fill(unseen, -torch.inf) / DIM**0.5
        mixed = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1)
        return self.project(mixed, f"{name}.o_proj", WIDTH, bias)

    def own_logits(self, x):
        """Of a head with fewer ids, which include the first 48, by the target's ids."""
        others = torch.randperm(VOCAB - 48, generator=torch.Generator().manual_seed(0)) + 48
        ids = torch.cat([torch.arange(48), others[: DRAFT_VOCAB - 48].sort().values])
        self.tensors["d2t"] = ids - torch.arange(DRAFT_VOCAB)
        self.tensors["t2d"] = torch.isin(torch.arange(VOCAB), ids)
        logits = torch.full((*x.shape[:-1], VOCAB), -torch.inf)
        return logits.index_copy(-1, ids, self.project(x, "lm_head", DRAFT_VOCAB))

    def touch_every_tensor(self):
        table, states = torch.ones(VOCAB, WIDTH), torch.ones(9, 2, WIDTH)
        self.logprobs(table, table, states, [2, 3, 4], [5])


class Eagle3(Drafter):
    """`maths` names the options that the config is meant to switch on."""

    def __init__(self, config, taps, layer="midlayer", maths=(), window=None):
        super().__init__(config)
        self.taps, self.layer, self.maths, self.window = taps, layer, maths, window

    def logprobs(self, table, head, states, tokens, drafts):
        """Of what follows the tokens, and then each draft but the last."""
        has, name = self.maths.__contains__, self.layer
        x = torch.cat([states[tap] for tap in self.taps], -1)
        if has("norm_before_fc"):
            x = self.norm(x, "input_norm")
        if has("fc_norm"):
            parts = enumerate(x.split(WIDTH, -1))
            x = torch.cat([self.norm(part, f"fc_norm.{i}") for i, part in parts], -1)
        before, ids, rows = self.project(x, "fc", WIDTH), tokens[1:], []
        if has("own embedding"):
            table = self.tensor("embed_tokens.weight", VOCAB, WIDTH)
        for draft in drafts:
            normed = self.norm(before, f"{name}.hidden_norm")
            pairs = torch.cat([self.norm(table[ids], f"{name}.input_layernorm"), normed], -1)
            x = (normed if has("norm_before_residual") else before)[-1:]
            options = has("head norms"), True, self.window
            x = x + self.attend(pairs[-1:], pairs[:-1], f"{name}.self_attn", *options)
            x = x + self.mlp(self.norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp")
            last = self.norm(x, "norm")
            logits = linear(last, head) if has("target's head") else self.own_logits(last)
            rows.append(logits[0].log_softmax(-1))
            before, ids = torch.cat([before, last if has("norm_output") else x]), [*ids, draft]
        return rows


class DFlash(Drafter):
    """`layers` has each one's window, and whether it is causal. `second` is DFlash2's settings."""

    def __init__(self, config, taps, layers, second=None, scale=1, logits=None, bias=False):
        super().__init__(config)
        self.taps, self.layers, self.second = taps, layers, second
        self.scale, self.adjust, self.bias = scale, logits or (lambda x: x), bias

    def logprobs(self, table, head, states, tokens, drafts, size=None):
        """Of each draft's place. For DFlash2 they are among the candidates, given those before."""
        context = self.project(torch.cat([states[tap] for tap in self.taps], -1), "fc", WIDTH)
        context = self.norm(context, "hidden_norm")
        x = table[[tokens[-1]] + [MASK] * (size - 1 if size else len(drafts))] * self.scale
        for i, (window, causal) in enumerate(self.layers):
            name, options = f"layers.{i}", (True, causal, window, self.bias)
            y = self.norm(x, f"{name}.input_layernorm")
            conv = self.convolution(y, f"{name}.attention_conv")
            x = x + conv(self.attend(conv(y, 0), context, f"{name}.self_attn", *options), 1)
            y = self.norm(x, f"{name}.post_attention_layernorm")
            conv = self.convolution(y, f"{name}.mlp_conv")
            x = x + conv(self.mlp(conv(y, 0), f"{name}.mlp"), 1)
        x = self.norm(x[1 : 1 + len(drafts)], "norm")
        is_own = "draft_vocab_size" in self.config
        logits = self.adjust(self.own_logits(x) if is_own else linear(x, head))
        if self.second:
            logits = self.selected(logits, x, [tokens[-1], *drafts[:-1]])
        return logits.log_softmax(-1)

    def convolution(self, normed, name):
        if not self.second:
            return lambda x, side: x
        taps, size = self.second["conv_kernel_size"], self.second["conv_group_size"]
        changes = self.project(normed, f"{name}.kernel_projection", 2 * taps * WIDTH // size)
        changes = changes.view(len(normed), 2, taps, -1).repeat_interleave(size, -1)
        kernels = self.tensor(f"{name}.base_kernel", 2, taps, WIDTH) + changes
        return lambda x, side: sum(
            kernels[:, side, j] * pad(x, (0, 0, j, 0))[: len(x)] for j in range(taps)
        )

    def selected(self, logits, x, before):
        name, rank = "candidate_selector", self.second["selector_rank"]
        first, second = (
            self.tensor(f"{name}.{kind}_codebook", VOCAB, rank)
            for kind in ("predecessor", "successor")
        )
        pairs = first[before] * self.project(x, f"{name}.hidden_projection", rank) @ second.T
        least = logits.topk(self.second["selector_top_k"]).values[:, -1:]
        return (logits + pairs).masked_fill(logits < least, -torch.inf)


def specforge_eagle3(layers=(0, 1)):
    """`layers` are those of the target whose outputs it reads."""
    taps = {"eagle_aux_hidden_state_layer_ids": [*layers], "use_aux_hidden_state": True}
    config = LAYER | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "draft_vocab_size": DRAFT_VOCAB,
        "eagle_config": taps,
    }
    return Eagle3(config, [layer + 1 for layer in layers])


SECOND = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 10, "selector_top_k": 16}


def zlab_dflash2(layers=(0, 1), windows=(11, None)):
    """As GLM-5.3-Flash's: no layer is causal, though it may slide."""
    config = LAYER | {
        "architectures": ["DFlash2DraftModel"],
        "num_hidden_layers": len(windows),
        "layer_types": [f"{'sliding' if window else 'full'}_attention" for window in windows],
        "sliding_window": windows[0],
        "is_causal": False,
        "dflash_config": SECOND
        | {"block_size": 5, "mask_token_id": MASK, "target_layer_ids": [*layers]},
    }
    taps = [layer + 1 for layer in layers]
    return DFlash(config, taps, [(window, False) for window in windows], SECOND)
