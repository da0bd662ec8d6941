"""Tiny random encoders, the files of sentence-transformers, and what Transformers makes of them."""

import json

import torch
import transformers
from tokenizers import Tokenizer, processors

from tests.support.checkpoints import (
    BOS,
    EOS,
    VOCAB,
    byte_level_tokenizer,
    randomise,
    save_tokenizer,
)

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 150,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 300,
    "pad_token_id": 325,  # RoBERTa's positions start after it.
    "num_labels": 1,
}
TEXTS = ["the fox", "naïve café 世界", "", "the quick brown fox jumps over the lazy dog " * 9]


def save_encoder(folder, kind="BertModel", **fields):
    model = getattr(transformers, kind)
    sizes = SIZES | ({} if kind.startswith("Bert") else {"max_position_embeddings": 626})
    model = randomise(model(model.config_class(**sizes | fields)))
    for name, parameter in model.named_parameters():
        parameter.data += name.endswith("LayerNorm.weight")
    model.save_pretrained(folder)
    tokenizer = Tokenizer.from_str(byte_level_tokenizer().to_str())
    pair = "<s> $A </s> $B:1 </s>:1" if kind.startswith("Bert") else "<s> $A </s> </s> $B </s>"
    special = [("<s>", BOS), ("</s>", EOS)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", pair, special)
    save_tokenizer(folder, tokenizer, template=None)
    return folder


def save_modules(folder, pooling, *others, transformer=None, **settings):
    """Writes the modules after a Transformer. Each of the `others` is a class and its config."""
    modules = [("Pooling", pooling)] * (pooling is not None) + [*others]
    listed = [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
    ]
    for i, (kind, config) in enumerate(modules, 1):
        listed.append({"path": f"{i}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            (folder / f"{i}_{kind}").mkdir(exist_ok=True)
            (folder / f"{i}_{kind}/config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "sentence_bert_config.json").write_text(json.dumps(transformer or {}))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    return folder


def load_encoder(folder, kind=transformers.AutoModel):
    return kind.from_pretrained(folder, dtype=torch.float32).eval()


def ids_of(folder, text, pair=None):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text, pair).ids


@torch.no_grad()
def hidden_states(model, ids):
    return model(input_ids=torch.tensor([ids])).last_hidden_state[0]


def unit(vectors):
    return torch.nn.functional.normalize(torch.stack([*vectors]), dim=-1).numpy()


def mean_vectors(model, texts):
    return unit(hidden_states(model, ids).mean(0) for ids in texts)
