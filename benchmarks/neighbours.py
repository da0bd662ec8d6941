"""Hostile neighbours for the soak run, and the pauses of a quiet stream beside each of them."""

import http.client
import json
import random
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from itertools import count, pairwise
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from launch import VOCAB, Server

from playhead.server.http.connections import ConnectionLimits, fit_open_files

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
# SmolLM2's, after two loops that a request can lengthen.
TEMPLATE = (
    "{% for i in range(rounds | default(0)) %}{% for j in range(rounds) %}{% endfor %}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
TEMPLATE_FLAG = f"--chat-template={TEMPLATE}"
CONTEXT = 131_072
FLAGS = [
    TEMPLATE_FLAG,
    f"--hf-overrides={json.dumps({'max_position_embeddings': CONTEXT})}",
    "--max-total-tokens=20000",
]
QUESTION = [{"role": "user", "content": "Tell me a story."}]
HUNG_UP = 0  # In the place of a status.

_PATIENCE_SECONDS = 1.0  # Of a client that hangs up.
_numbers = count()


class Request(NamedTuple):
    route: str
    body: bytes


def request(route: str, **fields: Any) -> Request:
    return Request(route, json.dumps(fields).encode())


def connect(server: Server, timeout: float = 300) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=timeout)


def send(server: Server, each: Request, patience: float = 300) -> int:
    """Returns the status. The reply is not parsed, so that this process stays light."""
    with closing(connect(server, patience)) as connection:
        try:
            connection.request("POST", each.route, each.body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            while response.read(1 << 20):
                pass
        except TimeoutError:
            return HUNG_UP
        return response.status


class Neighbour(NamedTuple):
    """A hostile client. `requests` go at once, and `idle` connections stay open meanwhile."""

    name: str
    statuses: set[int]  # Those that it may get.
    requests: Callable[[], Sequence[Request]]
    hangs_up: bool = False
    idle: int = 0

    def visit(self, server: Server, requests: Sequence[Request]) -> set[int]:
        address, patience = urlsplit(server.url), _PATIENCE_SECONDS if self.hangs_up else 300
        with ExitStack() as stack, ThreadPoolExecutor(len(requests)) as pool:
            for _ in range(self.idle):
                idle = socket.create_connection((address.hostname, address.port or 80))
                stack.enter_context(idle).sendall(b"POST /v1/completions HTTP/1.1\r\nHost: loc")
            return set(pool.map(lambda each: send(server, each, patience), requests))


def _ids(length: int) -> list[int]:
    return random.Random(next(_numbers)).choices(range(99, VOCAB), k=length)


def _one(route: str, **fields: Any) -> Callable[[], list[Request]]:
    return cache(lambda: [request(route, **fields)])


def _slow_regexes() -> list[Request]:
    regexes = [f"{next(_numbers)}{'a?' * 100_000}" for _ in range(6)]
    return [request(COMPLETE, prompt="a", regex=regex) for regex in regexes]


def _looping_templates() -> list[Request]:
    return [request(CHAT, messages=QUESTION, chat_template_kwargs={"rounds": 99_999})] * 6


_LONG_TEXT = "7 " * 4_000_000
_LONG_REPLY = {"max_tokens": 160, "ignore_eos": True}

# These are refused or given up, so a server of any size can meet them.
REFUSED = [
    Neighbour("A prompt of 8 MB", {400}, _one(COMPLETE, prompt=_LONG_TEXT)),
    Neighbour(
        "A chat of 8 MB", {400}, _one(CHAT, messages=[{"role": "user", "content": _LONG_TEXT}])
    ),
    Neighbour("An invalid body of 9 MB", {400}, _one(COMPLETE, prompt=[7] * 2_900_000 + [None])),
    Neighbour("Six slow regexes, hung up", {HUNG_UP, 400}, _slow_regexes, hangs_up=True),
    Neighbour("Six looping templates, hung up", {HUNG_UP}, _looping_templates, hangs_up=True),
    Neighbour("2,000 half-sent requests", {200}, _one(COMPLETE, prompt="a"), idle=2000),
]
HEAVY = [
    Neighbour("`n: 128`", {200}, _one(COMPLETE, prompt="a", n=128, max_tokens=32, ignore_eos=True)),
    Neighbour(
        "A prompt of 4,000 tokens",
        {200},
        lambda: [request(COMPLETE, prompt=_ids(4000), max_tokens=1)],
    ),
    Neighbour(
        "`top_logprobs: 20` for 8 x 160 tokens",
        {200},
        _one(CHAT, messages=QUESTION, n=8, logprobs=True, top_logprobs=20, **_LONG_REPLY),
    ),
    Neighbour(
        "`echo` of 1,000 tokens, `logprobs: 20`, `n: 4`",
        {200},
        lambda: [request(COMPLETE, prompt=_ids(1000), max_tokens=1, echo=True, logprobs=20, n=4)],
    ),
    Neighbour(
        "Slow masks, `n: 16`",
        {200, 400},  # llguidance gives up on this regex after a while.
        _one(COMPLETE, prompt="The", n=16, max_tokens=12, regex="(.*[a-m].{12})*"),
    ),
]


def allow_connections() -> None:
    fit_open_files(ConnectionLimits())


@contextmanager
def _quiet_stream(server: Server) -> Iterator[list[float]]:
    """Keeps a stream running, and yields the list of the times at which its tokens come."""
    times: list[float] = []
    done, begun = threading.Event(), threading.Event()
    stream = request(COMPLETE, prompt="Once", max_tokens=8000, ignore_eos=True, stream=True)

    def read() -> None:
        with closing(connect(server)) as connection:
            connection.request("POST", *stream, {"Content-Type": "application/json"})
            for line in connection.getresponse():
                if line.startswith(b"data"):
                    times.append(time.monotonic())
                    begun.set()
                    if done.is_set():
                        return

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        begun.wait(60)
        try:
            yield times
        finally:
            done.set()
        reading.result()


def _measure(server: Server, neighbour: Neighbour | None) -> tuple[str, list[str]]:
    """Returns a row of the table, and the faults."""
    requests = neighbour.requests() if neighbour else []
    waits, statuses = list[float](), set[int]()

    def stay() -> tuple[set[int], float]:
        if neighbour:
            return neighbour.visit(server, requests), time.monotonic()
        time.sleep(2)
        return set(), time.monotonic()

    server.reset_peak_memory()
    before = server.memory("VmRSS")
    with _quiet_stream(server) as times, ThreadPoolExecutor(1) as pool:
        started = time.monotonic()
        visit = pool.submit(stay)
        while not waits or not visit.done():
            with suppress(TimeoutError):
                visit.result(0.25 if waits else 0.05)
            asked = time.monotonic()
            statuses.add(send(server, request(CHAT, messages=QUESTION, max_tokens=4)))
            waits.append(time.monotonic() - asked)
        got, ended = visit.result()
        time.sleep(0.2)  # What it has left running counts too.

    name = neighbour.name if neighbour else "None"
    pause = max(later - earlier for earlier, later in pairwise(times))
    peak = (server.memory("VmHWM") - before) >> 20
    cells = [name, f"{ended - started:.1f} s", f"{1000 * pause:.0f} ms", f"{max(waits):.2f} s"]
    row = f"| {' | '.join(cells)} | {peak} MiB |"
    faults = [f"a short request beside {name} got {status}" for status in statuses - {200}]
    if neighbour:
        faults += [f"{name} got {status}" for status in got - neighbour.statuses]
    return row, faults


def report_pauses(server: Server) -> list[str]:
    """Prints a table with a row for each neighbour, and returns the faults."""
    send(server, request(CHAT, messages=QUESTION, max_tokens=4, regex="[a-z]+"))  # To warm up.
    print("| Neighbour | Its time | Longest pause | Slowest short request | Added memory |")
    print("|---|---|---|---|---|")
    faults = []
    for neighbour in (None, *REFUSED, *HEAVY):
        row, found = _measure(server, neighbour)
        print(row, flush=True)
        faults += found
    return faults
