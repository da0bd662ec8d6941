"""Tiny vision models that Transformers writes, pictures for them, and the reference."""

import base64
import copy
import io
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
import PIL.Image
import torch
import transformers
from tokenizers import AddedToken, Tokenizer

from playhead import Chat
from playhead.backends.device.runtime import Runtime
from playhead.backends.platforms import PLATFORMS
from playhead.frontend.media.local_tower import LocalTower
from tests.support.checkpoints import HYBRIDS, SIZES, VOCAB, byte_level_tokenizer, randomise

AROUND = ["<fake_token_around_image>", "<global-img>"]
TILES = [f"<row_1_col_{column}>" for column in (1, 2, 3)]  # Idefics3 spells its own as text.
SOFT, START, END = "<image>", "<start_of_image>", "<end_of_image>"
BREAKS = ["\n\n", "\n\n\n"]  # As in Gemma's vocabulary, an image's margin joins a line's end.
SOFT_ID, START_ID, END_ID = 320, 321, 322

_TEXT = SIZES | {"pad_token_id": 0}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_TOWER |= {"num_attention_heads": 2, "patch_size": 4}
_GEMMA = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = _GEMMA | {"head_dim": 12, "global_head_dim": 24}
_GEMMA4_IDS = {"image_token_id": SOFT_ID, "boi_token_id": START_ID, "eoi_token_id": END_ID}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 160}
_GEMMA4_PROCESSOR = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.75}
_QWEN_ROPE |= {"mrope_section": [4, 3, 2], "mrope_interleaved": True}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
_QWEN_TOWER |= {"patch_size": 4, "out_hidden_size": 72, "num_position_embeddings": 16}
_QWEN_PROCESSOR = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2048}}


class Family(NamedTuple):
    """A model's class and config, its image processor's, and what its template writes."""

    prefix: str
    text: dict
    tower: dict
    outer: dict
    processor: str
    fields: dict
    mark: str


def _qwen(prefix):
    text, outer = HYBRIDS[prefix] | {"rope_parameters": _QWEN_ROPE}, {"image_token_id": SOFT_ID}
    return Family(prefix, text, _QWEN_TOWER, outer, "Qwen2VL", _QWEN_PROCESSOR, START + SOFT + END)


def _gemma4(prefix, text, tower):
    tower = tower | {"pooling_kernel_size": 2}
    return Family(prefix, _GEMMA4 | text, tower, _GEMMA4_IDS, "Gemma4", _GEMMA4_PROCESSOR, SOFT)


