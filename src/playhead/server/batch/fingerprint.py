"""A digest of what a run's replies depend on, where a record's id holds only its name.

It is stored in each record, so the same files must give the same digest in every release.
"""

import hashlib
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from pathlib import Path

from playhead.checkpoint.folder import Folder
from playhead.checkpoint.gguf.folder import GgufFolder
from playhead.checkpoint.shards import list_extents, list_module_tensors
from playhead.engine.async_engine import AsyncEngine
from playhead.frontend.served_model import ServedModel
from playhead.frontend.text.tokenizer_files import files_in_use
from playhead.settings import Settings

# Settings that shape replies and that a record's id does not tell apart. Each counts only when it
# is not at its default, so adding one leaves the digests of earlier runs as they were.
_SETTINGS = (
    *("trust_special_tokens", "chat_template_content_format"),
    *("kv_cache_dtype", "reasoning_parser", "hf_overrides", "mm_processor_kwargs"),
    *("runner", "convert", "pooler_config"),
    *("logprobs_mode", "return_tokens_as_token_ids"),
)
_POOLING_FILES = (
    *("modules.json", "1_Pooling/config.json"),
    *("sentence_bert_config.json", "config_sentence_transformers.json"),
)
_SAMPLED_BYTES = 1024  # From each end of each tensor: enough to tell a model from its fine-tune.


def run_fingerprint(engine: AsyncEngine) -> str:
    """Hashes the files, adapters and settings that the engine's replies depend on."""
    return run_fingerprints(engine)[0]


def run_fingerprints(engine: AsyncEngine) -> tuple[str, str]:
    """Returns the fingerprint, and the one without Dense modules that stored records may have."""
    digest, found = hashlib.sha256(), []
    for parts in (_parts(engine), _dense_modules(engine)):
        for part in parts:
            digest.update(hashlib.sha256(part).digest())
        found.append(digest.hexdigest()[:16])
    return found[1], found[0]


def adapter_digests(engine: AsyncEngine) -> Collection[str] | None:
    """Returns the possible `system_fingerprint`s, or None if the model adds its own adapter."""
    media = engine.info.media
    if media and media.has_adapter:
        return None
    return {info.digest for info in engine.adapters.values()}


def _parts(engine: AsyncEngine) -> Iterator[bytes]:
    model = engine.model_folder
    yield str(engine.settings.random_seed).encode()
    for name in _SETTINGS:
        if (value := getattr(engine.settings, name)) != getattr(Settings, name):
            yield f"{name}={value}".encode()
    yield from _files(model, ("config.json", "generation_config.json"))
    if engine.info.pooling:
        yield from _files(model, _POOLING_FILES)
    yield from _weight_samples(list_extents(model))
    yield from _text_files(engine.served_model())
    for name, info in sorted(engine.adapters.items()):
        yield info.digest.encode()
        yield from _text_files(engine.served_model(name))


def _dense_modules(engine: AsyncEngine) -> Iterator[bytes]:
    """Yields the configs and samples of sentence-transformers' modules that have weights."""
    folder, pooling = engine.model_folder, engine.info.pooling
    for module in pooling.folders if pooling else ():
        yield from _files(folder, [f"{module}/config.json"])
        tensors = list_module_tensors(folder, [module]).values()
        yield from _weight_samples(sorted((each.path, each.start, each.size) for each in tensors))


def _text_files(served_model: ServedModel) -> Iterator[bytes]:
    folder, template = served_model.folder, served_model.template
    yield from _files(folder, ("generation_config.json", *files_in_use(folder)))
    for source in (template.source, template.for_tools):
        yield (source or "").encode(errors="replace")
    if served_model.own_pooling:
        yield from _files(folder, _POOLING_FILES)


def _files(folder: Folder, names: Collection[str]) -> Iterator[bytes]:
    if isinstance(folder, GgufFolder):  # A later release may make other files of its metadata.
        yield folder.read_header_bytes()
        return
    for name in names:
        yield folder.read_bytes(name) if folder.find(name) else b""


def _weight_samples(stored: Iterable[tuple[Path, int, int]]) -> Iterator[bytes]:
    for path, extents in groupby(stored, key=lambda extent: extent[0]):
        with path.open("rb", buffering=0) as file:
            for _, start, size in extents:
                for place in (start, start + max(0, size - _SAMPLED_BYTES)):
                    file.seek(place)
                    yield file.read(min(size, _SAMPLED_BYTES))
