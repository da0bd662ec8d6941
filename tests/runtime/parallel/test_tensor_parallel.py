"""Real ranks on loopback, against Transformers and PEFT."""

import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from playhead import EngineError, SamplingParams, SettingsError
from playhead.cli.main import main
from playhead.runtime.parallel.handshake import Place, Purpose
from tests.support.adapters import LINEARS, adapted_reference, save_adapter
from tests.support.checkpoints import VOCAB, random_ids, save_checkpoint
from tests.support.engines import assert_nothing_held, bits, gated, metric, open_engine, wait_until
from tests.support.mtp import save_with_mtp
from tests.support.quantised import dequantised_reference
from tests.support.reference import errors, largest_error, load_reference, scored_reply
from tests.support.servers import launched, playhead
from tests.support.speculation import always_draft, speculating

PROMPT = random_ids(40)
TABLES = ["embed_tokens", "lm_head"]
ADAPTERS = {
    "plain": {},
    "dora": {"use_dora": True, "target_modules": [*LINEARS, *TABLES], "vocab": VOCAB + 9},
    "biases": {"bias": "all", "lora_bias": True},
    "saved": {"target_modules": ["up_proj"], "modules_to_save": ["self_attn", "lm_head"]},
    "tokens": {"trainable_token_indices": PROMPT[:3]},
}


def assert_halved(engine, folder, **settings):
    with open_engine(folder, **settings) as whole:
        size = whole.core.model.plan.memory.weights
    assert all(0.45 < share / size < 0.65 for share in engine.core.model.leader.weight_bytes)
    assert metric(engine, "eager_steps_total") == 0 < metric(engine, "graph_replays_total")


def test_a_dense_model_with_each_kind_of_adapter(tmp_path):
    fields = {"attention_bias": True, "tie_word_embeddings": True, "intermediate_size": 251}
    base = save_checkpoint(tmp_path / "base", "Qwen3", **fields)
    with open_engine(base, tp_size=2, chunked_prefill_size=16, max_loaded_loras=2) as engine:
        assert largest_error(load_reference(base), scored_reply(engine, PROMPT)) < 0.03
        for name, options in ADAPTERS.items():
            engine.load_adapter(name, save_adapter(tmp_path / name, base, **options))
        for name, options in ADAPTERS.items():
            reply = scored_reply(engine, [*PROMPT, options.get("vocab", VOCAB) - 1], adapter=name)
            assert (
                largest_error(adapted_reference(base, tmp_path / name, options.get("vocab")), reply)
                < 0.03
            ), name
        assert metric(engine, "adapter_reloads_total") > 0
        assert engine.generate("a", SamplingParams(regex="x[0-9]{9}")).text[1:].isdigit()
        assert_halved(engine, base)
        pid = engine.core.model.leader.processes._children[1].pid
        assert listeners(pid) == 0
    assert not Path(f"/proc/{pid}").exists()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", ["cpu", "torch", "triton"])
def test_an_untied_head_is_divided_by_vocabulary_whatever_an_adapter_does_to_it(tmp_path, backend):
    """With the 1,024 spare ids, rank 0 has the first 1,112 rows and rank 1 has 88."""
    base = save_checkpoint(tmp_path / "base", vocab_size=1200, num_hidden_layers=1)
    tables = {"target_modules": ["up_proj"], "modules_to_save": TABLES}
    adapters = {
        "dora": {"vocab": 1209, "use_dora": True, "target_modules": TABLES},
        "tokens": {"vocab": 1209, "trainable_token_indices": {"lm_head": [7, 1111, 1112, 1208]}},
        "longer": {"vocab": 1230, **tables},
        "shorter": {"vocab": 1100, **tables},
    }
    with open_engine(base, tp_size=2, backend=backend, kv_cache_dtype="float32") as engine:
        assert engine.core.model.plan.layout.graph.projection.modules[0].weight.shape == (1112, 72)
        reply = scored_reply(engine, [5, 1111, 1112, 1199], 1)
        assert largest_error(load_reference(base), reply) < 0.03
        for name, options in adapters.items():
            engine.load_adapter(name, save_adapter(tmp_path / name, base, **options))
            last = options["vocab"] - 1
            reply = scored_reply(engine, [5, 7, min(1112, last), last], 1, name)
            reference = adapted_reference(base, tmp_path / name, options["vocab"])
            assert largest_error(reference, reply) < 0.03, name


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_mla_and_experts_with_an_adapter_and_mtp(tmp_path, monkeypatch, backend):
    always_draft(monkeypatch)
    base, params = (
        tmp_path / "base",
        SamplingParams(max_tokens=30, seed=1, logit_bias={40: 7, 41: 7}),
    )
    save_with_mtp(base, moe_intermediate_size=64, vocab_size=1100)
    targets = {
        "target_modules": ["kv_b_proj", "q_b_proj", "o_proj"],
        "target_parameters": ["experts.down_proj"],
    }
    save_adapter(tmp_path / "x", base, **targets)
    settings = speculating("NEXTN", backend=backend, kv_cache_dtype="float32")
    with open_engine(base, tp_size=2, **settings) as engine:
        engine.load_adapter("x", tmp_path / "x")
        replies = [
            engine.generate(PROMPT, replace(params, score_prompt=True), adapter=a)
            for a in (None, "x")
        ]
        assert metric(engine, "spec_accepted_tokens_total") > 0
        assert_halved(engine, base, **settings)
    assert largest_error(load_reference(base), replies[0]) < 0.03
    assert largest_error(adapted_reference(base, tmp_path / "x"), replies[1]) < 0.03


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_quantised_weights_with_dora(awq, tmp_path, backend):
    save_adapter(
        tmp_path,
        dequantised_reference(awq.plain, awq.folder),
        use_dora=True,
        target_modules=["o_proj", "up_proj"],
    )
    reference = adapted_reference(dequantised_reference(awq.plain, awq.folder), tmp_path)
    with open_engine(awq.folder, tp_size=2, backend=backend) as engine:
        engine.load_adapter("x", tmp_path)
        found = errors(
            reference, scored_reply(engine, PROMPT if backend == "cpu" else PROMPT[:3], 1, "x")
        )
    assert found.mean() < 0.08 if backend == "cpu" else found.max() < 0.03


