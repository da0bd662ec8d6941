"""Scenarios G1 and G5: `--enable-torch-compile` compiles once, and its cache is safe to keep."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from torch._dynamo.utils import counters

from playhead import SamplingParams
from tests.support.adapters import save_adapter
from tests.support.checkpoints import HYBRID, MLA, SMOLLM2, random_ids, save_checkpoint
from tests.support.engines import gated, metric, open_engine
from tests.support.reference import largest_error, load_reference, reference_logprobs, scored_reply
from tests.support.servers import launched

pytestmark = pytest.mark.slow

COMPILED = {"backend": "torch", "enable_torch_compile": True, "disable_cuda_graph_padding": True}


def compilations():
    return counters["stats"]["unique_graphs"]


def replies(engine):
    """The batch shrinks through every size, beside prompts that are cut to fit."""
    with gated(engine):
        streams = [
            engine.stream(
                random_ids(3 + 31 * i, i),
                SamplingParams(max_tokens=3 + i, seed=1, ignore_eos=True, score_prompt=i == 3),
                adapter="x" if i % 3 == 1 else None,
            )
            for i in range(9)
        ]
    return [t[:2] for stream in streams for out in stream for t in out.prompt_scores + out.tokens]


def test_g1_compilations_depend_on_neither_limits_nor_layers_and_end_before_ready(tmp_path, capfd):
    counts = []
    for requests, layers in ((4, 2), (32, 2), (160, 5), (256, 2)):
        folder = save_checkpoint(tmp_path / str(requests), num_hidden_layers=layers)
        adapter, before = save_adapter(folder / "x", folder), compilations()
        settings = {"max_running_requests": requests, "kv_cache_dtype": "float32"}
        with (
            open_engine(folder, **COMPILED, **settings) as engine,
            open_engine(folder, **settings) as cpu,
        ):
            counts.append(compilations() - before)
            for each in (engine, cpu):
                each.load_adapter("x", adapter)
            np.testing.assert_allclose(replies(engine), replies(cpu), atol=1e-4, rtol=0)
            assert compilations() - before == counts[-1]
            assert metric(engine, "padded_tokens_total") == 0
    assert counts == [3] * 4  # Before the first attention, between two, and after the last.


OTHER_LAYERS = {
    "DeepseekV3": MLA | {"num_hidden_layers": 1, "first_k_dense_replace": 0},
    "Qwen3_5": HYBRID
    | {"num_hidden_layers": 1, "layer_types": ["linear_attention"], "use_cache": False},
}


@pytest.mark.parametrize("architecture", OTHER_LAYERS)
def test_latent_attention_experts_and_recurrent_layers_compile_too(tmp_path, architecture):
    folder = save_checkpoint(tmp_path, architecture, **OTHER_LAYERS[architecture])
    with open_engine(folder, kv_cache_dtype="float32", **COMPILED) as engine:
        ready = compilations()
        assert largest_error(load_reference(folder), scored_reply(engine, random_ids(40))) < 0.002
    assert compilations() == ready


RESTART = """
import json, sys
from torch._dynamo.utils import counters
from playhead import Engine, SamplingParams, Settings

for fields in json.loads(sys.argv[2]):
    counters.clear()
    with Engine(sys.argv[1], Settings(backend="torch", max_total_tokens=256, **fields)) as engine:
        reply = engine.generate([*range(5, 25)], SamplingParams(max_tokens=0, score_prompt=True))
    scores = [token.logprob for token in reply.choices[0].prompt_scores]
    print(json.dumps([scores, counters["inductor"]["fxgraph_cache_miss"]]))
"""


def test_g5_a_kept_cache_gives_the_answers_of_an_empty_one(tmp_path):
    folder, cache = save_checkpoint(tmp_path / "model", num_hidden_layers=1), tmp_path / "cache"

    def restart(*changes):
        listed = json.dumps([{"enable_torch_compile": True} | change for change in changes])
        done = subprocess.run(
            [sys.executable, "-c", RESTART, folder, listed],
            env=os.environ | {"PLAYHEAD_CACHE_DIR": str(cache)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return [*map(json.loads, done.stdout.splitlines())], done.stderr

    [[cold, misses]], _ = restart({})
    assert misses == 2
    rounded = {"quantization": "int4"}
    changes = [{}, {"max_running_requests": 3}, rounded, rounded | {"enable_torch_compile": False}]
    (warm, limited, (compiled, _), (interpreted, _)), log = restart(*changes)
    assert warm == limited == [cold, 0]
    assert "damaged" not in log
    np.testing.assert_allclose(compiled, interpreted, atol=1e-3)
    assert np.abs(np.subtract(compiled, cold)).max() > 0.01

    for library in Path(cache).rglob("*.so"):
        os.truncate(library, library.stat().st_size // 2)
    after, log = restart({})
    assert after == [[cold, 2]]
    assert "damaged" in log


@pytest.mark.parametrize("compiled", [False, True])
def test_it_serves_smollm2(compiled):
    flags = ["--enable-torch-compile", "--disable-cuda-graph-padding"] * compiled
    with launched(SMOLLM2, "--backend", "torch", *flags) as server:
        assert ("3 compiled pieces" if compiled else "interpreted") in server.log
        assert ("Compiling" in server.log) == compiled
        ids = [504, 3575, 282, 4649, 314]
        reply = server.client.completions.create(
            model=SMOLLM2, prompt=ids, max_tokens=1, temperature=0, logprobs=1
        )
    expected = reference_logprobs(load_reference(SMOLLM2), ids)[-1].max().item()
    assert reply.choices[0].text == " Paris"
    assert reply.choices[0].logprobs.token_logprobs == [pytest.approx(expected, abs=0.01)]
