"""POST /v1/choose gives what `choose` does, with usage and with errors that name their field."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from playhead import Chat
from playhead.cli.main import main
from tests.support.checkpoints import random_ids
from tests.support.engines import assert_nothing_held, gated, open_engine, wait_until
from tests.support.labels import LABELS

CHOOSE = "/v1/choose"
ASKED = [{"role": "user", "content": "the quick brown fox jumps over what?"}]
BEGUN = [*ASKED, {"role": "assistant", "content": "over"}]


def test_a_reply_has_the_bits_of_the_python_api(server, tiny):
    with open_engine(tiny) as engine:
        for body, prompt in [
            ({"prompt": "over "}, "over "),
            ({"prompt": [5, 6]}, [5, 6]),
            ({"messages": ASKED}, Chat(ASKED)),
            (
                {"messages": BEGUN, "continue_final_message": True},
                Chat(BEGUN, continue_final_message=True),
            ),
        ]:
            reply = server.post(CHOOSE, choices=LABELS, model="tiny", **body).json()
            decision = engine.choose(prompt, LABELS)
            assert [*reply["probabilities"].items()] == [*decision.probabilities.items()]
            assert (reply["choice"], reply["logprobs"]) == (decision.choice, decision.logprobs)


def test_a_batch_line_gets_the_routes_reply(server, tiny, tmp_path):
    body = {"messages": ASKED, "choices": LABELS}
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"url": CHOOSE, "body": body}))
    flags = [f"--input={source}", f"--output={output}", "--dtype=float32", "--max-total-tokens=512"]
    assert main(["generate", str(tiny), *flags]) == 0
    found = json.loads(output.read_text())["response"]["body"]
    assert found["probabilities"] == server.post(CHOOSE, **body).json()["probabilities"]


def test_usage_counts_the_prompt_and_each_shared_start_once(server):
    body = {"prompt": random_ids(40, 77), "choices": ["123", "124", "5"]}
    usages = [
        server.post(CHOOSE, **body, cache_salt=salt).json()["usage"] for salt in ("a", "a", "b")
    ]
    assert [usage.pop("prompt_tokens_details")["cached_tokens"] for usage in usages] == [0, 32, 0]
    assert usages == [{"prompt_tokens": 40, "completion_tokens": 5, "total_tokens": 45}] * 3


@pytest.mark.parametrize(
    ("body", "status", "field"),
    [
        ({"choices": None}, 400, "choices"),
        ({"choices": "ab"}, 400, "choices"),
        ({"choices": []}, 400, "choices"),
        ({"choices": ["a", "a"]}, 400, "choices"),
        ({"choices": ["a", "7" * 1100]}, 400, "choices"),
        ({"prompt": None}, 400, "prompt"),
        ({"prompt": ["a", "b"]}, 400, "prompt"),
        ({"prompt": [10**6]}, 400, "prompt"),
        ({"prompt": [5] * 1024}, 400, "prompt"),
        ({"messages": ASKED}, 400, "prompt"),
        ({"prompt": None, "messages": [{"role": "wizard", "content": "a"}]}, 400, "messages"),
        ({"continue_final_message": True}, 400, "continue_final_message"),
        ({"temperature": 2}, 400, "temperature"),
        ({"stream": True}, 400, "stream"),
        ({"model": "absent"}, 404, "model"),
        ({"lora_path": "absent"}, 404, "lora_path"),
    ],
)
def test_a_bad_request_is_refused_by_its_field(server, body, status, field):
    reply = server.post(CHOOSE, **{"prompt": "a", "choices": ["a", "b"], **body})
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, field)


def test_an_aborted_request_gets_an_error_and_no_shares(server):
    with ThreadPoolExecutor(1) as pool, gated(server.engine) as gate:
        call = pool.submit(server.post, CHOOSE, prompt="the", choices=["123", "456"], rid="mine")
        assert gate.waiting.wait(30)
        wait_until(lambda: server.post("/abort_request", rid="mine").is_success)
        gate.open()
        assert "aborted before each label had its score" in call.result().json()["error"]["message"]
    assert_nothing_held(server.engine)
