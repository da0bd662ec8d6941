"""Finds the GGUF files that a name means, among a folder's: by a tag such as Q4_K_M, or by name."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from playhead.checkpoint.gguf.header import MAGIC
from playhead.errors import ModelError
from playhead.progress import printable

USUAL_TAG = "Q4_K_M"  # As in llama.cpp.

_PART = re.compile(r"(?P<stem>.*)-[0-9]{5}-of-(?P<count>[0-9]{5})\.gguf", re.DOTALL)
# Beside a model, a repository may have its vision encoder, its drafter and its quantiser's input.
_COMPANION = re.compile(r"mmproj|imatrix|^(mtp|eagle3|dflash)-", re.IGNORECASE)
_MOST_LISTED = 40


def is_gguf(path: Path) -> bool:
    """Whether a file is GGUF. Some tools keep their models under names with no suffix."""
    if path.suffix.lower() == ".gguf":
        return True
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def parts_of(file: str) -> list[str]:
    """Names all the parts of a split model, given any. A whole model has one."""
    if not (part := _PART.fullmatch(file)) or not int(part["count"]):
        return [file]
    numbers = range(1, int(part["count"]) + 1)
    return [f"{part['stem']}-{number:05}-of-{part['count']}.gguf" for number in numbers]


def choose_file(name: str, files: Collection[str], tag: str) -> str:
    """Picks the file that a tag, or a file's name, stands for. With no tag, the usual one."""
    if tag in files:
        return tag
    listed = {file for file in files if file.endswith(".gguf")}
    listed = {file for file in listed if not _COMPANION.search(PurePosixPath(file).name)}
    models = sorted({_PART.sub(r"\g<stem>-00001-of-\g<count>.gguf", file) for file in listed})
    if not models:
        raise ModelError(f"{name}: there is no GGUF model in it")
    if not tag and len(models) == 1:
        return models[0]
    wanted = re.escape((tag or USUAL_TAG).removesuffix(".gguf"))
    # Q4_K is not Q4_K_M, nor F16 BF16. Unsloth's UD-Q4_K_M counts only if there is no plain one.
    for before in (r"(?<!UD)[-./]", r"[-./_]"):
        pattern = re.compile(rf"(^|{before}){wanted}[-./]", re.IGNORECASE)
        if found := [file for file in models if pattern.search(file)]:
            break
    if len(found) == 1:
        return found[0]
    problem = f"{'several files are' if found else 'no file is'} {printable(tag or USUAL_TAG)}"
    choices = ", ".join(map(printable, (found or models)[:_MOST_LISTED]))
    raise ModelError(
        f"{name}: {problem}; after a colon, give the type or name of one of: {choices}"
    )
