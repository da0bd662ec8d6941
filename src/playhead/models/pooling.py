"""Gives an encoder, or any decoder, the head of an embedding or reranking model."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import cast

import numpy as np
import tokenizers

from playhead.checkpoint.config import Config
from playhead.checkpoint.folder import Folder
from playhead.checkpoint.shards import list_module_tensors
from playhead.checkpoint.tensors import Floats
from playhead.errors import ModelError, SettingsError
from playhead.graph.ops import Attention, Graph, Op, PoolMode, Value
from playhead.graph.recorder import Recorder
from playhead.models import bert
from playhead.models.model import Model, Pooling, Task
from playhead.models.sentence_transformers import (
    MODULES_FILE,
    Dense,
    Pipeline,
    has_sigmoid,
    read_pipeline,
)

_POOLING_TYPES = {"CLS": "first", "MEAN": "mean", "LAST": "last"}  # As vLLM names them.
_TASKS: dict[str, Task] = {"embed": "embed", "classify": "score"}
_TYPE_FIELDS = ("pooling_type", "seq_pooling_type")
_ACTIVATION_FIELDS = ("normalize", "use_activation")


@dataclass(frozen=True)
class PoolingFlags:
    """What `--runner`, `--convert` and `--pooler-config` ask for."""

    runner: str
    convert: str
    config: Config


def with_pooling(model: Model, folder: Folder, config: Config, flags: PoolingFlags) -> Model:
    """Returns the model with a pooling head if its files or a flag ask for one."""
    is_encoder = bool(model.graph.vector_width)
    has_modules = MODULES_FILE in folder.names()
    classifies = any("ForSequenceClassification" in name for name in config.texts("architectures"))
    if flags.runner == "generate" and is_encoder:
        raise SettingsError(f"--runner generate: {folder.name} is an encoder, which writes no text")
    is_meant = is_encoder or has_modules or classifies
    is_asked = flags.runner == "pooling" or flags.convert in _TASKS
    if flags.runner == "generate" or not (is_meant or is_asked):
        return model

    pipeline = read_pipeline(folder, config) if has_modules else None
    task = pipeline.pooling.task if pipeline else "score" if classifies else "embed"
    task = _TASKS.get(flags.convert, task)
    if not pipeline or pipeline.pooling.task != task:
        pipeline = Pipeline(Pooling("score", has_sigmoid(config)))
        if task == "embed":
            pipeline = Pipeline(Pooling("embed"), ("mean" if is_encoder else "last",))
    pipeline = _as_configured(pipeline, flags.config)

    root, pooling = model.root, pipeline.pooling
    spare = (*model.spare, f"{root}lm_head.")
    if pipeline.modes:
        graph, spare = _pooled(model.graph, pipeline), (*spare, "classifier.", "score.")
    elif is_encoder or (classifies and not config.has("classifier_from_token")):
        graph = _classified(model.graph, config, classifies)
    else:
        answers = pipeline.answers or _read_answers(folder, config)
        if max(answers[0] or 0, answers[1]) >= model.graph.vocab or answers[0] == answers[1]:
            config.refuse("vocab_size", f"must hold two different answers, not the ids {answers}")
        graph, pooling = _answered(model.graph, *answers), replace(pooling, answers_yes_or_no=True)
        pipeline = replace(pipeline, answers=answers)
    pooling = replace(pooling, head=pipeline.head)
    return Model(graph, model.context, spare, layers=model.layers, pooling=pooling)


def read_adapter_pooling(
    adapter: Folder, served: Pooling, folder: Folder, config: Config, flags: PoolingFlags
) -> Pooling | None:
    """Reads an adapter's own sentence-transformers files, if it has any, for the model `folder`.

    Their prompts and settings apply. Their modules must be the model's, which are recorded.
    """
    if not adapter.find(MODULES_FILE):
        return None
    pipeline = read_pipeline(adapter, config)
    if pipeline.pooling.task != served.task and flags.convert in _TASKS:
        return None  # As the model's own files are passed over.
    pipeline = _as_configured(pipeline, flags.config)
    way_out = "merge the adapter into the model, and serve that folder"
    if (pipeline.pooling.task, pipeline.head) != (served.task, served.head):
        own, model = (
            " then ".join(head) or "a classifier" for head in (pipeline.head, served.head)
        )
        raise ModelError(
            f"{adapter.name}: its {MODULES_FILE} has {own}, but the model has {model}; {way_out}"
        )
    for own, model in zip(pipeline.pooling.folders, served.folders, strict=True):
        first, second = _module_weights(adapter, own), _module_weights(folder, model)
        if len(first) != len(second) or not all(map(np.array_equal, first, second)):
            raise ModelError(
                f"{adapter.name}: {own!r:.100} has other weights than the model's; {way_out}"
            )
    return pipeline.pooling


def _module_weights(folder: Folder, module: str) -> list[Floats]:
    tensors = list_module_tensors(folder, [module])
    return [tensors[name].copy().floats() for name in sorted(tensors)]


def _as_configured(pipeline: Pipeline, given: Config) -> Pipeline:
    for name in filter(given.has, given.fields):
        if name in _ACTIVATION_FIELDS:
            pipeline = replace(
                pipeline, pooling=replace(pipeline.pooling, activates=given.flag(name))
            )
        elif name in _TYPE_FIELDS and pipeline.modes:
            given.expect(name, *_POOLING_TYPES)
            pipeline = replace(pipeline, modes=(_POOLING_TYPES[given.text(name)],))
        else:
            given.refuse(
                name, "is not supported; use_activation is, and an embedder's pooling_type"
            )
    return pipeline


def _hidden_states(graph: Graph) -> tuple[Recorder, Value]:
    """Reopens a graph at each token's last hidden state, which a decoder has only in its head."""
    take, *rest = graph.head
    end = len(rest) - 1 if graph.vector_width else rest.index(graph.projection)
    tokens = {take.outputs[0]: take.inputs[0]}
    *moved, reader = (
        replace(op, inputs=tuple(tokens.get(value, value) for value in op.inputs))
        for op in rest[: end + 1]
    )
    body = graph.body if graph.vector_width else map(_causal, graph.body)
    return Recorder.after((*body, *moved)), reader.inputs[0]


