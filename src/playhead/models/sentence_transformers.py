"""Reads the files of sentence-transformers, in its old and new layouts.

Each module, and each field that is set, is applied, known to be inert, or refused by name.
"""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from playhead.checkpoint.config import Config
from playhead.checkpoint.folder import Folder
from playhead.errors import ModelError
from playhead.graph.ops import Term
from playhead.models.model import Pooling

MODULES_FILE = "modules.json"

# Each mode's name now, its flag in the old layout, and its name here. Flags join in this order.
_MODES = (
    ("cls", "pooling_mode_cls_token", "first"),
    ("max", "pooling_mode_max_tokens", "max"),
    ("mean", "pooling_mode_mean_tokens", "mean"),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", "sqrt_mean"),
    ("weightedmean", "pooling_mode_weightedmean_tokens", "weighted_mean"),
    ("lasttoken", "pooling_mode_lasttoken", "last"),
)
_ACTIVATIONS: dict[str, Callable[[Term], Term] | None] = {
    "Identity": None,
    "Tanh": Term.tanh,
    "ReLU": Term.relu,
    "GELU": Term.exact_gelu,
    "SiLU": Term.silu,
    "Sigmoid": Term.sigmoid,
}
_SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
_TRANSFORMER_FILES = [
    f"sentence_{kind}_config.json" for kind in ("bert", "roberta", "camembert", "xlm-roberta")
]
_SETTINGS_FILE = "config_sentence_transformers.json"
_OUTPUTS = {
    "feature-extraction": "last_hidden_state",
    "sequence-classification": "logits",
    "text-generation": "logits",
}
_WIRING = ("module_input_name", "module_output_name")
_MOST_MODULES = 32


class Dense(NamedTuple):
    """A linear layer after the pooling, whose weights are in a folder of its own."""

    folder: str
    outputs: int
    bias: bool
    activation: Callable[[Term], Term] | None
    residual: bool

    def __str__(self) -> str:
        activation = next(name for name, each in _ACTIVATIONS.items() if each is self.activation)
        options = ", bias" * self.bias + ", residual" * self.residual
        return f"Dense({self.outputs}, {activation}{options})"


@dataclass(frozen=True)
class Pipeline:
    """What follows a model's layers."""

    pooling: Pooling
    modes: tuple[str, ...] = ()  # "last" or a `PoolMode`. Their results are joined.
    layers: tuple[Dense | None, ...] = ()  # None scales a vector to length 1.
    answers: tuple[int | None, int] | None = None  # The ids of "no", if any, and of "yes".

    @property
    def head(self) -> tuple[str, ...]:
        """Describes the modules that are recorded with the model."""
        return (
            *([f"Pooling({', '.join(self.modes)})"] if self.modes else []),
            *(str(layer or "Normalize") for layer in self.layers),
            *([f"LogitScore{self.answers}"] if self.answers else []),
        )


def list_pipeline_files(folder: Folder) -> list[str]:
    """Names the files that a folder's modules may have."""
    if not folder.find(MODULES_FILE):
        return []
    files = [MODULES_FILE, _SETTINGS_FILE, *_TRANSFORMER_FILES]
    with suppress(ModelError):  # `read_pipeline` reports it, if the files are read at all.
        for _, path in _list_modules(folder)[1:]:
            files += [f"{path}/config.json", f"{path}/model.safetensors"]
    return files


