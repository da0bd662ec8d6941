"""What Triton makes of each kernel for real GPUs, at the sizes of real models."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from playhead.backends.triton import kernels
from tests.support.ahead_of_time import GPUS

PRODUCTS = {"tiled_linear", "grouped_linear", "attend", "attend_expanded", "expand_latents"}
PRODUCTS |= {"score_keys", "attend_sparse"}
SCANS = {"delta_solve", "delta_chunks", "channels_solve", "channels_chunks", "mamba_chunks"}


def without_interpreter(*arguments):
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.support.ahead_of_time", *arguments],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    return json.loads(printed)


def launched_kernels():
    texts = [path.read_text() for path in Path(kernels.__file__).parent.glob("*.py")]
    return {
        part.partition("(")[0]
        for text in texts
        for part in text.split("\ndef ")[1:]
        if "tl.program_id" in part and not part.startswith("_")
    }


def faults(kernel, sm):
    name, rows = kernel["name"], kernel["rows"]
    if kernel["shared"] > GPUS[sm][1]:
        yield "takes too much shared memory"
    if kernel["waits"] != (sm >= 90):
        yield "starts early, and must wait for its inputs"
    if sm == 100 and kernel["chains_dots"]:
        yield "chains dots, which Triton miscompiles for Blackwell"
    if kernel["case"].startswith("float32"):  # It is for comparisons, and has no tensor cores.
        return
    if kernel["spilled"]:
        yield f"spills {kernel['spilled']} bytes"
    if name in PRODUCTS | SCANS | {"shrink", "expand"} and not kernel["products"]:
        yield "leaves the tensor cores idle"
    is_wide = name not in ("attend", "attend_expanded") or rows >= 64
    if name in PRODUCTS | SCANS and is_wide and sm == 90 and "wgmma.mma" not in kernel["products"]:
        yield "takes Ampere's instruction on Hopper"
    if name in PRODUCTS and kernel["buffers"] < 2 and (sm >= 90 or rows == 16):
        yield "does not copy ahead"
    if name in ("attend", "attend_sparse") and kernel["waited_load"] > 64:
        yield "copies only some of its keys ahead"


@pytest.mark.slow
@pytest.mark.parametrize("sm", GPUS)
def test_every_kernel_compiles_well_at_real_sizes(sm):
    built = without_interpreter("compile", str(sm))
    assert launched_kernels() - {each["name"] for each in built} == (
        set() if sm == 90 else {"round_to_fp8"}  # Only Hopper multiplies FP8 by blocks.
    )
    assert not [
        f"{each['case']}: {each['name']} of {each['rows']} rows {fault}"
        for each in built
        for fault in faults(each, sm)
    ]


@pytest.mark.slow
def test_g1_no_limit_and_no_number_of_layers_adds_a_compilation():
    first, *others = without_interpreter("count")
    assert others == [first, first]
    assert 20 < first < 90
