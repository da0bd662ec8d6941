"""Features compose: every combination gives the solo, cold, unspeculated reply.

`python -m tests.test_composition` prints the table that docs/composition.md holds.
"""

import asyncio
import copy
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from playhead import AsyncEngine, SamplingParams
from playhead.cli.main import main
from playhead.settings import TRAINED_DRAFTERS
from tests.support.adapters import adapted_reference, save_adapter
from tests.support.checkpoints import HYBRID, random_ids, save_checkpoint
from tests.support.disaggregation import PREFILL, SECRET, decoding_for
from tests.support.drafters import specforge_eagle3, zlab_dflash2
from tests.support.encoders import load_encoder, mean_vectors, save_encoder
from tests.support.engines import assert_nothing_held, gated, metric, open_engine, wait_until
from tests.support.hardware import HAS_NATIVE, ON_GPU, is_interpreted
from tests.support.labels import LABELS, assert_same_bits_as_alone
from tests.support.mtp import save_with_mtp
from tests.support.quantised import held_weights, hold_in, save_quantised
from tests.support.reference import largest_error, load_reference, scored_reply
from tests.support.rounding import rounding_reference, watching_inputs
from tests.support.speculation import always_draft, speculating
from tests.support.tables import csv_rows
from tests.support.updates import save_trained


class Cell(NamedTuple):
    model: str
    weights: str
    requests: str
    cache: str
    output: str
    speculation: str


AXES = Cell(
    ("dense", "MLA + experts", "window", "hybrid"),
    ("16-bit", "4-bit"),
    ("base", "mixed adapters"),
    ("cold", "cached", "preempted"),
    ("free", "grammar"),
    ("none", "NGRAM", "STANDALONE", "NEXTN", "EAGLE3", "DFLASH"),
)
WITH_MTP = ("MLA + experts", "hybrid")
EVERY = [
    cell
    for cell in map(Cell._make, product(*AXES))
    if cell.speculation != "NEXTN" or cell.model in WITH_MTP
]


def pairwise(cells):
    """Few cells, in which every two values that can meet do."""
    left, chosen = {pair for cell in cells for pair in combinations(cell, 2)}, []
    while left:
        chosen.append(max(cells, key=lambda cell: len(left.intersection(combinations(cell, 2)))))
        left -= set(combinations(chosen[-1], 2))
    return chosen


TRAINED = [cell for cell in EVERY if cell.speculation in TRAINED_DRAFTERS]
OTHERS = [cell for cell in EVERY if cell not in TRAINED]
# A bare GPU image has no grammars, and still meets every other pair.
OUTPUTS = AXES.output if find_spec("llguidance") else ("free",)
RUNNABLE = [cell for cell in OTHERS if cell.output in OUTPUTS]
CROWDED = [
    Cell("hybrid", "4-bit", "mixed adapters", "cached", OUTPUTS[-1], "EAGLE3"),
    Cell("MLA + experts", "4-bit", "mixed adapters", "preempted", OUTPUTS[-1], "DFLASH"),
]
CELLS = {
    "cpu": EVERY,
    "torch": pairwise(RUNNABLE) + CROWDED,
    "triton": pairwise(RUNNABLE[::-1]) + CROWDED,
}
# Of the trained drafters' cells and two models', `make test` runs so many that all values pair up.
QUICK = {*pairwise(TRAINED), *(cell for cell in OTHERS if cell.model in AXES.model[:2])}.union(
    *(pairwise([cell for cell in OTHERS if cell.model == model]) for model in AXES.model[2:])
)
FEW = dict.fromkeys(range(40, 42), 9.0)  # So that n-grams recur, and some drafts are right.
# Those two ids are G and H. Some drafts break it, and it never ends.
PATTERN, SO_FAR = "([GH]{3}[0-9]){99}", "([GH]{3}[0-9])+[GH]{0,3}"
ADAPTERS = {
    "dense": {"x": {}, "y": {"r": 3, "use_dora": True}},
    "MLA + experts": {
        "x": {"target_modules": ["kv_b_proj", "q_b_proj"]},
        "y": {"target_modules": ["o_proj"], "target_parameters": ["experts.down_proj"], "r": 3},
    },
    "window": {"x": {}, "y": {"r": 3, "use_dora": True}},
    "hybrid": {
        "x": {"target_modules": "all-linear"},
        "y": {"target_modules": ["in_proj_qkv", "out_proj"], "r": 3, "use_dora": True},
    },
}
# Each has two kinds of layer, and so two groups in its cache. The window is shorter than a page.
WINDOW = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
RECURRENT = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


