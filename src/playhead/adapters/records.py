"""The records of a state folder: the last change that was made to each adapter's name."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from playhead.adapters.file_store import SHA256
from playhead.checkpoint.config import Config, decode_object


@dataclass(frozen=True)
class LaunchFlag:
    """What `--lora-paths` said of a name."""

    path: str
    absolute: str  # For a name on the hub, that name.
    pinned: bool

    def is_like(self, other: "LaunchFlag") -> bool:
        same_place = self.path == other.path or self.absolute == other.absolute
        return same_place and self.pinned == other.pinned


@dataclass(frozen=True)
class Load:
    """The adapter that a name was last loaded with."""

    path: str  # As replies show it.
    source: str | None  # The folder that it was read from; None for the hub.
    lora_root: str | None  # The one that allowed it.
    pinned: bool
    digest: str
    files: Mapping[str, str]  # Each one's SHA-256.


@dataclass(frozen=True)
class Record:
    """The last change that was made to one adapter's name."""

    name: str
    order: int  # Among the names, as /v1/models lists them.
    flag: LaunchFlag | None  # The one that the change overrode.
    load: Load | None  # None for an unload.

    @property
    def shas(self) -> list[str]:
        return list(self.load.files.values()) if self.load else []

    def stands_against(self, flag: LaunchFlag | None) -> bool:
        """Whether this change still holds: the name's launch flag is as it was at the time."""
        if self.flag and flag:
            return self.flag.is_like(flag)
        return self.flag is flag

    def encode(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode() + b"\n"


def decode_record(content: bytes, source: str) -> Record:
    fields = Config(decode_object(content, source), source)
    for name in ("flag", "load"):
        if name not in fields.fields:  # Null has a meaning, so absence must not pass for it.
            fields.refuse(name, "is required")
    flag = _flag(fields.section("flag")) if fields.has("flag") else None
    load = _load(fields.section("load")) if fields.has("load") else None
    return Record(fields.text("name"), fields.integer("order", least=0), flag, load)


def _flag(fields: Config) -> LaunchFlag:
    return LaunchFlag(fields.text("path"), fields.text("absolute"), fields.flag("pinned"))


def _load(fields: Config) -> Load:
    files = fields.section("files")
    for file in files.fields:
        if not SHA256.fullmatch(files.text(file)):
            files.refuse(file, "must be a SHA-256")
    return Load(
        path=fields.text("path"),
        source=fields.text("source", "") or None,
        lora_root=fields.text("lora_root", "") or None,
        pinned=fields.flag("pinned"),
        digest=fields.text("digest"),
        files=files.fields,
    )
