"""Mixed load on a small pool, with hostile neighbours and adapter swaps. Exits 1 on a fault."""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import neighbours
from launch import VOCAB, Server, launch, playhead
from random_adapters import lora_flags, write_adapters

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POOL, SEATS, CLIENTS, CATALOGUE = 448, 6, 10, 80
FLAGS = (
    f"--max-total-tokens {POOL} --max-running-requests {SEATS} --max-queued-requests 4 "
    "--chunked-prefill-size 48 --max-loras-per-batch 2 --max-loaded-loras 3 "
    "--speculative-algorithm NGRAM --served-model-name base"
)
MOST_GROWTH = 10 << 20
ROUTE = "/v1/completions"
BAD: list[dict[str, Any]] = [
    {"prompt": [VOCAB]},
    {"prompt": [5] * (POOL + 1)},
    {"prompt": "a", "regex": "("},
    {"prompt": "a", "json_schema": {"uniqueItems": True}},
    {"prompt": "a", "model": "absent"},
    {"prompt": "a", "n": 128},
    {"prompt": json.loads("[" * 99 + "]" * 99)},
]

Json = dict[str, Any]
Key = tuple[int, str | None]  # A request, and the digest of its adapter.


def make_request(number: int) -> Json:
    chance = random.Random(number)
    shared = random.Random(chance.randrange(4)).choices(range(99, VOCAB), k=chance.randrange(70))
    extras: list[Json] = [
        *({}, {}, {"n": 2}, {"echo": True}, {"stop": [" the", "\n"]}),
        {"frequency_penalty": 0.5, "top_p": 0.9},
        {"regex": f"([a-z]+ ){{{2 + number}}}"},
        {"json_schema": {"type": "object", "required": [f"key{number}"]}},
    ]
    return {
        "model": chance.choice(["base", "base", "adapter-0", "adapter-1", "adapter-2", "swapped"]),
        "prompt": shared + chance.choices(range(99, VOCAB), k=chance.randrange(1, 20)) * 2,
        "max_tokens": chance.randrange(1, 70),
        "temperature": chance.choice([0, 0.8]),
        "seed": number,
        "logprobs": 1,
        **chance.choice(extras),
    }


def essence(chunks: list[Json]) -> str:
    """The same for a whole reply and for its stream."""
    joined: dict[int, list[Any]] = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        text, logprobs, _ = joined.get(choice["index"], ["", [], None])
        more = choice["logprobs"]["top_logprobs"]
        joined[choice["index"]] = [text + choice["text"], logprobs + more, choice["finish_reason"]]
    return json.dumps(joined, sort_keys=True)


def front_ends(pid: int) -> list[int]:
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [int(c) for c in children if b"frontends" in Path(f"/proc/{c}/cmdline").read_bytes()]


class Soak:
    def __init__(self, server: Server, seconds: float) -> None:
        self.http = httpx.Client(base_url=server.url, timeout=300, trust_env=False)
        self.events: list[str] = []
        self.faults: list[str] = []
        self.replies: dict[Key, set[str]] = {}
        self.resident: list[int] = []
        self._server = server
        self._processes = [server, *(replace(server, pid=pid) for pid in front_ends(server.pid))]
        self._deadline = time.monotonic() + seconds

    def be_a_client(self, seed: int) -> None:
        chance = random.Random(seed)
        while time.monotonic() < self._deadline:
            number, act = chance.randrange(CATALOGUE), chance.random()
            try:
                if act < 0.1:
                    self._note("bad", self.http.post(ROUTE, json=chance.choice(BAD)), 400, 404, 429)
                else:
                    self._ask(number, chance.random() < 0.5, act < 0.25 and chance.uniform(0.01, 2))
            except httpx.ReadTimeout:
                self.events.append("hung up" if act < 0.25 else self._fault("a reply never came"))

    def be_the_operator(self, folders: list[Path]) -> None:
        chance = random.Random(0)
        while time.monotonic() < self._deadline:
            load = {"lora_name": "swapped", "lora_path": str(chance.choice(folders))}
            if chance.random() < 0.2:
                self._note("unload", self.http.post("/unload_lora_adapter", json=load), 200, 404)
            if chance.random() < 0.05:
                self._note("flush", self.http.post("/flush_cache"), 200)
            self._note(
                "swap",
                self.http.post("/load_lora_adapter", json={**load, "load_inplace": True}),
                200,
            )
            self._note("health", self.http.get("/health"), 200)
            self.resident.append(sum(each.memory("VmRSS") for each in self._processes))
            time.sleep(2)

    def be_hostile(self) -> None:
        for neighbour in cycle(neighbours.REFUSED):
            if time.monotonic() > self._deadline:
                return
            for status in neighbour.visit(self._server, neighbour.requests()):
                self.events.append(f"hostile {status or 'hung up'}")
                if status not in {*neighbour.statuses, 429}:
                    self._fault(f"{neighbour.name} got {status}")
            time.sleep(3)

    def audit(self, names: list[str]) -> None:
        """Every page, seat and adapter slot must be there to be used."""
        metric = self._server.metric
        while self.http.get("/load").json()["server_load"]:
            time.sleep(0.1)
        self._note(
            "whole pool",
            self.http.post(ROUTE, json={"prompt": [7] * (POOL - 1), "max_tokens": 1}),
            200,
        )
        steps = metric("graph_replays_total")
        self.http.post(ROUTE, json={"prompt": [7], "max_tokens": 1, "n": SEATS})
        steps = metric("graph_replays_total") - steps
        for name in names:
            self._note(
                "each adapter", self.http.post(ROUTE, json={"prompt": "a", "model": name}), 200
            )
            self.http.post("/unload_lora_adapter", json={"lora_name": name})
        self.http.post("/flush_cache")
        self.http.post(ROUTE, json={"prompt": "a", "max_tokens": 0})  # After those, in its turn.
        left = ("cache_used_tokens", "cache_idle_tokens", "adapters_resident", "eager_steps_total")
        self.faults += [f"{name} is {metric(name)}" for name in left if metric(name)]
        self.faults += ["a seat is lost"] * (steps != 1)

    def _ask(self, number: int, stream: bool, patience: float) -> None:
        body, until = {**make_request(number), "stream": stream}, time.monotonic() + patience
        with self.http.stream("POST", ROUTE, json=body, timeout=patience or 300) as response:
            lines = []
            for line in filter(None, response.iter_lines()):
                lines.append(line.removeprefix("data: "))
                if patience and time.monotonic() > until:
                    raise httpx.ReadTimeout("bored")
        self._note("request", response, 200, 429, *[404] * (body["model"] == "swapped"))
        if response.status_code == 429:
            time.sleep(0.2)
        elif response.is_success:
            chunks = [json.loads(line) for line in lines if line != "[DONE]"]
            if "error" in chunks[-1]:
                self._fault(f"request {number}: {chunks[-1]}")
            else:
                key = number, chunks[0]["system_fingerprint"]
                self.replies.setdefault(key, set()).add(essence(chunks))

    def _note(self, kind: str, response: httpx.Response, *expected: int) -> None:
        self.events.append(event := f"{kind} {response.status_code}")
        if response.status_code not in expected:
            self._fault(event)

    def _fault(self, what: str) -> str:
        self.faults.append(what)
        return "fault"


