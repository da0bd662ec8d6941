"""A trainer's routes, under SGLang's and vLLM's names."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from playhead.server.http.access import Access
from tests.support.engines import wait_until
from tests.support.servers import launched, serving
from tests.support.updates import save_trained

UPDATE, COMPLETE = "/update_weights_from_disk", "/v1/completions"
GREEDY = {"prompt": "the fox " * 9, "max_tokens": 4, "temperature": 0, "logprobs": 1}
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
ADMIN_ROUTES = (
    *(UPDATE, "/update_weight_version", "/pause", "/resume", "/pause_generation"),
    *("/continue_generation", "/reset_encoder_cache"),
)


@pytest.fixture(scope="module")
def root(tiny, tmp_path_factory):
    return save_trained(tiny, tmp_path_factory.mktemp("root") / "trained").parent


@pytest.fixture(scope="module")
def expected(root):
    with serving(root / "trained") as server:
        return server.post(COMPLETE, **GREEDY).json()["choices"]


@pytest.fixture(scope="module")
def keyed(tiny, root):
    access = Access(api_keys=["user"], admin_key="admin", lora_root=root)
    with serving(tiny, "admin", access) as server:
        yield server


def test_replies_and_routes_name_the_version(keyed, root, expected):
    before = keyed.post(COMPLETE, **GREEDY).json()
    assert (before["metadata"]["weight_version"], before["system_fingerprint"]) == ("default", None)
    body = keyed.post(UPDATE, model_path="trained", weight_version="7", load_format="auto").json()
    assert (body["success"], body["num_paused_requests"]) == (True, 0)

    after = keyed.post(COMPLETE, **GREEDY).json()
    assert before["choices"] != after["choices"] == expected
    assert after["metadata"] == {"weight_version": "7"}
    assert after["system_fingerprint"] == "7"
    info = keyed.http.get("/model_info").json()
    assert (info["weight_version"], info["model_path"]) == ("7", str(root / "trained"))

    assert keyed.post("/update_weight_version", new_version="8").json()["new_version"] == "8"
    native = keyed.post("/generate", text="a", sampling_params={"max_new_tokens": 1})
    assert native.json()["meta_info"]["weight_versions"] == [{"version": "8", "start": 0, "end": 1}]
    named = [
        native.json()["meta_info"],
        *(chunk["metadata"] for chunk in keyed.events("/v1/chat/completions", **CHAT)),
        keyed.post("/v1/messages", **CHAT).json(),
        keyed.post("/v1/responses", model="tiny", input="a", max_output_tokens=16).json(),
        keyed.http.get("/weight_info").json(),
    ]
    assert {each["weight_version"] for each in named} == {"8"}


def test_only_an_admin_may_call_them_and_only_on_paths_under_the_root(keyed, tiny, root):
    for path in ADMIN_ROUTES:
        reply = keyed.http.post(path, json={}, headers={"Authorization": "Bearer user"})
        assert reply.status_code == 401
    (root / "linked/shards").mkdir(parents=True)
    (root / "linked/shards/model.safetensors").symlink_to(tiny / "model.safetensors")
    (root / "empty").mkdir()
    statuses = {str(tiny): 403, "../": 403, "linked": 403, "owner/name": 400, "empty": 400}
    for path, status in statuses.items():
        reply = keyed.post(UPDATE, model_path=path)
        assert (reply.status_code, reply.json()["success"]) == (status, False)
        assert reply.json()["message"].startswith("model_path: ")
    for field, value in {"weight_version": "a\n", "load_format": "dummy", "manifest": {}}.items():
        reply = keyed.post(UPDATE, model_path="trained", **{field: value})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)


@pytest.mark.parametrize(
    ("pause", "body", "resume"),
    [
        ("/pause?mode=keep&clear_cache=false", None, "/resume"),
        ("/pause", None, "/resume"),
        ("/pause_generation", {"mode": "retract"}, "/continue_generation"),
        ("/pause_generation", None, "/continue_generation"),
    ],
)
def test_a_request_waits_for_the_end_of_a_pause(keyed, pause, body, resume):
    assert keyed.http.post(pause, json=body).status_code == 200
    with ThreadPoolExecutor() as threads:
        assert keyed.http.get("/health_generate").status_code == 200
        waiting = threads.submit(keyed.post, COMPLETE, **GREEDY)
        wait_until(lambda: keyed.http.get("/get_load").json()[0]["num_waiting_reqs"])
        assert keyed.http.get("/is_paused").json() == {"is_paused": True}
        assert keyed.http.post(resume).status_code == 200
        assert waiting.result().json()["usage"]["completion_tokens"] == 4
    assert keyed.http.post("/pause?mode=later").status_code == 400
    assert keyed.http.get("/is_paused").json() == {"is_paused": False}


def test_a_call_that_needs_nccl_names_the_way_that_works(keyed):
    reply = keyed.post("/init_weight_transfer_engine", init_info={})
    assert reply.status_code == 501
    assert UPDATE in reply.json()["error"]["message"]


@pytest.mark.slow
def test_front_ends_follow_an_update_and_a_pause_does_not_delay_sigterm(tiny, root, expected):
    flags = "--dtype=float32", "--api-server-count=2", "--drain-timeout=3600"
    with launched(tiny, *flags, drained=True) as server, ThreadPoolExecutor() as threads:
        assert server.post(UPDATE, model_path=str(root / "trained"), weight_version=2).is_success
        for reply in threads.map(lambda _: server.post(COMPLETE, **GREEDY).json(), range(6)):
            assert (reply["choices"], reply["metadata"]["weight_version"]) == (expected, "2")
        assert server.post(UPDATE, model_path=str(root)).status_code == 400
        assert server.post("/pause_generation").is_success
        waiting = threads.submit(server.post, COMPLETE, **GREEDY)
        wait_until(lambda: server.http.get("/load").json()["server_load"])
        server.process.terminate()
        assert (waiting.result().status_code, server.process.wait(60)) == (503, 0)
