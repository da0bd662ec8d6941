"""`--dp-size` with `--tp-size`."""

from playhead import SamplingParams
from tests.support.engines import open_engine
from tests.support.loopback import assert_isolated, attempts_to_leave
from tests.support.servers import launched


def test_each_replica_of_two_ranks_gives_the_reply_of_two_ranks(tiny):
    assert_isolated()
    before = attempts_to_leave()
    with open_engine(tiny, tp_size=2, dtype="auto") as engine:
        expected = engine.generate("a", SamplingParams(max_tokens=16, seed=1)).text
    sizes = ["--dp-size", 2, "--tp-size", 2, "--load-balance-method", "round_robin"]
    with launched(tiny, *sizes, drained=True) as server:
        for _ in range(2):
            reply = server.post("/v1/completions", prompt="a", max_tokens=16, seed=1).json()
            assert reply["choices"][0]["text"] == expected
        assert server.http.get("/server_info").json()["tp_size"] == 2
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert attempts_to_leave() == before
