"""The command lines and probes in deploy/, against a real server on loopback."""

import json
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

from playhead.cli.main import parse
from tests.support.engines import wait_until
from tests.support.servers import Server, playhead
from tests.support.tenants import write_keys

DEPLOY = Path(__file__).parents[1] / "deploy"
DOCKERFILE, UNIT = (
    (DEPLOY / name).read_text().replace("\\\n", "") for name in ("Dockerfile", "playhead.service")
)
ENTRYPOINT, HEALTHCHECK = (
    json.loads(re.search(rf"^{word} .*?(\[.*)", DOCKERFILE, re.M)[1])
    for word in ("ENTRYPOINT", "HEALTHCHECK")
)
SERVICE = dict(re.findall(r"^(\w+)=(.*)", UNIT, re.M))
POD = next(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))["spec"]["template"]["spec"]
[CONTAINER] = POD["containers"]
LAST_STEP_SECONDS = 25


def here(words, home, port):
    """Moves a command's paths under `home`, and its address to a port of loopback."""
    words = (re.sub("=/", f"={home}/", word) for word in words)
    return [word.replace("0.0.0.0", "127.0.0.1").replace("8000", str(port)) for word in words]


def test_each_drain_ends_before_the_process_is_killed(tmp_path):
    drain = parse([*ENTRYPOINT[1:], *CONTAINER["args"]]).drain_timeout
    pause = int(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pause + drain + LAST_STEP_SECONDS <= POD["terminationGracePeriodSeconds"]

    (tmp_path / "etc/playhead").mkdir(parents=True)
    (tmp_path / "etc/playhead/config.yaml").write_text("model: some/model")
    args = parse(here(shlex.split(SERVICE["ExecStart"])[1:], tmp_path, 0))
    assert args.drain_timeout + LAST_STEP_SECONDS <= int(SERVICE["TimeoutStopSec"])
    assert args.api_key_file


@pytest.mark.slow
def test_the_image_does_not_serve_without_a_key(tiny, tmp_path):
    command = playhead(*here(ENTRYPOINT[1:], tmp_path, 0), tiny, "--log-format=json")
    refused = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert refused.returncode == 1
    assert "set PLAYHEAD_API_KEY" in json.loads(refused.stderr)["message"]


@pytest.mark.slow
def test_the_pod_passes_its_probes_and_finishes_a_request_after_sigterm(tiny, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for mount in CONTAINER["volumeMounts"]:
        (tmp_path / mount["mountPath"][1:]).mkdir(parents=True)
    write_keys(tmp_path / "etc/playhead/keys.yaml", user={})
    arguments = here([*ENTRYPOINT[1:], *CONTAINER["args"][1:]], tmp_path, port)
    server = Server(f"http://127.0.0.1:{port}", key="user")

    def probes():
        paths = (CONTAINER[name]["httpGet"]["path"] for name in CONTAINER if "Probe" in name)
        try:
            return {httpx.get(server.url + path, trust_env=False).status_code for path in paths}
        except httpx.TransportError:
            return None

    with subprocess.Popen(playhead(*arguments, tiny), stderr=subprocess.PIPE) as process:
        try:
            assert any(b"Ready" in line for line in process.stderr)
            assert probes() == {200}
            subprocess.run([sys.executable, *here(HEALTHCHECK[1:], tmp_path, port)], check=True)
            assert httpx.get(f"{server.url}/v1/models", trust_env=False).status_code == 401
            body = {"prompt": "a", "n": 16, "max_tokens": 1000, "ignore_eos": True, "stream": True}
            with server.http.stream("POST", "/v1/completions", json=body) as response:
                process.terminate()
                wait_until(lambda: probes() != {200})
                assert response.read().count(b'"finish_reason":"length"') == 16
            assert process.wait(60) == 0
        finally:
            process.kill()