class Bench:
    """The checkpoints, and each one's solo replies once they are checked against the reference."""

    coarse_cache = None  # Its type. The tests of tests/backends/ hold those to their references.

    def __init__(self, root, layers):
        self.root, self._solo, sizes = root, {}, {"num_hidden_layers": layers}
        save_checkpoint(root / "draft", num_hidden_layers=1)
        save_checkpoint(
            root / "hybrid draft", "Qwen3_5", **HYBRID | RECURRENT | {"hidden_size": 24}
        )
        specforge_eagle3(range(layers)).save(root / "EAGLE3")
        zlab_dflash2(range(layers), windows=(200, None)[:layers]).save(root / "DFLASH")
        save_checkpoint(root / "window", "Ministral", **WINDOW)
        save_with_mtp(root / "hybrid", "Qwen3_5", **RECURRENT)
        save_checkpoint(root / "dense", "Qwen3", **sizes)
        save_with_mtp(
            root / "MLA + experts", first_k_dense_replace=0, routed_scaling_factor=1.0, **sizes
        )
        for model, adapters in ADAPTERS.items():
            if not HAS_NATIVE:
                save_quantised(root / model, root / f"{model} 4-bit", "int4")
            for name, options in adapters.items():
                saved = save_adapter(root / f"{model} {name}", root / model, **options)
                tensors = load_file(file := saved / "adapter_model.safetensors")
                save_file({key: tensor.half() for key, tensor in tensors.items()}, file)

    def open(self, cell, backend, updated=False, **settings):
        """If `updated`, it has begun with other weights, and has cached their prefixes."""
        folder = self.root / cell.model
        if cell.weights == "4-bit" and HAS_NATIVE:
            settings |= {"quantization": "int4"}
        elif cell.weights == "4-bit":  # Rounding at load is the native extension's work.
            folder = self.root / f"{cell.model} 4-bit"
        # Beside other rounding, the cache's would send some near tie to another expert on some CPU.
        fine = "float16" if (backend, cell.model) == ("cpu", "dense") else "float32"
        exact = {"kv_cache_dtype": self.coarse_cache or fine}
        if backend == "cpu":
            settings |= {"dtype": "auto"}
        first = save_trained(folder, Path(f"{folder} earlier")) if updated else folder
        engine = open_engine(first, backend=backend, **exact, **settings)
        for name in ADAPTERS[cell.model]:
            engine.load_adapter(name, self.root / f"{cell.model} {name}")
        if updated:
            for seed, name in enumerate(["x", "y", None]):
                engine.generate(random_ids(41, seed), SamplingParams(max_tokens=1), adapter=name)
            engine.update_weights_from_disk(folder)
        return engine

    def check(self, cell, engine, tokens, adapter, served=True):
        """Scores the tokens, and holds that to Transformers and PEFT over the engine's weights."""
        folder, asked = self.root / cell.model, adapter if served else None
        if self.coarse_cache:
            return scored_reply(engine, tokens, 0, asked)
        if engine.core.model.backend.name == "cpu":
            with watching_inputs(engine) as inputs:
                scored = scored_reply(engine, tokens, 0, asked)
            reference = rounding_reference(folder, engine, inputs)
        else:
            scored = scored_reply(engine, tokens, 0, asked)
            reference = hold_in(load_reference(folder), held_weights(engine))
        if adapter:
            reference = adapted_reference(reference, f"{folder} {adapter}")
        assert largest_error(reference, scored) < 0.03, "far from the reference"
        return scored

    def solo(self, cell, backend, job):
        """The interpreter is slow, so the triton backend is held to the torch backend's."""
        backend = "cpu" if backend == "cpu" else "torch"
        prompt, params, adapter = job
        key = cell.model, cell.weights, backend, repr(job)
        if key not in self._solo:
            with self.open(cell, backend, disable_radix_cache=True) as engine:
                self._solo[key] = engine.generate(prompt, params, adapter=adapter).choices[0]
                tokens = prompt + self._solo[key].token_ids
                scored = self.check(cell, engine, tokens, adapter)
            own = [token.logprob for token in scored.choices[0].prompt_scores[len(prompt) - 1 :]]
            assert own == pytest.approx(
                [token.logprob for token in self._solo[key].tokens], abs=1e-4
            )
        return self._solo[key]


