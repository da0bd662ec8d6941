"""Tiny random checkpoints, written by Transformers, in which every feature moves the logprobs."""

import copy
import json
import random
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 331  # Not a multiple of any vector, and more than the tokenizer has.
BOS, EOS = 0, 1

# Sizes that no kernel's tile divides.
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 150,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 1024,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}

MLA = {
    "num_key_value_heads": 6,
    "q_lora_rank": 28,
    "kv_lora_rank": 36,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 6,
    "head_dim": 6,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 22,
}

# Qwen's hybrids, by their classes' prefixes. A recurrent layer is last, so no attention hides it.
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 12,
}
_SHARED_EXPERT = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 28,
}
HYBRIDS = {
    "Qwen3_5": HYBRID,
    "Qwen3_5Moe": HYBRID | _SHARED_EXPERT,
    "Qwen3Next": HYBRID | _SHARED_EXPERT,
}

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}\n"
    "{{ message.role }}: {{ message.content }}{{ eos_token }}\n"
    "{% endfor %}\n"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

CORPUS = [
    "the quick brown fox jumps over the lazy dog, and then the other dog jumps over the fox",
    "user: what is there to say? assistant: nothing that has not been said. naïve café 世界",
]


@cache
def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    return tokenizer


def save_tokenizer(folder, tokenizer=None, template=TEMPLATE):
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer or byte_level_tokenizer(),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template,
    ).save_pretrained(folder)


def random_model(architecture="Llama", **fields):
    kind = getattr(transformers, f"{architecture}ForCausalLM")
    config = kind.config_class(**copy.deepcopy(SIZES | fields), experts_implementation="eager")
    return randomise(kind(config))


def randomise(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    biases = [(name, buffer) for name, buffer in model.named_buffers() if "correction_bias" in name]
    for name, parameter in [*model.named_parameters(), *biases]:
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() > 1:
            parameter.data = noise / parameter.shape[-1] ** 0.5
        elif name.endswith("A_log"):  # So that the heads remember from a few tokens to hundreds.
            parameter.data = noise - 3
        else:
            parameter.data = 0.3 * noise + ("norm" in name and not _adds_one(model, name))
    return model.eval()


def _adds_one(model, parameter):
    """Whether it is the weight of one of the norms that Qwen's hybrids store less one."""
    kind = type(model.get_submodule(parameter.rpartition(".")[0])).__name__
    return kind.removesuffix("RMSNorm") in HYBRIDS


def save_checkpoint(folder, architecture="Llama", dtype=torch.bfloat16, shard="1GB", **fields):
    random_model(architecture, **fields).to(dtype).save_pretrained(folder, max_shard_size=shard)
    save_tokenizer(folder)
    return folder


def edit_json(path, remove=(), **fields):
    content = {k: v for k, v in json.loads(path.read_text()).items() if k not in remove}
    path.write_text(json.dumps(content | fields))


def random_ids(count, seed=0):
    return random.Random(seed).choices(range(2, 320), k=count)
