"""Reads how a model asks to be run: its end tokens, sampling defaults and banned tokens.

The precedence is Transformers'. `generation_config.json` is the one source if it exists, and
`config.json` otherwise. An adapter's own file overrides the model's field by field.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from playhead.checkpoint.config import Config
from playhead.checkpoint.folder import Folder
from playhead.errors import RequestError
from playhead.frontend.params import MODEL_DEFAULTS, SamplingParams
from playhead.frontend.text.tokenizer import Tokenizer
from playhead.progress import printable
from playhead.settings import Settings

log = logging.getLogger(__name__)

_FILE = "generation_config.json"

# Fields that change what Transformers writes and that Playhead does not apply, each with the
# values that ask for nothing. Those that only tune beam search count through `num_beams`.
_NOT_APPLIED: dict[str, tuple[object, ...]] = {
    "num_beams": (1,),
    "num_beam_groups": (1,),
    "num_return_sequences": (1,),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "guidance_scale": (1,),
    "top_h": (),
    "typical_p": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "sequence_bias": ([], {}),
    "force_words_ids": ([],),
    "constraints": ([],),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "token_healing": (False,),
    "watermarking_config": (),
    "max_time": (),
    # Transformers has neither, but a model's author who writes one means it.
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
}
_USUAL_MAX_LENGTH = 20  # Transformers 4 writes its own default into nested configs.


@dataclass(frozen=True)
class GenerationConfig:
    """What a model's files ask of a reply. The defaults ask for nothing."""

    end_ids: frozenset[int]
    defaults: Mapping[str, float] = field(default_factory=lambda: MODEL_DEFAULTS)
    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0  # The prompt included.
    stop_strings: tuple[str, ...] = ()
    suppressed: frozenset[int] = frozenset()
    suppressed_at_start: frozenset[int] = frozenset()
    fields: Mapping[str, Any] = field(default_factory=dict)  # As written, for adapters to inherit.


def read_generation(
    folder: Folder, config: Config, tokenizer: Tokenizer, settings: Settings
) -> GenerationConfig:
    """Reads a model's generation config, with a warning for what Playhead does not apply."""
    legacy = _set_fields(config.section("text_config").fields) | _set_fields(config.fields)
    given = Config(legacy, f"{folder.name}: config.json")
    ends = frozenset(given.token_ids("eos_token_id"))
    if folder.find(_FILE):
        given = _read_file(folder)
        # Where the file names none, Transformers would write on past the end of the text.
        ends = frozenset(given.token_ids("eos_token_id")) or ends & tokenizer.special_ids
    context = legacy.get("max_position_embeddings")
    base = GenerationConfig(ends, fields={"max_position_embeddings": context})
    return _overridden(base, given, folder.name, tokenizer, settings)


def adapter_generation(
    base: GenerationConfig, folder: Folder, tokenizer: Tokenizer, settings: Settings
) -> GenerationConfig:
    """Returns the model's config, with the adapter's own file and tokenizer on top."""
    return _overridden(base, _read_file(folder), folder.name, tokenizer, settings)


def _overridden(
    base: GenerationConfig, own: Config, name: str, tokenizer: Tokenizer, settings: Settings
) -> GenerationConfig:
    """Returns `base` with the fields that `own` sets."""
    ends = base.end_ids.union(own.token_ids("eos_token_id"))
    # A chat template ends a turn with this token, and fine-tunes often list it nowhere else.
    if tokenizer.end_id is not None:
        ends |= {tokenizer.end_id}
    if settings.sampling_defaults == "openai":
        return GenerationConfig(ends)
    given = own.with_defaults(base.fields)
    if ignored := [each for each in _not_applied(given, settings) if own.has(each)]:
        message = "%s: these generation settings are not applied, so replies may differ: %s"
        log.warning(message, printable(name), ", ".join(ignored))
    stops = given.fields.get("stop_strings")
    stops = [stops] if isinstance(stops, str) else given.texts("stop_strings")
    bad_tokens = {ids[0] for ids in _bad_words(given) if len(ids) == 1} - ends
    return GenerationConfig(
        ends,
        _sampling_defaults(given),
        max_new_tokens=_count(given, "max_new_tokens"),
        min_new_tokens=_count(given, "min_new_tokens"),
        min_length=_count(given, "min_length") or 0,
        stop_strings=tuple(filter(None, stops)),
        suppressed=frozenset(given.token_ids("suppress_tokens")) | bad_tokens,
        suppressed_at_start=frozenset(given.token_ids("begin_suppress_tokens")),
        fields=given.fields,
    )


def _sampling_defaults(given: Config) -> dict[str, float]:
    chosen = {name: given.fields[name] for name in MODEL_DEFAULTS if given.has(name)}
    if not given.flag("do_sample", True):
        chosen["temperature"] = 0
    try:
        SamplingParams(**chosen)
    except RequestError as error:
        given.refuse(error.field, error.problem)
    return {**MODEL_DEFAULTS, **chosen}


def _not_applied(given: Config, settings: Settings) -> list[str]:
    """Lists the fields that ask for something which Playhead does not do."""
    names = [
        name
        for name, harmless in _NOT_APPLIED.items()
        if given.has(name) and given.fields[name] not in harmless
    ]
    if any(len(ids) > 1 for ids in _bad_words(given)):
        names.append("bad_words_ids")
    if _max_length_would_bind(given, settings):
        names.append("max_length")
    return names


def _max_length_would_bind(given: Config, settings: Settings) -> bool:
    """Returns whether `max_length` would end a reply sooner than the context does.

    It counts the prompt, and is most often just the context of the model or of an ancestor.
    """
    longest = given.fields.get("max_length", _USUAL_MAX_LENGTH)
    trained = given.fields.get("max_position_embeddings")
    if given.has("max_new_tokens") or longest in (_USUAL_MAX_LENGTH, trained):
        return False
    context = settings.context_length or trained
    return not (isinstance(longest, int) and isinstance(context, int) and longest >= context)


def _bad_words(given: Config) -> list[list[int]]:
    words = given.fields.get("bad_words_ids", [])
    if not isinstance(words, list):
        given.refuse("bad_words_ids", "must be a list of lists of token ids")
    return [given.with_fields({"bad_words_ids": ids}).token_ids("bad_words_ids") for ids in words]


def _count(given: Config, name: str) -> int | None:
    """Returns a field that is a count, or None. Trainers write -1 for no limit, as TRL does."""
    return None if given.fields.get(name, -1) == -1 else given.integer(name, least=0)


def _read_file(folder: Folder) -> Config:
    return Config(_set_fields(folder.read_json(_FILE, optional=True)), f"{folder.name}: {_FILE}")


def _set_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