@pytest.fixture(scope="module")
def benches(tmp_path_factory):
    """With two layers, cached keys depend on the experts and the adapters before them."""
    deep = Bench(tmp_path_factory.mktemp("composition"), 2)
    shallow = deep if ON_GPU else Bench(tmp_path_factory.mktemp("composition"), 1)
    return {"cpu": deep, "torch": deep, "triton": shallow}


def case(backend, cell):
    is_slow = backend == "cpu" and cell not in QUICK
    marks = [pytest.mark.slow] * is_slow
    return pytest.param(backend, cell, id="-".join((backend, *cell)), marks=marks)


@pytest.mark.on_device
@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize(
    ("backend", "cell"),
    [case(backend, cell) for backend, cells in CELLS.items() for cell in cells],
)
@pytest.mark.sampled
def test_each_cell_gives_the_solo_reply(benches, monkeypatch, backend, cell):
    check_cell(benches, monkeypatch, backend, cell)


def drafting(bench, cell):
    """The settings for a cell's way of speculating."""
    if cell.speculation == "none":
        return {}
    draft = "hybrid draft" if cell.model == "hybrid" else "draft"
    folder = bench.root / (cell.speculation if cell.speculation in TRAINED_DRAFTERS else draft)
    return speculating(cell.speculation, folder, speculative_num_steps=2)


def check_cell(
    benches, monkeypatch, backend, cell, stages=1, disk=None, split=False, updated=False
):
    """With a `disk`, an earlier engine has left the cached prefixes there.

    If it is `split`, another engine computes the prompts, and has any cached prefixes.
    """
    bench = benches[backend]
    always_draft(monkeypatch)
    names = ["x", "y", None] if cell.requests == "mixed adapters" else [None] * 3
    # Each starts within a few tokens of the end of its last page, and needs one more.
    short = is_interpreted(backend)
    count, length, pages = (2, 15, 1) if short else (3, 44, 3)
    length += 16 * (cell.cache == "cached" and short)
    new = 5 if short else 36
    if cell.model == "window" and cell.cache == "preempted" and not short:
        new += 48  # A window gives pages back, so the pool takes longer to fill.
    if (cell.model, cell.speculation) == ("hybrid", "STANDALONE") and short:
        new += 2  # Its draft model stops at a snapshot, so it reads the prompt over two steps.
    params = SamplingParams(
        max_tokens=new, seed=2, logit_bias=FEW, frequency_penalty=0.1, top_logprobs=1
    )
    bound = replace(params, regex=PATTERN if cell.output == "grammar" else None)
    jobs = [
        ([*random_ids(length - 3, i), 40, 41, 40], params if i == 1 else bound, names[i])
        for i in range(count)
    ]
    too_few = count * (pages + 1) - 1
    settings = {"max_total_tokens": 16 * (too_few if cell.cache == "preempted" else 99)}
    settings |= {"pp_size": stages, **drafting(bench, cell)}

    def cache_prefixes(engine):
        for prompt, _, adapter in jobs:
            engine.generate(prompt[:17], SamplingParams(max_tokens=1), adapter=adapter)

    if disk:
        settings |= {"hicache_dir": disk}
        with bench.open(cell, backend, **settings) as engine:
            cache_prefixes(engine)
    with ExitStack() as stack:
        if split:
            stack.enter_context(patch.dict(os.environ, SECRET))
            prefill = stack.enter_context(bench.open(cell, backend, **settings, **PREFILL))
            settings |= decoding_for(prefill)
        engine = stack.enter_context(bench.open(cell, backend, updated, **settings))
        if cell.cache == "cached" and not disk:
            cache_prefixes(prefill if split else engine)
        with gated(engine) as gate:
            streams = [engine.stream(prompt, own, adapter=adapter) for prompt, own, adapter in jobs]
            gate.open()
            replies = [list(stream) for stream in streams]
        assert_nothing_held(engine)
        if split:
            assert metric(engine, "disaggregation_received_tokens_total") == 32 * count
            assert_nothing_held(prefill)

    for job, outputs in zip(jobs, replies, strict=True):
        solo = bench.solo(cell, backend, job)
        tokens = tuple(token for output in outputs for token in output.tokens)
        assert ("".join(output.text for output in outputs), outputs[-1].finish_reason) == solo[
            1::2
        ][:2]
        assert not job[1].regex or re.fullmatch(SO_FAR, solo.text)
        assert outputs[-1].cached_tokens == 16 * (cell.cache == "cached")
        if backend == "cpu":
            assert tokens == solo.tokens
        np.testing.assert_allclose(
            [t[:2] for t in tokens], [t[:2] for t in solo.tokens], atol=2e-4, rtol=0
        )
    assert bool(metric(engine, "preemptions_total")) == (cell.cache == "preempted")
    assert bool(metric(engine, "spec_draft_tokens_total")) == (cell.speculation != "none")
    assert metric(engine, "eager_steps_total") == 0
    adapters = len(set(names[:count]))  # A pipeline's steps each hold a share of the requests.
    mixed = max(len({span.adapter for span in step}) for step in gate.steps)
    assert disk or split or mixed >= adapters / stages  # Their prefixes arrive when they will.