def differing(replies: dict[Key, set[str]], folders: list[Path]) -> list[str]:
    """Against each request alone, on a fresh server with no prefix cache and no speculation."""
    flags = ["--disable-radix-cache", "--served-model-name", "base", *lora_flags(folders)]
    with launch("solo", playhead(MODEL, *flags)) as solo:

        def ask(body: Json) -> Json:
            return dict(
                httpx.post(solo.url + ROUTE, json=body, timeout=300, trust_env=False).json()
            )

        names = ["base", *(folder.name for folder in folders)]
        named = {ask({"prompt": "a", "model": name})["system_fingerprint"]: name for name in names}
        return [
            f"request {number} on {named[digest]} differs from its solo run"
            for (number, digest), seen in replies.items()
            if seen != {essence([ask({**make_request(number), "model": named[digest]})])}
        ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--api-server-count", type=int, default=0)
    parser.add_argument(
        "--pauses",
        action="store_true",
        help="instead, print the longest pause of a quiet stream beside each hostile neighbour",
    )
    args = parser.parse_args()
    neighbours.allow_connections()
    processes = f"--api-server-count={args.api_server_count}"
    if args.pauses:
        with launch("pauses", playhead(MODEL, *neighbours.FLAGS, processes)) as server:
            faults = neighbours.report_pauses(server)
        print(*faults or ["no faults"], sep="\n")
        return bool(faults)

    seconds, flags = 60 * args.minutes, [*FLAGS.split(), neighbours.TEMPLATE_FLAG, processes]
    with tempfile.TemporaryDirectory() as root:
        folders = write_adapters(MODEL, Path(root), 5)
        with launch("soak", playhead(MODEL, *flags, *lora_flags(folders[:3]))) as server:
            soak = Soak(server, seconds)
            with ThreadPoolExecutor(CLIENTS + 2) as pool:
                operator = pool.submit(soak.be_the_operator, folders[2:])
                hostile = pool.submit(soak.be_hostile)
                [*pool.map(soak.be_a_client, range(CLIENTS)), operator.result(), hostile.result()]
            soak.audit(["swapped", *(folder.name for folder in folders[:3])])
            counted = ("preemptions", "cached_tokens", "adapter_reloads", "spec_draft_tokens")
            print({name: int(server.metric(f"{name}_total")) for name in counted})
        soak.faults += differing(soak.replies, folders)

    third = len(soak.resident) // 3  # The first is for warming up.
    middle, last = median(soak.resident[third : 2 * third]), median(soak.resident[2 * third :])
    soak.faults += ["memory has grown"] * (last - middle > MOST_GROWTH)
    print(dict(sorted(Counter(soak.events).items())))
    print(f"{len(soak.replies)} distinct requests compared with their solo runs")
    print(f"resident: {middle / 2**20:.0f} MiB in the middle third, {last / 2**20:.0f} in the last")
    print(*Counter(soak.faults).items() or ["no faults"], sep="\n")
    return bool(soak.faults)


if __name__ == "__main__":
    sys.exit(main())
