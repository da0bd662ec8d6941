"""The start-up check of the Triton kernels: it finds planted faults, and only those."""

import re
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from playhead import Settings, SettingsError
from playhead.backends.contract import DeviceMemory
from playhead.backends.triton import recording
from playhead.backends.triton.launches import KernelLaunch
from playhead.backends.triton.self_check.run import SelfCheck
from playhead.backends.triton.self_check.trial import Comparison
from playhead.runtime.plan.host import read_host
from playhead.runtime.plan.machine import choose_backend
from playhead.runtime.plan.model import configure_model
from playhead.runtime.plan.plan import make_plan
from tests.support.checkpoints import HYBRID, MLA, random_ids, save_checkpoint, save_tokenizer
from tests.support.devices import Peak
from tests.support.drafters import specforge_eagle3, zlab_dflash2
from tests.support.encoders import save_encoder, save_modules
from tests.support.engines import ENGINE_DEFAULTS, open_engine
from tests.support.families import load_family, random_family, save_family
from tests.support.hardware import ON_GPU
from tests.support.mtp import save_with_mtp
from tests.support.quantised import save_quantised
from tests.support.reference import largest_error, load_reference, scored_reply
from tests.support.speculation import speculating
from tests.support.streams import GlmMtp, edit_text_config

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
DENSE = SMALL | {"attention_bias": True, "use_sliding_window": True, "sliding_window": 200}
DENSE |= {"max_window_layers": 0}
LATENT = MLA | SMALL | {"num_key_value_heads": 2, "first_k_dense_replace": 0}
RECURRENT = HYBRID | {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
RECURRENT |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
MAMBA = {"hybrid_override_pattern": "M", "num_hidden_layers": 1, "n_groups": 1}
MAMBA |= {"mamba_num_heads": 2, "mamba_head_dim": 10, "ssm_state_size": 20}


@pytest.fixture(autouse=True)
def _checked_at_start(monkeypatch, tmp_path):
    """The interpreter has nothing to compile, and checks nothing unless it is taken for a GPU."""
    monkeypatch.setenv("PLAYHEAD_CACHE_DIR", str(tmp_path / "cache"))
    if not ON_GPU:
        monkeypatch.setattr(recording, "INTERPRETED", False)
        monkeypatch.setattr(recording, "_compile", lambda *given: None)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @cache
    def model(name):
        folder = tmp_path_factory.mktemp("model") / name
        if name == "dense":
            return save_checkpoint(folder, "Qwen3", **DENSE)
        if name == "recurrent":
            return save_checkpoint(folder, "Qwen3_5", **RECURRENT)
        if name == "glm5_next":
            return save_family(folder, name)
        if name == "mamba":
            return save_checkpoint(folder, "NemotronH", **MAMBA)
        if name == "streams":
            GlmMtp(load_family(save_family(folder, "glm5_next"), "glm5_next"), True).add_to(folder)
            edit_text_config(folder, num_nextn_predict_layers=1, index_share_for_mtp_iteration=True)
            return folder
        if name == "by token":
            return save_family(folder, "deepseek_v4")
        if name == "sparse":
            layer = {"num_hidden_layers": 1, "layer_types": ["compressed_sparse_attention"]}
            random_family("deepseek_v4", mlp_layer_types=["moe"], **layer).save_pretrained(folder)
            save_tokenizer(folder)
            return folder
        if name == "indexed":
            random_family("deepseek_v32", num_hidden_layers=1).save_pretrained(folder)
            save_tokenizer(folder)
            return folder
        if name == "scaled":
            return save_checkpoint(folder, "Granite", residual_multiplier=0.3, **SMALL)
        if name == "int4":
            return save_quantised(model("dense"), folder, "int4")
        save_with_mtp(folder, **LATENT)
        return folder

    return model


def start(folder, tokens=4, **settings):
    buckets = {"cuda_graph_bs": (min(4, tokens),), "cuda_graph_bs_prefill": (tokens,)}
    return open_engine(folder, backend="triton", **buckets | settings)


def check_only(monkeypatch, *kinds):
    """Leaves out the other kinds of op, which the interpreter would take seconds over."""
    check = SelfCheck._check

    def chosen(self, part, index, variant):
        if type(part.ops[index]).__name__ in kinds:
            check(self, part, index, variant)

    monkeypatch.setattr(SelfCheck, "_check", chosen)


def plant(monkeypatch, kernel, fault):
    """`fault` takes a launch of the kernel, and returns the one to run in its place, or None."""
    call = KernelLaunch.__call__

    def faulty(launch):
        if launch := fault(launch) if launch.kernel.fn.__name__ == kernel else launch:
            call(launch)

    monkeypatch.setattr(KernelLaunch, "__call__", faulty)


def skipped(launch):
    return None


def changed(name, change):
    def fault(launch):
        arguments = launch.arguments
        return replace(launch, arguments={**arguments, name: change(arguments[name])})

    return fault


def last_row_lost(launch):
    return replace(launch, grid=(launch.grid[0] - 1, *launch.grid[1:]))


def in_tall_tiles(fault):
    return lambda launch: fault(launch) if launch.arguments["TILE_ROWS"] > 16 else launch


def zeroed(name):
    return changed(name, lambda held: held if held is None else torch.zeros_like(held))


# name: the model, the tokens of its largest step, the op, the kernel, and its fault
FAULTS = {
    "no embedding": ("dense", 4, "Embed", "embed", last_row_lost),
    "another epsilon": ("dense", 4, "RmsNorm", "rms_norm", changed("EPS", lambda _: 0.3)),
    "a norm's adapter": ("dense", 4, "RmsNorm", "rms_norm", zeroed("adapters")),
    "no zero points": ("int4", 4, "Linear", "tiled_linear", changed("HAS_ZEROS", lambda _: False)),
    "no bias": ("int4", 4, "Linear", "tiled_linear", zeroed("bias")),
    "one tile alone": ("int4", 24, "Linear", "tiled_linear", in_tall_tiles(last_row_lost)),
    "no LoRA": ("dense", 4, "Linear", "expand", zeroed("shrunk")),
    "GELU for SiLU": ("dense", 4, "Gated", "gated", changed("GELU", lambda _: True)),
    "another factor": (
        "scaled",
        4,
        "Elementwise",
        "elementwise",
        changed("LOW", lambda _: (1,) * 3),
    ),
    "no RoPE": ("dense", 4, "RotaryAttention", "rope_and_store", zeroed("token_positions")),
    "another slot": ("dense", 4, "RotaryAttention", "rope_and_store", zeroed("token_slots")),
    "another page": ("dense", 4, "RotaryAttention", "attend", zeroed("page_table")),
    "a lost key": ("dense", 24, "RotaryAttention", "attend", changed("FIRST_KEY", lambda _: 1)),
    "no window": ("dense", 8, "RotaryAttention", "attend", changed("WINDOW", lambda _: 140)),
    "no merge": ("dense", 4, "RotaryAttention", "merge_pieces", skipped),
    "another row": ("dense", 4, "TakeRows", "take_rows", zeroed("row_tokens")),
    "no penalty": ("dense", 4, "Sample", "count_tokens", skipped),
    "other noise": ("dense", 4, "Sample", "race_block", zeroed("row_keys")),
    "other pairs": ("latent", 4, "FusedRope", "rope", changed("INTERLEAVED", lambda was: not was)),
    "no latent": ("latent", 4, "LatentAttention", "store_latent", last_row_lost),
    "no expansion": ("latent", 288, "ExpandedAttention", "expand_latents", zeroed("key_weights")),
    "no router": ("latent", 4, "RouterLinear", "tiled_linear", skipped),
    "no groups": ("latent", 4, "Route", "route", changed("KEPT_GROUPS", lambda _: 4)),
    "lost items": ("latent", 4, "Grouped", "list_items", skipped),
    "an expert's adapter": ("latent", 4, "Grouped", "patch_item", skipped),
    "an expert's weight": ("latent", 4, "Combine", "combine", zeroed("weights")),
    "a short ring": ("recurrent", 4, "Conv", "convolve", changed("RING", lambda was: was - 1)),
    "no new state": ("recurrent", 4, "DeltaRule", "scan_steps", changed("state_to", torch.neg)),
    "no log": ("recurrent", 4, "DeltaRule", "scan_log", skipped),
    "another decay": ("recurrent", 24, "DeltaRule", "delta_solve", zeroed("a")),
    "other steps": ("mamba", 24, "Mamba2", "mamba_chunks", zeroed("a")),
    "no drafter's keys": ("dense", 4, "FillPages", "rope_and_store", skipped),
    "another shift": ("dense", 4, "Shift", "shift", changed("BY", lambda was: -was)),
    "no predecessor": ("dense", 4, "ChoosePath", "walk_path", zeroed("predecessors")),
    "no Sinkhorn": (
        "streams",
        4,
        "ReadStreams",
        "read_streams",
        changed("ITERATIONS", lambda _: 1),
    ),
    "no gates": ("streams", 4, "WriteStreams", "mix_streams", zeroed("gates")),
    "no selection": ("streams", 4, "KeepSelection", "keep_selection", zeroed("states")),
    "another token": ("by token", 4, "Route", "route", zeroed("history")),
    "no shift": ("indexed", 4, "LayerNorm", "layer_norm", zeroed("bias")),
    "no tail": ("indexed", 4, "StoreKeys", "store_keys", zeroed("tail")),
    "no bias by place": ("sparse", 4, "Pool", "pool", zeroed("bias")),
    "no open group": ("sparse", 4, "Pool", "save_in_ring", skipped),
    "no scores": ("indexed", 4, "Select", "score_keys", zeroed("weights")),
    "other keys": ("indexed", 4, "SparseAttention", "attend_sparse", zeroed("selection")),
    "no sinks": ("sparse", 4, "SparseAttention", "attend_sparse", zeroed("sinks")),
    "nothing kept": ("latent", 4, "SaveHidden", "save_in_ring", skipped),
    "nothing recalled": ("latent", 4, "PreviousHidden", "previous_hidden", zeroed("states")),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_stops_the_start_and_names_its_op(models, monkeypatch, tmp_path, name):
    model, tokens, op, kernel, fault = FAULTS[name]
    check_only(monkeypatch, op)
    plant(monkeypatch, kernel, fault)
    drafts = (
        speculating("NEXTN", speculative_num_steps=1)
        if op in ("SaveHidden", "PreviousHidden", "KeepSelection")
        else {}
    )
    if op in ("FillPages", "Shift", "ChoosePath"):
        drafts = speculating("DFLASH", zlab_dflash2([0], windows=[11]).save(tmp_path / "drafter"))
    if kernel == "scan_log":
        drafts = speculating("NGRAM", speculative_num_draft_tokens=3)
    with pytest.raises(SettingsError, match=rf"^Triton's {op}\b.*; use --backend torch$"):
        start(models(model), tokens, dtype="bfloat16", **drafts)


def state(program):
    held = {"cache": program.cache, "seen": program.body._frame.seen, **program.link.tensors}
    held |= {f"host {name}": torch.from_numpy(a) for name, a in program.buffers.arrays.items()}
    return {name: each.flatten().view(torch.uint8).clone() for name, each in held.items()}


def compiled_form(launch):
    constants = (p for p in launch.arguments.items() if p[0].isupper() or p[1] is None)
    return launch.kernel.fn.__name__, *constants


@pytest.mark.on_device
def test_it_runs_just_the_kernels_that_steps_will_and_leaves_no_trace(models, monkeypatch):
    launched, call, checks = set(), KernelLaunch.__call__, []
    with monkeypatch.context() as patch:
        patch.setattr(SelfCheck, "run", lambda check, shown: checks.append(check))
        engine = start(models("dense"), 24, dtype="float32", kv_cache_dtype="float32")
    with engine:
        program = engine.core.model.runner.program
        program.cache.normal_()
        before = state(program)
        with monkeypatch.context() as patch:
            patch.setattr(
                KernelLaunch, "__call__", lambda k: (launched.add(compiled_form(k)), call(k))
            )
            checks[0].run(False)
        torch.testing.assert_close(state(program), before)
        reply = scored_reply(engine, random_ids(3), max_tokens=1)
    assert largest_error(load_reference(models("dense")), reply) < 1e-4
    parts = program.body, program.head
    recorded = (each for p in parts for variant in p.variants for each in p.launches(variant))
    assert launched == {compiled_form(each) for each in recorded if isinstance(each, KernelLaunch)}


def test_only_a_pass_is_remembered_and_only_for_the_same_shapes_and_types(models, monkeypatch):
    check_only(monkeypatch, "Gated")
    for passed in (False, False, True):
        if passed:
            start(models("dense"), dtype="float16").close()
        with monkeypatch.context() as patch:
            plant(patch, "gated", skipped)
            if passed:
                start(models("dense"), dtype="float16", max_total_tokens=9000).close()
            with pytest.raises(SettingsError, match="Triton's Gated"):
                start(models("dense"), dtype="bfloat16" if passed else "float16")


def test_an_op_with_no_case_of_its_own_passes_by_its_pytorch_form(models, monkeypatch, tmp_path):
    check_only(monkeypatch, "Elementwise")
    start(models("scaled"), dtype="bfloat16").close()
    assert [*(tmp_path / "cache").glob("*/checked/*")]


@pytest.mark.slow
@pytest.mark.on_device
@pytest.mark.parametrize(
    ("model", "kinds"),
    [
        ("streams", ["ReadStreams", "WriteStreams", "KeepSelection", "Select", "SparseAttention"]),
        ("by token", ["ReadStreams", "Route", "FusedRope"]),
    ],
)
def test_the_ops_of_hyper_connected_models_pass_in_16_bits(
    models, monkeypatch, tmp_path, model, kinds
):
    check_only(monkeypatch, *kinds)
    drafts = speculating("NEXTN", speculative_num_steps=1) if model == "streams" else {}
    start(models(model), dtype="bfloat16", **drafts).close()
    assert [*(tmp_path / "cache").glob("*/checked/*")]


@pytest.mark.slow
@pytest.mark.on_device
def test_an_encoders_ops_pass_in_16_bits(monkeypatch, tmp_path):
    check_only(monkeypatch, "AddPlaces", "Attention", "Elementwise", "PoolRows", "Emit")
    folder = save_encoder(tmp_path / "encoder", num_hidden_layers=1)
    save_modules(folder, {"pooling_mode": ["cls", "max", "weightedmean"]})
    start(folder, 16, dtype="bfloat16").close()
    assert [*(tmp_path / "cache").glob("*/checked/*")]


@pytest.mark.slow
@pytest.mark.on_device
def test_a_rank_with_the_later_experts_passes_only_if_it_clears_the_others(models, monkeypatch):
    check_only(monkeypatch, "Grouped")
    sizes = {"cuda_graph_bs": (4,), "cuda_graph_bs_prefill": (4,), "max_total_tokens": 256}
    settings = Settings(**ENGINE_DEFAULTS | sizes | {"backend": "triton"}, tp_size=2, ep_size=2)
    spec = replace(configure_model(str(models("latent")), settings), rank=1)
    backend, weights = choose_backend(settings, read_host()), spec.open_weights()
    backend.open()
    layout = make_plan(spec.bind(weights), settings, backend, DeviceMemory(8 << 30, 8 << 30)).layout

    def check():
        backend.record(layout, weights.read, lambda *collective: None).get_ready(False)

    with monkeypatch.context() as patch:
        plant(patch, "clear_item", skipped)
        with pytest.raises(SettingsError, match=r"Triton's Grouped of .*experts\.4\.down_proj"):
            check()
    check()


def test_the_smallest_limits_leave_room_for_it(models):
    limits = {"max_running_requests": 1, "context_length": 2, "max_total_tokens": 16}
    with start(models("dense"), 1, **limits) as engine:
        assert engine.core.model.plan.layout.capacity.blocks == 2


@pytest.mark.slow
@pytest.mark.parametrize(("model", "cache"), [("sparse", "auto"), ("indexed", "fp8_e4m3")])
def test_sparse_attention_passes(models, monkeypatch, tmp_path, model, cache):
    check_only(monkeypatch, "LayerNorm", "StoreKeys", "Pool", "Select", "SparseAttention")
    start(models(model), 16, dtype="bfloat16", kv_cache_dtype=cache).close()
    assert [*(tmp_path / "cache").glob("*/checked/*")]


@pytest.mark.slow
def test_a_model_that_drafts_passes(models, tmp_path):
    start(models("latent"), dtype="bfloat16", **speculating("NEXTN")).close()
    assert [*(tmp_path / "cache").glob("*/checked/*")]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["EAGLE3", "DFLASH"])
def test_a_trained_drafters_ops_pass(models, monkeypatch, tmp_path, method):
    own = ("FillPages", "Shift", "WidenLogits", "ChoosePath")
    check_only(monkeypatch, *own, *["RotaryAttention"] * (method == "DFLASH"))
    drafter = specforge_eagle3([0]) if method == "EAGLE3" else zlab_dflash2([0], windows=[11])
    settings = speculating(method, drafter.save(tmp_path / "drafter"))
    start(models("scaled"), 8, dtype="bfloat16", **settings).close()
    assert [*(tmp_path / "cache").glob("*/checked/*")]


@pytest.mark.slow
def test_it_takes_a_small_part_of_the_reserve_however_large_a_matrix(tmp_path, monkeypatch):
    """The head is 200 MiB in float32, and a bucket's logits are 50. No kernel is run."""
    folder = save_checkpoint(tmp_path, hidden_size=256, vocab_size=200_000, **SMALL)
    run, mismatch, counted = SelfCheck.run, Comparison.mismatch, Peak()

    def counting(check, shown):
        with counted:
            run(check, shown)

    monkeypatch.setattr(SelfCheck, "run", counting)
    monkeypatch.setattr(KernelLaunch, "__call__", skipped)
    monkeypatch.setattr(Comparison, "mismatch", lambda each: mismatch(each) and None)
    start(folder, 64, dtype="bfloat16").close()
    assert 16 << 20 < counted.peak < 128 << 20


def with_outliers(folder):
    """As trained weights have: dead and huge rows, huge columns, and large gains and biases."""
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.ndim == 2:
            tensor *= 0.3
            tensor[1] *= 1e-6
            tensor[3] *= 100
            tensor[:, 5] *= 50
        elif re.search("norm|proj", name):
            tensor[2::7] *= 300 if name.endswith("bias") else 30
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.slow
@pytest.mark.on_device
@pytest.mark.parametrize(
    ("fields", "tokens", "dtype", "quantised", "cache_dtype"),
    [
        (DENSE, 40, "bfloat16", None, "bfloat16"),
        (DENSE, 8, "float32", None, "bfloat16"),
        (DENSE, 8, "bfloat16", "int4", "float16"),
        (DENSE, 8, "bfloat16", None, "fp8_e4m3"),
        (DENSE, 8, "float16", "int8", "float16"),
        (DENSE | {"hidden_size": 256}, 144 if ON_GPU else 8, "bfloat16", "fp8", "bfloat16"),
        (LATENT, 288 if ON_GPU else 8, "float16", "int4", "float16"),
        (LATENT, 288, "bfloat16", None, "bfloat16"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else None,
)
def test_rounding_raises_no_alarm(
    tmp_path, monkeypatch, fields, tokens, dtype, quantised, cache_dtype
):
    architecture = "DeepseekV3" if fields is LATENT else "Qwen3"
    folder = with_outliers(save_checkpoint(tmp_path / "a", architecture, **fields))
    if quantised:
        folder = save_quantised(folder, tmp_path / "b", quantised, group=128)
    if tokens > 256 and not ON_GPU:
        check_only(monkeypatch, "ExpandedAttention")
    start(folder, tokens, dtype=dtype, kv_cache_dtype=cache_dtype).close()
    assert [*(tmp_path / "cache").glob("*/checked/*")]


@pytest.mark.on_device
@pytest.mark.parametrize(
    ("dtype", "dim"), [("bfloat16", 20), pytest.param("float16", 128, marks=pytest.mark.slow)]
)
def test_recurrent_layers_raise_no_alarm_and_leave_no_trace(tmp_path, monkeypatch, dtype, dim):
    fields = RECURRENT | {"linear_key_head_dim": dim}
    folder, checks = save_checkpoint(tmp_path / "a", "Qwen3_5", **fields), []
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.linear_attn.conv1d.weight"][2::7] *= 100
    tensors["model.layers.0.linear_attn.A_log"] = torch.tensor([-8.0, 4.0])
    save_file(tensors, folder / "model.safetensors")
    drafts = speculating("NGRAM", speculative_num_draft_tokens=3)
    check_only(monkeypatch, "Conv", "DeltaRule")
    with monkeypatch.context() as patch:
        patch.setattr(SelfCheck, "run", lambda check, shown: checks.append(check))
        engine = start(folder, 64, dtype=dtype, **drafts)
    with engine:
        program = engine.core.model.runner.program
        program.cache.normal_()
        before = state(program)
        checks[0].run(False)
        torch.testing.assert_close(state(program), before)
    assert [*(tmp_path / "cache").glob("*/checked/*")]


@pytest.mark.parametrize("model", ["mamba", pytest.param("glm5_next", marks=pytest.mark.slow)])
def test_the_other_scans_raise_no_alarm(models, tmp_path, monkeypatch, model):
    check_only(monkeypatch, "Mamba2", "DeltaRule")
    drafts = speculating("NGRAM", speculative_num_draft_tokens=3)
    with start(models(model), 32, dtype="bfloat16", **drafts):
        assert [*(tmp_path / "cache").glob("*/checked/*")]


def test_weights_that_overflow_or_hold_nan_are_not_blamed_on_a_kernel():
    expected = torch.tensor([[1, torch.nan, 7e4, 2]])
    spread, found = torch.tensor([1, torch.nan, 1, 1]), expected.half()
    assert Comparison(found, expected, spread).mismatch() is None
    found[0, 3] = torch.nan
    assert (
        Comparison(found, expected, spread).mismatch() == "1 of 4 numbers differ, such as nan for 2"
    )
