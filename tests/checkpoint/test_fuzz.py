"""A damaged model or adapter either works or is refused with one of Playhead's own errors."""

import json
import random
import shutil
from collections import Counter

import pytest

from playhead import PlayheadError, SamplingParams
from tests.support.adapters import save_adapter
from tests.support.checkpoints import MLA, save_checkpoint
from tests.support.engines import open_engine

ODD = [
    None,
    True,
    0,
    -1,
    1,
    3,
    2**30,
    2**64,
    0.5,
    1e308,
    float("nan"),
    "",
    "a",
    "(",
    "\0",
    [],
    [0],
    [[1]],
    ["a"],
    {},
    {"a": {}},
]
CHAT = [{"role": "user", "content": "the fox"}]


def damaged_json(value, chance):
    """One value somewhere in it is replaced or removed."""
    if not (isinstance(value, dict | list) and value):
        return chance.choice(ODD)
    copy = value.copy()
    key = chance.choice([*copy] if isinstance(copy, dict) else range(len(copy)))
    match chance.randrange(8):
        case 0:
            del copy[key]
        case 1:
            copy[key] = chance.choice(ODD)
        case _:
            copy[key] = damaged_json(copy[key], chance)
    return copy


def damaged(name, content, chance):
    kind, at = chance.randrange(8), chance.randrange(min(len(content), 3000))
    if kind == 0:
        return content[: chance.choice([at, len(content) - at - 1])]
    if kind == 1:
        return content[:at] + chance.randbytes(2) + content[at + 2 :]
    if name.endswith(".json"):
        return json.dumps(damaged_json(json.loads(content), chance)).encode()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    entry = header[key := chance.choice(sorted(header.keys() - {"__metadata__"}))]
    if kind == 2:
        header = damaged_json(header, chance)
    elif kind == 3:  # The library lets these through, since the sizes still add up.
        entry["dtype"] = chance.choice(["I16", "U16", "F16", "I32", "U32", "F32"])
    elif kind == 4:
        entry["shape"] = chance.choice(
            [entry["shape"][::-1], [1, *entry["shape"]], [*entry["shape"], 1]]
        )
    elif kind == 5:
        header[key[: chance.randrange(len(key))] + chance.choice(["", ".weight", "9"])] = (
            header.pop(key)
        )
    else:
        start = end + entry["data_offsets"][0]
        content = (
            content[:start] + chance.choice([b"\xff", b"\x7f", b"\0"]) * 4 + content[start + 4 :]
        )
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + content[end:]


def fuzz(folder, name, use, rounds):
    path, outcomes = folder / name, Counter()
    content = path.read_bytes()
    for seed in range(rounds):
        path.write_bytes(damaged(name, content, random.Random(seed)))
        try:
            use()
            outcomes["worked"] += 1
        except PlayheadError as error:
            assert "step loop" not in str(error), seed  # noqa: PT017
            outcomes["refused"] += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    return outcomes


@pytest.mark.parametrize(
    ("model", "name"),
    [
        *(
            ("Llama", name)
            for name in ("config.json", "model.safetensors", "generation_config.json")
        ),
        *(("Llama", name) for name in ("tokenizer.json", "tokenizer_config.json")),
        *((model, "config.json") for model in ("DeepseekV3", "Gemma3", "awq")),
        ("awq", "model.safetensors"),
    ],
)
@pytest.mark.sampled
def test_a_damaged_model(tmp_path, awq, rounds, model, name):
    def use():
        with open_engine(folder, max_total_tokens=64, max_running_requests=1, threads=1) as engine:
            engine.chat(CHAT, SamplingParams(max_tokens=2))

    folder = tmp_path / "model"
    if model == "awq":
        shutil.copytree(awq.folder, folder)
    else:
        save_checkpoint(folder, model, **MLA if model == "DeepseekV3" else {})
    assert fuzz(folder, name, use, rounds).keys() == {"worked", "refused"}


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_damaged_adapter(tiny, tmp_path, rounds, name):
    def use():
        engine.load_adapter("x", tmp_path, load_inplace=True)
        engine.chat(CHAT, SamplingParams(max_tokens=2), adapter="x")

    patterns = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}}
    save_adapter(tmp_path, tiny, use_dora=True, modules_to_save=["lm_head"], **patterns)
    with open_engine(tiny) as engine:
        assert fuzz(tmp_path, name, use, 2 * rounds).keys() == {"worked", "refused"}
