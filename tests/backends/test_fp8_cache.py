"""The FP8 KV cache, against Transformers with a cache that `torch.float8_e4m3fn` rounds."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache

from playhead import EngineError, ModelError, SamplingParams
from playhead.backends.torch.cache import from_cached, to_cached
from playhead.cli.main import main
from playhead.graph.ops import Attention
from tests.support.checkpoints import MLA, VOCAB, random_ids, save_checkpoint
from tests.support.engines import bits, open_engine
from tests.support.hardware import cpu_kernel_tables, is_interpreted
from tests.support.reference import errors, load_reference, scored_reply
from tests.support.speculation import speculating

FP8 = {"kv_cache_dtype": "fp8_e4m3", "dtype": "float32", "max_running_requests": 2}
WINDOW = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
# By layer, for keys and for values. The smallest saturate, and the largest leave subnormals.
BY_HEAD = [([0.003, 0.02], [40.0, 0.011]), ([0.7, 30.0], [0.004, 1.3])]
BY_LAYER = [([0.003], [40.0]), ([0.7], [0.004])]
ONE = [(keys, keys) for keys, _ in BY_LAYER]
MODELS = {
    "windows": ("Ministral", WINDOW, BY_HEAD),
    "latents": ("DeepseekV3", MLA | {"first_k_dense_replace": 2}, ONE),
}
BACKENDS = [
    *({"cpu_kernels": table} for table in cpu_kernel_tables()),
    {"backend": "torch"},
    pytest.param({"backend": "triton"}, marks=pytest.mark.slow),
]

pytestmark = pytest.mark.usefixtures("small_device")


def rounding(folder, scales):
    """Returns the folder's model, as a function whose keys and values are rounded."""
    model = load_reference(folder)

    class Rounding(DynamicCache):
        def update(self, keys, values, layer, *args, **kwargs):
            by_head = (torch.tensor(own)[:, None, None] for own in scales[layer])
            keys, values = (
                (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
                for x, scale in zip((keys, values), by_head, strict=True)
            )
            return super().update(keys, values, layer, *args, **kwargs)

    return lambda ids: model(ids, cache=Rounding(config=model.config))


def add_scales(folder, scales, names=("k_scale", "v_scale")):
    tensors = load_file(file := folder / "model.safetensors")
    tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith("_scale")}
    for layer, pair in enumerate(scales):
        for name, own in zip(names, pair, strict=False):
            shape = (-1, 1, 1) if len(own) > 1 else ()
            tensors[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor(own).view(shape)
    save_file(tensors, file)
    fields = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(fields))
    return folder


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    return {
        name: add_scales(save_checkpoint(tmp_path_factory.mktemp("fp8"), kind, **fields), scales)
        for name, (kind, fields, scales) in MODELS.items()
    }


def assert_rounded_alike(folder, scales, length=70, **settings):
    """A number on the edge between two of FP8's may go either way, so the median is held tight."""
    with open_engine(folder, chunked_prefill_size=23, **FP8 | settings) as engine:
        reply = scored_reply(engine, random_ids(length), 2)
    found = errors(rounding(folder, scales), reply)
    assert found.median() < 1e-4
    assert found.max() < 0.05
    assert errors(load_reference(folder), reply).median() > 0.003


@pytest.mark.on_device
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("settings", BACKENDS, ids=str)
def test_logprobs_match_transformers_with_its_cache_rounded(scaled, model, settings, monkeypatch):
    monkeypatch.setattr("playhead.backends.triton.tiles.ABSORBED_SPAN", 16)
    length = 25 if is_interpreted(settings.get("backend")) else 70
    assert_rounded_alike(scaled[model], MODELS[model][2], length, **settings)


