"""Keys, hosts, origins and --lora-root. Policies for other addresses use no such socket."""

import shutil
import socket
from dataclasses import replace

import httpx
import pytest
from fastapi import APIRouter, Request
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from playhead import SettingsError
from playhead.cli.access import read_access
from playhead.cli.main import parse
from playhead.server.app import assemble
from playhead.server.http.access import Access
from playhead.server.http.guard import Traffic
from playhead.server.http.tenancy import Tenancy
from tests.support.adapters import save_adapter
from tests.support.checkpoints import random_ids
from tests.support.servers import serving

ADMIN = {
    "/load_lora_adapter": {"lora_name": "x", "lora_path": "./absent"},
    "/v1/load_lora_adapter": {"lora_name": "x", "lora_path": "./absent"},
    "/unload_lora_adapter": {"lora_name": "x"},
    "/v1/unload_lora_adapter": {"lora_name": "x"},
    "/flush_cache": {},
    "/reset_prefix_cache": {},
    "/abort_request": {"rid": "x"},
    "/abort_requests": {},
}


def access_for(*flags, host="127.0.0.1"):
    return read_access(parse(["serve", "model", "--host", host, *flags]), host)


def refusal(server, headers):
    """What every admin route answers, or None if they all let it through."""
    with httpx.Client(base_url=server.url, headers=headers) as http:
        codes = {http.post(route, json=body).status_code for route, body in ADMIN.items()}
        codes.add(http.get("/flush_cache").status_code)
    if codes & {401, 403}:
        [code] = codes
        return code
    return None


@pytest.mark.parametrize(
    ("flags", "host", "admin", "client"),
    [
        ("", "127.0.0.1", (None, None, None), (200, 200, 200)),
        ("--api-key user", "127.0.0.1", (401, 403, 401), (401, 200, 401)),
        ("--admin-api-key root", "::1", (401, 401, None), (200, 200, 200)),
        (
            "--api-key other user --admin-api-key root",
            "127.0.0.1",
            (401, 401, None),
            (401, 200, 200),
        ),
        ("", "0.0.0.0", (403, 403, 403), (200, 200, 200)),
        ("--admin-api-key root --lora-root .", "0.0.0.0", (401, 401, None), (200, 200, 200)),
    ],
)
def test_who_may_call_what(tiny, flags, host, admin, client):
    callers = [{}, {"Authorization": "Bearer user"}, {"Authorization": "bearer root"}]
    with serving(tiny, access=access_for(*flags.split(), host=host)) as server:
        assert tuple(refusal(server, headers) for headers in callers) == admin
        infos = [httpx.get(f"{server.url}/server_info", headers=headers) for headers in callers]
        assert tuple(info.status_code for info in infos) == client
        assert not any('"user"' in info.text or '"root"' in info.text for info in infos)
        assert httpx.get(f"{server.url}/health_generate").status_code == 200