def read_pipeline(folder: Folder, config: Config) -> Pipeline:
    """Reads a folder that has `modules.json`."""
    modules = _list_modules(folder)[1:]
    pipeline = Pipeline(_read_transformer(folder))
    for kind, path in modules:
        # Its old `Normalize` has no file, and often no folder.
        own = _config(folder, f"{path}/config.json", optional=kind in ("Normalize", "Dropout"))
        is_pooled = bool(pipeline.modes)
        if kind == "Pooling" and not is_pooled:
            pipeline = _with_pooling(pipeline, own)
        elif kind == "Dense" and is_pooled:
            pipeline = _with_dense(pipeline, own, path)
        elif kind == "Normalize" and is_pooled:
            _check_fields(own, _WIRING)
            for name in _WIRING:
                own.expect(name, "sentence_embedding")
            pipeline = replace(pipeline, layers=(*pipeline.layers, None))
        elif kind == "LogitScore" and len(modules) == 1:
            _check_fields(own, ("true_token_id", "false_token_id", "module_input_name"))
            no = own.integer("false_token_id", least=0) if own.has("false_token_id") else None
            pipeline = replace(pipeline, answers=(no, own.integer("true_token_id", least=0)))
        elif kind != "Dropout":
            raise ModelError(
                f"{folder.name}: {MODULES_FILE}: a module {kind!r:.100} is not supported there; "
                "Transformer may be followed by LogitScore, or by Pooling, then Dense and Normalize"
            )
    if pipeline.pooling.task == "embed" and not pipeline.modes:
        raise ModelError(f"{folder.name}: {MODULES_FILE} has no Pooling, so no text has one vector")
    return _with_settings(pipeline, _config(folder, _SETTINGS_FILE), config)


def has_sigmoid(config: Config, settings: Config | None = None) -> bool:
    """Reads a cross-encoder's activation, from the newest of the three places that name one."""
    places = [
        *([(settings, "activation_fn")] if settings else []),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ]
    for place, name in places:
        if place.has(name):
            return _torch_class(place, name, ("Sigmoid", "Identity")) == "Sigmoid"
    return True


def _list_modules(folder: Folder) -> list[tuple[str, str]]:
    """Lists each module's class and folder."""
    where = f"{folder.name}: {MODULES_FILE}"
    try:
        listed = json.loads(folder.read_text(MODULES_FILE))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{where} is not valid JSON: {error}") from error
    if not isinstance(listed, list) or not 0 < len(listed) <= _MOST_MODULES:
        raise ModelError(f"{where} must be a list of 1 to {_MOST_MODULES} modules")
    modules = []
    for i, fields in enumerate(listed):
        entry = Config(fields if isinstance(fields, dict) else {}, where, f"[{i}].")
        if not entry.text("type").startswith("sentence_transformers."):
            entry.refuse("type", "names a model's own code, which is never run")
        _check_fields(entry, ("idx", "name", "path", "type"))
        modules.append((entry.text("type").rpartition(".")[2], entry.text("path", "").strip("/")))
    if modules[0] != ("Transformer", ""):
        raise ModelError(
            f"{where} must start with a Transformer whose files are in the same folder"
        )
    return modules


def _read_transformer(folder: Folder) -> Pooling:
    own = _config(folder, next(filter(folder.find, _TRANSFORMER_FILES), _TRANSFORMER_FILES[0]))
    applied = ("max_seq_length", "do_lower_case", "transformer_task", "modality_config")
    _check_fields(own, (*applied, "processing_kwargs", "module_output_name", "unpad_inputs"))
    own.expect("transformer_task", *_OUTPUTS)
    task = own.text("transformer_task", "feature-extraction")
    modalities = own.section("modality_config")
    for name in ("text", "message"):
        modalities.section(name).expect("method", "forward")
        modalities.section(name).expect("method_output_name", _OUTPUTS[task])
    processing = own.section("processing_kwargs")
    _check_fields(processing, ("chat_template",))
    _check_fields(processing.section("chat_template"), ("add_generation_prompt",))

    longest = folder.read_json("tokenizer_config.json", optional=True).get("model_max_length")
    if own.has("max_seq_length"):
        longest = own.integer("max_seq_length", least=2)
    return Pooling(
        "embed" if task == "feature-extraction" else "score",
        max_length=longest if type(longest) is int and longest > 1 else None,
        lower_case=own.flag("do_lower_case"),
        takes_chats=modalities.has("message"),
        add_generation_prompt=processing.section("chat_template").flag("add_generation_prompt"),
    )