STAGED = [
    Cell("dense", "4-bit", "mixed adapters", "preempted", "grammar", "NGRAM"),
    Cell("hybrid", "16-bit", "mixed adapters", "cached", "grammar", "NEXTN"),
    Cell("window", "4-bit", "mixed adapters", "preempted", "grammar", "none"),
    Cell("hybrid", "4-bit", "mixed adapters", "cached", "free", "STANDALONE"),
    Cell("hybrid", "16-bit", "base", "preempted", "free", "none"),
    Cell("window", "16-bit", "base", "cached", "free", "EAGLE3"),
    Cell("MLA + experts", "4-bit", "mixed adapters", "preempted", "grammar", "DFLASH"),
]


@pytest.mark.parametrize(
    ("backend", "cell"),
    [
        pytest.param(
            backend, cell, id="-".join((backend, *cell)), marks=[pytest.mark.slow] * (i > 0)
        )
        for i, (backend, cell) in enumerate([*product(["cpu"], STAGED), ("torch", STAGED[1])])
    ],
)
def test_two_pipeline_stages_give_the_reply_of_one_process(benches, monkeypatch, backend, cell):
    check_cell(benches, monkeypatch, backend, cell, stages=2)


SHARDED = [
    Cell("MLA + experts", "4-bit", "mixed adapters", "cached", OUTPUTS[-1], "NEXTN"),
    Cell("MLA + experts", "16-bit", "base", "preempted", "free", "DFLASH"),
    Cell("MLA + experts", "16-bit", "base", "cold", "free", "NGRAM"),
]


@pytest.mark.parametrize(
    ("cell", "cache", "layout"),
    [
        (SHARDED[0], "fp8_e4m3", {}),
        pytest.param(SHARDED[1], "bfloat16", {"stages": 2}, marks=pytest.mark.slow),
        pytest.param(SHARDED[2], "float16", {"split": True}, marks=pytest.mark.slow),
    ],
)
def test_a_cache_sharded_by_position_gives_the_solo_reply(
    benches, monkeypatch, tmp_path, cell, cache, layout
):
    """Cached prefixes come from a disk. test_context_parallel.py has the references."""
    bench = copy.copy(benches["cpu"])
    bench.coarse_cache, bench._solo = cache, {}
    bench.open = partial(bench.open, tp_size=2, ep_size=2, decode_context_parallel_size=2)
    disk = tmp_path if cell.cache == "cached" else None
    check_cell({"cpu": bench}, monkeypatch, "cpu", cell, disk=disk, **layout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "stages", "dcp_size"),
    [
        (Cell("MLA + experts", "4-bit", "mixed adapters", "preempted", "grammar", "NEXTN"), 1, 1),
        (Cell("MLA + experts", "16-bit", "mixed adapters", "cached", "free", "EAGLE3"), 2, 2),
    ],
)
def test_whole_experts_give_the_solo_reply(benches, monkeypatch, cell, stages, dcp_size):
    """test_expert_parallel.py has the references."""
    bench = copy.copy(benches["cpu"])
    bench.coarse_cache, bench._solo = "float32", {}
    bench.open = partial(bench.open, tp_size=2, ep_size=2, decode_context_parallel_size=dcp_size)
    check_cell({"cpu": bench}, monkeypatch, "cpu", cell, stages)


