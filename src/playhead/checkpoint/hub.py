"""Repositories of the Hugging Face hub: which commit is used, and its files in the hub's cache."""

import logging
import re
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import CachedRepoTreeNotFoundError, HfHubHTTPError

from playhead.checkpoint.downloads import SilentBar, ask, download, read_range
from playhead.checkpoint.folder import Folder
from playhead.checkpoint.shards import weight_files
from playhead.errors import ModelError

log = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_TEXT_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
_RARER_TEXT_FILES = (
    "special_tokens_map.json",
    "added_tokens.json",
    "additional_chat_templates/tool_use.jinja",
)
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PASSING_STATUSES = (408, 429)  # As with a 5xx, the hub has said nothing about the repository.


class _Repository:
    """One revision of a repository, as the cache records it.

    Every tool moves the revision's ref to a commit before it has the files. So a second ref, which
    only Playhead moves, names the last commit that was downloaded whole.
    """

    def __init__(self, name: str, revision: str) -> None:
        if revision.startswith("/") or ".." in revision or not revision.isprintable():
            raise ModelError(f"{name}: {revision!r:.200} is not a branch, tag or commit")
        self.name = name
        self.revision = revision
        self.path = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
        self._is_pinned = bool(_COMMIT.fullmatch(revision))
        self._newest_ref = self.path / "refs" / revision
        self._whole_ref = self.path / "refs" / "playhead-whole" / revision

    def newest(self) -> "HubFolder | None":
        """The commit that the revision was last seen at, which may be partly downloaded."""
        return self._cached(self.revision if self._is_pinned else _read_ref(self._newest_ref))

    def last_whole(self) -> "HubFolder | None":
        return self._cached(_read_ref(self._whole_ref))

    def mark_whole(self, commit: str) -> None:
        if not self._is_pinned:
            _write_ref(self._whole_ref, commit)

    def ask_hub(self, first_file: str) -> "HubFolder":
        """Asks for the revision's latest commit, and downloads its `first_file`."""
        commit = self.revision
        if not self._is_pinned:
            commit = ask(lambda: hub.HfApi().repo_info(self.name, revision=self.revision)).sha or ""
        if not _COMMIT.fullmatch(commit):
            raise ValueError(f"the hub gave {commit!r:.80} as the commit")
        cached_sizes = self._cached_sizes(commit)
        folder = HubFolder(self, commit, cached_sizes or ask(lambda: self._hub_sizes(commit)))
        has_gguf = any(file.endswith(".gguf") for file in folder.sizes)
        if (folder.find(first_file) or has_gguf) and not cached_sizes:
            # The one public call that caches the listing. It hides the errors of getting it.
            ask(
                lambda: hub.snapshot_download(
                    self.name, revision=commit, allow_patterns=[first_file], tqdm_class=SilentBar
                )
            )
        if not self._is_pinned:
            _write_ref(self._newest_ref, commit)
        return folder

    def _cached(self, commit: str) -> "HubFolder | None":
        if not _COMMIT.fullmatch(commit) or not (self.path / "snapshots" / commit).is_dir():
            return None
        return HubFolder(self, commit, self._cached_sizes(commit))

    def _cached_sizes(self, commit: str) -> dict[str, int]:
        try:
            files = hub.get_cached_repo_tree(self.name, revision=commit)
        except CachedRepoTreeNotFoundError:
            return {}
        return {file.path: file.size for file in files}

    def _hub_sizes(self, commit: str) -> dict[str, int]:
        entries = hub.HfApi().list_repo_tree(self.name, revision=commit, recursive=True)
        return {entry.path: entry.size for entry in entries if isinstance(entry, hub.RepoFile)}


