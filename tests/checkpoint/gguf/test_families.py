"""Files that llama.cpp's converter made, against Transformers and PEFT on their originals."""

import json
import shutil

import numpy as np
import pytest

from playhead import ModelError, SamplingParams
from playhead.checkpoint.gguf.families import FAMILIES
from playhead.checkpoint.locate import open_folder
from playhead.checkpoint.shards import list_model_tensors
from tests.support.engines import open_engine
from tests.support.gguf import CONVERTED, PROMPT, Type, checksum, edited, prompt_logprobs, read_gguf

EXPECTED = json.loads((CONVERTED / "expected.json").read_text())
EXACT = {"dtype": "float32", "kv_cache_dtype": "float32", "max_total_tokens": 256}


def error(engine, expected, adapter=None):
    return np.abs(prompt_logprobs(engine, adapter) - expected).max()


@pytest.mark.parametrize("name", EXPECTED)
def test_a_converted_model_computes_what_its_original_does(name):
    with open_engine(CONVERTED / f"{name}.gguf", **EXACT) as engine:
        assert error(engine, EXPECTED[name]["logprobs"]) < 2e-4


def test_every_architecture_has_a_converted_file():
    files = (read_gguf(CONVERTED / f"{name}.gguf")[0] for name in EXPECTED)
    assert {keys["general.architecture"] for keys in files} == FAMILIES.keys()


@pytest.mark.parametrize("name", [name for name in EXPECTED if "mtp" in EXPECTED[name]])
def test_an_mtp_layer_is_the_originals_and_drafts(name):
    path, expected = CONVERTED / f"{name}.gguf", EXPECTED[name]["mtp"]
    tensors = list_model_tensors(open_folder(str(path)))
    found = {key: checksum(tensors[key].read().floats()) for key in expected}
    assert found == pytest.approx(expected, abs=1e-3)
    params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
    with open_engine(path) as plain, open_engine(path, speculative_algorithm="NEXTN") as drafting:
        replies = [each.generate(PROMPT, params).choices[0] for each in (plain, drafting)]
    assert replies[0].tokens == replies[1].tokens


@pytest.mark.parametrize("name", [name for name in EXPECTED if "adapted" in EXPECTED[name]])
def test_an_adapter_of_the_original_applies_and_is_the_same_one_in_gguf(name):
    with open_engine(CONVERTED / f"{name}.gguf", **EXACT) as engine:
        peft = engine.load_adapter("peft", str(CONVERTED / f"{name}-adapter"))
        converted = engine.load_adapter("gguf", str(CONVERTED / f"{name}-adapter.gguf"))
        assert converted.digest == peft.digest
        assert error(engine, EXPECTED[name]["adapted"], "gguf") < 0.005
        assert error(engine, EXPECTED[name]["adapted"]) > 0.1


def test_an_adapter_with_no_alpha_is_not_scaled_whatever_its_ranks(tmp_path):
    twin = shutil.copytree(CONVERTED / "llama-adapter", tmp_path / "twin")
    config = json.loads((twin / "adapter_config.json").read_text())
    config |= {"lora_alpha": config["r"], "alpha_pattern": config["rank_pattern"]}
    (twin / "adapter_config.json").write_text(json.dumps(config))
    path = edited(tmp_path / "a.gguf", "llama-adapter", {"adapter.lora.alpha": None})
    with open_engine(CONVERTED / "llama.gguf") as engine:
        assert (
            engine.load_adapter("a", str(path)).digest == engine.load_adapter("b", str(twin)).digest
        )


def test_adapters_that_do_not_fit_are_refused_by_name(tmp_path):
    ones = np.ones((2, 16), np.float32)
    cases = {
        "aLoRA is not LoRA": {"keys": {"adapter.alora.invocation_tokens": [1]}},
        "adapter.type = 'vector'": {"keys": {"adapter.type": "vector"}},
        "this is a model": {"name": "llama"},
        "q_proj.lora_A.weight' lacks": {"tensors": {"blk.0.attn_q.weight.lora_b": None}},
        "'blk.0.x.weight.lora_a' is not": {"tensors": {"blk.0.x.weight.lora_a": (ones, Type.F32)}},
        "'output_norm.weight' is not part": {
            "tensors": {"output_norm.weight": (ones[0], Type.F32)}
        },
        "holds NaN": {"tensors": {"output.weight.lora_a": (ones * np.nan, Type.F32)}},
        "module that this model lacks": {"name": "qwen35-adapter"},
    }
    with open_engine(CONVERTED / "llama.gguf") as engine:
        for i, (message, change) in enumerate(cases.items()):
            path = edited(tmp_path / f"{i}.gguf", **{"name": "llama-adapter"} | change)
            with pytest.raises(ModelError, match=message):
                engine.load_adapter("a", str(path))
    with pytest.raises(ModelError, match="this is an adapter; serve its model with --lora-paths"):
        open_engine(CONVERTED / "llama-adapter.gguf")
