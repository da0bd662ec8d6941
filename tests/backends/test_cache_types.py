"""The types of the KV cache, on every backend."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from playhead import EngineError, SamplingParams, Settings
from playhead.backends.contract import DeviceMemory
from playhead.runtime.plan.host import Host
from playhead.runtime.plan.machine import choose_backend
from playhead.runtime.plan.model import configure_model
from playhead.runtime.plan.plan import make_plan
from tests.support.checkpoints import VOCAB, random_ids, save_checkpoint
from tests.support.engines import bits, metric, open_engine
from tests.support.hardware import cpu_kernel_tables, is_interpreted
from tests.support.mtp import save_with_mtp
from tests.support.reference import errors, load_reference, reference_logprobs, scored_reply
from tests.support.speculation import always_draft, speculating

PROMPT = random_ids(300)
LARGE = 2.0**20  # A power of two, so that it changes exponents and no result.
# What each tensor is multiplied by, so that some numbers in attention leave float16's range.
FACTORS = {
    "keys and values": {"k_proj": LARGE, "q_proj": 1 / LARGE, "v_proj": LARGE, "o_proj": 1 / LARGE},
    "queries": {"q_proj": LARGE, "k_proj": 1 / LARGE},
    "latents": {"kv_a_layernorm": LARGE, "kv_b_proj": 1 / LARGE},
}
BACKENDS = [
    *({"cpu_kernels": table} for table in cpu_kernel_tables()),
    {"backend": "torch"},
    {"backend": "triton"},
]

pytestmark = pytest.mark.usefixtures("small_device")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folders = {}
    for case, factors in FACTORS.items():
        folders[case] = folder = tmp_path_factory.mktemp("large")
        if case == "latents":
            save_with_mtp(folder, num_hidden_layers=1, first_k_dense_replace=2)
        else:
            save_checkpoint(folder, num_hidden_layers=1)
        tensors = load_file(folder / "model.safetensors")
        for name, tensor in tensors.items():
            tensor *= factors.get(name.split(".")[-2], 1)
        save_file(tensors, folder / "model.safetensors")
    return folders


@pytest.mark.on_device
@pytest.mark.parametrize("case", FACTORS)
@pytest.mark.parametrize("settings", BACKENDS, ids=str)
def test_a_bfloat16_cache_holds_what_float16_cannot(large, case, settings):
    prompt = PROMPT[:18] if is_interpreted(settings.get("backend")) else PROMPT
    with open_engine(large[case], kv_cache_dtype="bfloat16", **settings) as engine:
        found = errors(load_reference(large[case]), scored_reply(engine, prompt, 2))
    assert found.max() < 0.03
    assert found.mean() < 0.004


@pytest.mark.parametrize("case", ["keys and values", "latents"])
def test_a_float16_cache_that_overflows_fails_the_request(large, case):
    with open_engine(large[case]) as engine, pytest.raises(EngineError, match="not finite"):
        engine.generate(PROMPT[:9], SamplingParams(max_tokens=1))


@pytest.mark.on_device
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("settings", BACKENDS, ids=str)
def test_a_key_that_overflows_float16_is_not_just_skipped(tmp_path, settings):
    """One token's key overflows where every query is a little below zero, so it scores -inf."""
    save_checkpoint(tmp_path, "Qwen2", num_hidden_layers=1)
    tensors, attention = load_file(tmp_path / "model.safetensors"), "model.layers.0.self_attn"
    tensors["model.embed_tokens.weight"][:, 0] = 100 * (torch.arange(VOCAB) == 7)
    tensors[f"{attention}.k_proj.weight"][9, 0] = 2**16
    for half, bias in ((slice(9, None, 20), -1e-4), (slice(19, None, 20), 0)):
        tensors[f"{attention}.q_proj.weight"][half] = 0
        tensors[f"{attention}.q_proj.bias"][half] = bias
    save_file(tensors, tmp_path / "model.safetensors")
    params = SamplingParams(max_tokens=1, seed=1, top_logprobs=2)
    with open_engine(tmp_path, **settings) as engine:
        before = bits(engine.generate([4, 5], params))
        with pytest.raises(EngineError, match="not finite"):
            engine.generate([4, 5, 7, 6], params)
        assert bits(engine.generate([4, 5], params)) == before  # In a page that still has the NaN.


