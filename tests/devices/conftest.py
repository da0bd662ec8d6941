import pytest

from tests.support.devices import StandIn


@pytest.fixture(autouse=True)
def _always_small(small_device):
    pass


@pytest.fixture
def gpu(monkeypatch):
    return StandIn(monkeypatch, "cuda")
