"""A prefill replica and a decode replica on a real Ray."""

import os
import signal

from playhead import SamplingParams
from tests.support.adapters import save_adapter
from tests.support.checkpoints import random_ids
from tests.support.disaggregation import SECRET, scraped
from tests.support.engines import metric, open_engine, wait_until
from tests.support.loopback import assert_isolated
from tests.support.servers import launched

RECEIVED = "disaggregation_received_tokens_total"


def test_roles_give_the_bits_of_one_engine_even_if_the_prefill_replica_dies(tiny, tmp_path):
    assert_isolated()
    adapter, prompts = save_adapter(tmp_path / "x", tiny), [random_ids(70, i) for i in range(2)]
    with open_engine(tiny) as engine:
        engine.load_adapter("x", adapter)
        alone = engine.generate_many(prompts, SamplingParams(max_tokens=16, seed=1), adapter="x")
    expected = [[token.logprob for token in each.choices[0].tokens] for each in alone]

    def ask(prompt, salt=None):
        body = {"model": "x", "prompt": prompt, "seed": 1, "logprobs": 0, "cache_salt": salt}
        reply = server.post("/v1/completions", **body).json()
        return reply["choices"][0]["logprobs"]["token_logprobs"]

    flags = "--dp-size=2", "--prefill-replicas=1", "--dtype=float32", "--max-total-tokens=1024"
    with launched(tiny, *flags, "--drain-timeout=0", drained=True) as server:
        assert server.post("/load_lora_adapter", lora_name="x", lora_path=str(adapter)).is_success
        assert ask(prompts[0]) == expected[0]
        assert scraped(server, RECEIVED, replica="0") == 64
        assert scraped(server, "step_tokens_total", replica="0") == 70 - 64 + 15
        assert scraped(server, "step_tokens_total", replica="1") == 70

        loads = server.http.get("/v1/loads").json()["loads"]
        assert [load["dp_rank"] for load in loads] == [0, 1]
        os.kill(loads[1]["pid"], signal.SIGKILL)
        assert ask(prompts[1]) == expected[1]
        assert server.http.get("/health").is_success

        def is_back():  # With the adapter.
            before = scraped(server, RECEIVED)
            assert ask(prompts[0], os.urandom(8).hex()) == expected[0]
            return scraped(server, RECEIVED) > before

        wait_until(lambda: len(server.http.get("/v1/loads").json()["loads"]) == 2, 200)
        wait_until(is_back, 60)


def test_each_replica_of_a_prefill_server_takes_orders_at_a_port_of_its_own(tiny, monkeypatch):
    assert_isolated()  # So the default ports are free.
    monkeypatch.setenv(*next(iter(SECRET.items())))
    flags = "--dp-size=2", "--dtype=float32", "--max-total-tokens=1024", "--drain-timeout=0"
    with launched(tiny, *flags, "--disaggregation-mode=prefill", drained=True) as server:
        for replica, port in enumerate((8998, 8999)):
            peers = [f"127.0.0.1:{port}"]
            with open_engine(tiny, disaggregation_mode="decode", disaggregation_peers=peers) as one:
                one.generate(random_ids(70), SamplingParams(max_tokens=1))
                assert metric(one, RECEIVED) == 64
            assert scraped(server, "prompt_tokens_total", replica=str(replica)) == 70