class HubFolder(Folder):
    """One commit of a repository. A file is downloaded when first needed, and only then."""

    commit: str

    def __init__(self, repository: _Repository, commit: str, sizes: Mapping[str, int]) -> None:
        super().__init__(repository.name, repository.path / "snapshots" / commit)
        self.commit = commit
        self.sizes = sizes  # Of all its files. Empty if the tool that cached it kept no listing.
        self._repository = repository

    def names(self) -> set[str]:
        return self.sizes.keys() | super().names()

    def require_weights(self, files: Collection[str], show_progress: bool = False) -> list[Path]:
        self._download(files, show_progress)
        paths = super().require_weights(files)
        self._repository.mark_whole(self.commit)
        return paths

    def size(self, file: str) -> int:
        return self.sizes[file] if self._is_only_on_hub(file) else super().size(file)

    def read_range(self, file: str, start: int, count: int) -> bytes:
        if not self._is_only_on_hub(file):
            return super().read_range(file, start, count)
        try:
            return read_range(self.name, self.commit, file, start, count)
        except Exception as error:
            raise ModelError(
                f"{self.name}: cannot download {file!r}: {_one_line(error)}"
            ) from error

    def is_whole(self, first_file: str) -> bool:
        """Whether the cache has its weights and text files, found without a download."""
        has_safetensors = any(file.endswith(".safetensors") for file in self.names())
        if not has_safetensors and any(self.path.rglob("*.gguf")):
            return True
        cached = Folder(self.name, self.path)
        needed = [first_file, *(file for file in _TEXT_FILES if file in self.sizes)]
        if first_file == "adapter_config.json":
            needed += self.adapter_files()
        try:
            if first_file == "config.json":
                needed += weight_files(cached)
            return all(map(cached.find, needed))
        except ModelError:
            return False

    def adapter_files(self) -> list[str]:
        texts = [file for file in _TEXT_FILES + _RARER_TEXT_FILES if file in self.sizes]
        return [_ADAPTER_WEIGHTS, *texts]

    def _is_only_on_hub(self, file: str) -> bool:
        return file in self.sizes and not (self.path / file).is_file()

    def _fetch(self, file: str) -> Path | None:
        self._download([file], show_progress=False)
        return super()._fetch(file)

    def _download(self, files: Collection[str], show_progress: bool) -> None:
        missing = {file: self.sizes[file] for file in files if self._is_only_on_hub(file)}
        if not missing:
            return
        blobs = self._repository.path / "blobs"
        try:
            download(self.name, self.commit, missing, blobs, show_progress)
        except Exception as error:  # The client raises its transport's errors as well as its own.
            more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise ModelError(
                f"{self.name}: cannot download {min(missing)!r}{more}: {_one_line(error)}"
            ) from error


def open_cached_or_latest(name: str, revision: str | None, first_file: str) -> HubFolder:
    """Opens the cached commit without a request, or else the hub's latest."""
    repository = _Repository(name, revision or "main")
    cached = _best_cached(repository, first_file)
    if cached and cached.sizes:
        if cached.may_be_stale:
            _warn_of_cache(cached, f"a newer one is only partly downloaded; run hf download {name}")
        return cached
    if cached and first_file == "config.json" and cached.is_whole(first_file):
        repository.mark_whole(cached.commit)
    try:
        return repository.ask_hub(first_file)
    except Exception as error:
        if not cached:
            raise _unavailable(name, error) from error
        if cached.may_be_stale or not constants.HF_HUB_OFFLINE:
            _warn_of_cache(cached, _one_line(error))
        return cached


def open_latest(name: str, revision: str | None, first_file: str) -> HubFolder:
    """Downloads the latest commit of an adapter, whole.

    A hub that is down or silent gives the last whole commit instead. One that refuses never does:
    the adapter may have been withdrawn.
    """
    repository = _Repository(name, revision or "main")
    cached = _best_cached(repository, first_file)
    if cached and cached.is_whole(first_file):
        repository.mark_whole(cached.commit)
    elif cached and not (cached.path / _ADAPTER_WEIGHTS).is_file():
        cached = None  # One that lacks only a text file will do, unless that file is asked for.
    try:
        folder = repository.ask_hub(first_file)
        if _ADAPTER_WEIGHTS in folder.sizes:
            folder.require_weights(folder.adapter_files())
        return folder
    except Exception as error:
        if not cached or _is_refusal(error):
            raise _unavailable(name, error) from error
        # Offline, the cache is the source that the user chose.
        cached.may_be_stale |= not constants.HF_HUB_OFFLINE
        if cached.may_be_stale:
            _warn_of_cache(cached, _one_line(error))
        return cached


def _best_cached(repository: _Repository, first_file: str) -> HubFolder | None:
    newest, whole = repository.newest(), repository.last_whole()
    if newest and (not whole or whole.commit == newest.commit or newest.is_whole(first_file)):
        return newest
    if newest and whole:
        whole.may_be_stale = True
    return whole


def _hub_answer(error: BaseException | None) -> HfHubHTTPError | None:
    """Finds the HTTP error behind an error, which the client may word as a lost connection."""
    while error and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error if isinstance(error, HfHubHTTPError) else None


def _is_refusal(error: Exception) -> bool:
    if not (answer := _hub_answer(error)):
        return False
    status = answer.response.status_code
    return status < 500 and status not in _PASSING_STATUSES


def _unavailable(name: str, error: Exception) -> ModelError:
    if isinstance(error, ModelError):
        return ModelError(*error.args)
    return ModelError(
        f"{name}: not a folder here, and not available from the hub: {_one_line(error)}"
    )


def _warn_of_cache(cached: HubFolder, reason: str) -> None:
    log.warning("%s: using the cached commit %.8s: %s", cached.name, cached.commit, reason)


def _one_line(error: Exception) -> str:
    return " ".join(str(_hub_answer(error) or error).split()) or type(error).__name__


def _read_ref(path: Path) -> str:
    try:
        return path.read_text().strip()
    except (OSError, ValueError):
        return ""


def _write_ref(path: Path, commit: str) -> None:
    if _read_ref(path) != commit:
        with suppress(OSError):  # A cache may be read-only.
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
            draft.write_text(commit)
            draft.replace(path)
