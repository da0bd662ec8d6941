import pytest


@pytest.fixture(autouse=True)
def _always_small(small_device):
    pass


@pytest.fixture
def gpu(monkeypatch):
    # Not above: this file may be read before --device has decided whether Triton interprets.
    from tests.support.devices import StandIn

    return StandIn(monkeypatch, "cuda")
