"""A stream's longest pause beside long prompts: on one server, and with prefill split from decode.

One server gets all the cores, and each side of the split gets half of them.
"""

import argparse
import os
import random
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import median
from time import sleep

from launch import VOCAB, Server, launch, playhead

from playhead.cli.bench.client import Timing
from playhead.cli.bench.workloads import Call


def measure(server: Server, args: argparse.Namespace) -> tuple[list[float], list[Timing]]:
    """Returns a stream's pauses while long prompts were computed, and those prompts' times."""
    rng = random.Random(0)

    def call(tokens: int, reply: int) -> Timing:
        prompt = rng.choices(range(100, args.vocab), k=tokens)
        return server.target.complete(Call(prompt, reply, None))

    call(64, 4)
    with ThreadPoolExecutor(1) as thread:
        begun = server.metric("generation_tokens_total")
        stream = thread.submit(call, 8, args.stream)
        while server.metric("generation_tokens_total") < begun + 4:
            sleep(0.02)
        prompts = [call(args.tokens, 1) for _ in range(args.prompts)]
        arrivals = stream.result().arrivals
    start, end = prompts[0].sent, prompts[-1].arrivals[0]
    if arrivals[-1] < end:
        print("the stream ended before the prompts did, so raise --stream")
    return [b - a for a, b in pairwise(arrivals) if b > start and a < end], prompts


def report(name: str, pauses: list[float], prompts: list[Timing]) -> None:
    first = median(each.arrivals[0] - each.sent for each in prompts)
    print(
        f"{name:<11} pause: longest {1000 * max(pauses):6.1f} ms, median "
        f"{1000 * median(pauses):6.1f} ms, of {len(pauses)}; a prompt's first token {first:5.2f} s"
    )


def pinned(cores: list[int], command: list[str]) -> list[str]:
    return ["taskset", "--cpu-list", ",".join(map(str, cores)), *command]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vocab", type=int, default=VOCAB)
    parser.add_argument("--tokens", type=int, default=2000, help="in each long prompt")
    parser.add_argument("--prompts", type=int, default=2, help="sent one after the other")
    parser.add_argument("--stream", type=int, default=1200, help="tokens that the stream writes")
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    halves = cores[: len(cores) // 2] or cores, cores[len(cores) // 2 :]
    room = args.prompts * args.tokens + 2 * args.stream
    command = playhead(args.model, f"--max-total-tokens={room}")

    with launch("one", command) as server:
        report("one server", *measure(server, args))

    os.environ["PLAYHEAD_NODE_SECRET"] = secrets.token_hex()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    prefill = [*command, "--disaggregation-mode=prefill", f"--disaggregation-bootstrap-port={port}"]
    decode = [*command, "--disaggregation-mode=decode", f"--disaggregation-peers=127.0.0.1:{port}"]
    with (
        launch("prefill", pinned(halves[0], prefill)),
        launch("decode", pinned(halves[1], decode)) as server,
    ):
        report("split", *measure(server, args))
        tokens = server.metric("disaggregation_received_tokens_total")
        size = server.metric("disaggregation_received_bytes_total")
        print(f"the decode server received {tokens:,.0f} tokens, as {size / 1e6:,.1f} MB")


if __name__ == "__main__":
    main()
