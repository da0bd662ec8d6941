"""Runs with neither the interpreter nor a GPU: `python -m ... compile 80 [CASE...]`, or `count`.

It records models of a real size on PyTorch's meta device, and gives each launch to Triton's own
JIT, which is told that there is a GPU of that architecture.
"""

import gc
import io
import json
import math
import re
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from playhead import Settings
from playhead.backends.contract import DeviceMemory
from playhead.backends.device import runtime
from playhead.backends.triton.blocks import copy_launch
from playhead.backends.triton.launches import KernelLaunch
from playhead.checkpoint.quantised import Factors, Quantised
from playhead.checkpoint.tensors import Tensor
from playhead.graph.ops import Attention
from playhead.runtime.plan.host import Host
from playhead.runtime.plan.machine import choose_backend
from playhead.runtime.plan.model import configure_model
from playhead.runtime.plan.plan import make_plan
from tests.support.releases import DEEPSEEK_V4_FLASH, GLM_TEXT

QWEN2_14B = {
    "architectures": ["Qwen2ForCausalLM"],
    "vocab_size": 152064,
    "hidden_size": 5120,
    "intermediate_size": 13824,
    "num_hidden_layers": 2,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "torch_dtype": "bfloat16",
}
AWQ = {"torch_dtype": "float16", "quantization_config": {"quant_method": "awq"}}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
WINDOW = {"use_sliding_window": True, "max_window_layers": 0}
DEEPSEEK_V3 = FP8 | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "hidden_size": 7168,
    "num_hidden_layers": 1,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 128,
}
LATENT = {
    "rope",
    "store_latent",
    "attend",
    "merge_pieces",
    "gather_columns",
}
LATENT |= {"previous_hidden", "save_in_ring"}
LATENT |= {"route", "list_items", "grouped_linear", "patch_item", "combine"}
LATENT |= {"expand_latents", "attend_expanded"}
DEEPSEEK_V32 = DEEPSEEK_V3 | {"architectures": ["DeepseekV32ForCausalLM"]}
SPARSE = {"layer_norm", "store_keys", "score_keys", "select", "attend_sparse", "merge_splits"}
ALL_HEADS = {"num_attention_heads": 128, "num_key_value_heads": 128}
EIGHT_SHARDS = {"tp_size": 8, "decode_context_parallel_size": 8}
SHARDED = {"list_held", "merge_attention", "merge_selections"}
QWEN3_5 = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
RECURRENT = {"convolve", "scan_steps", "scan_log", "delta_solve", "delta_chunks"}
BY_CHANNEL = {
    "architectures": ["Glm5NextForConditionalGeneration"],
    "num_hidden_layers": 1,
    "num_key_value_heads": 40,
    "qk_nope_head_dim": 256,
    "v_head_dim": 256,
    "n_routed_experts": 0,
}
NEMOTRON = {"architectures": ["NemotronHForCausalLM"], "hybrid_override_pattern": "M"}
GEMMA4 = {
    "architectures": ["Gemma4ForCausalLM"],
    "num_hidden_layers": 1,
    "num_attention_heads": 16,
    "num_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 128,
}
GEMMA3_12B = {
    "vocab_size": 262208,
    "head_dim": 256,
    "num_attention_heads": 16,
    "layer_types": ["full_attention", "sliding_attention"],
}
GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "head_dim": 64,
    "num_attention_heads": 64,
    "num_local_experts": 8,
    "sliding_window": 128,
}
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
NVFP4 = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
FP8_CACHE = {"kv_cache_dtype": "fp8_e4m3"}
BLOCKS = {"shift", "list_candidates", "walk_path", "attend"}
DRAFTERS = {
    "EAGLE3": {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 32000},
    "DFLASH": {
        "architectures": ["DFlash2DraftModel"],
        "dflash_config": {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256}
        | {"selector_top_k": 16, "mask_token_id": 0, "block_size": 8},
    },
}
FEW_EXPERTS = {"n_routed_experts": 8, "moe_intermediate_size": 128, "quantization_config": None}
GLM = (
    GLM_TEXT | FEW_EXPERTS | {"architectures": [], "num_hidden_layers": 1, "intermediate_size": 128}
)
GLM |= dict.fromkeys(("layer_types", "mlp_layer_types", "indexer_types"))
V4 = DEEPSEEK_V4_FLASH | FEW_EXPERTS | {"num_hidden_layers": 1}
STREAMS = {"mix_streams", "read_streams"}
ROUNDED = {"tiled_linear", "unpack", "embed", "arrange_inputs"}

