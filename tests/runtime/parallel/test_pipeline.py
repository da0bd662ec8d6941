"""Real pipeline stages, against one process. tests/test_composition.py has more of its pairs."""

import json
import os
import signal
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from playhead import SamplingParams, SettingsError
from playhead.cli.main import main
from tests.runtime.parallel.test_tensor_parallel import ADAPTERS, children, listeners
from tests.support.adapters import save_adapter
from tests.support.checkpoints import random_ids, save_checkpoint
from tests.support.engines import assert_nothing_held, bits, gated, metric, open_engine, wait_until
from tests.support.families import save_family
from tests.support.servers import launched
from tests.support.two_hosts import on_two_hosts
from tests.support.vision import chat, picture, save_vision, tower_in_process

slow = pytest.mark.slow
PROMPTS = [random_ids(5 + 13 * i, i) for i in range(6)]
# The penalties and the first stage both read the tokens that the last stage draws.
PARAMS = SamplingParams(
    max_tokens=20,
    seed=3,
    top_logprobs=2,
    frequency_penalty=0.4,
    repetition_penalty=1.2,
    ignore_eos=True,
    score_prompt=True,
)


def replies(folder, prompts=PROMPTS, params=PARAMS, **settings):
    with open_engine(folder, **settings) as engine:
        found = engine.generate_many(prompts, params)
        assert_nothing_held(engine)
        return [*map(bits, found)]


@pytest.mark.parametrize(
    ("family", "stages"),
    [
        ("glm5_next", 3),  # Hyper-connections, a shared selection and a stage with no pages.
        pytest.param("gemma4", 4, marks=slow),  # Shared keys and values, and per-layer inputs.
        pytest.param("deepseek_v4", 3, marks=slow),  # Pooled keys, and experts by token id.
        pytest.param("nemotron_h", 5, marks=slow),  # Stages with no state at all.
    ],
)
def test_a_stage_for_each_layer_gives_the_bits_of_one_process(tmp_path, family, stages):
    save_family(tmp_path, family)
    settings = {"dtype": "auto", "max_images": 0}
    staged = replies(tmp_path, pp_size=stages, chunked_prefill_size=24, **settings)
    assert staged == replies(tmp_path, **settings)


@slow
def test_stages_of_ranks_give_the_bits_of_those_ranks_with_each_kind_of_adapter(tmp_path):
    base = save_checkpoint(
        tmp_path / "base", "Qwen3", attention_bias=True, tie_word_embeddings=True
    )
    for name, options in ADAPTERS.items():
        save_adapter(tmp_path / name, base, **options)
    found = []
    for stages in (1, 2):
        with open_engine(base, tp_size=2, pp_size=stages, max_loaded_loras=2) as engine:
            for name in ADAPTERS:
                engine.load_adapter(name, tmp_path / name)
            streams = [engine.stream(PROMPTS[2], PARAMS, adapter=a) for a in (None, *ADAPTERS)]
            found.append([[token for out in each for token in out.tokens] for each in streams])
            ranks = [child.pid for child in engine.core.model.leader.processes._children.values()]
            assert not any(map(listeners, ranks))
        assert not any(Path(f"/proc/{pid}").exists() for pid in ranks)
    assert found[0] == found[1]


@slow
def test_images_reach_the_first_stage(tmp_path):
    save_vision(tmp_path, "qwen3_5")
    prompts = [chat("a", picture(1), "b"), chat(picture(2), picture(3))]
    params = SamplingParams(max_tokens=8, seed=1)
    with tower_in_process():
        staged = replies(tmp_path, prompts, params, pp_size=2, chunked_prefill_size=16)
        assert staged == replies(tmp_path, prompts, params)


@slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "settings",
    [{"backend": "torch", "dtype": "bfloat16", "disable_cuda_graph": True}, {"backend": "triton"}],
    ids=str,
)
def test_the_device_backends_give_the_bits_of_one_process(tmp_path, settings):
    kinds = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
    save_checkpoint(tmp_path, "Ministral", **kinds)
    job = PROMPTS[:1], SamplingParams(max_tokens=2, seed=1, top_logprobs=2)
    assert replies(tmp_path, *job, pp_size=2, **settings) == replies(tmp_path, *job, **settings)


