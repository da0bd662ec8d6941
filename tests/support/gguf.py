"""GGUF files: those that llama.cpp made, and others written with the `gguf` package."""

from pathlib import Path

import gguf
import numpy as np

from playhead import SamplingParams
from tests.support.checkpoints import random_ids

CONVERTED = Path(__file__).parents[1] / "checkpoint" / "gguf" / "converted"
PROMPT = random_ids(32)
Type = gguf.GGMLQuantizationType


def checksum(array):
    """A sum that depends on each number's place."""
    return round(float(np.cos(np.arange(array.size)) @ array.ravel()), 4)


def prompt_logprobs(engine, adapter=None):
    params = SamplingParams(max_tokens=1, score_prompt=True)
    scores = engine.generate(PROMPT, params, adapter=adapter).choices[0].prompt_scores
    return np.array([token.logprob for token in scores])


def read_gguf(path):
    """Returns a file's keys, and its tensors as `write_gguf` takes them."""
    reader = gguf.GGUFReader(path)
    keys = {key: field.contents() for key, field in reader.fields.items() if "GGUF." not in key}
    return keys, {each.name: (np.array(each.data), each.tensor_type) for each in reader.tensors}


def write_gguf(path, keys, tensors, **options):
    """Writes keys, but for any that is None, and tensors as (floats or blocks' bytes, type)."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"], **options)
    for key, value in keys.items():
        if value is not None and key != "general.architecture":
            is_count = type(value) is int and value >= 0
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def edited(path, name="llama", keys=(), tensors=()):
    """Writes a converted file again, with some changes. None takes a key or a tensor away."""
    own_keys, own_tensors = read_gguf(CONVERTED / f"{name}.gguf")
    kept = {name: each for name, each in (own_tensors | dict(tensors)).items() if each}
    return write_gguf(path, own_keys | dict(keys), kept)


def with_vocabulary(path, vocabulary, keys=()):
    """Writes a model that has these keys under `tokenizer.ggml`, and no others there."""
    own, tensors = read_gguf(CONVERTED / "mistral.gguf")
    own = {key: value for key, value in own.items() if not key.startswith("tokenizer.ggml.")}
    own |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    tensors["token_embd.weight"] = np.ones((len(vocabulary["tokens"]), 16), np.float32), Type.F32
    return write_gguf(path, own | {"llama.vocab_size": None} | dict(keys), tensors)


# Where a block has its float16 scales, if not in its first two bytes.
_HALVES = {
    **dict.fromkeys((Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K), (0, 2)),
    Type.Q2_K: (80, 82),
    Type.Q3_K: (108,),
    Type.Q6_K: (208,),
    Type.TQ2_0: (64,),
}


def random_blocks(kind, shape, random):
    """Random bytes, with scales that keep a product with them near the size of its input."""
    numbers, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (*shape[:-1], shape[-1] // numbers, size), np.uint8)
    rows = blocks.reshape(*shape[:-1], -1)
    if kind == Type.MXFP4:
        blocks[..., 0] = random.integers(120, 123, blocks.shape[:-1])
    elif kind == Type.NVFP4:
        blocks[..., :4] = random.integers(0, 20, (*blocks.shape[:-1], 4))
    else:
        factor = 1
        scales = random.uniform(0.5, 1, (2, *blocks.shape[:-1], 1))
        scales[1] *= 4  # That of the minimums.
        scales *= random.choice([-1, 1], scales.shape[1:])
        for _ in range(2):
            for start, own in zip(_HALVES.get(kind, (0,)), scales, strict=False):
                blocks[..., start : start + 2] = (own * factor).astype(np.float16).view(np.uint8)
            factor /= gguf.dequantize(rows, kind).std() * shape[-1] ** 0.5
    return rows, kind