_SMOLVLM = Family(
    "Idefics3",
    {"model_type": "llama"},
    _TOWER | {"image_size": 16},
    {"image_token_id": SOFT_ID},
    "Idefics3",
    {"size": {"longest_edge": 40}, "max_image_size": {"longest_edge": 16}},
    SOFT,
)
FAMILIES = {
    "smolvlm": _SMOLVLM,
    "smolvlm2": _SMOLVLM._replace(prefix="SmolVLM"),
    "gemma3": Family(
        "Gemma3",
        _GEMMA,
        _TOWER | {"image_size": 40, "vision_use_head": False},
        {"image_token_index": SOFT_ID, "boi_token_index": START_ID, "eoi_token_index": END_ID}
        | {"mm_tokens_per_image": 25},
        "Gemma3",
        {"size": {"height": 40, "width": 40}},
        START,
    ),
    "qwen3_5": _qwen("Qwen3_5"),
    "qwen3_5_moe": _qwen("Qwen3_5Moe"),
    "gemma4": _gemma4(
        "Gemma4",
        {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": VOCAB},
        _GEMMA4_TOWER | {"use_clipped_linears": True},
    ),
    "gemma4 two-way": _gemma4(
        "Gemma4",
        {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        _GEMMA4_TOWER | {"standardize": True},
    ),
    "gemma4_unified": _gemma4(
        "Gemma4Unified",
        {},
        {"patch_size": 4, "mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 80},
    ),
}

_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role + ':\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}MARK{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def image_processor(name, **changes):
    family = FAMILIES[name]
    kind = getattr(transformers, f"{family.processor}ImageProcessorPil")
    return kind(**copy.deepcopy(family.fields) | changes)


def save_vision(folder, name):
    family = copy.deepcopy(FAMILIES[name])
    kind = getattr(transformers, f"{family.prefix}ForConditionalGeneration")
    config = kind.config_class(
        text_config=_TEXT | family.text, vision_config=family.tower, **family.outer
    )
    model = randomise(kind(config))
    for key, buffer in model.named_buffers():  # Gemma 4's clips, and its mean and scale.
        if key.endswith(("put_min", "put_max", "std_bias", "std_scale")):
            buffer.fill_(-1.5 if key.endswith("min") else 1.5)
    model.save_pretrained(folder)
    image_processor(name).save_pretrained(folder)
    _tokenizer(family).save_pretrained(folder)
    return folder


def _tokenizer(family):
    tokenizer = Tokenizer.from_str(byte_level_tokenizer().to_str())
    tokenizer.add_special_tokens([SOFT, START, END, *AROUND, *TILES, "<end_of_utterance>"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in BREAKS])
    assert tokenizer.token_to_id(SOFT) == SOFT_ID
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens={"image_token": SOFT, "boi_token": START, "eoi_token": END},
        chat_template=_TEMPLATE.replace("MARK", family.mark),
    )


def load_vision(folder, name):
    kind = getattr(transformers, f"{FAMILIES[name].prefix}ForConditionalGeneration")
    return kind.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager").eval()


@contextmanager
def tower_in_process():
    """Spares a test the seconds that the cpu backend's child takes to import PyTorch."""
    runtime = Runtime(PLATFORMS["cpu"])
    with mock.patch("playhead.engine.loading.TowerProcess", lambda spec: LocalTower(spec, runtime)):
        yield


def picture(seed, width=37, height=23):
    """Coarse patches of colour, which survive scaling, under fine noise."""
    chance = np.random.default_rng(seed)
    coarse = PIL.Image.fromarray(chance.integers(0, 200, (4, 4, 3), np.uint8))
    noise = chance.integers(0, 56, (height, width, 3), np.uint8)
    return PIL.Image.fromarray(np.asarray(coarse.resize((width, height))) + noise)


def as_file(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def part(image):
    """A chat's part, for a picture, a file or a URL."""
    if not isinstance(image, str):
        file = image if isinstance(image, bytes) else as_file(image)
        image = "data:image/png;base64," + base64.b64encode(file).decode()
    return {"type": "image_url", "image_url": {"url": image}}


def messages(*content, form=part):
    """One turn of a user's, of strings and pictures."""
    parts = [{"type": "text", "text": c} if isinstance(c, str) else form(c) for c in content]
    return [{"role": "user", "content": parts}]


def chat(*content):
    return Chat(messages(*content))


def reference_inputs(name, *content):
    """What Transformers' processor makes of a turn: its ids, and the model's other arguments."""
    family, images = FAMILIES[name], [each for each in content if not isinstance(each, str)]
    tokenizer, processor = _tokenizer(family), image_processor(name)
    turn = messages(*content, form=lambda _: {"type": "image"})
    text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    plain = {"return_tensors": "pt", "add_special_tokens": False}
    if family.processor == "Idefics3":
        whole = transformers.Idefics3Processor(processor, tokenizer, image_seq_len=4)
        inputs = whole(images=[images], text=[text], **plain)
    elif family.processor == "Gemma3":
        whole = transformers.Gemma3Processor(processor, tokenizer, image_seq_length=25)
        inputs = whole(images=[images], text=[text], **plain)
    else:  # These processors need torchvision, for video. Their image processors do not.
        if name == "gemma4_unified":  # Its own merges the patches of each token afterwards.
            processor = image_processor(name, patch_size=8, pooling_kernel_size=1)
        inputs = processor(images, return_tensors="pt")
        if family.processor == "Gemma4":
            runs = [START + SOFT * int(n) + END for n in inputs.pop("num_soft_tokens_per_image")]
        else:
            runs = [SOFT * int(grid.prod() // 4) for grid in inputs["image_grid_thw"]]
        inputs.update(tokenizer(text.replace(SOFT, "{}").format(*runs), **plain))
    return inputs["input_ids"][0].tolist(), {k: v for k, v in inputs.items() if _is_of_images(k)}


def _is_of_images(argument):
    return argument.startswith(("pixel_", "image_"))


def seeing(model, name, inputs):
    """Returns a function of ids alone, as `tests.support.reference` calls a model."""
    types = {"Gemma3": "token_type_ids", "Idefics3": None}
    field = types.get(FAMILIES[name].processor, "mm_token_type_ids")

    def run(ids):
        more = {field: (ids == SOFT_ID).long()} if field else {}
        if name == "gemma4_unified":  # The masks of its `generate`, which its `forward` lacks.
            embedded = model.get_input_embeddings()(ids)
            masks = model.create_masks_for_generate(
                model.config, embedded, None, None, None, **more
            )
            more["attention_mask"] = masks
        return model(ids, **inputs, **more)

    return run
