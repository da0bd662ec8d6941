import os
import shutil

import hypothesis
import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["OMP_WAIT_POLICY"] = "passive"  # Several workers share the cores.
os.environ["TRITON_INTERPRET"] = "1"
pytest.register_assert_rewrite("tests.support")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    os.environ["PLAYHEAD_CACHE_DIR"] = str(tmp_path_factory.mktemp("compiled"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny Llama. Tests that change it take `folder`."""
    from tests.support.checkpoints import save_checkpoint

    return save_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture(scope="session")
def engine(tiny):
    from tests.support.engines import open_engine

    with open_engine(tiny) as engine:
        yield engine


@pytest.fixture(scope="session")
def server(tiny):
    from tests.support.servers import serving

    with serving(tiny) as server:
        yield server


@pytest.fixture
def small_device(monkeypatch):
    """Triton's interpreter runs programs one by one, idle ones too. Keys split early instead."""
    monkeypatch.setattr("playhead.backends.triton.tiles.PROGRAMS", 16)
    monkeypatch.setattr("playhead.backends.triton.tiles.LEAST_KEYS", 16)
    from tests.support.devices import hasten_interpreter

    hasten_interpreter(monkeypatch)
