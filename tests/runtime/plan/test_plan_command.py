"""`playhead plan`, and the buckets."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import pytest

from playhead.cli.main import main
from playhead.runtime.plan.cache import CacheSizer, Pool
from playhead.step import Capacity
from tests.support.adapters import save_adapter
from tests.support.checkpoints import MLA, edit_json
from tests.support.engines import open_engine

QWEN2_5_14B = {
    "architectures": ["Qwen2ForCausalLM"],
    "vocab_size": 152064,
    "hidden_size": 5120,
    "intermediate_size": 13824,
    "num_hidden_layers": 48,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "torch_dtype": "float16",
    "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128},
}
GIB = 1 << 30


@pytest.fixture
def config_only(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN2_5_14B))
    return str(tmp_path)


@pytest.fixture
def plan(config_only, capsys):
    def run(flags="", memory="80GiB"):
        device = ["--device", "cuda", "--device-memory", memory]
        assert main(["plan", config_only, *device, "--json", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("flags", "mebibytes"),
    [
        ("--device cpu", 600),
        ("--device cpu --tp-size 2", 300),
        ("--device cpu --dp-size 2", 0),
        ("--device cuda", 0),
    ],
)
def test_front_end_processes_come_out_of_the_hosts_memory(plan, flags, mebibytes):
    alone, beside = (plan(f"{flags} --api-server-count {count}")["memory"] for count in (0, 3))
    assert beside["reserve"] - alone["reserve"] == mebibytes << 20
    assert (beside["cache"] < alone["cache"]) == bool(mebibytes)


def test_it_needs_no_weights_no_tokenizer_no_device_and_no_pytorch(config_only):
    program = (
        "import sys; sys.modules.update(torch=None, triton=None); "
        "from playhead.cli.main import main; sys.exit(main())"
    )
    flags = ["--device", "cuda", "--device-memory", "80GiB", "--port", "1", "--lora-paths", "a=b"]
    text = subprocess.check_output(
        [sys.executable, "-c", program, "plan", config_only, *flags], text=True
    )
    for said in ("Weights", "Cache", "Adapters", "Arena", "8,192  the default for 80.0 GiB"):
        assert said in text


WINDOWS = {"use_sliding_window": True, "sliding_window": 1024, "max_window_layers": 8}
HYBRID = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "head_dim": 256,
    "num_key_value_heads": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
}


def groups(found):
    return [(each["kind"], each["layers"], each["blocks"]) for each in found["cache_groups"]]


def test_windows_are_a_group_that_lets_more_requests_fit(plan, config_only, tmp_path, capsys):
    without = plan()
    edit_json(tmp_path / "config.json", **WINDOWS)
    found = plan()
    assert (groups(without), groups(found)) == (
        [("full", 48, 1)],
        [("full", 8, 1), ("window", 40, 5)],
    )
    assert found["cache_tokens"] == pytest.approx(without["cache_tokens"], rel=0.001)
    assert found["full_requests"] == found["cache_blocks"] // (2048 + 5 * 65)
    assert found["full_requests"] > 5 * without["full_requests"]
    main(["plan", config_only, "--device", "cuda", "--device-memory", "80GiB"])
    assert "  window of 1,024      2,560 KiB  for each 16 tokens: 40 ops" in capsys.readouterr().out


def test_recurrent_states_cap_the_requests_and_come_on_top_of_the_tokens_asked_for(plan, tmp_path):
    edit_json(tmp_path / "config.json", **HYBRID)
    found = plan(memory="40GiB")
    [_, (kind, _, blocks)] = groups(found)
    state = 36 * 4 * (48 * 128 * 128 + 3 * 128 * (2 * 16 + 48))
    assert (kind, blocks) == ("recurrent", -(-state // found["block_bytes"]))
    many = plan("--max-running-requests 512", "40GiB")
    assert many["max_running_requests"] == many["cache_blocks"] // (blocks + 1) < 512

    found = plan("--max-total-tokens 4096 --max-running-requests 4")
    assert (found["cache_tokens"], found["longest_request"]) == (4096, 4096)
    assert found["cache_blocks"] == 256 + 4 * 4 * blocks  # Each has room for three snapshots.
    assert found["concurrency"] == {"1024": 4, "8192": 0}


@pytest.fixture
def hybrid_draft(tmp_path):
    """The flags for a draft model with recurrent layers."""
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 32}
    (draft := tmp_path / "draft").mkdir()
    (draft / "config.json").write_text(json.dumps(QWEN2_5_14B | HYBRID | sizes))
    return f"--speculative-algorithm STANDALONE --speculative-draft-model-path {draft}"


@pytest.mark.parametrize(
    ("flags", "memory", "most"), [("", "24GiB", 24), ("--gpu-memory-utilization 0.3", "80GiB", 24)]
)
def test_a_draft_models_states_keep_to_the_memory_that_is_left(
    plan, hybrid_draft, flags, memory, most
):
    found = plan(f"--max-total-tokens 4096 {hybrid_draft} {flags}", memory)
    assert found["cache_tokens"] == 4096
    assert (most - 0.2) * GIB < found["memory"]["total"] <= most * GIB


def test_a_hybrid_and_its_draft_model_keep_to_a_share_that_the_tokens_asked_for_exceed(
    plan, hybrid_draft, tmp_path
):
    dense = QWEN2_5_14B | {"hidden_size": 1280, "intermediate_size": 512, "head_dim": 128}
    (tmp_path / "draft/config.json").write_text(json.dumps(dense))
    edit_json(tmp_path / "config.json", **HYBRID)
    found = plan(f"--max-total-tokens 100000 --gpu-memory-utilization 0.5 {hybrid_draft}")
    assert found["memory"]["total"] <= 40 * GIB


def test_a_draft_models_pool_holds_a_request_however_small_the_models_is():
    paged = Capacity(16, 16, 4, 64, 1)
    hybrid = replace(paged, state_blocks=100)
    sizer = CacheSizer(Pool(paged, 1 << 20), Pool(hybrid, 1 << 10), None, share_prefixes=True)
    assert sizer.draft_blocks(8, 9 << 20, own_memory=True) == hybrid.blocks_for(1)


def test_the_memory_adds_up(plan):
    found = plan()
    *parts, total = found["memory"].values()
    linears = 48 * 5120 * (2 * 5120 + 2 * 1024 + 3 * 13824)
    weights = linears * (0.5 + 4 / 128) + 2 * 152064 * 5120 * 2
    assert found["memory"]["weights"] == pytest.approx(weights, rel=0.005)
    assert found["memory"]["cache"] == (found["cache_tokens"] + 16) * 48 * 2 * 1024 * 2
    assert 79.9 * GIB < sum(parts) == total <= 80 * GIB


@pytest.mark.parametrize(
    ("memory", "tokens"),
    [("19GiB", 2048), ("20GiB", 4096), ("64GB", 4096), ("80GiB", 8192), ("180GiB", 16384)],
)
def test_defaults_follow_the_memory_and_bound_the_padding(plan, memory, tokens):
    found = plan(memory=memory)
    buckets = found["buckets"]
    assert found["max_step_tokens"] == buckets[-1] == tokens
    assert buckets[:7] == [1, 2, 4, 8, 12, 16, 24]
    assert found["max_running_requests"] in buckets
    assert all(
        larger - (smaller + 1) < max(8, smaller / 8) for smaller, larger in pairwise(buckets)
    )


@pytest.mark.parametrize(
    ("flags", "tokens", "requests", "rule"),
    [
        ("--chunked-prefill-size 203 --max-running-requests 13", 203, 13, "--chunked-prefill-size"),
        ("--cuda-graph-max-bs 100", 8192, 100, "the default"),
        ("--cuda-graph-max-bs-decode 100 --max-running-requests 300", 8192, 300, "the default"),
        ("--cuda-graph-max-bs-prefill 10000", 10000, 256, "--cuda-graph-max-bs-prefill"),
        (
            "--cuda-graph-max-bs-prefill 100 --chunked-prefill-size 4096",
            100,
            100,
            "-max-bs-prefill",
        ),
        (
            "--cuda-graph-max-bs-prefill 4096 --max-total-tokens 3000",
            3000,
            256,
            "--max-total-tokens",
        ),
    ],
)
def test_limits_derive_from_the_buckets(plan, flags, tokens, requests, rule):
    found = plan(flags)
    assert (found["max_step_tokens"], found["max_running_requests"]) == (tokens, requests)
    assert found["buckets"][-1] == tokens
    assert requests in found["buckets"] or requests == 300
    assert rule in found["rules"]["max_step_tokens"]


@pytest.mark.parametrize(
    ("flags", "buckets"),
    [
        ("--cuda-graph-bs 9 3 --cuda-graph-bs-prefill 700 50", [3, 9, 50, 700]),
        (
            "--disable-cuda-graph-padding --max-num-seqs 2 --cuda-graph-max-bs 160 "
            "--chunked-prefill-size 20",
            [1, 2, 8, 16, 20],
        ),
        ("--cuda-graph-bs-decode 3 --chunked-prefill-size 30", [3, 8, 16, 24, 30]),
        (
            "--disable-cuda-graph-padding --max-num-seqs 6 --cuda-graph-bs-prefill 9",
            [*range(1, 7), 9],
        ),
    ],
)
def test_listed_buckets_replace_the_defaults(plan, flags, buckets):
    assert plan(flags)["buckets"] == buckets


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--device cuda --device-memory 8GiB", "not enough memory: 9.5 GiB weights +"),
        ("--device mps --backend triton", "no kernels for --device mps"),
        ("--reasoning-parser nonesuch", "--reasoning-parser nonesuch: must be one of"),
        ("--cuda-graph-bs 4 0", "--cuda-graph-bs 0: must be from 1"),
    ],
)
def test_what_serve_would_refuse_is_refused(config_only, capsys, flags, said):
    assert main(["plan", config_only, *flags.split()]) == 1
    assert said in capsys.readouterr().err


def write(name, content):
    return lambda folder: (folder / name).write_text(content)


def remove(name):
    return lambda folder: (folder / name).unlink()


def pickled(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def with_another_draft(folder):
    draft = shutil.copytree(folder, folder.parent / "draft")
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    edit_json(draft / "tokenizer.json", model=tokenizer["model"] | {"merges": []})


def with_an_adapter(folder):
    save_adapter(folder.parent / "adapter", folder)


SVDQUANT = '{"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4_SVD"}}'


@pytest.mark.parametrize(
    ("change", "flags", "said"),
    [
        (
            write("hf_quant_config.json", SVDQUANT),
            "",
            "hf_quant_config.json: quantization.quant_algo",
        ),
        (write("quantize_config.json", '{"bits": 3}'), "", "quantize_config.json: bits"),
        (write("quant_config.json", '{"version": "GEMV"}'), "", "quant_config.json: version"),
        (write("quantization_config.json", '{"quant_method": "exl3"}'), "", "exl3"),
        (write("quanto_qmap.json", "{}"), "", "quanto_qmap.json"),
        (lambda f: edit_json(f / "config.json", quantization={"bits": 4}), "", "MLX"),
        (write("adapter_config.json", "{}"), "", "adapter_config.json is beside"),
        (pickled, "", "Only safetensors"),
        (remove("tokenizer.json"), "", "tokenizer.json is missing"),
        (write("tokenizer.json", "{}"), "", "tokenizer.json"),
        (write("chat_template.jinja", "{% if"), "", "chat template"),
        (write("generation_config.json", '{"eos_token_id": "end"}'), "", "eos_token_id"),
        (None, "--tool-call-parser nonesuch", "--tool-call-parser"),
        (None, "--chat-template absent.jinja", "absent.jinja"),
        (None, "--lora-paths a=x a=y", "given twice"),
        (None, "--lora-paths a=./absent", "no such folder"),
        (with_an_adapter, "--lora-paths a=adapter --lora-target-modules q_proj", "leaves out"),
        (with_another_draft, "--speculative-draft-model-path draft", "its tokenizer is not"),
    ],
)
def test_plan_refuses_in_the_words_of_serve(folder, capsys, monkeypatch, change, flags, said):
    monkeypatch.chdir(folder.parent)
    monkeypatch.setattr("logging.basicConfig", lambda **options: None)
    if change:
        change(folder)
    errors = []
    for command in ("plan", "serve"):
        arguments = [command, str(folder), "--port=0", "--max-total-tokens=64", *flags.split()]
        assert main(arguments) == 1
        errors.append(capsys.readouterr().err.splitlines()[-1])
    assert said in errors[0]
    assert errors[0] == errors[1]


def test_model_optimizers_own_file_is_planned_as_fp8(plan, tmp_path):
    edit_json(tmp_path / "config.json", remove=["quantization_config"])
    skipped = ["lm_head", "model.layers.0.*"]
    fields = {"quantization": {"quant_algo": "FP8", "exclude_modules": skipped}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(fields))
    layer = 5120 * (2 * 5120 + 2 * 1024 + 3 * 13824)
    weights = 47 * layer + 2 * (layer + 2 * 152064 * 5120)
    assert plan()["memory"]["weights"] == pytest.approx(weights, rel=0.005)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--cpu-kernels baseline", "--cpu-kernels"),
        ("--speculative-eagle-topk 1", "the flags for speculation"),
        ("--enable-deterministic-inference --device cpu", "--enable-deterministic-inference"),
        ("--speculative-ngram-max-match-window-size 4", "the flags for speculation"),
    ],
)
def test_a_flag_that_changes_nothing_is_named(plan, flags, said):
    assert [note.partition(":")[0] for note in plan(flags)["unneeded_flags"]] == [said]


@pytest.mark.parametrize("backend", ["cpu", "torch", "triton"])
@pytest.mark.parametrize("source", ["the tensors", "config.json"])
def test_serve_runs_on_the_same_plan(folder, capsys, backend, source):
    settings = {"backend": backend, "device_memory": GIB, "max_total_tokens": None}
    with open_engine(folder, dtype="auto", **settings) as engine:
        served = engine.core.model.plan
    if source == "config.json":
        (folder / "model.safetensors").unlink()
    main(["plan", str(folder), "--backend", backend, "--device-memory", "1GiB", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert found["weights_from"] == source
    assert found["memory"] == vars(served.memory) | {"total": served.memory.total}
    assert found["buckets"] == list(served.layout.capacity.buckets)


def test_the_largest_rank_sets_room_aside_for_one_adapter_unless_more_are_asked_for(plan):
    one = plan("--max-lora-rank 256", "16GiB")["memory"]["adapters"]
    assert one == pytest.approx(48 * 256 * 2 * (9 * 5120 + 2 * 1024 + 3 * 13824), rel=0.001)
    assert plan("--max-lora-rank 256 --max-loras 8")["memory"]["adapters"] == pytest.approx(
        8 * one, rel=0.001
    )


@pytest.mark.parametrize(
    ("flags", "tokens", "costs"),
    [
        ("--chunked-prefill-size 4096", 4096, False),
        ("--chunked-prefill-size 16384", 8192, True),
        ("--chunked-prefill-size 16384 --cuda-graph-max-bs-prefill 16384", 16384, False),
        ("--chunked-prefill-size 16384 --cuda-graph-max-bs-prefill 2048", 2048, True),
        ("--chunked-prefill-size 16384 --max-total-tokens 5000", 5000, True),
    ],
)
def test_the_prefill_ceiling_of_an_mla_model_and_the_price_of_raising_it(
    plan, tmp_path, flags, tokens, costs
):
    edit_json(
        tmp_path / "config.json",
        **MLA | {"architectures": ["DeepseekV3ForCausalLM"], "num_attention_heads": 6},
    )
    found, raised = (
        plan(flags),
        plan("--chunked-prefill-size 16384 --cuda-graph-max-bs-prefill 16384"),
    )
    assert found["max_step_tokens"] == found["buckets"][-1] == tokens
    now, then = (
        sum(each["memory"][part] for part in ("arena", "step", "graphs"))
        for each in (found, raised)
    )
    assert found["bytes_to_raise_ceiling"] == (then - now if costs else 0)


def test_a_token_costs_every_matrix_but_the_embedding_and_its_keys_and_values(plan):
    report = plan()
    width, layers, table = 5120, 48, 152064 * 5120
    cached = 1024 * layers * 2 * 8 * 128 * 2
    matrices = table + layers * width * (2 * width + 2 * 8 * 128 + 3 * 13824)
    assert report["decode_cost"] == {
        "length": 1024,
        "bytes": pytest.approx(report["memory"]["weights"] - 2 * table + cached, rel=1e-3),
        "operations": 2 * matrices + layers * 1024 * 4 * width,
    }
