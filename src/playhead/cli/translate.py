"""Turns a command line for SGLang or vLLM, and its --config file, into Playhead's own flags."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from playhead.cli.foreign import ALIASES, ENVIRONMENT, REFUSED, UNNEEDED, UNNEEDED_VALUES, VALUES
from playhead.errors import SettingsError

_MAX_CONFIG_BYTES = 1 << 20
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(?:\.([\w.+-]+))?(?:=(.*))?", re.DOTALL)


class _Given(NamedTuple):
    flag: str  # Ours, if it has a name of ours.
    spelling: str
    words: list[str]  # Its values, and any positional argument after them.
    key: str = ""  # As in vLLM's --speculative-config.method.
    joined: bool = False  # The first word came after =.


class _Rule(NamedTuple):
    reason: str
    takes: str  # "", "=" or "+".
    harmless: Sequence[str] | None  # None: whatever its value.


class Translation(NamedTuple):
    arguments: list[str]
    notices: list[str]


def _rules() -> Iterator[tuple[str, _Rule]]:
    for table in (UNNEEDED, REFUSED):
        for reason, flags in table.items():
            for flag, takes, values in re.findall(r"(-[\w-]+)([=+]?)(\S*)", flags):
                harmless = None if table is UNNEEDED else [*filter(None, values.split(","))]
                yield flag, _Rule(reason, takes, harmless)


_RULES = dict(_rules())
_OURS = {theirs: ours for ours, spellings in ALIASES.items() for theirs in spellings.split()}


def translate(arguments: Sequence[str], own: Mapping[str, bool]) -> Translation:
    """`own` has the command's flags, and whether each takes a value."""
    leading, given = _group(arguments, own)
    given = _with_config(given, own, has_model=bool(leading))
    kept, notices, nested = [], [], dict[str, dict[str, Any]]()
    for each in given:
        flag, words = each.flag, each.words
        values, reason = UNNEEDED_VALUES.get(flag, ((), ""))
        if flag in own and words and words[0] in values:
            notices.append(f"{each.spelling} {words[0]} is not needed: {reason}")
            leading += words[1:]
        elif flag in own and each.key and words:
            nested.setdefault(flag, {})[each.key] = _loosely_parsed(words[0])
            leading += words[1:]
        elif flag in own:
            kept += _spelt(each)
        elif flag in ENVIRONMENT:
            os.environ.update(zip([ENVIRONMENT[flag]], words, strict=False))
            leading += words[1:]
        else:
            rule = _rule_for(each, own)
            notices.append(f"{each.spelling} is not needed: {_excuse(each, rule)}")
            leading += words[{"": 0, "=": 1, "+": len(words)}[rule.takes] :]
    for flag, fields in nested.items():
        if any(each.flag == flag and not each.key for each in given):
            raise SettingsError(f"give {flag} whole, or each of its keys after a dot, but not both")
        kept.append(f"{flag}={json.dumps(fields)}")
    return Translation([*leading, *kept], notices)


def suggestion(flag: str, known: Collection[str]) -> str:
    close = get_close_matches(flag, known, 1, 0.7) or [k for k in known if k.startswith(flag)][:1]
    return f"{flag:.100}: no such flag; " + (f"did you mean {close[0]}?" if close else "see --help")


def _group(arguments: Sequence[str], own: Collection[str]) -> tuple[list[str], list[_Given]]:
    leading: list[str] = []
    given: list[_Given] = []
    for argument in arguments:
        if found := _FLAG.fullmatch(argument):
            spelling, key, value = found[1].replace("_", "-"), found[2] or "", found[3]
            words = [] if value is None else [value]
            given.append(_Given(_ours(spelling, own), spelling, words, key, value is not None))
        else:
            (given[-1].words if given and not given[-1].joined else leading).append(argument)
    return leading, given


def _ours(spelling: str, own: Collection[str]) -> str:
    return spelling if spelling in own else _OURS.get(spelling, spelling)


def _spelt(given: _Given) -> list[str]:
    words = given.words
    if words:
        words = [VALUES.get(given.flag, {}).get(words[0], words[0]), *words[1:]]
    if given.joined and len(words) == 1:
        return [f"{given.flag}={words[0]}"]
    return [given.flag, *words]


