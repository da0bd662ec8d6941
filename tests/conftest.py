import importlib.util
import os
import shutil
import sys
from types import SimpleNamespace

import hypothesis
import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["OMP_WAIT_POLICY"] = "passive"  # Several workers share the cores.
os.environ["TRITON_INTERPRET"] = "1"
pytest.register_assert_rewrite("tests.support")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--native", help="another build of the extension, such as a sanitised one")
    parser.addoption("--rounds", type=int, default=150, help="of each fuzz test")
    parser.addoption("--on-ray", action="store_true", help="as make test-ray gives it")
    parser.addoption("--clients", help="the venv of the tools in tests/clients, which need it")


def pytest_configure(config):
    if path := config.getoption("native"):
        spec = importlib.util.spec_from_file_location("playhead.backends.cpu._native", path)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
        os.environ.pop("LD_PRELOAD", None)  # A child loads the ordinary build.


def pytest_ignore_collect(collection_path, config):
    name = collection_path.name
    return (name in ("clients", "on_ray") and not config.getoption(name)) or None


def pytest_collection_modifyitems(items):
    """Triton's interpreter is slow, so `make test` runs it only in the backend's own tests."""
    for item in items:
        case = item.name.partition("[")[2]
        if ("triton" in case or "compiled" in case) and item.path.parent.name != "devices":
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def rounds(request):
    return request.config.getoption("rounds")


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    os.environ["PLAYHEAD_CACHE_DIR"] = str(tmp_path_factory.mktemp("compiled"))


@pytest.fixture(autouse=True)
def state_home(tmp_path_factory, monkeypatch):
    """No server finds the adapters of another test's, or of the user's own."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture(scope="session", autouse=True)
def shared_state_home(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny Llama. Tests that change it take `folder`."""
    from tests.support.checkpoints import save_checkpoint

    return save_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def awq(tmp_path_factory):
    from tests.support.quantised import AWQ, pack_with_auto_round, save_packable

    root = tmp_path_factory.mktemp("awq")
    pack_with_auto_round([(save_packable(root / "plain"), root / "packed", AWQ)])
    return SimpleNamespace(plain=root / "plain", folder=root / "packed")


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
