"""`--api-key-file`: reads a file of named keys, and reads it again when it changes."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import yaml

from playhead.cli.config_file import describe_problem
from playhead.core.instruments import Gauge, MetricRegistry
from playhead.errors import SettingsError
from playhead.server.http.keys import Key, KeyFile, KeyTable, digest

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 1 << 20
POLL_SECONDS = 0.25

_RATES = ("requests_per_minute", "tokens_per_minute")
_FIELDS = ("key", "adapters", "base_model", *_RATES, "sees_all_usage")
_NAME = re.compile(r"(?!admin$|key-\d+$)[\w.@+-]{1,128}")


class KeyFileReader:
    """Keeps `keys` up to date with a file. A file that is refused changes nothing."""

    def __init__(self, path: str, fixed: KeyTable) -> None:
        """Reads the file, or raises. `fixed` has the keys of flags, which it may not repeat."""
        self._path = path
        self._fixed = fixed
        self._taken = self._read()
        self.keys = KeyFile(self._parse(self._taken))
        self._is_refused = False
        self.metrics = MetricRegistry()
        meaning = "1 while --api-key-file cannot be used, and its earlier keys stand."
        self.metrics.add("playhead_key_file_refused", meaning, Gauge(lambda: self._is_refused))

    @contextmanager
    def watching(self) -> Iterator[None]:
        stop = threading.Event()
        threading.Thread(target=self._watch, args=[stop], name="playhead-keys", daemon=True).start()
        try:
            yield
        finally:
            stop.set()

    def _watch(self, stop: threading.Event) -> None:
        last = self._taken
        while not stop.wait(POLL_SECONDS):
            content = self._read()
            # Half of a file may parse, with a key's limits missing. So it must read the same twice.
            if content == last != self._taken:
                self._take(content)
            last = content

    def _take(self, content: bytes | str) -> None:
        self._taken = content
        try:
            self.keys.table = self._parse(content)
        except SettingsError as error:
            self._is_refused = True
            log.error("%s. The keys are as they were", error)
        else:
            self._is_refused = False
            count = len(set(self.keys.table.values()))
            log.info("--api-key-file %s has changed; its keys are now %d", self._path, count)

    def _read(self) -> bytes | str:
        """Returns the file's content, or why it cannot be read."""
        try:
            with Path(self._path).expanduser().open("rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            return f"cannot be read: {error.strerror}"
        too_long = len(content) > MAX_FILE_BYTES
        return f"is larger than {MAX_FILE_BYTES >> 20} MiB" if too_long else content

    def _parse(self, content: bytes | str) -> KeyTable:
        if isinstance(content, str):
            raise SettingsError(f"--api-key-file {self._path}: {content}")
        try:
            return _table(yaml.compose(content, yaml.BaseLoader), self._fixed)
        except (ValueError, RecursionError, yaml.YAMLError) as error:
            # PyYAML quotes an alias or a tag, which is what a secret that starts with * or ! is.
            problem = re.sub(r" '[^' ]{3,}'", "", describe_problem(error))
            raise SettingsError(f"--api-key-file {self._path}: {problem}") from None


# These read YAML's nodes, which are all text and know their lines. A message quotes nothing from
# the file, since any part of it may be a misplaced secret.


def _table(root: yaml.Node | None, fixed: KeyTable) -> KeyTable:
    top = _mapping(root) if isinstance(root, yaml.MappingNode) else {}
    if "keys" not in top or top.keys() - {"keys", "version"}:
        raise ValueError("must have `keys:`, and under that a name for each key")
    if "version" in top and top["version"].value != "1":
        _refuse(top["version"], "this release reads version 1")
    table: dict[bytes, Key] = {}
    for name, node in _mapping(top["keys"]).items():
        if not _NAME.fullmatch(name):
            _refuse(node, "a name is 1 to 128 letters, digits and ._@+-, and not admin or key-N")
        fields = _mapping(node)
        key = _key(name, fields)
        secrets = _items(fields["key"]) if "key" in fields else []
        if not secrets:
            _refuse(node, "`key` is missing")
        for secret in secrets:
            if (found := _digest(secret)) in table or found in fixed:
                _refuse(secret, "this key is given twice, here or in a flag")
            table[found] = key
    return table


def _key(name: str, fields: dict[str, yaml.Node]) -> Key:
    for field, node in fields.items():
        if field not in _FIELDS:
            _refuse(node, f"a key's fields are {', '.join(_FIELDS)}")
    adapters = None
    if "adapters" in fields:
        adapters = frozenset(map(_adapter, _items(fields["adapters"])))
    requests, tokens = (_rate(fields[rate]) if rate in fields else None for rate in _RATES)
    return Key(
        name,
        adapters,
        base_model=_flag(fields.get("base_model"), default=adapters is None),
        requests_per_minute=requests,
        tokens_per_minute=tokens,
        sees_all_usage=_flag(fields.get("sees_all_usage"), default=False),
    )


def _digest(node: yaml.Node) -> bytes:
    secret = node.value.strip()
    if secret.lower().startswith("sha256:"):
        if not re.fullmatch(r"[0-9a-fA-F]{64}", secret[7:]):
            _refuse(node, "sha256: must be followed by 64 hexadecimal digits")
        return bytes.fromhex(secret[7:])
    if not re.fullmatch(r"[!-~]+", secret) or secret in ("null", "~"):
        _refuse(node, "a key is one word of ASCII")
    return digest(secret)


def _adapter(node: yaml.Node) -> str:
    if not node.value or "*" in node.value[:-1] or ", " in node.value:
        _refuse(node, "list adapters as [NAME, PREFIX*]")
    return str(node.value)


def _rate(node: yaml.Node) -> int:
    text = re.sub("[_,]", "", node.value) if isinstance(node, yaml.ScalarNode) else ""
    if not re.fullmatch(r"[1-9]\d{0,14}", text):
        _refuse(node, "a rate is a whole number from 1; leave it out for no limit")
    return int(text)


def _flag(node: yaml.Node | None, default: bool) -> bool:
    if node is None:
        return default
    word = node.value.lower() if isinstance(node, yaml.ScalarNode) else ""
    if word not in ("true", "yes", "false", "no"):
        _refuse(node, "give true or false")
    return word in ("true", "yes")


def _mapping(node: yaml.Node) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        _refuse(node, "give `NAME: VALUE` lines here, or {} for none")
    fields = {}
    for name, value in node.value:
        if not isinstance(name, yaml.ScalarNode) or name.value in fields:
            _refuse(name, "this name is given twice, or is not plain text")
        fields[name.value] = value
    return fields


def _items(node: yaml.Node) -> list[yaml.Node]:
    """Returns a list's values, or one value as a list."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        _refuse(node, "give one value, or a list of values")
    return items


def _refuse(node: yaml.Node, problem: str) -> NoReturn:
    raise ValueError(f"line {node.start_mark.line + 1}: {problem}")
