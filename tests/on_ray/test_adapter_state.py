"""Adapter changes on two replicas outlast them. `make test-ray` runs this."""

import os
import shutil
from pathlib import Path

from tests.support.adapters import save_adapter
from tests.support.loopback import assert_isolated
from tests.support.servers import launched


def test_every_replica_serves_what_was_acknowledged(tiny, tmp_path):
    assert_isolated()
    first, second = (save_adapter(tmp_path / str(seed), tiny, seed) for seed in (1, 2))
    command = [tiny, "--dp-size", 2, "--load-balance-method", "round_robin", "--lora-paths"]
    command += [f"swapped={first}", f"withdrawn={first}"]

    def load(server, name, path, **fields):
        return server.post("/load_lora_adapter", lora_name=name, lora_path=str(path), **fields)

    def digests(server, name):
        body = {"model": name, "prompt": "a", "max_tokens": 1}
        replies = (server.post("/v1/completions", **body).json() for _ in range(4))
        return {reply.get("system_fingerprint") for reply in replies}

    with launched(*command, drained=True) as server:
        launch = digests(server, "swapped")
        load(server, "swapped", second, load_inplace=True).raise_for_status()
        load(server, "new", second).raise_for_status()
        server.post("/unload_lora_adapter", lora_name="withdrawn").raise_for_status()
        (loaded,) = digests(server, "new")
        assert launch.isdisjoint({loaded, None})

        # A swap that the replicas have taken, but that cannot be recorded, is undone.
        (records,) = Path(os.environ["XDG_STATE_HOME"]).glob("playhead/*/adapter-records")
        away = records.rename(records.with_name("away"))
        assert load(server, "new", first, load_inplace=True).status_code == 500
        assert digests(server, "new") == {loaded}
        away.rename(records)

    shutil.rmtree(second)
    with launched(*command, drained=True) as server:
        assert digests(server, "swapped") == digests(server, "new") == {loaded}
        assert digests(server, "withdrawn") == {None}
        assert load(server, "new", first).status_code == 200
        assert digests(server, "new") == launch
