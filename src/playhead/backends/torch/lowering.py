"""The torch backend's table: each op's PyTorch form, which is the reference for its kernels.

A `PureForm` depends only on its inputs and weights, so it can be compiled with its neighbours. A
`StepForm` reads the step, the cache or other ranks, and runs on its own between those pieces.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import gelu

from playhead.backends.contract import bind_exchange
from playhead.backends.device.loading import Loading
from playhead.backends.device.weights import Matrix
from playhead.backends.op_table import OpTable
from playhead.backends.torch import (
    adapters,
    context_parallel,
    drafting,
    experts,
    kernels,
    pooling,
    recurrent,
    sparse,
    streams,
)
from playhead.backends.torch.elementwise import elementwise
from playhead.backends.torch.frame import Frame
from playhead.backends.torch.pieces import Operand, OpWeights, PureForm
from playhead.backends.torch.sampling import sample
from playhead.graph import ops
from playhead.graph.ops import Op
from playhead.graph.ops.recurrent import Scan

StepForm = Callable[[Frame], None]


def _matrix(on: Loading, weight: ops.Weight) -> Matrix:
    """Returns a weight's matrix, in a form that `torch.compile` unpacks rightly.

    Inductor splits a loop over the inputs by group, and drops a last group that is not full.
    Inputs that are gathered by their places escape that.
    """
    matrix = on.weights.matrix(weight)
    return matrix.with_order() if matrix.group and matrix.inputs % matrix.group else matrix


def _embed(op: ops.Embed, on: Loading) -> PureForm:
    dtype = on.dtype

    def embed(x: list[Tensor], of: OpWeights) -> list[Tensor]:
        ids = kernels.unaliased(x[0], op.alias)
        return [of.patched(0, kernels.embed(ids, of.matrix(0)).to(dtype), ids)]

    table = Operand(_matrix(on, op.modules[0].weight), None)
    return PureForm(embed, [table], [adapters.embed], reads_tokens=True)


def _projecting(
    op: Op, on: Loading, function: Callable[[list[Tensor], OpWeights], list[Tensor]]
) -> PureForm:
    operands = [
        Operand(_matrix(on, m.weight), on.weights.vector(m.bias) if m.bias else None)
        for m in op.modules
    ]
    return PureForm(
        function, operands, [partial(adapters.project, each.vector) for each in operands]
    )


def _project(x: Tensor, of: OpWeights, i: int, width: int) -> Tensor:
    return of.patched(i, kernels.project(x, of.matrix(i), of.bias(i), width), x)


def _linear(op: ops.Linear, on: Loading) -> PureForm:
    widths = [value.width for value in op.outputs]

    def linear(x: list[Tensor], of: OpWeights) -> list[Tensor]:
        results = [_project(x[0], of, i, width) for i, width in enumerate(widths)]
        return [x[1] + results[0]] if len(x) > 1 else results

    return _projecting(op, on, linear)


def _router_linear(op: ops.RouterLinear, on: Loading) -> PureForm:
    """Projects in float32. It is in one piece with its `Route`, so no arena rounds the result."""
    width = op.outputs[0].width
    return _projecting(op, on, lambda x, of: [_project(x[0].float(), of, 0, width)])


def _gated_linear(op: ops.GatedLinear, on: Loading) -> PureForm:
    width = op.outputs[0].width

    def gated_linear(x: list[Tensor], of: OpWeights) -> list[Tensor]:
        gate, up = _project(x[0], of, 0, width), _project(x[0], of, 1, width)
        return [kernels.gated(op, gate, up)]

    return _projecting(op, on, gated_linear)


def _gelu_linear(op: ops.GeluLinear, on: Loading) -> PureForm:
    width = op.outputs[0].width
    return _projecting(op, on, lambda x, of: [gelu(_project(x[0], of, 0, width))])


def _vectors(op: Op, on: Loading) -> list[Operand]:
    return [Operand(None, vector) for vector in on.vectors(op)]


def _rms_norm(op: ops.RmsNorm, on: Loading) -> PureForm:
    def rms_norm(x: list[Tensor], of: OpWeights) -> list[Tensor]:
        return [of.patched(0, kernels.rms_norm(x[0], of.vector(0), op.eps), x[0])]

    return PureForm(rms_norm, _vectors(op, on), [partial(adapters.rms_norm, op.eps)])


def _layer_norm(op: ops.LayerNorm, on: Loading) -> PureForm:
    def layer_norm(x: list[Tensor], of: OpWeights) -> list[Tensor]:
        normed = torch.layer_norm(x[0].float(), x[0].shape[1:], of.vector(0), of.vector(1), op.eps)
        return [normed.to(x[0].dtype)]

    [module] = op.modules
    assert module.bias
    return PureForm(layer_norm, [*_vectors(op, on), Operand(None, on.weights.vector(module.bias))])


def _elementwise(op: ops.Elementwise, on: Loading) -> PureForm:
    inputs, weights, reads_position = len(op.inputs), len(op.modules), op.reads_position

    def function(x: list[Tensor], of: OpWeights) -> list[Tensor]:
        positions = x[inputs + 1] if reads_position else None
        return [elementwise(op, x[:inputs], [of.vector(i) for i in range(weights)], positions)]

    return PureForm(function, _vectors(op, on), reads_tokens=reads_position)


def _route(op: ops.Route, on: Loading) -> PureForm:
    def route(x: list[Tensor], of: OpWeights) -> list[Tensor]:
        bias, scales = op.bias_and_scales([of.vector(i) for i in range(len(op.modules))])
        ids = of.vector(0)[x[1].clamp(max=len(of.vector(0)) - 1)].long() if op.by_token else None
        return experts.route(x[0], bias, scales, op.routing, op.chosen, ids)

    return PureForm(route, _vectors(op, on), reads_tokens=op.by_token)


def _angles(op: ops.Angles, on: Loading) -> PureForm:
    dtype = on.dtype

    def angles(x: list[Tensor], of: OpWeights) -> list[Tensor]:
        _, positions, long_rope, offsets = x
        axes = of.vector(1) if op.axes else None
        positions = kernels.rope_positions(positions + op.shift, offsets, axes)
        return [kernels.angles(positions, long_rope, of.vector(0), op.scale).to(dtype)]

    constants = on.constant(op.frequencies), on.indices(op.axes)
    return PureForm(angles, [Operand(None, each) for each in constants], reads_tokens=True)


def _split(op: ops.Split, on: Loading) -> PureForm:
    return PureForm(lambda x, of: kernels.split(x[0], op.sizes, op.heads))


def _rope(op: ops.Rope, on: Loading) -> PureForm:
    return PureForm(
        lambda x, of: [kernels.rope(x[0], x[1], op.head_dim, op.interleaved, op.at_end)]
    )


def _grouped(op: ops.Grouped, on: Loading) -> StepForm:
    return partial(_run_grouped, op, on.stack(op), on.weights.biases(op.modules))


def _run_grouped(op: ops.Grouped, stack: Matrix, biases: Tensor | None, frame: Frame) -> None:
    x, *digits = (each[: frame.live_rows] for each in frame.inputs(op))
    x = x.unflatten(1, (-1, stack.inputs)).expand(-1, op.uses, -1)
    ids = experts.read_ids(digits[0]) - op.first if digits else None
    held = None if ids is None else ids.clamp(0, len(op.modules) - 1)  # So that shapes are fixed.
    y = experts.by_head(x, stack) if held is None else experts.by_expert(x, held, stack)
    if biases is not None:
        y += biases if held is None else biases[held]
    if op.others and ids is not None and held is not None:
        y.masked_fill_((ids != held)[..., None], 0)
    pool, site = frame.pool, frame.pool.sites[op.modules[0].name]
    sites, runs = range(site, site + len(op.modules)), frame.lists.runs[frame.part]
    changed = ((run, own - site) for run in runs for own in pool.patched(run.slot, sites))
    for (first, end, slot), i in changed:
        scale, patch = pool.patch(slot, site + i)
        at = (slice(first, end), slice(i, i + 1) if ids is None else slice(None))
        bias = None if biases is None else biases[i]
        patched = adapters.project(bias, y[at].flatten(0, 1), x[at].flatten(0, 1), scale, patch)
        patched = patched.view_as(y[at])
        y[at] = patched if ids is None else torch.where(ids[at][..., None] == i, patched, y[at])
    frame.outputs(op)[0][: len(y)] = y.flatten(1)


def _attention(op: ops.Attention, on: Loading) -> StepForm:
    sinks = on.weights.vector(op.sinks) if op.sinks else None
    return partial(_run_attention, op, sinks, on.cache_scales(op))


def _run_attention(
    op: ops.Attention, sinks: Tensor | None, scales: Tensor | None, frame: Frame
) -> None:
    [out], cache = frame.outputs(op), frame.memory.layer(op)
    tensors = {**frame.tensors, **frame.memory.tables(op, frame.tensors)}
    out[:] = kernels.attention(op, frame.step, tensors, cache, frame.inputs(op), sinks, scales)


def _sparse_attention(op: ops.SparseAttention, on: Loading) -> StepForm:
    return partial(sparse.attention, op, on.vectors(op)[0] if op.modules else None)


def _merge_attention(op: ops.MergeAttention, on: Loading) -> PureForm:
    def merge(x: list[Tensor], of: OpWeights) -> list[Tensor]:
        return [context_parallel.merge_attention(op, x[0], of.vector(0) if op.modules else None)]

    return PureForm(merge, _vectors(op, on))


def _conv(op: ops.Conv, on: Loading) -> StepForm:
    weights, bias = recurrent.conv_weights(op, on.weights.vector)
    return partial(_recurrent, op, partial(recurrent.conv, op, weights, bias))


def _scan(op: Scan, on: Loading) -> StepForm:
    return partial(_recurrent, op, partial(recurrent.scan, op, on.vectors(op)))


def _recurrent(op: ops.Conv | Scan, function: Callable[..., Tensor], frame: Frame) -> None:
    pieces = recurrent.Pieces.of(op, frame.memory, frame.tensors)
    frame.outputs(op)[0][:] = function(frame.step, pieces, frame.inputs(op))


def _save_hidden(op: ops.SaveHidden, frame: Frame) -> None:
    pieces = frame.memory.blocks.pieces[op.layer]
    kernels.save_hidden(frame.step, frame.memory.states, pieces, frame.inputs(op)[0])


def _previous_hidden(op: ops.PreviousHidden, frame: Frame) -> None:
    x, [out] = frame.inputs(op), frame.outputs(op)
    pieces = frame.memory.blocks.pieces[op.layer]
    kernels.previous_hidden(frame.step, frame.memory.states, pieces, x[0] if x else None, out)


def _fill_pages(op: ops.FillPages, frame: Frame) -> None:
    (k, v), slots = frame.inputs(op), frame.memory.tables(op.reader, frame.tensors)["token_slots"]
    kernels.store(frame.memory.layer(op.reader), slots, k, v, None)


def _shift(op: ops.Shift, frame: Frame) -> None:
    frame.outputs(op)[0][:] = drafting.shift(frame.step, frame.inputs(op)[0], op.by)


def _widen_logits(op: ops.WidenLogits, on: Loading) -> PureForm:
    return PureForm(lambda x, of: [drafting.widen_logits(x[0], of.vector(0))], _vectors(op, on))


def _choose_path(op: ops.ChoosePath, on: Loading) -> StepForm:
    predecessors, successors = (on.weights.matrix(module.weight) for module in op.modules)
    choose = partial(drafting.choose_path, op.candidates, (predecessors, successors))
    return lambda frame: choose(frame.step, frame.lists.arrays, frame.tensors, frame.inputs(op))


def _input_embeddings(op: ops.InputEmbeddings, frame: Frame) -> None:
    [x], [out], own = frame.inputs(op), frame.outputs(op), frame.tensors["token_supplies"]
    own = own[: frame.rows]
    out[:] = torch.where(own[:, None] > 0, frame.tensors["supplied"][own - 1], x)


def _take_rows(op: ops.TakeRows, frame: Frame) -> None:
    tokens, [out] = frame.memory.view(op.inputs[0]), frame.outputs(op)
    out[:] = tokens[frame.tensors["row_tokens"][: frame.rows]]


def _collective(op: ops.Collective, on: Loading) -> StepForm:
    run = bind_exchange(op, on.exchange)
    return lambda frame: run(frame.inputs(op)[0], frame.outputs(op)[0])


def _sample(op: ops.Sample, frame: Frame) -> None:
    sample(frame.step, frame.lists.arrays, frame.tensors, frame.memory.view(op.inputs[0]))


OPS: OpTable[Loading, PureForm | StepForm] = OpTable(
    "torch",
    {
        ops.Embed: _embed,
        ops.Linear: _linear,
        ops.RouterLinear: _router_linear,
        ops.GatedLinear: _gated_linear,
        ops.GeluLinear: _gelu_linear,
        ops.Grouped: _grouped,
        ops.RmsNorm: _rms_norm,
        ops.Add: lambda op, on: PureForm(lambda x, of: [x[0] + x[1]]),
        ops.Gated: lambda op, on: PureForm(lambda x, of: [kernels.gated(op, x[0], x[1])]),
        ops.Elementwise: _elementwise,
        ops.Split: _split,
        ops.Join: lambda op, on: PureForm(lambda x, of: [torch.cat(x, 1)]),
        ops.ReadStreams: streams.read_form,
        ops.WriteStreams: lambda op, on: PureForm(lambda x, of: [streams.write(*x)]),
        ops.Route: _route,
        ops.Combine: lambda op, on: PureForm(lambda x, of: [experts.combine(x[0], x[1])]),
        ops.Angles: _angles,
        ops.Rope: _rope,
        ops.Attention: _attention,
        ops.LatentAttention: _attention,
        ops.LayerNorm: _layer_norm,
        ops.StoreKeys: lambda op, on: partial(sparse.store_keys, op),
        ops.Pool: lambda op, on: partial(sparse.pool, op, on.vectors(op)[0]),
        ops.Select: lambda op, on: partial(sparse.select, op),
        ops.SparseAttention: _sparse_attention,
        ops.Conv: _conv,
        ops.DeltaRule: _scan,
        ops.Mamba2: _scan,
        ops.KeepSelection: lambda op, on: partial(sparse.keep_selection, op),
        ops.SaveHidden: lambda op, on: partial(_save_hidden, op),
        ops.PreviousHidden: lambda op, on: partial(_previous_hidden, op),
        ops.FillPages: lambda op, on: partial(_fill_pages, op),
        ops.Shift: lambda op, on: partial(_shift, op),
        ops.WidenLogits: _widen_logits,
        ops.ChoosePath: _choose_path,
        ops.InputEmbeddings: lambda op, on: partial(_input_embeddings, op),
        ops.TakeRows: lambda op, on: partial(_take_rows, op),
        ops.AddPlaces: lambda op, on: partial(pooling.add_places, op, on.vectors(op)),
        ops.PoolRows: lambda op, on: partial(pooling.pool_rows, op),
        ops.Emit: lambda op, on: partial(pooling.emit, op),
        ops.Collective: _collective,
        ops.AllToAll: _collective,
        ops.MergeAttention: _merge_attention,
        ops.MergeSelections: lambda op, on: partial(context_parallel.merge_selections, op),
        ops.Sample: lambda op, on: partial(_sample, op),
    },
)