def test_steps_in_flight_share_the_streams_and_blocks_go_out_and_in(tmp_path):
    """The stages have two layers and one, so their blocks differ in size."""
    save_checkpoint(tmp_path, num_hidden_layers=3)
    params = SamplingParams(max_tokens=30, temperature=0, ignore_eos=True)
    with open_engine(tmp_path, pp_size=2, max_total_tokens=1024) as engine:
        loop, in_flight = engine.core.loop, []
        with gated(engine) as gate:
            run = gate._run

            def note(*step):
                in_flight.append(loop.scheduler.in_flight)
                return run(*step)

            gate._run = note
            streams = [engine.stream(random_ids(20, i), params) for i in range(8)]
            gate.open()
            first, *_ = [[token for out in each for token in out.tokens] for each in streams]
        seats = [{span.seat for span in step} for step in gate.steps[10:50]]
        assert set(in_flight[10:50]) == {2}
        assert all(len(a) == 4 and not a & b for a, b in pairwise(seats))
        assert metric(engine, "eager_steps_total") == 0
        assert_nothing_held(engine)

        store, blocks = engine.core.model.runner.program.blocks, range(1, 65)
        contents = store.read(blocks)()
        sizes = [stage.layout.blocks.size for stage in engine.core.model.plan.stages]
        assert (contents.shape[1], sizes[0]) == (sum(sizes), 2 * sizes[1])
        store.write(blocks, np.zeros_like(contents))
        assert not store.read(blocks)().any()
        store.write(blocks, contents)
        again = engine.generate(random_ids(20), params)
        assert (again.cached_tokens, list(again.choices[0].tokens)) == (16, first)


def test_more_stages_than_layers_are_refused(tiny):
    with pytest.raises(SettingsError, match="--pp-size 3 is more than this model's 2 layers"):
        open_engine(tiny, pp_size=3)


@slow
def test_a_dead_stage_ends_the_server_with_its_cause_and_no_stray_process(tmp_path):
    """The first stage dies. The second loses it too, and must not be taken for the cause."""
    save_checkpoint(tmp_path, num_hidden_layers=3)
    long = {"prompt": "a", "n": 64, "max_tokens": 1000, "ignore_eos": True, "stream": True}
    with launched(tmp_path, "--pipeline-parallel-size", 3) as server:
        assert server.http.get("/server_info").json()["pp_size"] == 3
        ranks = children(server.process.pid)
        with server.http.stream("POST", "/v1/completions", json=long) as response:
            next(lines := filter(None, response.iter_lines()))
            os.kill(ranks[1], signal.SIGKILL)
            *_, error, _ = lines
        assert "rank 2 has gone: it was killed by SIGKILL" in error
        assert server.process.wait(30) == 1
    assert not any(Path(f"/proc/{pid}").exists() for pid in ranks)


@slow
def test_stages_serve_front_ends_and_a_frozen_one_ends_the_server(tiny, engine):
    alone = engine.generate("the fox", SamplingParams(max_tokens=16, temperature=0))
    flags = "--pp-size=2", "--api-server-count=1", "--dtype=float32", "--watchdog-timeout=6"
    with launched(tiny, *flags) as server:
        reply = server.post("/v1/completions", prompt="the fox", temperature=0, logprobs=0)
        logprobs = reply.json()["choices"][0]["logprobs"]["token_logprobs"]
        assert logprobs == [token.logprob for token in alone.choices[0].tokens]
        started = children(server.process.pid)
        [rank] = [p for p in started if b"follower" in Path(f"/proc/{p}/cmdline").read_bytes()]
        os.kill(rank, signal.SIGSTOP)
        assert (
            "rank 1 has gone: it has been silent" in server.post("/v1/completions", prompt="a").text
        )
        assert server.process.wait(30) == 1
    wait_until(lambda: not any(Path(f"/proc/{pid}").exists() for pid in started))


@slow
def test_generate_writes_the_replies_of_one_process(tiny, tmp_path):
    fields = {"max_tokens": 9, "seed": 1, "logprobs": 0}
    lines = [{"custom_id": str(i), "prompt": each, **fields} for i, each in enumerate(PROMPTS)]
    (source := tmp_path / "in.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
    found = []
    for stages in "12":
        output = tmp_path / f"{stages}.jsonl"
        files = "--input", str(source), "--output", str(output)
        assert not main(["generate", str(tiny), *files, "--pp-size", stages])
        records = map(json.loads, output.read_text().splitlines())
        found.append({each["custom_id"]: each["response"]["body"]["choices"] for each in records})
    assert found[0] == found[1]
    assert len(found[0]) == len(PROMPTS)


@slow
def test_stages_on_two_hosts(tmp_path):
    """Ranks 0 and 1 are in one network namespace, and 2 and 3 in another."""
    save_checkpoint(tmp_path, num_hidden_layers=4)
    found = on_two_hosts(tmp_path, "--pp-size=4")
    with open_engine(tmp_path) as engine:
        alone = engine.generate("the fox", SamplingParams(max_tokens=16, temperature=0))
    assert found["logprobs"] == [token.logprob for token in alone.choices[0].tokens]
    assert "rank 3 has gone: its process has ended, on node 1" in found["log"]
    assert found["exits"] == [1, 1]
