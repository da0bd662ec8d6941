"""Both sides of the chunk size: a long prompt's speed, and the pauses in the streams beside it."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from statistics import median

from launch import MODEL, VOCAB, Server, launch, playhead

from playhead.cli.bench.workloads import WORKLOADS, Workload, make_calls

STREAMS = Workload("streams", clients=4, requests=4, input_tokens=16, output_tokens=96)


def longest_pause(server: Server, seed: str) -> float:
    """Of a stream, while a 2,048-token prompt is computed."""
    with ThreadPoolExecutor(STREAMS.clients) as pool:
        streams = pool.map(server.target.complete, make_calls(STREAMS, VOCAB, seed))
        while server.metric("requests_running") < STREAMS.clients:
            time.sleep(0.02)
        server.target.complete(make_calls(WORKLOADS["prefill"], VOCAB, seed)[0])
        return max(b - a for stream in streams for a, b in pairwise(stream.arrivals))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quantization", default="auto")
    parser.add_argument("--sizes", type=int, nargs="+", default=[36, 72, 144, 512])
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    command = playhead(args.model, "--quantization", args.quantization, "--chunked-prefill-size")
    with ExitStack() as stack:
        servers = [stack.enter_context(launch(str(n), [*command, str(n)])) for n in args.sizes]
        runs = [
            [(s.rate(WORKLOADS["prefill"]), longest_pause(s, str(run))) for s in servers]
            for run in range(args.runs)
        ]
    for size, figures in zip(args.sizes, zip(*runs, strict=True), strict=True):
        rate, pause = (median(each) for each in zip(*figures, strict=True))
        print(f"{size:>5}  prefill {rate:.0f} tokens/s  longest pause {1000 * pause:.0f} ms")


if __name__ == "__main__":
    main()
