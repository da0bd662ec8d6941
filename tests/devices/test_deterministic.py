"""With --enable-deterministic-inference, the Triton kernels give the same bits in any bucket."""

import pytest

from playhead import SamplingParams
from tests.support.adapters import save_adapter
from tests.support.checkpoints import MLA, random_ids, save_checkpoint
from tests.support.engines import gated, open_engine
from tests.support.hardware import ON_GPU

pytestmark = [pytest.mark.on_device, pytest.mark.slow, pytest.mark.usefixtures("tensor_cores")]

PARAMS = SamplingParams(max_tokens=2, seed=1, ignore_eos=True, top_logprobs=3)
MODELS = {
    "dense": ("Qwen3", {"intermediate_size": 512}),  # Enough inputs for a sum to be split.
    "mla and experts": ("DeepseekV3", MLA | {"first_k_dense_replace": 0}),
}
LENGTH, CHUNKS = (700, (1024, 96)) if ON_GPU else (37, (64, 16))


def replies(folder, adapter, dtype, **settings):
    """One request's tokens: alone, after a cache hit, and in a crowd that is cut into chunks."""
    prompt, found = random_ids(LENGTH), []
    settings |= {"dtype": dtype, "kv_cache_dtype": dtype}  # A narrower cache hides last bits.
    for chunk in CHUNKS:
        with open_engine(
            folder, backend="triton", chunked_prefill_size=chunk, **settings
        ) as engine:
            engine.load_adapter("x", adapter)
            crowd = [] if chunk == CHUNKS[0] else [random_ids(n, n) for n in (3, LENGTH // 4)]
            for _ in range(1 if crowd else 2):
                with gated(engine):
                    others = [engine.stream(ids, PARAMS) for ids in crowd]
                    stream = engine.stream(prompt, PARAMS, adapter="x")
                found.append([token for output in stream for token in output.tokens])
                assert all(map(list, others))
    return found


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"][: 1 + ON_GPU])
@pytest.mark.parametrize("model", MODELS)
def test_a_request_has_the_same_bits_in_any_company(tmp_path, model, dtype):
    architecture, fields = MODELS[model]
    folder = save_checkpoint(tmp_path / "model", architecture, **fields)
    adapter = save_adapter(tmp_path / "x", folder, target_modules=["o_proj"])
    alone, *others = replies(folder, adapter, dtype=dtype, enable_deterministic_inference=True)
    assert others == [alone, alone]


def test_without_the_flag_the_bits_differ(tmp_path):
    architecture, fields = MODELS["dense"]
    folder = save_checkpoint(tmp_path / "model", architecture, **fields)
    adapter = save_adapter(tmp_path / "x", folder, target_modules=["o_proj"])
    # Unquantised, the linears would be the vendor's, which some CPUs sum in one order anyway.
    alone, *others = replies(folder, adapter, dtype="float32", quantization="int8")
    assert others != [alone, alone]
