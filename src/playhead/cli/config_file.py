"""Reads a --config file: YAML that maps flags to values."""

import re
from pathlib import Path
from typing import Any

import yaml

from playhead.errors import SettingsError

MAX_CONFIG_BYTES = 1 << 20  # Of the file, and of its text once each alias is written out.

# Stray characters in pasted text. PyYAML does not name these, and may blame a later line.
_STRAYS = {
    r"^ *\t": "a tab; indent with spaces",
    r"^```": "a Markdown fence; remove it",
    r"(^ *-?|:)[\xa0\u2000-\u200b\u202f\u3000]": "a no-break or wide space; type a plain one",
}


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys and aliases that multiply, and leaves the flags' values as text."""

    _expanded_size = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, mark = self.check_event(yaml.AliasEvent), self.get_mark()
        node = super().compose_node(parent, index)
        if isinstance(node, yaml.ScalarNode):
            self._expanded_size += len(node.value)
            if self._expanded_size > MAX_CONFIG_BYTES:
                raise yaml.YAMLError(
                    f"larger than {MAX_CONFIG_BYTES >> 20} MiB once its aliases are written out"
                )
        elif is_alias:
            problem = "an alias may not stand for a list or a mapping"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
        elif isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node)
            if parent is None:
                _keep_values_as_written(node)
        return node


def read_config(path: str) -> dict[Any, Any]:
    """Returns the file's flags and their values, or raises `SettingsError`."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise SettingsError(f"--config {path}: larger than {MAX_CONFIG_BYTES >> 20} MiB")
        config = yaml.load(content, _Loader)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise SettingsError(f"--config {path}: {describe_problem(error)}") from error
    if not isinstance(config, dict | None) or "config" in (config or {}):
        raise SettingsError(
            f"--config {path}: must map flags to values, as in 'port: 8000', and name no other file"
        )
    return config or {}


def _refuse_repeated_keys(mapping: yaml.MappingNode) -> None:
    names = set()
    for key, _ in mapping.value:
        name = key.value.lstrip("-").replace("_", "-") if isinstance(key, yaml.ScalarNode) else key
        if name in names:
            raise yaml.MarkedYAMLError(
                problem=f"{name:.100} is given twice", problem_mark=key.start_mark
            )
        names.add(name)


def _keep_values_as_written(flags: yaml.MappingNode) -> None:
    """Tags the values as text: an API key such as 0123 is no number, and `no` is no boolean."""
    for _, value in flags.value:
        for each in value.value if isinstance(value, yaml.SequenceNode) else [value]:
            each.tag = re.sub("(int|float|bool|timestamp)$", "str", each.tag)


def describe_problem(error: Exception) -> str:
    """Says what is wrong, and where. PyYAML's message quotes the line, which may hold a key."""
    if isinstance(error, yaml.reader.ReaderError):
        return f"at position {error.position}: {error.reason}; save the file as UTF-8 text"
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        text = error.problem_mark.buffer or ""
        for number, line in enumerate(text.splitlines()[: error.problem_mark.line + 1], 1):
            for pattern, stray in _STRAYS.items():
                if re.search(pattern, line):
                    return f"line {number} has {stray}"
        cause = ", ".join(filter(None, [error.context, error.problem]))
        return f"line {error.problem_mark.line + 1}: {cause}"
    return str(error)