def test_four_ranks_keep_the_same_bits_alone_and_in_a_crowd(tmp_path, tiny, monkeypatch):
    """Phi-3 stores its projections joined, and here two ranks hold each key head."""
    always_draft(monkeypatch)
    sizes = {"num_attention_heads": 4, "head_dim": 18, "pad_token_id": None}
    base, params = (
        save_checkpoint(tmp_path, "Phi3", **sizes),
        SamplingParams(max_tokens=12, seed=3, top_logprobs=2),
    )
    prompts = [random_ids(5 + 7 * i, i) for i in range(9)]
    with open_engine(
        base,
        tp_size=4,
        quantization="int8",
        chunked_prefill_size=37,
        **speculating("STANDALONE", tiny),
    ) as engine:
        with gated(engine) as gate:
            gate.open()
            crowded = engine.generate_many(prompts, params)
        assert max(map(len, gate.steps)) > 3
        engine.core.loop.flush_cache()
        engine.core.loop.speculator = None
        assert [bits(engine.generate(prompt, params)) for prompt in prompts[::4]] == [
            *map(bits, crowded[::4])
        ]
        assert errors(load_reference(base), scored_reply(engine, PROMPT)).mean() < 0.03
        assert_nothing_held(engine)


def test_a_size_that_does_not_divide_is_refused_with_those_that_do(tiny, capsys):
    with pytest.raises(SettingsError, match=r"6 heads, 2 key heads .*these do: 1, 2, 6$"):
        open_engine(tiny, tp_size=4)
    weights = []
    for ranks in "12":
        main(
            [
                "plan",
                str(tiny),
                "--device",
                "cuda",
                "--device-memory",
                "8GiB",
                "--tp",
                ranks,
                "--json",
            ]
        )
        weights.append(json.loads(capsys.readouterr().out)["memory"]["weights"])
    assert weights[1] == pytest.approx(weights[0] / 2, rel=0.05)


def children(pid):
    listed = (path.read_text().split() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return [int(child) for some in listed for child in some]


def listeners(pid):
    """How many TCP ports the process listens on."""
    held = {os.path.realpath(fd).rpartition("/")[2] for fd in Path(f"/proc/{pid}/fd").iterdir()}
    lines = (line for table in Path("/proc/net").glob("tcp*") for line in table.open())
    rows = (line.split() for line in lines)
    return sum(row[3] == "0A" and f"socket:[{row[9]}]" in held for row in rows)


def test_when_a_rank_on_another_node_dies_requests_fail_and_both_nodes_exit(
    tiny, engine, monkeypatch
):
    monkeypatch.setenv("PLAYHEAD_NODE_SECRET", secret := "only the nodes know this")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = [
            "--tp",
            2,
            "--dtype=float32",
            "--nnodes",
            2,
            "--dist-init-addr",
            f"127.0.0.1:{probe.getsockname()[1]}",
        ]
    long = {"prompt": "a", "n": 64, "max_tokens": 1000, "ignore_eos": True, "stream": True}
    with subprocess.Popen(playhead("serve", tiny, *shared, "--node-rank", 1)) as node:
        try:
            with launched(tiny, *shared) as server:
                reply = server.client.completions.create(
                    model=str(tiny), prompt=PROMPT, temperature=0
                )
                assert (
                    reply.choices[0].text
                    == engine.generate(PROMPT, SamplingParams(max_tokens=16, temperature=0)).text
                )
                assert secret not in server.http.get("/server_info").text + server.log
                [rank] = children(node.pid)
                assert (listeners(server.process.pid), listeners(rank)) == (1, 0)  # HTTP alone.
                with server.http.stream("POST", "/v1/completions", json=long) as response:
                    next(lines := filter(None, response.iter_lines()))
                    os.kill(rank, signal.SIGKILL)
                    *_, error, _ = lines
                assert "error" in json.loads(error.removeprefix("data: "))
                assert (server.process.wait(30), node.wait(30)) == (1, 1)
                assert "rank 1 has gone" in server.process.stderr.read()
        finally:
            node.kill()


def test_no_rank_outlives_a_server_that_is_killed(tiny):
    with launched(tiny, "--tp", 2) as server:
        [pid] = children(server.process.pid)
        server.process.kill()
    stat = Path(f"/proc/{pid}/stat")
    wait_until(lambda: not stat.exists() or ") Z" in stat.read_text())


def test_requests_fail_when_a_rank_is_lost_though_its_collective_never_ends(tiny):
    """As with a host that has vanished: the rank is frozen, and only the idle connection breaks."""
    with open_engine(tiny, tp_size=2) as engine, ThreadPoolExecutor(1) as pool:
        leader = engine.core.model.leader
        [child] = leader.processes._children.values()
        child.send_signal(signal.SIGSTOP)
        reply = pool.submit(engine.generate, "a")
        wait_until(
            lambda: engine.core.loop.admission.unfinished and engine.core.loop.scheduler.running
        )
        leader._channels[Place(Purpose.LIFE, 1)].socket.shutdown(socket.SHUT_RD)
        with pytest.raises(EngineError, match="rank 1 has gone"):
            reply.result(60)
        child.kill()
