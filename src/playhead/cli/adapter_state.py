"""`--state-dir`: finds a server's state folder, and restores the adapters that it records."""

# Unlike pathlib's, these functions of os.path never raise, and follow no links.
# ruff: noqa: PTH100, PTH111, PTH112

import asyncio
import hashlib
import logging
import os
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path

from playhead.adapters.records import LaunchFlag, Load
from playhead.adapters.state import AdapterState
from playhead.cli.launch_adapters import AdapterLauncher, LaunchAdapter, some_names
from playhead.errors import EngineError, ModelError, PlayheadError, RequestError, SettingsError
from playhead.progress import progress_bar
from playhead.server.durable_adapters import DurableAdapters

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 5  # A server that is stopping frees its port a little before its folder.


@contextmanager
def open_state(
    given: str | None, model: str, host: str, port: int
) -> Iterator[AdapterState | None]:
    """Yields the state of `--state-dir`, or the default one for this model and address."""
    if given is not None and given.lower() == "none":
        yield None
        return
    model = _absolute(model)
    state = _default_state(model, host, port) if given is None else _given_state(given, model)
    with closing(state):
        state.read()
        yield state


def launch_flags(adapters: Sequence[LaunchAdapter]) -> dict[str, LaunchFlag]:
    return {name: LaunchFlag(path, _absolute(path), pinned) for name, path, pinned in adapters}


def restore_adapters(
    launcher: AdapterLauncher,
    durable: DurableAdapters,
    adapters: Sequence[LaunchAdapter],
    model_names: Container[str],
) -> dict[str, str]:
    """Loads `--lora-paths` with the recorded changes applied. Returns rows for the summary."""
    state = durable.state
    listed = {each.name: each for each in adapters}
    records = {
        name: record
        for name, record in state.records.items()
        if record.stands_against(durable.flags.get(name))
    }
    outdated = [name for name in state.records if name not in records]
    loaded: list[str] = []
    unloaded: list[str] = []
    names = list({**listed, **records})
    with progress_bar("Loading adapters", len(names), shown=bool(names)) as advance:
        for name in names:
            if name not in records:
                if state.is_damaged(name):  # It may have been withdrawn or replaced.
                    launcher.missing.append(name)
                else:
                    launcher.load(listed[name])
            elif load := records[name].load:
                if _restore(durable, name, load, model_names):
                    loaded.append(name)
                else:
                    launcher.missing.append(name)
            else:
                unloaded.append(name)
            advance(1)
    # Only now, so that a start with a mistyped flag loses nothing.
    _forget(state, outdated)
    for problem in state.damaged.values():
        log.warning("%s; its adapter is not served. Load it again, or delete that file", problem)

    rows = launcher.summary() | {"State": _describe(state)}
    restored = {"loaded": loaded, "unloaded": unloaded}
    rows["Restored"] = "; ".join(f"{verb} {some_names(n)}" for verb, n in restored.items() if n)
    if outdated:
        rows["Dropped"] = f"the changes to {some_names(outdated)}: --lora-paths has changed"
    return {label: text for label, text in rows.items() if text}


def _restore(durable: DurableAdapters, name: str, load: Load, model_names: Container[str]) -> bool:
    """Serves a recorded load again. Returns whether it could, and logs why not."""
    try:
        if name in model_names:
            raise ModelError("that is now the name of the base model")
        try:
            asyncio.run(durable.restore(name, load, load.pinned))
        except RequestError as error:
            if error.field != "pinned":
                raise
            log.warning("adapter %r is restored without its pin: %s", name, error.problem)
            asyncio.run(durable.restore(name, load, pinned=False))
    except PlayheadError as error:
        log.warning("adapter %r is not restored: %s. Load it again, or unload it", name, error)
        return False
    return True


def _forget(state: AdapterState, names: Sequence[str]) -> None:
    try:
        for name in names:
            state.record(name, None, None)
    except EngineError as error:
        log.warning("%s", error)


def _describe(state: AdapterState) -> str:
    text = str(state.path)
    if state.damaged:
        text += f"; damaged records: {len(state.damaged)}"
    if state.problem:
        text += f"; {state.problem}, so loads and unloads are refused: see --state-dir"
    return text


def _given_state(given: str, model: str) -> AdapterState:
    if not given:
        raise SettingsError("--state-dir is empty; give a folder, or none")
    state = AdapterState(Path(os.path.expanduser(given)).absolute(), model)
    if not state.claim(_PATIENCE_SECONDS):
        raise SettingsError(f"--state-dir {given}: {state.problem}; give each a folder of its own")
    if not state.exists:  # One that exists is served even from a disk that is full or read-only.
        with closing(state):
            raise SettingsError(f"--state-dir {given}: cannot be used: {state.problem}")
    return state


def _default_state(model: str, host: str, port: int) -> AdapterState:
    """Claims the default folder. If that fails the server still starts, and refuses changes."""
    home = Path(os.environ.get("XDG_STATE_HOME", ""))
    if not home.is_absolute():
        home = Path(os.path.expanduser("~/.local/state")).absolute()
    label = re.sub(r"[^A-Za-z0-9_.-]", "_", Path(model).name)[:64]
    key = hashlib.sha256(os.fsencode(f"{model}\n{host}\n{port}")).hexdigest()[:16]
    path = home / "playhead" / f"{label}-{port}-{key}"
    state = AdapterState(path, model)
    if port:
        state.claim(_PATIENCE_SECONDS)
        return state
    numbers = count(2)
    while not state.claim():  # Any number of servers can run at once on port 0.
        state = AdapterState(Path(f"{path}-{next(numbers)}"), model)
    return state


def _absolute(path: str) -> str:
    """Makes a folder's path absolute, following no link. A name on the hub stays as it is."""
    expanded = os.path.expanduser(path)
    return os.path.abspath(expanded) if os.path.isdir(expanded) else path
