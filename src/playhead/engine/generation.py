"""Where a model's replies end, and the sampling defaults that its files give."""

from collections.abc import Mapping
from dataclasses import dataclass

from playhead.checkpoint.config import Config
from playhead.checkpoint.folder import Folder
from playhead.engine.params import MODEL_DEFAULTS, SamplingParams
from playhead.errors import RequestError
from playhead.plan.settings import Settings
from playhead.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Generation:
    end_ids: frozenset[int]
    defaults: Mapping[str, float]


def read_generation(
    folder: Folder, config: Config, tokenizer: Tokenizer, settings: Settings
) -> Generation:
    ends = frozenset(
        id
        for each in (config, config.section("text_config"))
        for id in each.token_ids("eos_token_id")
    )
    return adapter_generation(Generation(ends, MODEL_DEFAULTS), folder, tokenizer, settings)


def adapter_generation(
    base: Generation, folder: Folder, tokenizer: Tokenizer, settings: Settings
) -> Generation:
    """Adds the end tokens and the defaults that the folder and the tokenizer give."""
    file = "generation_config.json"
    generation = Config(folder.read_json(file, optional=True), f"{folder.name}: {file}")
    ends = set(generation.token_ids("eos_token_id"))
    if tokenizer.end_id is not None:
        ends.add(tokenizer.end_id)
    chosen = {name: generation.fields[name] for name in MODEL_DEFAULTS if generation.has(name)}
    if generation.has("top_k"):
        chosen["top_k"] = generation.integer("top_k", least=-1)
    if not generation.flag("do_sample", True):
        chosen["temperature"] = 0
    try:
        SamplingParams(**chosen)
    except RequestError as error:
        generation.refuse(error.field, error.problem)
    if settings.sampling_defaults == "openai":
        chosen = {}
    return Generation(base.end_ids | ends, {**base.defaults, **chosen})
