"""Files that are cut off, damaged, or describe something that is not computed."""

import random
import re
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from playhead import ModelError, Settings
from playhead.checkpoint.locate import open_folder
from playhead.engine.loading import describe_model
from tests.support.gguf import CONVERTED, Type, edited

WHOLE = CONVERTED / "llama.gguf"
ONES = np.ones(16, np.float32)


def read_all(path):
    """Makes every check of a start, and reads each weight."""
    spec = describe_model(str(path), Settings())
    weights = spec.open_weights()
    return [weights.read(weight) for weight in spec.bind(weights).graph.weights()]


def place_of(reader, field, part):
    return field.offset + sum(each.nbytes for each in field.parts[:part])


def overwritten(path, place, content, source=WHOLE):
    whole = source.read_bytes()
    path.write_bytes(whole[:place] + content + whole[place + len(content) :])
    return path


@pytest.fixture(scope="module")
def reader():
    return gguf.GGUFReader(WHOLE)


def test_a_file_that_is_cut_anywhere_names_the_first_tensor_that_it_lacks(tmp_path, reader, rounds):
    whole, chance, path = WHOLE.read_bytes(), random.Random(0), tmp_path / "cut.gguf"
    ends = {each.name: each.data_offset + each.n_bytes for each in reader.tensors}
    for size in (0, 3, 8, 24, *(chance.randrange(max(ends.values())) for _ in range(rounds))):
        path.write_bytes(whole[:size])
        with pytest.raises(ModelError, match=r"cut\.gguf is damaged or incomplete") as caught:
            read_all(path)
        if size >= reader.data_offset:
            assert repr(next(name for name in ends if ends[name] > size)) in str(caught.value)


def test_a_damaged_entry_is_refused_by_its_tensors_name(tmp_path, reader, rounds):
    chance = random.Random(0)
    for _ in range(rounds):
        tensor = chance.choice(reader.tensors)
        part = chance.choice([3, 4, 5])  # Its shape, type or offset.
        stored = tensor.field.parts[part].tobytes()
        content = (
            int.from_bytes(stored, "little") ^ 1 << chance.randrange(8 * len(stored))
        ).to_bytes(len(stored), "little")
        path = overwritten(tmp_path / "a.gguf", place_of(reader, tensor.field, part), content)
        with pytest.raises(ModelError, match=re.escape(f"tensor {tensor.name!r}")):
            read_all(path)


@pytest.mark.parametrize("name", ["llama", "qwen3next", "gemma4-experts", "deepseek-v3"])
def test_any_damage_to_a_header_is_harmless_or_a_clear_error(tmp_path, name, rounds):
    source, chance, refused = CONVERTED / f"{name}.gguf", random.Random(0), 0
    reader = gguf.GGUFReader(source)
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]
    for _ in range(rounds):
        field = chance.choice(fields)
        place = place_of(reader, field, chance.randrange(min(6, len(field.parts))))
        content = chance.choice([b"\0", b"\1", b"\xff" * 4, chance.randbytes(1), b"\x09"])
        try:
            read_all(overwritten(tmp_path / "a.gguf", place, content, source))
        except ModelError as error:
            refused += "a.gguf" in str(error)
    assert refused > rounds // 2


@pytest.mark.parametrize(
    ("key", "part", "message"),
    [
        ("GGUF.tensor_count", 0, "no room for 900,000,000 tensors"),
        ("GGUF.kv_count", 0, "no room for 900,000,000 keys"),
        ("general.name", 0, "the key after 'general.*no room for 900,000,000 bytes"),
        ("general.name", 3, "key 'general.name': it is too long"),
        ("tokenizer.ggml.tokens", 4, "key 'tokenizer.ggml.tokens': there is no room"),
        ("tokenizer.ggml.token_type", 4, "key 'tokenizer.ggml.token_type': there is no room"),
    ],
)
def test_a_count_that_fits_in_a_large_file_takes_no_memory(tmp_path, reader, key, part, message):
    place = place_of(reader, reader.fields[key], part)
    path = overwritten(tmp_path / "a.gguf", place, struct.pack("<Q", 900_000_000))
    with path.open("ab") as file:
        file.truncate(64 << 30)  # A hole, which takes no disk.
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=message):
            open_folder(str(path))
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
        path.unlink()


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("llama", {"general.architecture": "rwkv7"}, "'rwkv7' is not supported; the known ones"),
        ("llama", {"general.architecture": "clip"}, "give the language model's file"),
        ("llama", {"llama.attention.clamp_kqv": 8.0}, "llama.attention.clamp_kqv = 8.0 is not"),
        ("llama", {"llama.attention.causal": False}, "llama.attention.causal = False is not"),
        ("llama", {"llama.rope.dimension_count": 4}, "llama.rope.dimension_count = 4 is not"),
        ("llama", {"llama.rope.scaling.type": "ntk"}, "llama.rope.scaling.type = 'ntk' is not"),
        ("llama", {"llama.feed_forward_length": [20, 30]}, "must be the same positive number"),
        ("llama", {"llama.block_count": None}, "llama.block_count is required"),
        ("llama", {"llama.block_count": 1}, "tensor 'blk.1.attn_norm.weight' and 8 more would go"),
        ("llama", {"prism.hadamard.version": 1}, "prism.hadamard.version = 1 is not supported"),
        ("qwen3", {"qwen3.pooling_type": 3}, "qwen3.pooling_type = 3 is not supported"),
        ("qwen3", {"qwen3.feed_forward_length": 8}, "'blk.0.ffn_gate.weight' is .20, 16., but its"),
    ],
)
def test_a_key_that_is_not_applied_is_refused_by_name(tmp_path, name, keys, message):
    with pytest.raises(ModelError, match=message):
        read_all(edited(tmp_path / "a.gguf", name, keys))


@pytest.mark.parametrize(
    ("name", "tensor", "content", "message"),
    [
        ("llama", "blk.1.attn_v.weight", None, "is missing"),
        ("llama", "token_embd.weight", None, "is missing"),
        ("llama", "token_embd.weight", ONES[None], "has 1 rows, for 331 tokens"),
        ("mixtral", "blk.1.ffn_up_exps.weight", None, "is missing"),
        ("qwen35", "blk.2.ssm_dt.bias", None, "is missing"),
        ("llama", "blk.0.attn_q.scale", ONES, "is not known in this architecture"),
        ("llama", "blk.0.attn_q.bias", ONES[:5], "is .5,., which does not fit"),
        ("llama", "rope_freqs.weight", -ONES, "must be a few positive"),
        ("llama", "output_norm.weight", ONES.astype(np.int32), "is I32, which is not supported"),
        ("qwen35", "blk.0.ssm_a", ONES[:6], "has values that it cannot have"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(tmp_path, name, tensor, content, message):
    stored = None if content is None else (content, Type.I32 if "I32" in message else Type.F32)
    with pytest.raises(ModelError, match=f"tensor '{tensor}' {message}"):
        read_all(edited(tmp_path / "a.gguf", name, tensors={tensor: stored}))


def test_a_file_that_is_replaced_after_its_header_was_read_is_refused(tmp_path):
    spec = describe_model(str(edited(tmp_path / "a.gguf")), Settings())
    edited(
        tmp_path / "a.gguf", keys={"general.name": "a longer name moves every tensor of the file"}
    )
    weights = spec.open_weights()
    with pytest.raises(ModelError, match="changed while it was read"):
        weights.read(next(iter(spec.bind(weights).graph.weights())))
