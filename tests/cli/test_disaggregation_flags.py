"""The flags of split prefill and decode, as SGLang and vLLM spell them."""

import json

import pytest

from playhead import SettingsError
from playhead.cli.flags import read_settings
from playhead.cli.main import parse


def settings_of(*flags):
    return read_settings(parse(["serve", "m", *flags]))


def vllm(role, connector="NixlConnector"):
    return "--kv-transfer-config", json.dumps({"kv_connector": connector, "kv_role": role})


def test_both_spellings_give_the_same_roles(monkeypatch):
    monkeypatch.setenv("PLAYHEAD_NODE_SECRET", "sixteen characters")
    hardware = "--disaggregation-transfer-backend=nixl", "--disaggregation-ib-device=mlx5_0"
    prefill = settings_of("--disaggregation-mode=prefill", *hardware)
    assert prefill == settings_of(*vllm("kv_producer")) == settings_of(*vllm("kv_both"))
    assert prefill.bootstrap_address == ("127.0.0.1", 8998)
    assert settings_of(*vllm("kv_both"), "--host=::").bootstrap_address == ("::", 8998)
    peers = "--disaggregation-peers", "a", "b:9"
    decode = settings_of("--disaggregation-mode=decode", *peers)
    assert (
        decode == settings_of(*vllm("kv_consumer"), *peers) == settings_of(*vllm("kv_both"), *peers)
    )
    assert settings_of("--disaggregation-mode", "null") == settings_of()


def test_a_role_that_lacks_its_secret_or_its_peers_opens_nothing_and_says_so(monkeypatch, capsys):
    monkeypatch.delenv("PLAYHEAD_NODE_SECRET", raising=False)
    port = "--disaggregation-bootstrap-port=9000"
    assert settings_of("--disaggregation-mode=prefill", port).bootstrap_address is None
    assert "set PLAYHEAD_NODE_SECRET" in capsys.readouterr().err
    assert settings_of("--disaggregation-mode=decode", port).bootstrap_address is None
    assert "--disaggregation-peers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (vllm("kv_both", "LMCacheConnectorV1"), "--hicache-dir keeps prefixes"),
        (vllm("both"), "kv_role must be"),
        (("--kv-transfer-config", "[1]"), "must be a JSON object"),
        ((*vllm("kv_producer"), "--disaggregation-mode=decode"), "different roles"),
        (("--prefill-replicas=2", "--dp-size=2"), "--dp-size must be more"),
        (("--prefill-replicas=1", "--dp-size=2", "--disaggregation-mode=decode"), "leave out"),
    ],
)
def test_flags_that_cannot_hold_are_refused_with_the_way_out(flags, message):
    with pytest.raises(SettingsError, match=message):
        settings_of(*flags)