@pytest.mark.parametrize("cell", pairwise(EVERY), ids="-".join)
@pytest.mark.parametrize("cache", ["bfloat16", pytest.param("fp8_e4m3", marks=pytest.mark.slow)])
def test_every_two_values_meet_with_a_coarser_cache(benches, monkeypatch, cache, cell):
    bench = copy.copy(benches["cpu"])
    bench.coarse_cache, bench._solo = cache, {}
    test_each_cell_gives_the_solo_reply({"cpu": bench}, monkeypatch, "cpu", cell)


# Each model and each way of drafting, with everything else on.
RESTARTED = [
    Cell(model, "4-bit", "mixed adapters", "cached", OUTPUTS[-1], speculation)
    for model, speculation in [
        ("hybrid", "NEXTN"),
        ("window", "DFLASH"),
        ("MLA + experts", "NEXTN"),
        ("dense", "EAGLE3"),
        ("hybrid", "STANDALONE"),
        ("hybrid", "NGRAM"),
    ]
]


@pytest.mark.on_device
@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize(
    ("backend", "cell"),
    [
        pytest.param(backend, cell, id="-".join((backend, *cell)), marks=[pytest.mark.slow] * slow)
        for backend, cells, slow in [
            ("cpu", RESTARTED[:2], False),
            ("cpu", RESTARTED[2:], True),
            ("torch", RESTARTED[:2], True),
        ]
        for cell in cells
    ],
)
def test_a_prefix_from_disk_gives_the_solo_reply(benches, monkeypatch, tmp_path, backend, cell):
    check_cell(benches, monkeypatch, backend, cell, disk=tmp_path)


@pytest.mark.parametrize(
    ("backend", "cell"),
    [
        pytest.param(backend, cell, id="-".join((backend, *cell)), marks=[pytest.mark.slow] * slow)
        for backend, cells, slow in [
            ("cpu", RESTARTED[:2], False),
            ("cpu", RESTARTED[2:], True),
            (
                "cpu",
                [cell._replace(cache="cold", weights="16-bit") for cell in RESTARTED[:3]],
                True,
            ),
            ("torch", RESTARTED[:1], True),
        ]
        for cell in cells
    ],
)
def test_a_prompt_from_a_prefill_engine_gives_the_solo_reply(benches, monkeypatch, backend, cell):
    check_cell(benches, monkeypatch, backend, cell, split=True)


@pytest.mark.parametrize(
    ("backend", "cell", "stages"),
    [
        ("cpu", RESTARTED[2], 1),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                *(("cpu", cell, 1) for cell in RESTARTED if cell != RESTARTED[2]),
                ("cpu", RESTARTED[0], 2),
                ("torch", RESTARTED[2], 1),
            ]
        ),
    ],
    ids=lambda each: "-".join(each) if isinstance(each, Cell) else None,
)
def test_updated_weights_give_the_solo_reply(benches, monkeypatch, backend, cell, stages):
    check_cell(benches, monkeypatch, backend, cell, stages, updated=True)


LABELLED = pairwise([cell for cell in EVERY if cell.output == "free"])