paired = pytest.mark.skipif(
    not any("bf16" in table for table in cpu_kernel_tables()), reason="needs bfloat16 dot products"
)


@paired
@pytest.mark.parametrize(
    "fields",
    [{}, {"head_dim": 144, "num_key_value_heads": 6, "sliding_window": 37}],
    ids=["full", "window"],
)
def test_bfloat16_dot_products_are_the_default_and_give_the_same_bits_in_any_chunks(
    tmp_path, fields
):
    """They take positions two at a time, and the unwritten one of two may hold NaN."""
    save_checkpoint(tmp_path, "Mistral", **{"sliding_window": None} | fields)
    replies = []
    for chunk, threads in ((300, 1), (7, 3), (1, 1)):
        settings = {"chunked_prefill_size": chunk, "threads": threads, "max_running_requests": 1}
        with open_engine(tmp_path, dtype="auto", **settings) as engine:
            assert engine.core.model.plan.layout.cache_dtype == "bfloat16"
            engine.core.model.runner.program.cache[:] = 0x7FC0
            replies.append(scored_reply(engine, PROMPT, 3))
    assert bits(replies[0]) == bits(replies[1]) == bits(replies[2])
    model = load_reference(tmp_path)
    found, exact = errors(model, replies[0]), reference_logprobs(model, PROMPT)
    narrow = model.bfloat16()(torch.tensor([PROMPT])).logits[0].float().log_softmax(-1)
    assert found.mean() < (narrow - exact).abs().mean()


@paired
def test_latents_stay_in_float16_since_no_dot_product_reads_them(large):
    with open_engine(large["latents"], dtype="auto") as engine:
        assert engine.core.model.plan.layout.cache_dtype == "float16"


def test_no_chunk_cache_hit_or_mtp_draft_changes_a_bit_with_bfloat16(large, monkeypatch):
    always_draft(monkeypatch)
    params = SamplingParams(max_tokens=30, seed=1, logit_bias={40: 8, 41: 8}, top_logprobs=3)
    replies = []
    for settings in ({"threads": 1}, speculating("NEXTN", chunked_prefill_size=7, threads=3)):
        with open_engine(large["latents"], kv_cache_dtype="bfloat16", **settings) as engine:
            replies += [bits(engine.generate(PROMPT, params)) for _ in ("cold", "cached")]
    assert metric(engine, "spec_accepted_tokens_total") > 0
    assert replies == [replies[0]] * 4


@pytest.mark.parametrize(
    ("stored", "settings", "expected"),
    [
        (torch.bfloat16, {"device": "cpu", "dtype": "float32"}, "float16"),
        (torch.bfloat16, {"device": "cpu", "cpu_kernels": "baseline"}, "float16"),
        (torch.bfloat16, {"device": "cuda"}, "bfloat16"),
        (torch.float16, {"device": "cuda"}, "float16"),
        (torch.float16, {"device": "mps", "dtype": "bfloat16"}, "bfloat16"),
        (torch.bfloat16, {"device": "cuda", "kv_cache_dtype": "float16"}, "float16"),
    ],
)
def test_auto_is_float16_on_a_cpu_and_the_activations_type_on_a_device(
    tmp_path, stored, settings, expected
):
    settings = Settings(**settings)
    model = configure_model(str(save_checkpoint(tmp_path, dtype=stored)), settings).bind(None)
    backend = choose_backend(settings, Host(1, 1 << 30))
    plan = make_plan(model, settings, backend, DeviceMemory(8 << 30, 8 << 30))
    assert plan.layout.cache_dtype == expected
