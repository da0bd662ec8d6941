"""Checks a GPU against Transformers on random weights of a real size, and measures it. Offline.

It needs PyTorch, Triton and Transformers, and neither the server's packages nor the native kernels.
"""

import argparse
import copy
import gc
import random
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from random_model import FORMS, REAL, TINY, make_adapter, merge_adapter, random_model, save_as

from playhead import PlayheadError, ScoredToken, Settings
from playhead.backends.triton.backend import TritonBackend
from playhead.cache.pages import PageCache
from playhead.plan.host import read_host
from playhead.plan.machine import choose_backend, usable_memory
from playhead.plan.model import configure_model
from playhead.plan.plan import make_plan
from playhead.progress import format_bytes
from playhead.runner.runner import Pending, Runner
from playhead.scheduler.request import Request
from playhead.scheduler.scheduler import Scheduler
from playhead.step import Sampling

ADAPTER = "adapter"


class Served:
    """The engine's scheduler and runner, without its text side."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        host, configured = read_host(), configure_model(str(folder), settings)
        backend = choose_backend(settings, host)
        found = backend.open()
        weights, memory = configured.open_weights(), usable_memory(found, settings, host)
        self.plan = make_plan(configured.bind(weights), settings, backend, memory)
        program = backend.record(self.plan.layout, weights.read)
        loaded, started = backend.open(), time.perf_counter()
        print(f"  {backend.description}: {program.get_ready(False)}")
        print(f"  capture, compiling included  {time.perf_counter() - started:.1f} s")
        if found and loaded and (ready := backend.open()) and isinstance(backend, TritonBackend):
            planned = self.plan.memory.total - self.plan.memory.reserve
            for label, used, allowed in (
                ("graph memory", loaded.free - ready.free, backend.graph_bytes(self.plan.layout)),
                ("all memory", found.free - ready.free, planned),
            ):
                print(f"  {label}  {format_bytes(used)}, planned {format_bytes(allowed)}")
        self.runner = Runner(program, self.plan.layout)

    def run(self, requests: Sequence[Request]) -> list[list[ScoredToken]]:
        capacity = self.plan.layout.capacity
        scheduler = Scheduler(capacity, PageCache(capacity.pages), lambda adapter: True)
        rows: dict[Request, list[ScoredToken]] = {request: [] for request in requests}
        for request in requests:
            scheduler.add(request)
        flights: deque[Pending] = deque()
        while not scheduler.idle:
            if step := scheduler.schedule():
                flights.append(self.runner.run(step))
            if flights and (not step or len(flights) == 2):
                for request, scored, generated in scheduler.commit(flights.popleft()()):
                    rows[request] += [*scored, *generated]
        return [*rows.values()]


@torch.no_grad()
def logprobs_of(model: Any, ids: list[int]) -> list[float]:
    tokens = torch.tensor(ids, device=model.device)
    logprobs = model(tokens[None]).logits[0, :-1].float().log_softmax(-1)
    return [*logprobs.gather(1, tokens[1:, None])[:, 0].tolist()]


def check(served: Served, model: Any, lengths: Sequence[int], new: int) -> bool:
    """Its mean error from float32 must be about that of Transformers in the same 16-bit type."""
    adapter, slots = make_adapter(served.plan.layout.graph), served.runner.slots
    slots.resident[ADAPTER] = slots.backend.prepare(adapter)
    sampling = Sampling(temperature=1, top_k=50, top_p=0.9, frequency_penalty=0.1, seed=1)
    requests = [
        Request(prompt(model, length), new, sampling, score_prompt=True, adapter=name)
        for length in lengths
        for name in (None, ADAPTER)
    ]
    replies = dict(zip(requests, served.run(requests), strict=True))
    passed = True
    for name in (None, ADAPTER):
        if name:
            merge_adapter(model, adapter)
        chosen = [request for request in requests if request.adapter == name]
        found = [token.logprob for request in chosen for token in replies[request]]
        exact = [logprob for request in chosen for logprob in logprobs_of(model, request.tokens)]
        narrow = copy.deepcopy(model)
        for parameter in narrow.parameters():  # Not its buffers, which hold RoPE's frequencies.
            parameter.data = parameter.to(getattr(torch, served.plan.layout.dtype))
        usual = [logprob for request in chosen for logprob in logprobs_of(narrow, request.tokens)]
        ours, theirs = (
            fmean(abs(a - b) for a, b in zip(each, exact, strict=True)) for each in (found, usual)
        )
        passed &= (good := ours <= 2 * theirs + 0.002)
        verdict = "ok" if good else "FAILED"
        print(
            f"  {name or 'base'}: logprob error {ours:.4f}, Transformers' {theirs:.4f}: {verdict}"
        )
    return passed


def prompt(model: Any, length: int) -> list[int]:
    return random.choices(range(model.config.vocab_size), k=length)


def seconds(work: Callable[[], object], runs: int) -> float:
    def once() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    once()
    return median(once() for _ in range(runs))


def measure(served: Served, model: Any, loads: dict[str, tuple[int, int, int]], runs: int) -> None:
    """Each load is requests, tokens in and tokens out. Those with one out count the tokens in."""
    memory = torch.ones(served.plan.memory.weights // 4, device=model.device)
    bandwidth = (
        8 * memory.nbytes / seconds(lambda: float(sum(memory.sum() for _ in range(8))), runs)
    )
    model.to(getattr(torch, served.plan.layout.dtype))
    for label, (count, length, new) in loads.items():
        tokens = count * (length if new == 1 else new)
        ids = torch.tensor([prompt(model, length) for _ in range(count)], device=model.device)

        def ours(prompts: list[list[int]] = ids.tolist(), new: int = new) -> object:  # noqa: B008
            return served.run([Request(each, new, Sampling()) for each in prompts])

        def theirs(ids: torch.Tensor = ids, new: int = new) -> object:
            return model.generate(ids, max_new_tokens=new, do_sample=False).tolist()

        replayed = seconds(ours, runs)
        served.runner.eager = True
        eager, served.runner.eager = seconds(ours, 1), False
        line = f"  {label}  {tokens / replayed:,.0f} tokens/s: {eager / replayed:.2f}x eager"
        line += f", {seconds(theirs, 1) / replayed:.2f}x Transformers"
        if count == 1 and new > 1:
            share = new * served.plan.memory.weights / replayed / bandwidth
            line += f", {share:.0%} of the read bandwidth of {bandwidth / 1e9:,.0f} GB/s"
        print(line, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: the one that PyTorch finds")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--tiny", action="store_true", help="to try this script in the interpreter")
    args = parser.parse_args()
    found = torch.accelerator.current_accelerator(check_available=True)
    if not (device := args.device or (found and found.type)):
        sys.exit(f"PyTorch {torch.__version__} finds no GPU")

    settings = Settings(device=device, max_total_tokens=32768)
    loads = {"single": (1, 16, 96), "prefill": (1, 2048, 1), "batch": (64, 64, 64)}
    lengths, new, runs = (3, 70, 1500), 24, 3
    if args.tiny:
        settings = replace(settings, backend="triton", dtype="float16", max_total_tokens=256)
        loads, lengths, new, runs = {"single": (1, 2, 2)}, (3, 4, 5), 2, 1
    passed = True
    for form in args.forms:
        print(form, flush=True)
        model = random_model(TINY if args.tiny else REAL, device)
        with tempfile.TemporaryDirectory() as folder:
            save_as(form, model, Path(folder))
            served = Served(Path(folder), settings)
        passed &= check(served, model, lengths, new)
        measure(served, model, loads, runs)
        del served, model
        gc.collect()
    print("passed" if passed else "FAILED")
    return int(not passed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except PlayheadError as error:
        sys.exit(str(error))