def _with_pooling(pipeline: Pipeline, own: Config) -> Pipeline:
    sizes = ("embedding_dimension", "word_embedding_dimension")  # The model's own width counts.
    _check_fields(own, (*sizes, "pooling_mode", "include_prompt", *(flag for _, flag, _ in _MODES)))
    names = [name for name, flag, _ in _MODES if own.flag(flag)] or ["mean"]
    if own.has("pooling_mode"):
        given = own.fields["pooling_mode"]
        names = [given] if isinstance(given, str) else own.texts("pooling_mode")
    known = {name: mode for name, _, mode in _MODES}
    if not 0 < len(names) <= len(known) or not known.keys() >= set(names):
        own.refuse("pooling_mode", f"must be among {', '.join(known)}")
    pooling = replace(pipeline.pooling, pools_prompt=own.flag("include_prompt", True))
    return replace(pipeline, pooling=pooling, modes=tuple(known[name] for name in names))


def _with_dense(pipeline: Pipeline, own: Config, path: str) -> Pipeline:
    sizes = ("in_features", "out_features")  # The weight's shape is checked against the graph.
    _check_fields(own, (*sizes, "bias", "activation_function", "use_residual", *_WIRING))
    own.expect("module_input_name", "sentence_embedding")
    own.expect("module_output_name", "sentence_embedding", "scores")
    own = own.with_defaults({"activation_function": "torch.nn.Tanh"})
    activation = _ACTIVATIONS[_torch_class(own, "activation_function", _ACTIVATIONS)]
    outputs, bias = own.integer("out_features"), own.flag("bias", True)
    dense = Dense(path, outputs, bias, activation, own.flag("use_residual"))
    pooling = replace(pipeline.pooling, folders=(*pipeline.pooling.folders, path))
    if own.text("module_output_name", "") == "scores":
        own.expect("out_features", 1)
        pooling = replace(pooling, task="score")
    return replace(pipeline, pooling=pooling, layers=(*pipeline.layers, dense))


def _with_settings(pipeline: Pipeline, own: Config, config: Config) -> Pipeline:
    applied = ("prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim")
    inert = ("__version__", "model_type", "keep_in_fp32_modules")
    _check_fields(own, (*applied, "activation_fn", *inert))
    own.expect("model_type", "SentenceTransformer", "CrossEncoder")
    own.expect("similarity_fn_name", *_SIMILARITIES)
    listed = own.section("prompts")
    prompts = {name: listed.text(name, "") for name in listed.fields}
    own.expect("default_prompt_name", *prompts)

    layers, is_score = pipeline.layers, pipeline.pooling.task == "score"
    normalises = not is_score and layers[-1:] == (None,)  # Done last, after any cut.
    pooling = replace(
        pipeline.pooling,
        activates=has_sigmoid(config, own) if is_score else normalises,
        dimensions=own.integer("truncate_dim") if own.has("truncate_dim") else None,
        similarity=own.text("similarity_fn_name", "cosine"),
        prompts=prompts,
        default_prompt=prompts.get(own.text("default_prompt_name", ""), ""),
    )
    return replace(pipeline, pooling=pooling, layers=layers[: len(layers) - normalises])


def _torch_class(config: Config, name: str, known: Collection[str]) -> str:
    path = config.text(name)
    if not path.startswith("torch.") or path.rpartition(".")[2] not in known:
        config.refuse(name, f"is not supported; it must be PyTorch's {' or '.join(known)}")
    return path.rpartition(".")[2]


def _config(folder: Folder, file: str, optional: bool = True) -> Config:
    return Config(folder.read_json(file, optional), f"{folder.name}: {file}")


def _check_fields(config: Config, known: Collection[str]) -> None:
    for name, value in config.fields.items():
        if value and name not in known:
            config.refuse(name, "is not supported, and may change the result; if not, delete it")
