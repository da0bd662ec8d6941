import pytest

from playhead.backends.triton import tiles
from tests.support.devices import StandIn


@pytest.fixture(autouse=True)
def small_device(monkeypatch):
    """The interpreter runs programs one by one, the idle ones too. Keys split early instead."""
    monkeypatch.setattr(tiles, "PROGRAMS", 16)
    monkeypatch.setattr(tiles, "LEAST_KEYS", 16)


@pytest.fixture
def gpu(monkeypatch):
    return StandIn(monkeypatch, "cuda")
