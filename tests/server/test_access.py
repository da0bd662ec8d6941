"""Keys, origins and --lora-root. The policy for other addresses is checked with no such socket."""

import shutil
from dataclasses import replace

import httpx
import pytest

from playhead.cli.access import read_access
from playhead.cli.main import parse
from playhead.server.access import Access
from tests.support.adapters import save_adapter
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