@pytest.mark.parametrize(
    ("names", "scales"),
    [
        (("k_proj.k_scale", "v_proj.v_scale"), BY_LAYER),
        (("k_scale", "v_scale"), BY_LAYER),
        (("kv_scale",), ONE),
        ((), [([1.0], [1.0])] * 2),
    ],
    ids=["modelopt", "compressed-tensors", "old", "none"],
)
def test_each_stored_form_of_the_scales_is_applied(scaled, tmp_path, names, scales):
    folder = add_scales(shutil.copytree(scaled["windows"], tmp_path / "model"), scales, names)
    assert_rounded_alike(folder, scales, 30, kv_cache_dtype="fp8")


@pytest.mark.slow
def test_each_rank_takes_its_own_heads_scales(scaled):
    assert_rounded_alike(scaled["windows"], BY_HEAD, tp_size=2)


def test_a_draft_model_has_its_own_scales(scaled):
    settings = speculating("STANDALONE", scaled["latents"])
    with open_engine(scaled["windows"], **FP8, **settings) as engine:
        layout = engine.core.model.plan.draft
    found = [op.cache_scales for op in layout.ops if isinstance(op, Attention)]
    assert layout.cache_dtype == "fp8_e4m3"
    assert found == [pytest.approx(keys) for keys, _ in ONE]


@pytest.mark.parametrize("bad", [[0.0], [-1.0], [float("nan")], [1.0] * 3], ids=str)
def test_a_bad_scale_is_refused_by_name_only_if_it_is_needed(scaled, tmp_path, bad):
    folder = add_scales(shutil.copytree(scaled["windows"], tmp_path / "model"), [([1.0], bad)])
    with pytest.raises(ModelError, match=r"layers.0.self_attn.v_scale' must hold one positive"):
        open_engine(folder, **FP8)
    with open_engine(folder) as engine:
        assert engine.core.model.plan.layout.cache_dtype != "fp8_e4m3"


def test_pytorchs_form_rounds_every_float16_as_float8_e4m3fn_does():
    x = torch.arange(1 << 16).short().view(torch.float16).float()
    expected = x.where(x.isfinite(), torch.nan).clamp(-448, 448).to(torch.float8_e4m3fn)
    found = from_cached(to_cached(x, torch.uint8))
    torch.testing.assert_close(found, expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.on_device
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("settings", BACKENDS, ids=str)
def test_a_key_that_is_not_finite_fails_its_request_alone(tmp_path, settings):
    save_checkpoint(tmp_path, num_hidden_layers=1)
    tensors = load_file(file := tmp_path / "model.safetensors")
    tensors["model.embed_tokens.weight"][:, 0] = 100 * (torch.arange(VOCAB) == 7)
    tensors["model.layers.0.self_attn.k_proj.weight"][9, 0] = 3e38
    save_file(tensors, file)
    params = SamplingParams(max_tokens=1, seed=1, top_logprobs=2)
    with open_engine(tmp_path, **FP8, **settings) as engine:
        before = bits(engine.generate([4, 5], params))
        with pytest.raises(EngineError, match="not finite"):
            engine.generate([4, 5, 7, 6], params)
        assert bits(engine.generate([4, 5], params)) == before


def test_the_plan_holds_twice_the_tokens_in_each_spelling(scaled, capsys):
    def plan(dtype):
        flags = ["--json", "--max-total-tokens", "4096", "--kv-cache-dtype", dtype]
        assert main(["plan", str(scaled["windows"]), "--backend", "torch", *flags]) == 0
        report = json.loads(capsys.readouterr().out)
        return report["kv_cache_dtype"], report["memory"]["cache"]

    _, whole = plan("float16")
    assert {plan(each) for each in ("fp8", "fp8_e4m3", "fp8_ds_mla")} == {("fp8_e4m3", whole // 2)}


def test_the_prefix_cache_of_each_type_has_its_own_root(scaled):
    roots = set()
    for dtype in ("float16", "fp8", "fp8_e4m3"):
        with open_engine(scaled["windows"], kv_cache_dtype=dtype) as engine:
            roots.add(engine.core.model.identity)
    assert len(roots) == 2
