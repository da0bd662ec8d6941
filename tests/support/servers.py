"""Real servers on loopback: in this process, or as `playhead serve`."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import openai

from playhead import AsyncEngine
from playhead.server.app import create_app
from playhead.server.http.access import Access
from playhead.server.http.guard import Traffic
from playhead.server.http.listening import reserve_address, start_listening
from playhead.server.http.uvicorn_server import DrainingServer
from playhead.server.service import Service
from tests.support.engines import open_engine


@dataclass
class Server:
    url: str
    engine: AsyncEngine | None = None
    key: str = "unused"
    log: str = ""
    process: subprocess.Popen | None = None

    def __post_init__(self):
        headers = {"Authorization": f"Bearer {self.key}"}
        lasting = httpx.Limits(keepalive_expiry=None)  # A connection stays with its front end.
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=120, limits=lasting, trust_env=False
        )
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0)

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def events(self, path, **body):
        response = self.post(path, stream=True, **body)
        assert response.headers["content-type"].startswith("text/event-stream")
        *events, done = (part.removeprefix("data: ") for part in response.text[:-2].split("\n\n"))
        assert done == "[DONE]"
        return [json.loads(event) for event in events]


@contextmanager
def serving(folder, api_key=None, access=None, name="tiny", **settings):
    access = access or Access(api_keys=[api_key] if api_key else [], admin_key=api_key)
    with (
        open_engine(folder, AsyncEngine, **settings) as engine,
        reserve_address("127.0.0.1", 0) as listener,
    ):
        url = start_listening(listener)
        app = create_app(Service(engine, [name], access), traffic := Traffic())
        server = DrainingServer(app, traffic, engine.stop, drain_seconds=10)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Server(url, engine, api_key or "unused")
        finally:
            server.stop()
            thread.join()


def playhead(*arguments):
    return [sys.executable, "-m", "playhead", *map(str, arguments)]


@contextmanager
def launched(*arguments, program=None, level="warning", env=None, drained=False):
    """`program` stands for `playhead serve`. Unless `drained`, only the test reads its log."""
    command = [
        *(program or playhead("serve")),
        *map(str, arguments),
        "--port=0",
        "--log-level",
        level,
    ]
    env = os.environ | (env or {})
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            log = ""
            while not (line := process.stderr.readline()).startswith("Ready"):
                assert line, f"the server exited:\n{log}"
                log += line
            if drained:
                threading.Thread(target=sys.stderr.writelines, args=(process.stderr,)).start()
            yield Server(line.split()[1].removesuffix("/v1"), log=log, process=process)
        finally:
            process.terminate()
