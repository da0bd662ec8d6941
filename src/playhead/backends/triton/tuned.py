"""The file in the compile cache that holds the tiles that `playhead tune` has chosen for a GPU."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, get_args

from playhead.backends.device.compile_cache import cache_root
from playhead.backends.triton.table import Choice, Library, Problem, Tile
from playhead.backends.triton.target import RELEASE

log = logging.getLogger(__name__)

_VERSION = 1


def tuned_path(device: str) -> Path:
    """Returns the file of tuned tiles. Each GPU model and release of Triton has its own."""
    name = "-".join(re.findall(r"[a-z0-9]+", device.lower()))
    return cache_root() / RELEASE / f"tiles-{name}.json"


def read_tuned(path: Path) -> dict[Problem, Choice]:
    """Returns nothing for a file that is missing or damaged: the default tiles are as right."""
    try:
        saved = json.loads(path.read_bytes())
        if saved["version"] != _VERSION:
            raise ValueError(f"it has version {saved['version']}")
        return {Problem(**row["problem"]): _choice(row["choice"]) for row in saved["products"]}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, KeyError, TypeError) as error:
        log.warning("the tiles in %s are not used (%s); run playhead tune again", path, error)
        return {}


def _choice(saved: Any) -> Choice:
    if saved in get_args(Library):
        library: Library = saved
        return library
    tile = Tile(**saved)
    sides = tile.rows, tile.outputs, tile.depth, tile.warps
    if any(type(number) is not int for number in tile) or any(n.bit_count() != 1 for n in sides):
        raise ValueError(f"{saved} is no tile")
    return tile


def write_tuned(path: Path, choices: Mapping[Problem, Choice]) -> None:
    """Adds to what the file holds, since it serves every model."""
    rows = [
        {
            "problem": problem._asdict(),
            "choice": choice._asdict() if isinstance(choice, Tile) else choice,
        }
        for problem, choice in sorted({**read_tuned(path), **choices}.items())
    ]
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        json.dump({"version": _VERSION, "products": rows}, file, indent=1)
    Path(file.name).replace(path)