def _rule_for(given: _Given, own: Mapping[str, bool]) -> _Rule:
    if rule := _RULES.get(given.flag):
        return rule
    positive = _opposite(given.flag) if given.flag.startswith("--no-") else ""
    positive = _OURS.get(positive, positive)
    if own.get(positive) is False or (positive in _RULES and not _RULES[positive].takes):
        return _Rule("it changes no reply", "", None)
    raise SettingsError(suggestion(given.spelling, [*own, *_OURS, *_RULES, *ENVIRONMENT]))


def _opposite(switch: str) -> str:
    """vLLM's switches all come in pairs."""
    return f"--{switch[5:]}" if switch.startswith("--no-") else f"--no-{switch[2:]}"


def _excuse(given: _Given, rule: _Rule) -> str:
    if rule.takes == "=" and not given.words:
        raise SettingsError(f"{given.spelling} needs a value")
    if rule.harmless is None:
        return rule.reason
    if rule.takes and given.words and given.words[0] in rule.harmless and not given.key:
        return f"{given.words[0]} is what Playhead does"
    asked = " ".join([given.spelling, *given.words[: bool(rule.takes)]])
    raise SettingsError(f"{asked:.200} is not supported: {rule.reason}")


def _with_config(given: list[_Given], own: Mapping[str, bool], has_model: bool) -> list[_Given]:
    """The command line wins."""
    direct = [each for each in given if each.flag != "--config"]
    taken = {each.flag for each in direct} | ({"--model-path"} if has_model else set())
    taken |= {_OURS.get(flag := _opposite(each.spelling), flag) for each in direct}
    listed = []
    for each in given:
        if each.flag == "--config":
            if len(each.words) != 1:
                raise SettingsError("--config takes one file; name the model before any flag")
            for name, value in _read_config(each.words[0]).items():
                listed += _from_config(f"--{name}".replace("_", "-"), value, own)
    return [*direct, *(each for each in listed if each.flag not in taken)]


def _from_config(spelling: str, value: object, own: Mapping[str, bool]) -> list[_Given]:
    if value is False and (negative := _opposite(spelling)) in _OURS:
        spelling, value = negative, True
    if value is None or value is False or value == []:
        if spelling.endswith("api-key"):  # As a template leaves it when its variable is not set.
            raise SettingsError(f"--config: {spelling[2:]} is empty; give a key, or leave it out")
        if not any(spelling in names for names in (own, _OURS, _RULES, ENVIRONMENT)):
            _rule_for(_Given(spelling, spelling, []), own)
        return []
    values = [] if value is True else value if isinstance(value, list) else [value]
    try:
        words = [json.dumps(v, default=str) if isinstance(v, dict) else str(v) for v in values]
    except TypeError as error:
        raise SettingsError(f"--config: {spelling[2:]}: {error}") from error
    return [_Given(_ours(spelling, own), spelling, words, joined=True)]


def _read_config(path: str) -> dict[Any, Any]:
    import yaml  # Late: most starts never need it.

    class Loader(yaml.SafeLoader):
        def compose_node(self, parent: Any, index: Any) -> Any:
            """An alias may stand only for a plain value, or a small file could grow without end."""
            node = super().compose_node(parent, index)
            if id(node) in seen and not isinstance(node, yaml.ScalarNode):
                raise yaml.YAMLError("an alias may not stand for a list or a mapping")
            if isinstance(node, yaml.MappingNode):
                names = [str(key.value).replace("_", "-") for key, _ in node.value]
                if len(set(names)) < len(names):
                    raise yaml.YAMLError(f"{Counter(names).most_common(1)[0][0]} is given twice")
                for _, value in node.value if parent is None else ():
                    for each in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                        # As it is written, since a key such as 0123 is no number.
                        each.tag = re.sub("(int|float|timestamp)$", "str", each.tag)
            seen.add(id(node))
            return node

    seen: set[int] = set()
    try:
        with Path(path).open("rb") as file:
            if len(content := file.read(_MAX_CONFIG_BYTES + 1)) > _MAX_CONFIG_BYTES:
                raise SettingsError(f"--config {path}: larger than {_MAX_CONFIG_BYTES >> 20} MiB")
        config = yaml.load(content, Loader)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise SettingsError(f"--config {path}: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict | None) or "config" in (config or {}):
        raise SettingsError(f"--config {path}: must map flags to values, and name no other file")
    return config or {}


def _loosely_parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