@pytest.mark.on_device
@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize(
    ("backend", "cell", "layout"),
    [
        pytest.param(backend, cell, layout, id="-".join((backend, *cell, *layout)), marks=marks)
        for backend, cells, layout, marks in [
            ("cpu", LABELLED[:4], {}, ()),
            ("cpu", LABELLED[4:], {}, pytest.mark.slow),
            ("cpu", STAGED[1:2], {"pp_size": 2}, pytest.mark.slow),
            ("cpu", STAGED[5:6], {"tp_size": 2}, pytest.mark.slow),
            (
                "cpu",
                STAGED[6:],
                {"tp_size": 2, "decode_context_parallel_size": 2},
                pytest.mark.slow,
            ),
            ("torch", STAGED[1:3], {}, pytest.mark.slow),
            ("triton", STAGED[4:5], {}, pytest.mark.slow),
        ]
        for cell in cells
    ],
)
def test_labels_beside_a_stream_get_their_solo_scores(benches, monkeypatch, backend, cell, layout):
    """In a `preempted` cell the cache cannot hold all the calls, so forks give way."""
    bench, short = benches[backend], is_interpreted(backend)
    always_draft(monkeypatch)
    names = ["x", "y", None] if cell.requests == "mixed adapters" else [None] * 3
    labels = ["12", "34"] if short else LABELS
    calls = [(random_ids(n, n), names[i]) for i, n in enumerate((3,) if short else (29, 32, 47))]
    is_tight = cell.cache == "preempted" and not short
    settings = {"max_total_tokens": 16 * (6 if is_tight else 99), **layout, **drafting(bench, cell)}
    with bench.open(cell, backend, **settings) as engine, ThreadPoolExecutor(3) as pool:
        for prompt, name in calls if cell.cache == "cached" else ():
            engine.generate(prompt[:17], SamplingParams(max_tokens=1), adapter=name)
        with gated(engine) as gate:
            params = SamplingParams(max_tokens=1 if short else 20, logit_bias=FEW, seed=2)
            stream = engine.stream([40, 41, 40], params)
            asked = [pool.submit(engine.choose, ids, labels, adapter=name) for ids, name in calls]
            wait_until(lambda: engine.core.loop.admission.unfinished > len(calls))
            gate.open()
            decisions = [each.result() for each in asked]
            assert list(stream)[-1].finish_reason
        assert_nothing_held(engine)
        assert any(span.admission and span.admission.copies for s in gate.steps for span in s)
        for (prompt, name), decision in zip(calls, decisions, strict=True):
            assert bool(decision.cached_tokens) == (cell.cache == "cached")
            tolerance = 0 if backend == "cpu" else 1e-3
            assert_same_bits_as_alone(engine, decision, prompt, labels, name, tolerance)
        assert metric(engine, "eager_steps_total") == 0


@pytest.mark.parametrize(
    ("cell", "ranks"),
    [
        *(pytest.param(cell, {}, id="-".join(cell)) for cell in RESTARTED),
        *(
            pytest.param(RESTARTED[3], {name: 2}, id=name, marks=pytest.mark.slow)
            for name in ("tp_size", "pp_size")
        ),
    ],
)
def test_a_rollout_with_a_scored_prompt_gives_the_solo_reply(benches, monkeypatch, cell, ranks):
    """It has every field for logprobs and tokens, and its prompt's scores come from the cache."""
    bench, prompt = benches["cpu"], [*random_ids(41), 40, 41, 40]
    always_draft(monkeypatch)
    params = SamplingParams(
        max_tokens=24,
        min_tokens=9,
        seed=2,
        temperature=0.7,
        top_k=3,
        allowed_token_ids=[40, 41, *range(17, 21)],
        top_logprobs=4,
        logprob_token_ids=[40, 5],
        prompt_logprobs=2,
    )
    jobs = [(params, "x"), (replace(params, regex=PATTERN), "y"), (params, None)]
    settings = {"logprobs_mode": "processed_logprobs", **ranks}
    with bench.open(cell, "cpu", disable_radix_cache=True, **settings) as engine:
        solo = [engine.generate(prompt, own, adapter=name).choices[0] for own, name in jobs]
    with bench.open(cell, "cpu", **drafting(bench, cell), **settings) as engine:
        for own, name in jobs:
            engine.generate(prompt[:20], replace(own, min_tokens=0, max_tokens=1), adapter=name)
        streams = [engine.stream(prompt, own, adapter=name) for own, name in jobs]
        for outputs, alone in zip(map(list, streams), solo, strict=True):
            assert outputs[0].cached_tokens == 16
            assert outputs[0].prompt_scores == alone.prompt_scores
            assert tuple(token for output in outputs for token in output.tokens) == alone.tokens
            assert set(alone.token_ids) <= set(params.allowed_token_ids)
    assert metric(engine, "spec_draft_tokens_total")


@pytest.mark.parametrize("weights", AXES.weights)
@pytest.mark.parametrize(("model", "adapter"), [(m, a) for m in ADAPTERS for a in ADAPTERS[m]])
def test_a_cell_fails_when_its_adapter_is_left_out(benches, model, weights, adapter):
    bench, cell = benches["cpu"], EVERY[0]._replace(model=model, weights=weights)
    with bench.open(cell, "cpu") as engine:
        bench.check(cell, engine, random_ids(80), adapter)
        with pytest.raises(AssertionError, match="far from the reference"):
            bench.check(cell, engine, random_ids(80), adapter, served=False)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoder")
    folder = save_encoder(root / "model")
    for name, options in {"x": {}, "y": {"r": 3, "use_dora": True}}.items():
        save_adapter(root / name, load_encoder(folder), target_modules="all-linear", **options)
    return folder