# The config, the settings, and the kernels that the earlier cases have not shown.
CASES = {
    "awq": (AWQ, {}, None),
    "fp8": (
        FP8 | WINDOW | {"architectures": ["Qwen3ForCausalLM"]},
        {},
        {"tiled_linear", "round_to_fp8", "rope_and_store", "attend", "shrink", "expand"},
    ),
    "int8": ({}, {"quantization": "int8"}, ROUNDED),
    "deterministic": ({}, {"enable_deterministic_inference": True}, {"tiled_linear"}),
    "deepseek": (DEEPSEEK_V3, {"speculative_algorithm": "NEXTN"}, LATENT),
    "gemma": (
        {"architectures": ["Gemma3ForCausalLM"], "head_dim": 256},
        {},
        {"gated", "attend", "elementwise"},
    ),
    "heads of 512": (GEMMA4, {}, {"attend", "route"}),
    "hybrid": (QWEN3_5, {}, {"scan_steps", "copy_blocks", "attend", "rope_and_store"}),
    "hybrid with drafts": (QWEN3_5, {"speculative_algorithm": "NGRAM"}, RECURRENT),
    "decays by channel": (BY_CHANNEL, {}, {"scan_steps", "channels_solve", "channels_chunks"}),
    "mamba": (
        NEMOTRON,
        {"speculative_algorithm": "NGRAM"},
        {"scan_steps", "scan_log", "mamba_chunks"},
    ),
    "streams": (GLM, {"speculative_algorithm": "NEXTN"}, STREAMS | {"keep_selection", "gated"}),
    "experts by token": (V4, {}, {"route", "rope"}),
    "whole experts": (GPT_OSS, {"tp_size": 2, "ep_size": 2}, {"clear_item"}),
    "speech": (
        {"architectures": ["GraniteSpeechForConditionalGeneration"], "text_config": QWEN2_14B},
        {},
        {"input_embeddings"},
    ),
    "fp8 cache": (WINDOW, FP8_CACHE, {"attend", "rope_and_store"}),
    "fp8 latents": (DEEPSEEK_V3, FP8_CACHE, {"attend", "store_latent", "expand_latents"}),
    "sparse": (DEEPSEEK_V32, {}, SPARSE),
    "pooled index": (GLM, {"speculative_algorithm": "NEXTN"}, {"attend_sparse"}),
    "pooled keys": (
        V4 | {"compress_ratios": [4]},
        {},
        {"attend_sparse", "pool", "save_in_ring"},
    ),
    "sparse fp8": (DEEPSEEK_V32, FP8_CACHE, {"attend_sparse"}),
    "sharded keys": (DEEPSEEK_V32 | ALL_HEADS, EIGHT_SHARDS, SPARSE - {"layer_norm"} | SHARDED),
    "a sharded key head": (
        QWEN3_5 | {"num_key_value_heads": 1},
        EIGHT_SHARDS,
        {"attend_sparse", "scan_steps"},
    ),
    "sinks": (GPT_OSS, {}, {"attend", "grouped_linear", "patch_item"}),
    "mxfp4": (GPT_OSS | MXFP4, {}, {"grouped_linear"}),
    "nvfp4": (NVFP4, {}, {"tiled_linear", "unpack"}),
    "eagle3": ({}, {"speculative_algorithm": "EAGLE3"}, {"widen_logits", "rope_and_store"}),
    "dflash": ({}, {"speculative_algorithm": "DFLASH"}, BLOCKS),
    "encoder": (
        {"model_type": "xlm-roberta", "hidden_act": "gelu", "hidden_size": 1024}
        | {"num_attention_heads": 16, "max_position_embeddings": 514},
        {},
        {"add_places", "pool_rows", "attend", "elementwise"},
    ),
    "an image's row of a table": (
        {"model_type": "gemma4", "architectures": [], "vision_config": {"hidden_size": 768}}
        | {"image_token_id": 9, "boi_token_id": 7, "eoi_token_id": 8}
        | {"text_config": QWEN2_14B | GEMMA4 | {"hidden_size_per_layer_input": 256}},
        {},
        {"embed"},
    ),
    "images": (
        {"model_type": "gemma3", "architectures": [], "vision_config": {}}
        | {"text_config": QWEN2_14B | GEMMA3_12B},
        {},
        {"attend"},
    ),
    "positions on axes": (
        {"model_type": "qwen3_5", "architectures": [], "vision_config": {}}
        | {"text_config": QWEN2_14B | QWEN3_5 | {"vocab_size": 248320}},
        {},
        {"rope"},
    ),
    "float32 cache": ({"head_dim": 256}, {"kv_cache_dtype": "float32"}, {"attend"}),
    "float32 sparse": (DEEPSEEK_V32, {"dtype": "float32"}, {"attend_sparse", "score_keys"}),
}
# Tiles change only at powers of two.
EACH_TILE = {
    "cuda_graph_bs": tuple(1 << i for i in range(9)),
    "cuda_graph_bs_prefill": tuple(1 << i for i in range(9, 14)),
}
# Multiprocessors and shared memory. Desktop GPUs take the kernels of sm_80, and have the least.
GPUS = {80: (108, 99 << 10), 90: (132, 227 << 10), 100: (148, 227 << 10)}