def test_keys_come_from_the_environment_unless_a_flag_gives_them(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    monkeypatch.setenv("PLAYHEAD_ADMIN_API_KEY", "root\n")
    assert access_for() == Access(api_keys=["theirs"], admin_key="root", origins=[])
    monkeypatch.setenv("PLAYHEAD_API_KEY", "ours")
    assert access_for().api_keys == ["ours"]
    assert access_for("--api-key", "flag").api_keys == ["flag"]


def test_a_web_page_cannot_call_an_admin_route(tiny):
    page = "https://app.example"
    with serving(tiny, access=access_for("--allowed-origins", f'["{page}"]')) as server:
        for headers in (
            {"Origin": page},
            {"Origin": "null"},
            {"Sec-Fetch-Site": "cross-site"},
            {"Host": "rebound.example"},
        ):
            assert refusal(server, headers) == 403
        assert (
            refusal(server, {"Host": "localhost:80"})
            is refusal(server, {"Host": "[::1]:80"})
            is None
        )
        for origin, allowed in ((page, page), ("https://other.example", None)):
            response = server.http.get("/v1/models", headers={"Origin": origin})
            assert response.headers.get("access-control-allow-origin") == allowed


def test_adapter_paths_stay_under_the_root(tiny, tmp_path):
    root, outside = tmp_path / "root", save_adapter(tmp_path / "root-too", tiny)
    shutil.copytree(outside, root / "good")
    (root / "link").symlink_to(outside)
    shutil.copytree(outside, root / "leaky")
    (root / "leaky/chat_template.jinja").symlink_to(outside / "adapter_config.json")
    access = access_for("--admin-api-key", "k", "--lora-root", str(root), host="0.0.0.0")

    def load(path):
        fields = {"lora_name": "x", "lora_path": str(path), "load_inplace": True}
        return server.post("/load_lora_adapter", **fields).status_code

    with serving(tiny, "k", access) as server:
        assert [load("good"), load(root / "good")] == [200, 200]
        assert {*map(load, (outside, "../root-too", "link", "leaky", tmp_path / "absent"))} == {403}
        assert {*map(load, ("owner/on-the-hub", "a\0b", "a" * 5000))} == {400}
    with serving(tiny, "k", replace(access, lora_root=None)) as server:
        assert load(root / "good") == 403


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


@pytest.mark.parametrize("shared", [False, True])
def test_each_key_has_its_own_prefix_cache(tiny, shared):
    flags = [
        "--api-key",
        "a",
        "b",
        "--admin-api-key",
        "root",
        *["--share-cache-across-keys"] * shared,
    ]

    def cached(key, route, **fields):
        reply = server.http.post(route, json=fields, headers=bearer(key)).json()
        counts = reply.get("meta_info") or reply["usage"]["prompt_tokens_details"]
        return counts["cached_tokens"]

    with serving(tiny, access=access_for(*flags)) as server:
        for route, fields in {
            "/v1/completions": {"prompt": random_ids(40, 1), "max_tokens": 1},
            "/v1/chat/completions": {
                "messages": [{"role": "user", "content": "7 " * 40}],
                "max_tokens": 1,
            },
            "/generate": {"input_ids": random_ids(40, 2), "sampling_params": {"max_new_tokens": 1}},
        }.items():
            hits = [cached(key, route, **fields) > 0 for key in ("a", "b", "root", "a", "b")]
            assert hits == [False, shared, shared, True, True], route


@pytest.mark.parametrize("named", [False, True])
def test_names_in_the_metrics_need_a_key(tiny, tmp_path, named):
    def scrape(key):
        text = httpx.get(f"{server.url}/metrics", headers=bearer(key)).text
        return text, [
            each for family in text_string_to_metric_families(text) for each in family.samples
        ]

    name, access = "public" if named else str(tiny), Access(api_keys=["user"], admin_key="root")
    with serving(tiny, "root", access, name) as server:
        server.post(
            "/load_lora_adapter", lora_name="acme", lora_path=str(save_adapter(tmp_path, tiny))
        )
        assert server.post("/v1/completions", model="acme", prompt="a").status_code == 200
        for key in ("user", "root"):
            _, everything = scrape(key)
            assert {each.labels.get("adapter") for each in everything} == {None, "acme"}
            assert {each.labels.get("model_name") for each in everything} == {None, name}
        for key in (None, "wrong"):
            text, samples = scrape(key)
            assert "acme" not in text
            assert str(tiny) not in text
            assert ('model_name="public"' in text) == named
            assert [each.name for each in samples] == [
                each.name for each in everything if "adapter" not in each.labels
            ]


def client_for(*flags, host="127.0.0.1"):
    """The checks, in front of a route that takes any body. There is no socket."""

    async def anything(http: Request):
        return len(await http.body())

    router = APIRouter()
    router.add_api_route("/{path:path}", anything, methods=["GET", "POST"], include_in_schema=False)
    app = assemble([], [router], access_for(*flags, host=host), Traffic(), Tenancy(), "tiny")
    return TestClient(app, "http://localhost", headers=bearer("k"))


LOCAL = ["localhost", "LOCALHOST.:80", "127.0.0.1:8000", "[::1]:8000", "0.0.0.0:8000"]
ADDRESSES = ["192.0.2.7:8000", "[2001:db8::7]"]
NAMES = ["llm.example:8000", "a.b.svc", "svc"]
HOSTILE = ["localhost.evil.example", "127.0.0.1.evil.example", "evilsvc", "localhost:1@evil", ""]


@pytest.mark.parametrize(
    ("flags", "host", "allowed"),
    [
        ("", "127.0.0.1", []),
        ("--admin-api-key k", "127.0.0.1", []),
        ("", "0.0.0.0", [*ADDRESSES, "box"]),
        ("", "llm.example", [*ADDRESSES, "llm.example:8000", "box"]),
        ("--allowed-hosts LLM.example:443 .svc", "127.0.0.1", NAMES),
        ("--allowed-hosts [2001:db8::7],192.0.2.7", "127.0.0.1", ADDRESSES),
        ("--allowed-hosts *", "127.0.0.1", [*ADDRESSES, *NAMES, *HOSTILE, "box"]),
        ("--api-key k", "127.0.0.1", [*ADDRESSES, *NAMES, *HOSTILE, "box"]),
        ("--api-key k --allowed-hosts *.svc", "127.0.0.1", NAMES[1:]),
    ],
)
def test_which_names_a_server_answers_to(monkeypatch, flags, host, allowed):
    monkeypatch.setattr(socket, "gethostname", lambda: "Box")
    with client_for(*flags.split(), host=host) as client:
        for name in (*LOCAL, *ADDRESSES, *NAMES, *HOSTILE, "box"):
            for route in ("/v1/models", "/health", "/metrics"):
                status = client.get(route, headers={"Host": name}).status_code
                assert status == (200 if name in (*LOCAL, *allowed) else 403), name


def test_an_admin_call_through_a_proxy_needs_the_key(server, tiny):
    added = [
        "X-Forwarded-For",
        "X-Forwarded-Host",
        "X-Forwarded-Proto",
        "Forwarded",
        "Via",
        "X-Real-IP",
    ]
    for name in added:
        assert refusal(server, {name: "192.0.2.7"}) == 403
        assert server.http.get("/v1/models", headers={name: "192.0.2.7"}).status_code == 200
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as nginx:
        nginx.sendall(b"POST /flush_cache HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
        assert nginx.recv(12) == b"HTTP/1.1 403"
    with serving(tiny, access=access_for("--admin-api-key", "k")) as keyed:
        assert refusal(keyed, dict.fromkeys(added, "192.0.2.7") | bearer("k")) is None


def test_a_body_must_have_a_type_that_no_page_can_send_unasked(server):
    def status(route, kind, body=b"{}"):
        return client.post(
            route, content=body, headers={"Content-Type": kind} if kind else {}
        ).status_code

    with client_for() as client:
        for kind in (None, "text/plain", "text/plain; application/json", "multipart/form-data"):
            assert status("/v1/completions", kind) == 400
        for kind in ("application/json", "Application/JSON; charset=utf-8", "application/a+json"):
            assert status("/v1/completions", kind) == 200
        assert status("/v1/audio/transcriptions", "multipart/form-data; boundary=a") == 200
        assert status("/v1/audio/transcriptions", "application/x-www-form-urlencoded") == 400
    for body in (None, "{}"):
        assert server.http.post("/flush_cache", content=body).status_code == 200


def preflight(client, origin, method="POST", header="authorization"):
    asked = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": header}
    return client.options("/v1/completions", headers={"Origin": origin, **asked})


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("http://localhost:3000/", "http://localhost:3000"),
        ("HTTPS://App.Example:443/chat?a", "https://app.example"),
        ("http://[::1]:80", "http://[::1]"),
        ("https://a.example,https://bücher.example", "https://xn--bcher-kva.example"),
        ('["app://obsidian.md/"]', "app://obsidian.md"),
    ],
)
def test_an_origin_matches_however_it_is_written(given, sent):
    with client_for("--allowed-origins", given) as client:
        assert preflight(client, sent).headers["access-control-allow-origin"] == sent
        assert preflight(client, f"{sent}1").status_code == 400


@pytest.mark.parametrize(
    "flags",
    [
        "--allowed-origins localhost:3000",
        "--allowed-origins https://*.example",
        "--allowed-origins http://a:b",
        "--allowed-origins ['a']",
        "--allowed-hosts https://llm.example",
    ],
)
def test_what_could_never_match_is_refused(flags):
    with pytest.raises(SettingsError, match=flags.split()[0]):
        access_for(*flags.split())


def test_the_flags_for_pages_and_for_the_schema_apply():
    page, credentials = "https://app.example", "access-control-allow-credentials"
    with client_for("--allowed-origins", page) as client:
        assert credentials not in preflight(client, page).headers
        assert "paths" in client.get("/openapi.json").json()
    flags = ["--allowed-methods", '["get"]', "--allowed-headers", "X-Mine", "--allow-credentials"]
    with client_for("--allowed-origins", page, *flags, "--disable-fastapi-docs") as client:
        assert preflight(client, page, "GET", "x-mine").status_code == 200
        assert preflight(client, page, "GET", "x-mine").headers[credentials] == "true"
        assert preflight(client, page, "POST", "x-mine").status_code == 400
        assert preflight(client, page, "GET", "x-other").status_code == 400
        assert client.get("/openapi.json").status_code == 404