@pytest.mark.on_device
@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize(
    ("backend", "settings"),
    [
        ("cpu", {}),
        ("cpu", {"dtype": "auto"}),
        ("cpu", {"quantization": "int8", "kv_cache_dtype": "fp8_e4m3"}),
        pytest.param("cpu", {"tp_size": 2, "dtype": "auto"}, marks=pytest.mark.slow),
        pytest.param("cpu", {"pp_size": 2, "dtype": "auto"}, marks=pytest.mark.slow),
        ("torch", {}),
        ("triton", {}),
    ],
    ids=str,
)
def test_an_encoder_gives_the_solo_vectors_with_mixed_adapters(encoder, backend, settings):
    """Its texts do not all fit in a step, or in the cache."""
    lengths = (5, 14) if is_interpreted(backend) else (5, 40, 17, 64, 1, 33)
    texts = [random_ids(length, length) for length in lengths]
    limits = {"chunked_prefill_size": 64, "max_total_tokens": 160}
    with open_engine(encoder, AsyncEngine, backend=backend, **limits, **settings) as engine:

        async def run():
            for name in "xy":
                await engine.load_adapter(name, encoder.parent / name)
            names = None, "x", "y"
            crowd = await asyncio.gather(*(engine.embed(texts, adapter=name) for name in names))
            for name, vectors in zip(names, crowd, strict=True) if backend == "cpu" else ():
                alone = [await engine.embed([text], adapter=name) for text in texts]
                np.testing.assert_array_equal(vectors, np.concatenate(alone))
            return dict(zip(names, crowd, strict=True))

        found = asyncio.run(run())
        assert_nothing_held(engine)
        assert metric(engine, "eager_steps_total") == metric(engine, "generation_tokens_total") == 0
    error = 0.04 if "quantization" in settings else 0.005 if settings else 0.001
    for name, vectors in found.items():
        model = load_encoder(encoder)
        model = adapted_reference(model, encoder.parent / name) if name else model
        np.testing.assert_allclose(vectors, mean_vectors(model, texts), atol=error)
        assert not name or np.abs(vectors - found[None]).max() > 0.15


def table():
    lines = [
        "| Model | Weights | Requests | Cache | Output | " + " | ".join(AXES.speculation) + " |"
    ]
    lines.append("|---" * (5 + len(AXES.speculation)) + "|")
    for row in product(*AXES[:5]):
        cells = [Cell(*row, method) for method in AXES.speculation]
        runs = [", ".join(name for name in CELLS if cell in CELLS[name]) or "n/a" for cell in cells]
        lines.append("| " + " | ".join([*row, *runs]) + " |")
    return "\n".join(lines)


@pytest.mark.slow
def test_a_table_with_an_adapter_a_schema_and_drafts_gets_the_solo_replies(tiny, tmp_path):
    texts, schema = ["the fox the fox", "a dog"], {"enum": ["the lazy dog", "the lazy fox"]}
    adapter = save_adapter(tmp_path / "adapter", tiny)
    (tmp_path / "in.csv").write_text("\n".join(["text", *texts]))
    flags = [f"--input={tmp_path / 'in.csv'}", f"--output={tmp_path / 'out.csv'}", "--no-chat"]
    flags += ["--prompt={text}", f"--adapter={adapter}", f"--json-schema={json.dumps(schema)}"]
    flags += ["--seed=1", "--quantization=int4", "--speculative-algorithm=NGRAM", "--pp-size=2"]
    assert main(["generate", str(tiny), *flags]) == 0
    with open_engine(tiny, quantization="int4") as engine:
        engine.load_adapter("x", adapter)
        params = SamplingParams(json_schema=schema, seed=1)
        solo = [json.loads(engine.generate(text, params, adapter="x").text) for text in texts]
    assert [row[1] for row in csv_rows(tmp_path / "out.csv")[1:]] == solo


def test_the_table_in_the_docs_is_this_one():
    assert table() in (Path(__file__).parents[1] / "docs/composition.md").read_text()


if __name__ == "__main__":
    print(table())
