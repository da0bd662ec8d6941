"""Turns a command line for SGLang or vLLM, and its --config file, into Playhead's own flags."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

from playhead.cli.foreign import (
    ALIASES,
    ALWAYS_ON,
    ENVIRONMENT,
    IGNORED,
    IGNORED_VALUES,
    IMPLIED,
    REFUSED,
    UNNEEDED,
    UNNEEDED_VALUES,
    VALUES,
)
from playhead.errors import SettingsError

Flags = Mapping[str, bool]  # Each with whether it takes a value.

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(?:\.([\w.+-]+))?(?:=(.*))?", re.DOTALL)
_TRUTH = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


class _Given(NamedTuple):
    """A flag as the user gave it."""

    flag: str  # Ours, if it has a name of ours.
    spelling: str
    words: list[str]  # Its values, and any positional argument after them.
    key: str = ""  # As in vLLM's --speculative-config.method.
    joined: bool = False  # Its value came after =, or from a file.
    off: bool = False  # A switch, turned off.
    abbreviated: bool = False


class _Rule(NamedTuple):
    """What to do with a foreign flag: a row of a table in `foreign.py`."""

    table: Mapping[str, str]
    reason: str
    takes: str  # "", "=" or "+".
    harmless: Sequence[str]


class Translation(NamedTuple):
    """Playhead's own arguments, and a notice for each flag that was passed over."""

    arguments: list[str]
    notices: list[str]


def _rules() -> Iterator[tuple[str, _Rule]]:
    for table in (UNNEEDED, ALWAYS_ON, IGNORED, REFUSED):
        for reason, flags in table.items():
            for flag, takes, values in re.findall(r"(-[\w-]+)([=+]?)(\S*)", flags):
                yield flag, _Rule(table, reason, takes, [*filter(None, values.split(","))])


_RULES = dict(_rules())
_OURS = {theirs: ours for ours, spellings in ALIASES.items() for theirs in spellings.split()}
_FOREIGN = {
    **{flag: bool(rule.takes) for flag, rule in _RULES.items()},
    **dict.fromkeys(ENVIRONMENT, True),
    **dict.fromkeys(IMPLIED, False),
}


def translate(arguments: Sequence[str], own: Flags) -> Translation:
    """Respells `arguments` for a command whose flags are `own`. Raises for a refused flag."""
    leading, given = _group(arguments, own)
    given = _with_config(given, own, has_model=bool(leading))
    last = {each.flag: each for each in given}
    notices = [f"{each.spelling} is read as {each.flag}" for each in given if each.abbreviated]
    implied, kept = [], []
    nested: dict[str, dict[str, Any]] = {}  # The keys that came after a dot, for each flag.
    for each in given:
        flag, words = each.flag, each.words
        values, reason = UNNEEDED_VALUES.get(flag, ((), ""))
        if last[flag].off or each.off:
            leading += words
            if flag in _RULES and each.off and not each.joined:
                notices.append(_notice(each, _RULES[flag]))
        elif flag in own and words and words[0] in values:
            notices.append(f"{each.spelling} {words[0]} is not needed: {reason}")
            leading += words[1:]
        elif flag in own and each.key and words:
            nested.setdefault(flag, {})[each.key] = _loosely_parsed(words[0])
            leading += words[1:]
        elif flag in own:
            kept += _spelt(each)
        elif flag in IMPLIED:
            leading += words
            if IMPLIED[flag].partition("=")[0] in own:
                implied += IMPLIED[flag].split()  # First, so that the flag itself wins.
            else:
                notices.append(f"{each.spelling} is not needed by this command")
        elif flag in ENVIRONMENT:
            _set_variable(each)
            leading += words[1:]
        else:
            rule = _RULES[flag]
            notices.append(_notice(each, rule))
            values_taken = {"": 0, "=": 1, "+": len(words)}[rule.takes]
            leading += words[values_taken:]
    for flag, fields in nested.items():
        if any(each.flag == flag and not each.key for each in given):
            raise SettingsError(f"give {flag} whole, or each of its keys after a dot, but not both")
        kept.append(f"{flag}={json.dumps(fields)}")
    return Translation([*leading, *implied, *kept], notices)


def suggestion(argument: str, known: Collection[str]) -> str:
    """Returns the error for an unknown flag, with the nearest known one."""
    flag = argument.partition("=")[0]  # Its value may be a key.
    close = get_close_matches(flag, known, n=1, cutoff=0.7)
    close = close or [each for each in known if each.startswith(flag)]
    advice = f"did you mean {close[0]}?" if close else "see --help"
    return f"{flag:.100}: no such flag; {advice}"


def _group(arguments: Sequence[str], own: Flags) -> tuple[list[str], list[_Given]]:
    """Returns the words that belong to no flag, and each flag with its words."""
    leading: list[str] = []
    given: list[_Given] = []
    for argument in arguments:
        if found := _FLAG.fullmatch(argument):
            spelling, key, value = found.groups()
            each = _named(spelling, key or "", own)
            given.append(each if value is None else _with_value(each, [value], own))
        elif given and not given[-1].joined:
            given[-1].words.append(argument)
        else:
            leading.append(argument)
    return leading, given


