"""Each quantised format against its own library, and the integer kernels against Transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from playhead import ModelError, Settings, SettingsError
from playhead.backends.cpu import _native
from playhead.backends.device.sizes import weight_bytes
from playhead.runtime.plan.model import configure_model
from tests.support.checkpoints import edit_json, random_ids, save_checkpoint
from tests.support.engines import bits, open_engine
from tests.support.quantised import (
    AWQ,
    GPTQ,
    dequantised_reference,
    held_weights,
    pack_with_auto_round,
    pack_with_compressed_tensors,
    save_packable,
    unpacked_weights,
)
from tests.support.reference import errors, load_reference, scored_reply

TABLES = _native.runnable_kernels()
PROMPT = random_ids(90)

AUTO_ROUND = {
    "awq": AWQ,
    "awq-96": AWQ | {"group_size": 96},
    "awq-24": AWQ | {"group_size": 24},
    "awq-whole": AWQ | {"group_size": -1},
    "gptq": GPTQ,
    "gptq-v2": GPTQ | {"checkpoint_format": "gptq_v2"},
    "gptq-sym": GPTQ | {"sym": True, "group_size": -1},
    "gptq-desc-act": GPTQ | {"desc_act": True, "group_size": 48},
    "gptq-8": GPTQ | {"bits": 8, "desc_act": True},
}
FLOAT = {"layout": "float-quantized", "type": "float", "num_bits": 8}
PACKED = {"layout": "pack-quantized", "strategy": "group", "group_size": 32}
COMPRESSED = {
    "w4a16": PACKED | {"num_bits": 4},
    "w4a16-zeros": PACKED | {"num_bits": 4, "symmetric": False},
    "w8a16": PACKED | {"num_bits": 8, "strategy": "channel", "group_size": None},
    "w8a16-zeros": PACKED | {"num_bits": 8, "symmetric": False},
    "w8-plain": {"layout": "int-quantized", "num_bits": 8, "strategy": "channel"},
    "fp8-tensor": FLOAT | {"strategy": "tensor"},
    "fp8-channel": FLOAT | {"strategy": "channel"},
    "fp8-block": FLOAT | {"strategy": "block", "block_structure": [64, 128]},
}
FORMATS = [*AUTO_ROUND, *COMPRESSED, "fp8"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantised")
    source = save_packable(root / "source")
    pack_with_auto_round((source, root / name, config) for name, config in AUTO_ROUND.items())
    for name, options in COMPRESSED.items():
        pack_with_compressed_tensors(source, root / name, **options)

    # DeepSeek's and Qwen's spelling of the same blocks.
    fp8 = shutil.copytree(root / "fp8-block", root / "fp8")
    edit_tensors(fp8, lambda t: {k.replace("_scale", "_scale_inv"): v for k, v in t.items()})
    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [64, 128]}
    edit_json(fp8 / "config.json", quantization_config=config)
    return root


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize(
    "settings", [*({"cpu_kernels": t} for t in TABLES), {"backend": "torch"}], ids=str
)
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.sampled
def test_each_format_unpacks_to_the_values_of_its_library(root, name, settings):
    with open_engine(root / name, **settings) as engine:
        held = held_weights(engine)
    source = load_file(root / "source/model.safetensors")
    # A device keeps a zero point in its scale's last byte, which these float32 scales use.
    rtol = 2**-15 if "backend" in settings and name in ("w4a16-zeros", "w8a16-zeros") else 0
    for key, expected in unpacked_weights(root / name).items():
        assert not torch.equal(expected, source[key].float())
        torch.testing.assert_close(held[key], expected, rtol=rtol, atol=0, msg=key)


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.sampled
def test_each_format_matches_transformers_and_no_batch_shape_changes_a_bit(root, name, table):
    replies, dtype = [], "float32" if "fp8" in name else "auto"
    for chunk, threads in [(512, 2), (1, 1), (2, 2), (3, 1), (7, 5)]:
        settings = {"chunked_prefill_size": chunk, "threads": threads, "cpu_kernels": table}
        with open_engine(root / name, kv_cache_dtype="float32", dtype=dtype, **settings) as engine:
            replies.append(scored_reply(engine, PROMPT))
    assert all(bits(reply) == bits(replies[0]) for reply in replies)
    found = errors(dequantised_reference(root / "source", root / name), replies[0])
    assert found.max() < 1e-4 if "fp8" in name else found.mean() < 0.02


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_matches_transformers_on_the_backends_for_devices(root, name, backend):
    with open_engine(root / name, backend=backend, kv_cache_dtype="float32") as engine:
        reply = scored_reply(engine, PROMPT[: 2 if backend == "triton" else None], max_tokens=0)
    assert errors(dequantised_reference(root / "source", root / name), reply).max() < 1e-4


@pytest.mark.parametrize("name", FORMATS)
def test_a_config_alone_tells_how_weights_are_packed(root, name):
    configured = configure_model(str(root / name), Settings())
    expected, bound = (configured.bind(w).graph for w in (None, configured.open_weights()))
    sizes = [[*map(weight_bytes, each.weights())] for each in (expected, bound)]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.01)  # Scales may happen to fit in 16 bits.


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize(("kind", "noise"), [("int8", 0.006), ("int4", 0.085)])
def test_a_checkpoint_is_quantised_at_load_whatever_its_sizes(tiny, table, kind, noise):
    with open_engine(tiny, quantization=kind, cpu_kernels=table, dtype="float32") as engine:
        in_blocks = held_weights(engine)  # test_arithmetic.py has the errors of rotated weights.
    with open_engine(tiny, quantization=kind, cpu_kernels=table) as engine:
        held, reply = held_weights(engine), scored_reply(engine, PROMPT)
        assert kind in engine.summary["Model"]
    reference = load_reference(tiny)
    for name, weight in in_blocks.items():
        exact = reference.state_dict()[name]
        limit = noise if "_proj" in name else 0.006
        assert limit / 2 < (weight - exact).norm() / exact.norm() < limit, name
    reference.load_state_dict(held, strict=False)
    assert errors(reference, reply).mean() < 0.02


def test_quantised_weights_stay_packed(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 4096, "num_attention_heads": 8}
    folder, held = save_checkpoint(tmp_path, **sizes), {}
    for kind in ("auto", "int8", "int4"):
        with open_engine(folder, quantization=kind) as engine:
            held[kind] = engine.core.model.plan.memory.weights
    assert 8 < 16 * held["int8"] / held["auto"] < 8.7  # A scale for each row, or for each block.
    assert 16 * held["int4"] / held["auto"] == pytest.approx(4.5, abs=0.2)


@pytest.mark.parametrize(
    ("name", "file", "fields"),
    [
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "sym": False}),
    ],
)
def test_older_layouts_give_the_same_bits(root, tmp_path, name, file, fields):
    older = shutil.copytree(root / name, tmp_path / name)
    edit_json(older / "config.json", remove=["quantization_config"])
    (older / file).write_text("\ufeff" + json.dumps(fields, indent=1), newline="\r\n")
    edit_tensors(older, lambda t: t | {"model.layers.0.mlp.up_proj.bias": torch.zeros(288)})
    if name == "gptq":
        (older / "model.safetensors").rename(older / "gptq_model-4bit-32g.safetensors")
    with open_engine(older, quantization=f"{name}_marlin") as a, open_engine(root / name) as b:
        assert bits(scored_reply(a, PROMPT)) == bits(scored_reply(b, PROMPT))


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("awq", {"version": "gemv"}),
        ("awq", {"bits": 3}),
        ("awq", {"quant_method": "bitsandbytes"}),
        ("gptq", {"bits": 2}),
        ("gptq", {"checkpoint_format": "marlin"}),
        ("gptq", {"dynamic": {".*down_proj": {"bits": 8}}}),
        ("w4a16", {"format": "mxfp6-pack-quantized"}),
        ("w4a16", {"transform_config": {"config_groups": {}}}),
        ("fp8", {"fmt": "e5m2"}),
        ("fp8", {"weight_block_size": [0, 1]}),
    ],
    ids=str,
)
def test_what_cannot_be_applied_is_refused_by_name(root, tmp_path, name, fields):
    folder = shutil.copytree(root / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=config | fields)
    with pytest.raises(ModelError, match=f"quantization_config.{next(iter(fields))} = "):
        open_engine(folder)


@pytest.mark.parametrize(
    ("name", "part", "change", "problem"),
    [
        ("awq", "qzeros", None, "is missing"),
        ("awq", "scales", lambda t: t[1:], "config.json implies"),
        ("awq", "scales", lambda t: t / 0, "not finite"),
        ("gptq-desc-act", "g_idx", None, "desc_act needs it"),
        ("gptq", "g_idx", lambda t: t + 1, "has no scale"),
        ("w4a16-zeros", "weight_zero_point", None, "is missing"),
        ("w4a16", "weight_scale", lambda t: t[:, 1:], "does not fit"),
        ("fp8", "weight", lambda t: (t.view(torch.uint8) | 0x7F).view(t.dtype), "NaN"),
    ],
)
def test_a_damaged_tensor_is_refused_by_name(root, tmp_path, name, part, change, problem):
    folder = shutil.copytree(root / name, tmp_path / name)
    key = f"model.layers.1.mlp.down_proj.{part}"
    tensors = load_file(folder / "model.safetensors")
    old = tensors.pop(key)
    edit_tensors(folder, lambda _: tensors | ({key: change(old).contiguous()} if change else {}))
    with pytest.raises(ModelError, match=f"{key}.*{problem}"):
        open_engine(folder)


@pytest.mark.parametrize(
    ("name", "asked", "problem"),
    [
        ("awq", "gptq", "in awq form"),
        ("awq", "int4", "in awq form"),
        ("source", "awq", "not quant"),
    ],
)
def test_a_flag_that_contradicts_the_checkpoint_is_refused(root, name, asked, problem):
    with pytest.raises(SettingsError, match=problem):
        open_engine(root / name, quantization=asked)


@pytest.mark.parametrize("in_config", [None, {}, {"quant_algo": "FP8"}], ids=str)
def test_model_optimizers_fp8_is_read_wherever_it_is_declared(root, tmp_path, in_config):
    folder = shutil.copytree(root / "fp8-tensor", tmp_path / "model")
    scales = {"mlp.up_proj.input_scale": 2.0, "self_attn.k_proj.k_scale": 3.0}
    scales = {f"model.layers.0.{name}": torch.tensor(value) for name, value in scales.items()}
    edit_tensors(folder, lambda tensors: tensors | scales)
    marked = None if in_config is None else in_config | {"quant_method": "modelopt"}
    edit_json(folder / "config.json", quantization_config=marked)
    if not in_config:
        fields = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": fields}))
    reference = dequantised_reference(root / "source", root / "fp8-tensor")
    with open_engine(folder, kv_cache_dtype="float32") as engine:
        assert errors(reference, scored_reply(engine, PROMPT)).max() < 0.002


@pytest.mark.parametrize("cache", [None, "FP8"])
def test_model_optimizers_export_with_no_quantised_weight_is_served(engine, folder, cache):
    fields = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": cache}}
    (folder / "hf_quant_config.json").write_text(json.dumps(fields))
    if cache:
        scale = {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(3.0)}
        edit_tensors(folder, lambda tensors: tensors | scale)
    with open_engine(folder) as exported:
        assert bits(scored_reply(exported, PROMPT)) == bits(scored_reply(engine, PROMPT))


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("awq", {"version": "GEMM", "backend": "autoawq", "do_fuse": False, "format": "gemm"}),
        ("awq", {"modules_to_not_convert": None, "exllama_config": None, "fuse_max_seq_len": None}),
        ("gptq", {"damp_percent": 0.01, "use_exllama": True, "exllama_config": {"version": 1}}),
        ("gptq", {"dynamic": None, "pack_dtype": "int32", "lm_head": False, "meta": {"v2": False}}),
        ("fp8", {"activation_scheme": "dynamic", "scale_fmt": "ue8m0"}),
        ("fp8", {"weight_block_size": "64x128"}),
        ("w4a16", {"sparsity_config": {}, "transform_config": {}, "kv_cache_scheme": None}),
        ("w4a16", {"quant_method": "compressed_tensors", "quantization_status": "frozen"}),
        ("source", {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}),
    ],
    ids=str,
)
def test_a_quantisers_bookkeeping_changes_nothing(root, tmp_path, name, fields):
    folder = shutil.copytree(root / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text()).get("quantization_config", {})
    edit_json(folder / "config.json", quantization_config=config | fields)
    with open_engine(folder) as edited, open_engine(root / name) as plain:
        assert bits(scored_reply(edited, PROMPT)) == bits(scored_reply(plain, PROMPT))
