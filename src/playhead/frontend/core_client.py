"""What a front end knows of the core, and may ask of it, whichever process the core is in.

Every argument and result is plain data. Requests and their outputs go through a `CoreConnection`,
and all other calls through a `CoreClient`.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from playhead.errors import UnknownAdapterError
from playhead.frontend.media.encoder import Part
from playhead.frontend.outputs import AdapterInfo
from playhead.frontend.served_model import ServedModel
from playhead.frontend.text.grammar import Grammar
from playhead.frontend.weight_commands import Outcome, WeightCommand
from playhead.messages import AdapterRef, Control, Handle, MetricFamily, Status, Submission
from playhead.models.model import Media, Pooling
from playhead.settings import Settings


@dataclass(frozen=True)
class ModelInfo:
    """A loaded model's description, and the limits that were chosen for it."""

    name: str
    settings: Settings
    config: Mapping[str, Any]
    media: Media | None  # If it takes audio.
    why_no_images: str  # Empty if it takes them.
    device: str
    backend: str
    context: int
    longest_request: int  # In tokens: the context, or less if the KV cache cannot hold that.
    cache_tokens: int
    max_running_requests: int
    max_step_tokens: int
    max_step_adapters: int
    pooling: Pooling | None = None  # If it embeds or scores texts, and generates none.
    vector_width: int = 0
    whole_texts: bool = False  # Each of its texts must be computed in one step.


class OpenedMedia(NamedTuple):
    """A message's part that has been read and checked, but not yet encoded."""

    ids: Sequence[int]
    uncut: Sequence[tuple[int, int]]  # Counted from its first token.
    handle: Handle


@dataclass(frozen=True)
class AdapterEntry:
    """What an adapter's name stood for when a job looked it up."""

    info: AdapterInfo
    served_model: ServedModel
    weights: AdapterRef
    compiler: Handle  # Compiles grammars for the adapter's tokenizer.


class AdapterNames:
    """The loaded adapters, by name. Any thread may read the table."""

    def __init__(self) -> None:
        self._entries: dict[str, AdapterEntry] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def listed(self) -> dict[str, AdapterInfo]:
        return {name: entry.info for name, entry in self._entries.copy().items()}

    def get(self, name: str) -> AdapterEntry | None:
        return self._entries.get(name)

    def info(self, name: str) -> AdapterInfo | None:
        entry = self.get(name)
        return entry.info if entry else None

    def find(self, name: str) -> AdapterEntry:
        """Raises `UnknownAdapterError` where `get` returns None."""
        entry = self.get(name)
        if entry is None:
            raise not_loaded(name)
        return entry

    def assign(self, name: str, entry: AdapterEntry | None) -> None:
        """Sets a name's entry. None removes the name."""
        if entry:
            self._entries[name] = entry
        else:
            self._entries.pop(name, None)


def not_loaded(name: str) -> UnknownAdapterError:
    return UnknownAdapterError("adapter", f"{name!r:.200} is not loaded")


class CoreConnection(Protocol):
    """Carries messages to the step loop, in order. Any thread may call it."""

    def submit(self, submission: Submission) -> None: ...

    def tell(self, control: Control) -> None: ...


class CoreClient(Protocol):
    """The calls that an `EngineCore` answers, directly or from another process."""

    @property
    def info(self) -> ModelInfo: ...

    @property
    def served_model(self) -> ServedModel: ...

    @property
    def registry(self) -> AdapterNames: ...

    async def load_adapter(
        self, name: str, path: str, *, pinned: bool | None, load_inplace: bool
    ) -> AdapterInfo: ...

    async def unload_adapter(self, name: str) -> None: ...

    def reserve(self, requests: int, tenant: str) -> AbstractAsyncContextManager[None]:
        """Keeps places in the queue while requests are prepared, or raises if it is full."""

    async def status(self) -> Status: ...

    async def metrics(self) -> list[MetricFamily]: ...

    async def flush_cache(self) -> None: ...

    async def run_command(self, command: WeightCommand) -> Outcome:
        """Updates the weights, or pauses or resumes. Cancelling the call does not stop that."""

    # The rest may block, and so are not for an event loop.

    def make_matchers(
        self, compiler: Handle | None, grammar: Grammar, count: int, salt: str | None
    ) -> list[Handle]:
        """Makes a matcher for each choice, with an adapter's compiler or else the model's."""

    def open_media(self, parts: list[Part], adapter: AdapterRef | None) -> list[OpenedMedia]:
        """Reads and checks all the parts of one prompt."""

    def encode_media(self, opened: Handle, salt: str | None) -> None:
        """Runs the encoder on one part, which a request may then hold."""

    def adapter_for_media(self, named: AdapterRef | None) -> AdapterRef | None:
        """Returns what a request with media runs with: the model's own adapter, plus `named`."""

    def draw_seed(self) -> int: ...