def _named(spelling: str, key: str, own: Flags) -> _Given:
    """Finds the flag that a spelling means: itself, an alias, a switch's opposite, or a prefix."""
    spelling, known = spelling.replace("_", "-"), {**_FOREIGN, **own}
    meanings = {theirs: ours for theirs, ours in _OURS.items() if ours in known}
    meanings |= {flag: flag for flag in known}
    if spelling in meanings:
        return _Given(meanings[spelling], spelling, [], key)

    opposite = f"--{spelling[5:]}" if spelling.startswith("--no-") else f"--no-{spelling[2:]}"
    if opposite in meanings and not known[meanings[opposite]]:
        return _Given(meanings[opposite], spelling, [], off=True)

    # Both engines take any prefix that fits one flag. Our switches lift safeguards, so not those.
    longer = {name: flag for name, flag in meanings.items() if name.startswith(spelling)}
    if len({*longer.values()}) == 1 and spelling.startswith("--"):
        name, flag = longer.popitem()
        if own.get(name, True):
            return _Given(flag, spelling, [], key, abbreviated=True)
    raise SettingsError(suggestion(spelling, meanings))


def _takes_value(flag: str, own: Flags) -> bool:
    return own[flag] if flag in own else _FOREIGN[flag]


def _with_value(given: _Given, words: list[str], own: Flags) -> _Given:
    if _takes_value(given.flag, own):
        return given._replace(words=words, joined=True)
    truth = _TRUTH.get(" ".join(words).strip().lower())
    if truth is None:
        raise SettingsError(f"{given.spelling} is a switch: give it no value, or true or false")
    return given._replace(joined=True, off=given.off == truth)


def _spelt(given: _Given) -> list[str]:
    """Returns the arguments for one of our flags, with its value in our spelling."""
    words = given.words
    if words:
        words = [VALUES.get(given.flag, {}).get(words[0].lower(), words[0]), *words[1:]]
    if given.joined and len(words) == 1:
        return [f"{given.flag}={words[0]}"]
    return [given.flag, *words]


def _set_variable(given: _Given) -> None:
    if given.words:
        os.environ[ENVIRONMENT[given.flag]] = given.words[0]
    elif given.flag != "--hf-token":  # Alone, that asks for the stored token, as is the default.
        raise SettingsError(f"{given.spelling} needs a value")


def _notice(given: _Given, rule: _Rule) -> str:
    """Says why a flag is passed over, or refuses it."""
    if rule.takes == "=" and not given.words:
        raise SettingsError(f"{given.spelling} needs a value")
    if given.off and rule.table is not ALWAYS_ON:
        return f"{given.spelling} is not needed: it changes no reply"
    if rule.table is UNNEEDED or (rule.table is ALWAYS_ON and not given.off):
        return f"{given.spelling} is not needed: {rule.reason}"
    if given.words and given.words[0] in rule.harmless and not given.key:
        return f"{given.spelling} {given.words[0]} is not needed: it changes no reply"
    asked = given.spelling
    if rule.takes and given.words:
        asked += f" {given.words[0]}"
        if reason := IGNORED_VALUES.get((given.flag, given.words[0])):
            return f"{asked} is ignored: {reason}"
    if rule.table is REFUSED:
        raise SettingsError(f"{asked:.200} is not supported: {rule.reason}")
    return f"{asked:.200} is not supported, and is ignored: {rule.reason}"


def _with_config(given: list[_Given], own: Flags, has_model: bool) -> list[_Given]:
    """Adds the flags of each --config file that the command line does not give."""
    direct = [each for each in given if each.flag != "--config"]
    taken = {each.flag for each in direct} | ({"--model-path"} if has_model else set())
    listed = []
    for each in given:
        if each.flag == "--config":
            if len(each.words) != 1:
                raise SettingsError("--config takes one file; name the model before any flag")
            from playhead.cli.config_file import read_config  # Late: it imports PyYAML.

            for name, value in read_config(each.words[0]).items():
                listed += _from_config(str(name), value, own)
    return [*direct, *(each for each in listed if each.flag not in taken)]


def _from_config(name: str, value: object, own: Flags) -> list[_Given]:
    spelling, _, key = name.lstrip("-").partition(".")
    given = _named(f"--{spelling}", key, own)
    if given.flag in ("--config", "--help", "--help-all"):
        raise SettingsError(f"--config: {name} is for the command line only")
    if value is None:
        value = []
    values = value if isinstance(value, list) else [value]
    if None in values:
        raise SettingsError(f"--config: {name} has an empty item")
    try:
        words = [json.dumps(v, default=str) if isinstance(v, dict) else str(v) for v in values]
    except TypeError as error:
        raise SettingsError(f"--config: {name}: {error}") from error

    # As in vLLM, true gives a flag with no value, and false leaves it out.
    text = " ".join(words).lower()
    is_plain = _takes_value(given.flag, own) and not key and text not in VALUES.get(given.flag, {})
    if not words or (is_plain and text == "false"):
        if given.flag.endswith("api-key"):  # As a template leaves it when its variable is not set.
            raise SettingsError(f"--config: {name} is empty; give a key, or leave it out")
        return []
    return [_with_value(given, [] if is_plain and text == "true" else words, own)]


def _loosely_parsed(text: str) -> object:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text
