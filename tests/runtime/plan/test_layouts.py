"""`playhead plan` for several ranks: their memory, what they send, and the smallest layout."""

import json
import re

import pytest

from playhead.cli.main import main
from tests.runtime.plan.test_plan_command import QWEN2_5_14B
from tests.support.hardware import HAS_NATIVE

LAYERS, WIDTH, LOGITS = 12, 5120, 152064 + 1024
SMALL = {"num_hidden_layers": 2, "vocab_size": 1024, "tie_word_embeddings": False}
# Two ranks cut an expert's 17 groups of 128 columns into 9 and 8.
MOE = SMALL | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
MOE |= {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 17 * 128}
MLA = SMALL | {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}
MLA |= {"num_key_value_heads": 40, "first_k_dense_replace": 2, "max_position_embeddings": 1 << 22}
MLA |= {"n_routed_experts": 0, "q_lora_rank": 1536}
MLA |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "kv_lora_rank": 512}


@pytest.fixture
def plan(tmp_path, capsys):
    def run(flags, memory="80GiB", **fields):
        config = QWEN2_5_14B | {"num_hidden_layers": LAYERS, "quantization_config": None} | fields
        (tmp_path / "config.json").write_text(json.dumps(config))
        device = ["--device", "cuda", "--device-memory", memory] if memory else ["--device", "cpu"]
        failed = main(["plan", str(tmp_path), *device, "--json", *flags.split()])
        out, err = capsys.readouterr()
        return err if failed else json.loads(out)

    return run


def test_stages_divide_the_weights_and_the_cache_and_send_the_residual(plan):
    one, two = (plan(f"--tp-size 2 --pp-size {n} --max-total-tokens 65536") for n in (1, 2))
    first, last = two["stages"]
    assert (first["ranks"], last["ranks"]) == ([2, 3], [0, 1])
    assert last["first_layer"] == 7  # The head is as large as three layers.
    for part in ("weights", "cache"):
        assert first["memory"][part] + last["memory"][part] == one["memory"][part]

    # Two ranks each send half of a gathered row, and the whole of one that is summed.
    row, sent = 2 * WIDTH, [stage["bytes_sent"]["token"] for stage in (first, last)]
    assert sent[0]["within_stage"] == row // 2 + 2 * 7 * row
    assert sent[1]["within_stage"] == 2 * 5 * row + LOGITS
    # The residual, and the last MLP's result, which the next norm's kernel adds to it.
    assert [each["to_next_stage"] for each in sent] == [2 * row, 0]
    step = first["bytes_sent"]["largest_step"]
    assert step == {name: size * two["max_step_tokens"] for name, size in sent[0].items()}


def test_a_model_that_does_not_fit_is_given_the_smallest_layout_that_does(plan):
    said = plan("", "4GiB")
    flags, devices = re.search(r"whole context is (.*), on (\d+) devices", said).groups()
    found = plan(f"{flags} --smallest-layout", "4GiB")
    assert found["full_requests"] > 0
    assert flags == "--tp-size {tp_size} --pp-size {pp_size}".format(**found["smallest_layout"])
    for tp_size in (1, 2, 4):
        if pp_size := (int(devices) - 1) // tp_size:
            smaller = plan(f"--tp-size {tp_size} --pp-size {pp_size}", "4GiB")
            assert "not enough memory" in smaller or not smaller["full_requests"]
    assert "No layout of up to 64 such devices" in plan("", "1GiB")


def test_whole_experts_even_out_the_weights_and_are_suggested_where_only_they_fit(plan):
    flags = "--chunked-prefill-size 256 --context-length 1024 --max-total-tokens 1024"
    sliced, whole = (plan(f"{flags} --tp-size 2 --ep-size {n}", **MOE) for n in (1, 2))
    half_a_group = 2 * 32 * 3 * 64 * WIDTH * 2
    assert sliced["memory"]["weights"] - whole["memory"]["weights"] == half_a_group
    assert sliced["stages"][0]["bytes_sent"] == whole["stages"][0]["bytes_sent"]

    assert not whole["unneeded_flags"]
    assert plan("--tp 2 --ep 2", **SMALL)["unneeded_flags"] == [
        "--ep-size: this model has no experts"
    ]

    one_layer = MOE | {"num_hidden_layers": 1}
    needed = plan(f"{flags} --tp-size 2 --ep-size 2", "3GiB", **one_layer)["memory"]
    mebibytes = (needed["total"] - needed["adapters"] - needed["reserve"] >> 20) + 1024 + 24
    said = plan(flags, f"{mebibytes / 0.97:.0f}MiB", **one_layer)  # The reserve has 3% of it.
    assert "is --tp-size 2 --pp-size 1 --ep-size 2, on 2 devices" in said


def test_a_sharded_cache_holds_more_sends_more_and_is_suggested_for_a_long_context(plan):
    flags = (
        "--tp-size 2 --context-length 8192 --max-total-tokens 65536 --decode-context-parallel-size"
    )
    copied, sharded = (plan(f"{flags} {n}", **MLA) for n in (1, 2))
    assert copied["memory"]["cache"] == 2 * sharded["memory"]["cache"]
    # In each layer a rank sends its 20 heads' queries, and its part of the other 20 heads' results.
    before, after = (each["stages"][0]["bytes_sent"]["token"] for each in (copied, sharded))
    added = after["within_stage"] - before["within_stage"]
    assert added == pytest.approx(2 * 20 * (576 + 512) * 2, rel=0.01)

    said = plan("--chunked-prefill-size 256 --smallest-layout", "4GiB", **MLA)
    assert said["smallest_layout"]["decode_context_parallel_size"] > 1


def test_the_tier_in_host_memory_is_counted(plan):
    flags = "--tp-size 2 --pp-size 2 --max-total-tokens 65536"
    found = plan(f"{flags} --enable-hierarchical-cache --hicache-ratio 3")
    caches = sum(2 * stage["memory"]["cache"] for stage in found["stages"])
    assert found["host_tier"] == {"bytes": 3 * caches, "tokens": 3 * (65536 + 16)}
    assert (found["memory"]["host_tier"], plan(flags)["host_tier"]["bytes"]) == (0, 0)


@pytest.mark.skipif(not HAS_NATIVE, reason="it plans for the cpu backend")
def test_on_a_cpu_the_tier_shares_the_memory_that_is_planned(plan):
    small, huge = (plan(f"--hicache-size {n}", None, **SMALL) for n in (0.01, 1_000_000))
    assert small["memory"]["host_tier"] == small["host_tier"]["bytes"] == 10**7
    assert 10**7 < huge["host_tier"]["bytes"] < huge["memory"]["total"] < huge["available_memory"]
