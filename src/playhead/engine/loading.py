"""Loads a model for both halves of an engine: its text side, its encoder and its recorded step."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec

from playhead.backends.platforms import Platform
from playhead.errors import SettingsError
from playhead.frontend.media.encoder import Encoder
from playhead.frontend.pooled_texts import with_pair_template
from playhead.frontend.served_model import ServedModel, read_served_model
from playhead.frontend.text.tokenizer import Tokenizer
from playhead.progress import format_bytes
from playhead.runtime.loading import RecordedModel, record_model
from playhead.runtime.parallel.leader import Leader
from playhead.runtime.plan.host import Host, read_host
from playhead.runtime.plan.machine import choose_backend, thread_count, usable_memory
from playhead.runtime.plan.model import ModelSpec, configure_draft, configure_model
from playhead.settings import Settings

SPEECH_PACKAGES = ("av", "python_multipart", "soxr", "torch", "transformers")

_SAMPLE = "The quick brown fox jumps over the lazy dog."


@dataclass(frozen=True)
class LoadedModel(RecordedModel):
    """A recorded model, with all else that was read or started for it."""

    spec: ModelSpec
    encoder: Encoder | None
    leader: Leader | None
    served_model: ServedModel


@dataclass(frozen=True)
class ModelDescription(ModelSpec):
    """A model's config and text side, which need none of its weights."""

    served_model: ServedModel


def load(
    name: str,
    settings: Settings,
    host: Host,
    show_progress: bool,
    share_text: Callable[[ServedModel], None] | None = None,
) -> LoadedModel:
    """Checks all that it can, then reads the weights and records the step."""
    if settings.node_rank:
        raise SettingsError("only node 0 has an engine; on the others, run playhead serve")
    backend = choose_backend(settings, host)
    found = backend.open()
    description = describe_model(name, settings)
    if share_text:
        share_text(description.served_model)
    if draft := configure_draft(description, settings):
        check_vocabulary(description.served_model, draft)
    threads = thread_count(settings, host)
    if encoder := _load_encoder(description, settings, backend.platform, threads):
        found, host = backend.open(), read_host()  # The plan has what the encoder leaves.
    memory = usable_memory(found, settings, host)
    leader = None
    if settings.tp_size > 1:
        description.open_weights(show_progress)  # Downloads once, before the ranks start.
        leader = Leader(description, settings, backend)
    with ExitStack() as on_failure:
        if leader:
            on_failure.callback(leader.close)
            memory = leader.gather(threads, memory)
        record = leader.record if leader else backend.record
        recorded = record_model(
            description, draft, settings, backend, memory, show_progress, record
        )
        on_failure.pop_all()
    if leader:
        shares = ", ".join(map(format_bytes, leader.weight_bytes))
        recorded.summary["Ranks"] = (
            f"{settings.tp_size}, with {shares} of weights; the lines above are for one"
        )
    return LoadedModel(
        **vars(recorded),
        spec=description,
        encoder=encoder,
        leader=leader,
        served_model=description.served_model,
    )


def describe_model(name: str, settings: Settings) -> ModelDescription:
    spec = configure_model(name, settings)
    model = spec.model
    placeholder = model.media.placeholder if model.media else None
    served_model = read_served_model(spec.folder, spec.config, model.graph, settings, placeholder)
    if model.pooling:
        model_type = spec.config.text("model_type", "")
        served_model = with_pair_template(served_model, model.pooling, model_type)
    return ModelDescription(**vars(spec), served_model=served_model)


def check_vocabulary(target: ServedModel, draft: ModelSpec) -> None:
    """Refuses a draft model with another tokenizer. Its drafts would never be accepted."""
    if draft.folder.find("tokenizer.json"):
        tokenizers = target.tokenizer, Tokenizer(draft.folder)
        ours, theirs = (each.encode(_SAMPLE, add_special_tokens=False) for each in tokenizers)
        if ours != theirs:
            raise SettingsError(
                f"--speculative-draft-model-path {draft.folder.name}: its tokenizer is not "
                f"{target.folder.name}'s; choose a model of the same family"
            )


def _load_encoder(
    spec: ModelSpec, settings: Settings, platform: Platform, threads: int
) -> Encoder | None:
    if not spec.model.media:
        return None
    if not all(map(find_spec, SPEECH_PACKAGES)):
        raise SettingsError(
            f"{spec.folder.name} takes audio; install Playhead with its 'speech' extra"
        )
    from playhead.frontend.media.granite_speech import GraniteSpeech  # It imports PyTorch.

    return GraniteSpeech(spec, settings, platform, threads)
