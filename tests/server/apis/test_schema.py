"""schemathesis, against the server's own OpenAPI schema."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from playhead.server.http.access import Access
from tests.support.engines import assert_nothing_held
from tests.support.servers import serving


@pytest.mark.slow
def test_no_generated_request_gets_a_5xx(tiny, tmp_path, rounds):
    # With a root, a made-up adapter path is never taken for a name on the hub.
    with serving(tiny, access=Access(lora_root=tmp_path), context_length=64) as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
        ]
        command += ["--checks=not_a_server_error", "--phases=fuzzing", "--seed=1", "--no-color"]
        command += [
            f"--max-examples={rounds // 5}",
            "--generation-database=none",
            "--suppress-health-check=all",
        ]
        env = os.environ | {"NO_PROXY": "*"}
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=env)
        assert done.returncode == 0, done.stdout[-4000:]
        assert (
            f"Tested: {sum(map(len, server.http.get('/openapi.json').json()['paths'].values()))}"
            in done.stdout
        )
        assert_nothing_held(server.engine)
