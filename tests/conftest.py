import gc
import importlib.util
import os
import random
import shutil
import signal
import sys
import tempfile
import zlib
from types import SimpleNamespace

import hypothesis
import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["OMP_WAIT_POLICY"] = "passive"  # Several workers share the cores.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
# Tests start hundreds of processes, and each would compile every module that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# A shell's background job ignores Ctrl-C, as would its children. Tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.disable()  # Until the tests are collected.
pytest.register_assert_rewrite("tests.support")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# Workers take whole files in order. These are the longest, and none should be left to run alone.
FIRST = ("tests/test_", "tests/devices/", "tests/server/", "tests/cli/", "tests/adapters/")


def pytest_addoption(parser):
    parser.addoption("--native", help="another build of the extension, such as a sanitised one")
    parser.addoption("--rounds", type=int, default=150, help="of each fuzz test")
    parser.addoption("--on-ray", action="store_true", help="as make test-ray gives it")
    parser.addoption("--clients", help="the venv of the tools in tests/clients, which need it")
    parser.addoption(
        "--device",
        choices=["cuda", "xpu", "cpu"],
        help="run only the tests marked on_device, on that device; cpu rehearses them",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "on_device: also runs on a real device, with --device")
    device = os.environ["PLAYHEAD_TEST_DEVICE"] = config.getoption("device") or "cpu"
    # A folder's conftest may have been read by now, so none of them imports Triton at its top.
    os.environ["TRITON_INTERPRET"] = "1" if device == "cpu" else "0"
    if device != "cpu":
        _prepare_for_a_gpu(config)
    if path := config.getoption("native"):
        spec = importlib.util.spec_from_file_location("playhead.backends.cpu._native", path)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
        os.environ.pop("LD_PRELOAD", None)  # A child loads the ordinary build.


def _prepare_for_a_gpu(config):
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)  # NVIDIA's images set it.
    import triton

    # Each worker has its own compile cache, and so its own lock. The kernels themselves go to one
    # folder, which Triton can share with no lock, and which a second run finds warm.
    triton.knobs.cache.dir = str(config.rootpath / ".pytest_cache" / "triton")


def pytest_ignore_collect(collection_path, config):
    name = collection_path.name
    if config.getoption("device") and collection_path.match("test_*.py"):
        # The others may import what a GPU image lacks.
        return "mark.on_device" not in collection_path.read_text() or None
    return (name in ("clients", "on_ray") and not config.getoption(name)) or None


def pytest_collection_modifyitems(config, items):
    if config.getoption("device"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_for_devices(item)])
        items[:] = filter(_is_for_devices, items)
    # Triton's interpreter is slow, so `make test` runs it only in the backend's own tests.
    for item in items:
        case = item.name.partition("[")[2]
        is_interpreted = "triton" in case or "compiled" in case
        is_left_out = item.get_closest_marker("sampled") and zlib.crc32(case.encode()) % 4
        if is_left_out or (is_interpreted and item.path.parent.name != "devices"):
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: not item.nodeid.startswith(FIRST))


def pytest_collection_finish():
    """The libraries are millions of objects, and closing an engine on a device collects garbage."""
    gc.freeze()
    gc.enable()


def _is_for_devices(item):
    """Whether it is marked on_device, and is not that test's case for the cpu backend."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    on_cpu = params.get("backend") == "cpu" or "cpu_kernels" in params.get("settings", ())
    return bool(item.get_closest_marker("on_device")) and not on_cpu


@pytest.fixture(autouse=True)
def _working_gpu(request):
    """After a bad access every call to a GPU fails, so the worker ends and xdist starts another."""
    yield
    device = os.environ["PLAYHEAD_TEST_DEVICE"]
    if device != "cpu" and hasattr(request.config, "workerinput"):
        import torch

        try:
            torch.get_device_module(device).synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture(autouse=True)
def _same_luck(request, unseeded):
    """Requests with no seed sample alike in every run of a test, so none passes by chance."""
    unseeded.seed(request.node.nodeid)


@pytest.fixture(scope="session", autouse=True)
def unseeded():
    """Where this process's engines draw their requests' seeds, unless they have their own."""
    shared = random.Random(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "playhead.engine.core.Random",
            lambda seed: shared if seed is None else random.Random(seed),
        )
        yield shared


@pytest.fixture
def rounds(request):
    return request.config.getoption("rounds")


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    os.environ["PLAYHEAD_CACHE_DIR"] = str(tmp_path_factory.mktemp("compiled"))


@pytest.fixture(autouse=True)
def state_home(shared_state_home, monkeypatch):
    """No server finds the adapters of another test's, or of the user's own."""
    monkeypatch.setenv("XDG_STATE_HOME", tempfile.mkdtemp(dir=shared_state_home))


@pytest.fixture(scope="session", autouse=True)
def shared_state_home(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    return os.environ["XDG_STATE_HOME"]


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


@pytest.fixture(scope="session", autouse=True)
def _fast_interpreter(request):
    """It must be changed before any kernel runs, or the patches that those leave would spoil it."""
    is_wanted = any("small_device" in item.fixturenames for item in request.session.items)
    if is_wanted and os.environ["PLAYHEAD_TEST_DEVICE"] == "cpu":
        from tests.support.interpreter import hasten_interpreter

        hasten_interpreter()


@pytest.fixture
def small_device(monkeypatch):
    """Triton's interpreter runs programs one by one, idle ones too. Keys split early instead."""
    if os.environ["PLAYHEAD_TEST_DEVICE"] != "cpu":
        return
    monkeypatch.setattr("playhead.backends.triton.tiles.PROGRAMS", 16)
    monkeypatch.setattr("playhead.backends.triton.tiles.LEAST_KEYS", 16)
