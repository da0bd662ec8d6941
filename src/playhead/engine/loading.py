"""A recorded model, with its text side."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from playhead.errors import SettingsError
from playhead.frontend.media.encoder import Encoder, load_encoder
from playhead.frontend.served import ServedModel, read_served
from playhead.frontend.text.tokenizer import Tokenizer
from playhead.progress import format_bytes
from playhead.runtime.loading import RecordedModel, record_model
from playhead.runtime.parallel.leader import Leader
from playhead.runtime.plan.host import Host, read_host
from playhead.runtime.plan.machine import choose_backend, thread_count, usable_memory
from playhead.runtime.plan.model import ModelSpec, configure_draft, configure_model
from playhead.settings import Settings

_SAMPLE = "The quick brown fox jumps over the lazy dog."


@dataclass(frozen=True)
class LoadedModel(RecordedModel):
    configured: ModelSpec
    encoder: Encoder | None
    leader: Leader | None
    served: ServedModel


@dataclass(frozen=True)
class ModelDescription(ModelSpec):
    """A model as its small files describe it."""

    served: ServedModel


def load(
    name: str,
    settings: Settings,
    host: Host,
    show_progress: bool,
    share_text: Callable[[ServedModel], None] | None = None,
) -> LoadedModel:
    if settings.node_rank:
        raise SettingsError("only node 0 has an engine; on the others, run playhead serve")
    backend = choose_backend(settings, host)
    found = backend.open()
    described = describe_model(name, settings)
    if share_text:
        share_text(described.served)
    if draft := configure_draft(described, settings):
        check_vocabulary(described.served, draft)
    threads = thread_count(settings, host)
    if encoder := load_encoder(described, settings, backend.platform, threads):
        found, host = backend.open(), read_host()  # The plan has what the encoder leaves.
    memory = usable_memory(found, settings, host)
    leader = None
    if settings.tp_size > 1:
        described.open_weights(show_progress)  # Any download happens once, before the ranks start.
        leader = Leader(described, settings, backend)
    with ExitStack() as on_failure:
        if leader:
            on_failure.callback(leader.close)
            memory = leader.gather(threads, memory)
        record = leader.record if leader else backend.record
        recorded = record_model(described, draft, settings, backend, memory, show_progress, record)
        on_failure.pop_all()
    if leader:
        shares = ", ".join(map(format_bytes, leader.weight_bytes))
        recorded.summary["Ranks"] = (
            f"{settings.tp_size}, with {shares} of weights; the lines above are for one"
        )
    return LoadedModel(
        **vars(recorded),
        configured=described,
        encoder=encoder,
        leader=leader,
        served=described.served,
    )


def describe_model(name: str, settings: Settings) -> ModelDescription:
    configured = configure_model(name, settings)
    model = configured.model
    placeholder = model.media.placeholder if model.media else None
    served = read_served(configured.folder, configured.config, model.graph, settings, placeholder)
    return ModelDescription(**vars(configured), served=served)


def check_vocabulary(target: ServedModel, draft: ModelSpec) -> None:
    """Drafts in another model's ids would do no harm, and no good either."""
    if draft.folder.find("tokenizer.json"):
        tokenizers = target.tokenizer, Tokenizer(draft.folder)
        ours, theirs = (each.encode(_SAMPLE, add_special_tokens=False) for each in tokenizers)
        if ours != theirs:
            raise SettingsError(
                f"--speculative-draft-model-path {draft.folder.name}: its tokenizer is not "
                f"{target.folder.name}'s; choose a model of the same family"
            )
