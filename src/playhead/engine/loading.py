"""Loads a model for both halves of an engine: its text side, its encoder and its recorded step."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec

from playhead.backends.platforms import Platform
from playhead.checkpoint.layouts import VISION_TOWERS
from playhead.checkpoint.shards import list_model_tensors
from playhead.errors import SettingsError
from playhead.frontend.media.encoder import Encoder
from playhead.frontend.media.image_encoder import ImageEncoder, TowerRunner
from playhead.frontend.media.tower_process import TowerProcess
from playhead.frontend.media.tower_spec import TowerSpec
from playhead.frontend.pooled_texts import with_pair_template
from playhead.frontend.served_model import ServedModel, read_served_model
from playhead.frontend.text.control import ImageMark
from playhead.frontend.text.tokenizer import Tokenizer
from playhead.progress import format_bytes
from playhead.runtime.loading import RecordedModel, record_model
from playhead.runtime.parallel.leader import Leader
from playhead.runtime.plan.host import Host, read_host
from playhead.runtime.plan.images import tower_dtype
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
    if encoder := _load_audio_encoder(description, settings, backend.platform, threads):
        found, host = backend.open(), read_host()  # The plan has what the encoder leaves.
    memory = usable_memory(found, settings, host)
    leader = None
    if settings.ranks > 1:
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
            f"{settings.ranks}, with {shares} of weights; the lines above are for rank 0"
        )
    if cuts := description.model.cuts:
        firsts = ", ".join(map(str, (0, *cuts)))
        recorded.summary["Stages"] = f"from layers {firsts}; rank 0 is in the last"
    if description.model.vision:
        encoder = _image_encoder(description, settings, recorded, threads)
        recorded.summary["Images"] = (
            f"up to {settings.max_images} in a request, with "
            f"{format_bytes(recorded.plan.memory.vision_tower)} planned for the vision tower"
        )
    elif description.model.with_vision:
        recorded.summary["Images"] = f"none: {description.why_no_images}"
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
    mark = ImageMark(model.vision.mark, model.vision.margin) if model.vision else None
    served_model = read_served_model(
        spec.folder, spec.config, model.graph, settings, placeholder, mark
    )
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


def _image_encoder(
    model: ModelDescription, settings: Settings, recorded: RecordedModel, threads: int
) -> ImageEncoder:
    """Reads no weight and imports no model, so that a server starts as fast as one for text."""
    vision, backend = model.model.vision, recorded.backend
    assert vision
    stored = list_model_tensors(model.folder)
    tensors = {name: each for name, each in stored.items() if name.startswith(VISION_TOWERS)}
    dtype = tower_dtype(recorded.plan.layout.dtype)
    spec = TowerSpec(model.folder.name, vision, tensors, dtype, threads)
    if backend.name == "cpu":
        tower: TowerRunner = TowerProcess(spec)
    else:  # It has imported PyTorch already, and a second process would need a context of its own.
        from playhead.backends.device.runtime import Runtime
        from playhead.frontend.media.local_tower import LocalTower

        tower = LocalTower(spec, Runtime(backend.platform))
    return ImageEncoder(vision, model.served_model.tokenizer, settings, tower)


def _load_audio_encoder(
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