def read(weight):
    if not weight.packing:
        return Tensor("float16", np.zeros(weight.shape, np.float16))
    (outputs, inputs), packing = weight.shape, weight.packing
    factors = Factors(inputs, np.ones((outputs, 1), np.float32)) if packing.span else None
    per_group = np.zeros((outputs, inputs // packing.group), np.uint8)
    return Quantised(
        weight.dtype,
        lambda: np.zeros(1, np.uint8),
        np.zeros(outputs, np.int64),
        np.zeros(inputs, np.int64),
        np.arange(inputs) // packing.group,
        per_group,
        per_group if packing.has_zeros else None,
        np.ones(inputs, np.float32) if weight.dtype == "int8" else None,
        scale_type=packing.scale_type,
        factors=factors,
    )


def launches(fields, chosen):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as beside:
        if drafter := DRAFTERS.get(chosen.get("speculative_algorithm")):
            own = {"num_hidden_layers": 1, "target_layer_ids": [0, 1]}
            (Path(beside) / "config.json").write_text(json.dumps(QWEN2_14B | drafter | own))
            chosen = chosen | {"speculative_draft_model_path": beside}
        settings = Settings(device="cuda", **chosen)
        (Path(folder) / "config.json").write_text(json.dumps(QWEN2_14B | fields))
        if "vision_config" in fields:
            (Path(folder) / "preprocessor_config.json").write_text("{}")
        configured = configure_model(folder, settings)
    backend = choose_backend(settings, Host(1, 1 << 30))
    plan = make_plan(configured.bind(None), settings, backend, DeviceMemory(80 << 30, 80 << 30))
    if settings.has_fp8_cache:
        for op in filter(lambda op: isinstance(op, Attention), plan.layout.ops):
            object.__setattr__(op, "cache_scales", (1.0,) * 2 * op.key_heads)
    program = backend.record(plan.layout, read, lambda *given, **named: None)
    if plan.layout.capacity.takes_snapshots:
        yield copy_launch(program.blocks._stripes[0], torch.zeros(2, dtype=torch.int32))
    for part in (program.body, program.head, *program.drafting):
        for variant in part.variants:
            listed = part.warm_up_launches(variant)
            yield from (each for each in listed if isinstance(each, KernelLaunch))


def build(launch):
    return launch.kernel.warmup(**launch.arguments, grid=launch.grid)


def chains_dots(kernel):
    """Whether the result of one dot is the accumulator of another, after Triton's own rewrites."""
    makers = {}
    for name, op, rest in re.findall(r"(%\w+)\S* = (\S+) (.*)", kernel.asm["ttir"]):
        if op == "tt.dot" and makers.get(re.findall(r"%\w+", rest)[2]) == "tt.dot":
            return True
        makers[name] = op
    return False


@triton.jit
def sum_of_dots(x):
    at = x + 16 * tl.arange(0, 16)[:, None] + tl.arange(0, 16)[None, :]
    a, b = tl.load(at), tl.load(at + 256)
    tl.store(at, tl.dot(a, b) + tl.dot(b, a))


def noting_spills(make_cubin):
    """Keeps what ptxas reports in the kernel's metadata, which Triton caches with it."""

    def make(backend, ptx, metadata, *options):
        with redirect_stdout(io.StringIO()) as log:
            cubin = make_cubin(backend, ptx, metadata, *options)
        metadata["spilled"] = int(re.search(r"(\d+) bytes spill stores", log.getvalue())[1])
        return cubin

    return make


def largest_waited_load(ir):
    """The most numbers that a loop with a product loads in the turn that uses them."""
    loops = re.findall(r"^( +)\S.*scf\.for .*\n((?:\1 .*\n)+)", ir, re.MULTILINE)
    bodies = [body for _, body in loops if re.search("tt.dot|warp_group_dot|tc_gen5_mma", body)]
    shapes = re.findall(r"= tt\.load .*: tensor<([\dx]+)x!tt\.ptr", "".join(bodies))
    return max((math.prod(map(int, shape.split("x"))) for shape in shapes), default=0)


def describe(kernel):
    ptx, ir = kernel.asm["ptx"], kernel.asm["ttgir"]
    # A pipelined load has a ring of buffers, whose count is the first of three sizes.
    rings = re.findall(r"ttg.local_alloc\s*: \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x", ir)
    return {
        "shared": kernel.metadata.shared,
        "spilled": kernel.metadata.spilled,
        "products": [name for name in ("mma.sync", "wgmma.mma", "tcgen05.mma") if name in ptx],
        "buffers": max(map(int, rings), default=0) if "cp.async" in ptx else 0,
        "waited_load": largest_waited_load(ir),
        "chains_dots": chains_dots(kernel),
        "waits": "griddepcontrol.wait" in ptx,
    }


def compile_all(cases):
    assert chains_dots(sum_of_dots.warmup(torch.float16, grid=(1,)))
    built, seen = [], set()
    for case in cases:
        fields, settings, wanted = CASES[case]
        for launch in launches(fields, EACH_TILE | settings):
            name, given = launch.kernel.__name__, launch.arguments
            # One shape of each kind: the others differ only in their sizes.
            rows = given.get("TILE_ROWS") or given.get("BLOCK_ROWS")
            kind = case, name, rows, given.get("KIND"), given.get("pool") is None
            kind += (given.get("IS_SCORED"),)
            kind += given.get("TWO_WAY"), given.get("ids") is None
            kind += (given.get("written") is None, given.get("matrix") is None)
            if kind not in seen and (wanted is None or name in wanted):
                seen.add(kind)
                built.append({"case": case, "name": name, "rows": rows} | describe(build(launch)))
    return built


def count_compilations():
    keys = set()
    triton.knobs.runtime.jit_cache_hook = lambda fn, key, **rest: keys.add((fn.name, key)) or True
    counts = []
    for settings, fields in (
        ({"max_running_requests": 4}, {}),
        ({"max_running_requests": 32, "disable_cuda_graph_padding": True}, {}),
        ({"max_running_requests": 256, "context_length": 999}, {"num_hidden_layers": 3}),
    ):
        keys.clear()
        for launch in launches(AWQ | fields, settings):
            build(launch)
        counts.append(len(keys))
    return counts


if __name__ == "__main__":
    sm = int(sys.argv[2]) if sys.argv[2:] else 80
    properties = dict(zip(("multiprocessor_count", "max_shared_mem"), GPUS[sm], strict=True))
    torch.version.cuda = "13.0"
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", sm, 32),
            utils=SimpleNamespace(get_device_properties=lambda device: properties),
        )
    )
    runtime.is_available = lambda name: True
    runtime.Runtime.release_spare_memory = lambda self: None
    runtime.Runtime.description = f"sm_{sm}"
    runtime.device_of = lambda platform: torch.device("meta")
    triton.knobs.cache.dir = str(Path(__file__).parents[2] / "build" / "triton")
    triton.knobs.compilation.disable_line_info = triton.knobs.nvidia.dump_ptxas_log = True
    CUDABackend.make_cubin = noting_spills(CUDABackend.make_cubin)
    gc.freeze()
    is_count = sys.argv[1] == "count"
    print(json.dumps(count_compilations() if is_count else compile_all(sys.argv[3:] or CASES)))
