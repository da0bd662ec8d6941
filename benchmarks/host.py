"""What a step costs the host, with many streams and a device that takes no time.

The backend here does all that the Triton backend does on the host (its work lists, the copies each
way, two steps in flight) and launches nothing. No weight is read: the model gives only its shape
and its tokenizer. Prints one JSON object for each way of serving.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from itertools import cycle, pairwise, repeat
from pathlib import Path
from random import Random
from statistics import mean, median
from typing import Any, NamedTuple
from unittest import mock
from urllib.parse import urlsplit

import torch
from launch import launch
from random_adapters import lora_flags, write_adapters

from playhead import AsyncEngine, SamplingParams, Settings
from playhead.backends.contract import (
    BlockStore,
    DeviceMemory,
    Exchange,
    Layout,
    Program,
    ReadWeight,
)
from playhead.backends.device.link import DeviceLink
from playhead.backends.device.pool import AdapterPool
from playhead.backends.device.runtime import Runtime
from playhead.backends.device.weights import DeviceWeights
from playhead.backends.platforms import PLATFORMS
from playhead.backends.triton.backend import TritonBackend
from playhead.backends.triton.lists import WorkLists
from playhead.cli.main import main as playhead
from playhead.step_buffers import StepBuffers

_IDS = range(40, 300)  # Whole characters, parts of one and words, in any byte-level vocabulary.
_MEMORY = 80 << 30  # So that the limits and the buckets are a large GPU's.


class Sample(NamedTuple):
    """Taken on the loop's thread as each step starts."""

    loop_seconds: float  # Of CPU time, on that thread
    process_seconds: float  # and on all that share its GIL.
    tokens: int
    sequences: int


@dataclass(frozen=True)
class Load:
    streams: int
    prompt: int
    reply: int
    temperature: float
    min_tokens: int
    stop: Sequence[str]
    top_logprobs: int
    adapters: int

    def prompts(self, adapters: list[Path]) -> list[tuple[list[int], str | None]]:
        """Each with the name of its adapter."""
        prompts = [Random(seed).choices(_IDS, k=self.prompt) for seed in range(self.streams)]
        names = cycle([folder.name for folder in adapters]) if adapters else repeat(None)
        return list(zip(prompts, names, strict=False))

    def request(self) -> dict[str, Any]:
        """The fields that have the same name in Python and over HTTP."""
        return {
            "max_tokens": self.reply,
            "ignore_eos": True,
            "temperature": self.temperature,
            "min_tokens": self.min_tokens,
            "stop": self.stop,
            "stop_token_ids": [0],  # It is never drawn, and gives `min_tokens` a token to ban.
        }

    def settings(self) -> dict[str, Any]:
        context = self.prompt + self.reply
        return {
            "max_running_requests": self.streams,
            "max_total_tokens": self.streams * (context + 32),
        }


@dataclass
class _Nothing:
    """A recording with no launches."""

    replay: Callable[[], None]

    def __len__(self) -> int:
        return 0

    def launch(self, index: int, /) -> None:
        raise IndexError(index)


class InstantBackend(TritonBackend):
    """Holds the first step until `start` exists, so that every stream has arrived by then."""

    def __init__(self, device: str, folder: Path) -> None:
        super().__init__(PLATFORMS["cuda"], threads=1, eager=False, deterministic=False)
        self.runtime = Runtime(PLATFORMS[device])
        torch.set_num_threads(1)  # Or a copy within the host would wake a pool of threads.
        self._folder = folder
        self._samples: list[Sample] = []

    def open(self) -> DeviceMemory:
        return DeviceMemory(_MEMORY, _MEMORY)

    def close(self) -> None:
        (self._folder / "samples").write_text(json.dumps(self._samples))

    def installed(self) -> AbstractContextManager[object]:
        return mock.patch("playhead.engine.loading.choose_backend", return_value=self)

    def _record(self, layout: Layout, read: ReadWeight, exchange: Exchange | None) -> Program:
        runtime, step = self.runtime, StepBuffers(layout.capacity)
        pool = AdapterPool(runtime, layout, DeviceWeights(runtime, read, self.threads))
        lists = WorkLists(step, layout, pool.vocabs, pool.starts, lambda _: False, False)
        link = DeviceLink(runtime, step, lists)
        sampled = link.tensors["sampled_ids"]
        drawn = torch.randint(_IDS.start, _IDS.stop, (101, len(sampled))).to(sampled)
        draws = cycle(drawn.unbind())

        def body() -> None:
            while not (self._samples or (self._folder / "start").exists()):
                time.sleep(0.01)
            tokens, sequences, _ = step.counts.tolist()
            self._samples.append(Sample(time.thread_time(), time.process_time(), tokens, sequences))

        def head() -> None:
            sampled.copy_(next(draws))

        parts, blocks = (_Nothing(body), _Nothing(head)), mock.Mock(BlockStore)
        return Program(step, link, *parts, None, None, blocks, pool, lambda _: "")