def _causal(op: Op) -> Op:
    """A decoder looks both ways only in an image, and would take a whole text for one."""
    return replace(op, two_way=False) if isinstance(op, Attention) else op


def _pooled(graph: Graph, pipeline: Pipeline) -> Graph:
    g, tokens = _hidden_states(graph)
    parts = [
        g.take_rows(tokens) if mode == "last" else g.pool_rows(tokens, cast(PoolMode, mode))
        for mode in pipeline.modes
    ]
    x = g.join(*parts) if parts[1:] else parts[0]
    for layer in pipeline.layers:
        x = _dense(g, x, layer) if layer else g.scale(g.rms(x, 1e-24), x.width**-0.5)
    return g.emit(x)


def _dense(g: Recorder, x: Value, layer: Dense) -> Value:
    y = g.linear(x, f"{layer.folder}.linear", layer.outputs, layer.bias, rounds=False)
    if layer.activation:
        y = g.elementwise(layer.activation, y)
    if layer.residual and x.width != y.width:
        x = g.linear(x, f"{layer.folder}.residual", y.width, rounds=False)
    return g.add(y, x) if layer.residual else y


def _classified(graph: Graph, config: Config, classifies: bool) -> Graph:
    if not classifies:
        config.refuse("architectures", "has no head that scores a pair; use --convert embed")
    field = "id2label" if config.has("id2label") else "num_labels"
    if (len(config.section("id2label").fields) or config.integer("num_labels", 2)) != 1:
        config.refuse(field, "must give one label, as a reranker has; classifiers are not served")
    g, tokens = _hidden_states(graph)
    if graph.vector_width:
        return g.emit(bert.classify(g, config, tokens))
    return g.emit(g.linear(g.take_rows(tokens), "score", 1, rounds=False))


def _answered(graph: Graph, no: int | None, yes: int) -> Graph:
    """Scores a text by the logit of one next token, less that of another."""
    g = Recorder.after(graph.body, graph.head[:-1])
    [logits] = graph.head[-1].inputs
    ids = [yes] if no is None else [yes, no]
    edges = sorted({0, logits.width, *ids, *(id + 1 for id in ids)})
    widths = [end - start for start, end in pairwise(edges)]
    part_at = dict(zip(edges, g.split(logits, widths), strict=False))
    if no is None:
        return g.emit(part_at[yes])
    return g.emit(g.elementwise(lambda a, b: a - b, part_at[yes], part_at[no]))


def _read_answers(folder: Folder, config: Config) -> tuple[int | None, int]:
    """Returns the ids of vLLM's `classifier_from_token`, or else of "no" and "yes"."""
    field = "classifier_from_token"
    names = config.texts(field) or ["no", "yes"]
    source = folder.read_text("tokenizer.json")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # The library raises nothing more specific.
        raise ModelError(f"{folder.name}: cannot load tokenizer.json: {error}") from error
    ids = [id for id in map(tokenizer.token_to_id, names) if id is not None]
    if len(ids) < len(names) or len(ids) > 2:
        config.refuse(field, f"must name the tokens for no and yes; tokenizer.json lacks {names}")
    return ids[0] if ids[1:] else None, ids[-1]
