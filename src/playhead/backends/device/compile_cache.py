"""Keeps compiled kernels between starts, and never lets a damaged file be loaded.

Inductor and Triton key their caches by source and settings, but they trust the files, and a library
that was cut short crashes the process that maps it. So each file's checksum is noted here.
"""

import fcntl
import json
import logging
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

log = logging.getLogger(__name__)

_VARIABLES = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}


@contextmanager
def compile_cache(release: str) -> Iterator[None]:
    """Points the compilers at a folder of the cache, and locks it.

    Processes that start together take turns, so that all but the first find it warm.
    """
    with ExitStack() as stack:
        try:
            root = cache_root() / release
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((root / "lock").open("w")), fcntl.LOCK_EX)
        except (OSError, RuntimeError) as error:
            log.warning("compiled kernels cannot be kept (%s); set PLAYHEAD_CACHE_DIR", error)
            root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        files, manifest = root / "files", root / "checksums.json"
        _check(files, manifest)
        for name, folder in _VARIABLES.items():
            stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, str(files / folder))
        yield
        manifest.write_text(json.dumps(_checksums(files)))


def cache_root() -> Path:
    """Returns the folder in which compiled kernels are kept."""
    if chosen := os.environ.get("PLAYHEAD_CACHE_DIR"):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "playhead"


def _check(files: Path, manifest: Path) -> None:
    found = _checksums(files)
    try:
        noted = json.loads(manifest.read_bytes()).items()
    except (OSError, ValueError, AttributeError):
        noted = {}.items()
    if noted <= found.items():
        for name in found.keys() - dict(noted).keys():  # From a start that was interrupted.
            (files / name).unlink()
    else:
        log.warning("compiled kernels in %s are damaged, and will be compiled again", files)
        shutil.rmtree(files, ignore_errors=True)


def _checksums(files: Path) -> dict[str, int]:
    paths = (path for path in files.rglob("*") if path.is_file())
    return {str(path.relative_to(files)): zlib.crc32(path.read_bytes()) for path in paths}


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
