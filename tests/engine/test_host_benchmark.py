import json
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_host_benchmark_measures_every_way_of_serving(tiny, request):
    script = request.config.rootpath / "benchmarks/host.py"
    load = ["--streams=3", "--prompt=20", "--reply=200", "--adapters=2", "--temperature=1"]
    load += ["--min-tokens=3", "--stop=never said", "--top-logprobs=2"]
    command = [sys.executable, script, f"--model={tiny}", *load]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = [json.loads(line) for line in done.stdout.splitlines()]
    ways = [(result["over"], result["api_server_count"]) for result in results]
    assert ways == [("python", None), ("http", 0), ("http", 1)]
    for result in results:
        assert result["steps"] in range(200, 400)  # A prompt may have started before the others.
        assert result["loop_ms_median_decode_step"] > 0
        assert 0 < result["loop_ms_per_step"] <= result["process_ms_per_step"]
        assert result["steps_per_second"] > 0