async def in_process(model: str, device: str, load: Load, folder: Path) -> float:
    """Returns the seconds until every stream has been read."""

    async def read(stream: AsyncIterator[Any]) -> int:
        return sum([len(output.tokens) async for output in stream])

    params = SamplingParams(**load.request(), top_logprobs=load.top_logprobs)
    adapters = write_adapters(model, folder, load.adapters)
    with InstantBackend(device, folder).installed():
        async with AsyncEngine(model, Settings(**load.settings())) as engine:
            for adapter in adapters:
                await engine.load_adapter(adapter.name, adapter)
            streams = [
                await engine.submit([prompt], params, adapter=name)
                for prompt, name in load.prompts(adapters)
            ]
            return await _time_reading(read, streams, load, folder)


async def over_http(model: str, device: str, load: Load, folder: Path, front_ends: int) -> float:
    """The same, with this process as the clients of a server in another."""

    async def ask(
        port: int | None, prompt: list[int], adapter: str | None
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        asked = {"prompt": prompt, "logprobs": load.top_logprobs or None, **load.request()}
        options = {"stream": True, "stream_options": {"include_usage": True}}
        body = json.dumps({"model": adapter, **asked, **options})
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(
            "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        if not (head := await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
            sys.exit(f"the server refused a request: {(head + await reader.read()).decode()}")
        return reader, writer

    async def read(connection: tuple[asyncio.StreamReader, asyncio.StreamWriter]) -> int:
        reader, writer = connection
        events = [line for line in (await reader.read()).split(b"\n") if line.startswith(b"data:")]
        writer.close()
        return int(json.loads(events[-2].removeprefix(b"data:"))["usage"]["completion_tokens"])

    adapters = write_adapters(model, folder, load.adapters)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in load.settings().items()]
    flags += [f"--api-server-count={front_ends}", *(lora_flags(adapters) if adapters else ())]
    command = [sys.executable, __file__, "serve", device, str(folder), model, "--state-dir=none"]
    with launch("the server", command + flags) as server:
        port = urlsplit(server.url).port
        connections = [await ask(port, *each) for each in load.prompts(adapters)]
        return await _time_reading(read, connections, load, folder)


async def _time_reading(
    read: Callable[[Any], Any], streams: Sequence[Any], load: Load, folder: Path
) -> float:
    (folder / "start").touch()
    started = time.perf_counter()
    lengths = await asyncio.gather(*map(read, streams))
    seconds = time.perf_counter() - started
    if set(lengths) != {load.reply}:
        sys.exit(f"replies had {sorted(set(lengths))} tokens, not {load.reply}")
    return seconds


def figures(load: Load, folder: Path, seconds: float) -> dict[str, float]:
    samples = [Sample(*each) for each in json.loads((folder / "samples").read_text())]
    costs = [(now, then.loop_seconds - now.loop_seconds) for now, then in pairwise(samples)]
    full = [cost for step, cost in costs if step.tokens == step.sequences == load.streams]
    process = samples[-1].process_seconds - samples[0].process_seconds
    return {
        "steps": len(samples),
        "loop_ms_per_step": round(1000 * mean(cost for _, cost in costs), 3),  # Prompts too.
        "loop_ms_median_decode_step": round(1000 * median(full), 3),  # With every stream in it.
        "process_ms_per_step": round(1000 * process / len(costs), 3),
        "steps_per_second": round(len(samples) / seconds, 1),  # As far as the clients.
    }


def serve(device: str, folder: str, *flags: str) -> int:
    with InstantBackend(device, Path(folder)).installed():
        return playhead(["serve", *flags])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=PLATFORMS, default="cpu", help="where the copies go")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--prompt", type=int, default=512, help="tokens of each")
    parser.add_argument("--reply", type=int, default=512, help="tokens of each")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--min-tokens", type=int, default=0)
    parser.add_argument("--stop", nargs="*", default=[], help="strings that must never come")
    parser.add_argument("--top-logprobs", type=int, default=0)
    parser.add_argument("--adapters", type=int, default=0, help="the streams are spread over these")
    parser.add_argument(
        "--api-server-count", type=int, nargs="*", default=[0, 1], help="a run over HTTP for each"
    )
    args = parser.parse_args()
    load = Load(*(getattr(args, field.name) for field in fields(Load)))
    for count in (None, *args.api_server_count):
        with tempfile.TemporaryDirectory() as name:
            given = args.model, args.device, load, Path(name)
            seconds = asyncio.run(in_process(*given) if count is None else over_http(*given, count))
            how = {"over": "python" if count is None else "http", "api_server_count": count}
            print(json.dumps(how | vars(load) | figures(load, Path(name), seconds)), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        sys.exit(serve(*sys.argv[2:]))
    main()
