"""Runs each kind of op, and computes what the `torch` backend gives for it in float32."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from playhead.backends.device.loading import Loading
from playhead.backends.device.weights import Matrix
from playhead.backends.torch import adapters, experts, kernels
from playhead.backends.torch.lowering import OPS
from playhead.backends.torch.pieces import OpWeights, PureForm, token_inputs
from playhead.backends.torch.sampling import sample
from playhead.backends.triton.self_check import (
    attention,
    drafting,
    pooling,
    recurrent,
    sparse,
    streams,
)
from playhead.backends.triton.self_check.trial import Comparison, Trial
from playhead.graph import ops
from playhead.graph.ops import Op
from playhead.step_buffers import Draws

_UNPACKED_AT_A_TIME = 1 << 22
_FP8_BLOCK = 128


def compare(trial: Trial) -> Iterator[Comparison]:
    """Runs the op. One that has a `PureForm` and takes no adapters needs no case here."""
    match op := trial.op:
        case ops.Embed():
            return _embed(trial, op)
        case ops.RmsNorm():
            return _norm(trial, op)
        case ops.Linear():
            return _linear(trial, op)
        case ops.FusedRope():
            return attention.compare_rope(trial, op)
        case ops.Attention():
            return attention.compare_attention(trial, op)
        case ops.ExpandedAttention():
            return attention.compare_expanded(trial, op)
        case ops.StoreKeys():
            return sparse.compare_store(trial, op)
        case ops.Pool():
            return sparse.compare_pool(trial, op)
        case ops.KeepSelection():
            return sparse.compare_kept(trial, op)
        case ops.Select():
            return sparse.compare_select(trial, op)
        case ops.SparseAttention():
            return sparse.compare_attention(trial, op)
        case ops.MergeSelections():
            return sparse.compare_merged(trial, op)
        case ops.Conv():
            return recurrent.compare_conv(trial, op)
        case ops.DeltaRule() | ops.Mamba2():
            return recurrent.compare_scan(trial, op)
        case ops.ReadStreams():
            return streams.compare_read(trial, op)
        case ops.Route():
            return _route(trial, op)
        case ops.Grouped():
            return _grouped(trial, op)
        case ops.InputEmbeddings():
            return _input_embeddings(trial)
        case ops.AddPlaces():
            return pooling.compare_places(trial, op)
        case ops.PoolRows():
            return pooling.compare_pooled(trial, op)
        case ops.Emit():
            return pooling.compare_emitted(trial)
        case ops.TakeRows():
            return _take_rows(trial)
        case ops.SaveHidden() | ops.PreviousHidden():
            return _hidden(trial, op)
        case ops.FillPages():
            return drafting.compare_store(trial, op)
        case ops.Shift():
            return drafting.compare_shift(trial, op)
        case ops.ChoosePath():
            return drafting.compare_path(trial, op)
        case ops.Sample():
            return _sample(trial)
    return _rowwise(trial, op)


def _rowwise(trial: Trial, op: Op) -> Iterator[Comparison]:
    given = [trial.picked(x).float() for x in trial.random_inputs()]
    return map(Comparison, trial.run(), _pure_form(trial, given))


def _pure_form(trial: Trial, given: list[Tensor]) -> list[Tensor]:
    """Returns what the torch backend computes from the compared rows, in float32."""
    form = OPS.lower(trial.op, Loading(trial.weights, trial.frame.floats.device, torch.float32))
    assert isinstance(form, PureForm), f"{trial.op} reads the step, and needs a case in `compare`"
    if form.reads_tokens:
        given = [*given, *map(trial.picked, token_inputs(trial.frame.buffers, trial.frame.rows))]
    return form.function(given, OpWeights(form.operands))


def _embed(trial: Trial, op: ops.Embed) -> Iterator[Comparison]:
    [module], buffers = op.modules, trial.frame.buffers
    ids = trial.picked(buffers["history"][buffers["token_seats"], buffers["token_positions"]])
    ids = kernels.unaliased(ids, op.alias)
    rows = kernels.embed(ids, trial.weights.matrix(module.weight))
    yield Comparison(trial.run()[0], trial.patched(module, rows, ids, adapters.embed))


def _norm(trial: Trial, op: ops.RmsNorm) -> Iterator[Comparison]:
    [module] = op.modules
    total = torch.stack([trial.picked(x).float() for x in trial.random_inputs()]).sum(0)
    normed = kernels.rms_norm(total, trial.weights.vector(module.weight), op.eps)
    normed = trial.patched(module, normed, total, partial(adapters.rms_norm, op.eps))
    return map(Comparison, trial.run(), [normed, total])


def _linear(trial: Trial, op: ops.Linear) -> Iterator[Comparison]:
    [x] = trial.random_inputs()
    # Some blocks are halved, or an FP8 product could mix up its inputs' scales unnoticed.
    blocks = x[:, : x.shape[1] // _FP8_BLOCK * _FP8_BLOCK].unflatten(1, (-1, _FP8_BLOCK))
    blocks /= blocks.new_empty(*blocks.shape[:2], 1).random_(1, 3, generator=trial.generator)
    dtype, x = x.dtype, trial.picked(x).float()

    if isinstance(op, ops.RouterLinear):
        logits = trial.frame.router_logits(op.outputs[0].width).fill_(torch.nan)
        trial.launch(op)
        found = trial.picked(logits)
    else:
        found = torch.cat(trial.run(), 1)
    for module in op.modules:
        y, spread = _project(x, trial.weights.matrix(module.weight))
        bias = trial.weights.vector(module.bias) if module.bias else None
        y, outputs = y if bias is None else y + bias, y.shape[1]
        if module is op.modules[-1]:  # An adapter has the logits' spare columns too.
            y = pad(y, (0, found.shape[1] - outputs))
        y = trial.patched(module, y, x, partial(adapters.project, bias))[:, :outputs]
        yield Comparison(found[:, :outputs], y, spread + bool(trial.adapted), dtype)
        found = found[:, outputs:]


def _project(x: Tensor, matrix: Matrix) -> tuple[Tensor, Tensor]:
    """Returns the products, and the norm of each output's weights."""
    some, products, norms = max(1, _UNPACKED_AT_A_TIME // matrix.inputs), [], []
    for first in range(0, matrix.outputs, some):
        weights = matrix.select(slice(first, first + some)).floats()
        products.append(x @ weights.T)
        norms.append(weights.norm(dim=1))
    return torch.cat(products, 1), torch.cat(norms)


def _random_router_logits(trial: Trial, route: Op) -> Tensor:
    logits = trial.frame.router_logits(route.inputs[0].width)[: trial.frame.rows]
    return logits.normal_(generator=trial.generator)


def _route(trial: Trial, op: ops.Route) -> Iterator[Comparison]:
    logits = trial.picked(_random_router_logits(trial, op))
    results = []
    for weights, digits in trial.run(), _pure_form(trial, [logits]):
        ids, order = experts.read_ids(digits.nan_to_num(-1)).sort(1)
        results.append((ids, weights.gather(1, order)))
    return map(Comparison, *results)


def _grouped(trial: Trial, op: ops.Grouped) -> Iterator[Comparison]:
    count, stack = len(op.modules), trial.weights.grouped([m.weight for m in op.modules])
    ids = torch.arange(count, device=stack.data.device).expand(len(trial.rows), -1)
    if op.inputs[1:]:
        # Rows crowd on a few experts, the first and last among them. That fills those ones' tiles.
        route = trial.maker(op.inputs[1])
        favoured = torch.linspace(0, count - 1, min(count, 2 * op.uses)).round().long()
        neighbours = torch.tensor([-1, count])  # Other ranks', if it does not hold all.
        favoured = (op.first + torch.cat([favoured, neighbours])) % op.choices
        _random_router_logits(trial, route)[:, favoured.to(ids.device)] += 8
        trial.launch(route)
        ids = experts.read_ids(trial.picked(trial.view(op.inputs[1]))) - op.first
    x = trial.picked(trial.randomise(trial.view(op.inputs[0]))).float()
    x = x.unflatten(1, (-1, stack.inputs)).expand(-1, op.uses, -1)
    found = trial.run()[0].unflatten(1, (op.uses, -1))
    is_held = (ids >= 0) & (ids < count)
    if not op.clears:
        found[~is_held] = 0

    expected, spread = (torch.zeros_like(found, dtype=torch.float32) for _ in range(2))
    rows = torch.arange(len(x), device=x.device)
    for index in sorted(set(ids[is_held].tolist())):
        is_used, use = (ids == index).max(1)
        y, norms = _project(x[rows, use], stack.member(index))
        module = op.modules[index]
        bias = trial.weights.vector(module.bias) if module.bias else None
        y = y if bias is None else y + bias
        y = trial.patched(module, y, x[rows, use], partial(adapters.project, bias))
        for target, values in ((expected, y), (spread, norms + bool(trial.adapted))):
            target[rows, use] += torch.where(is_used[:, None], values, 0)
    yield Comparison(found, expected, spread)


def _input_embeddings(trial: Trial) -> Iterator[Comparison]:
    [x], buffers = trial.random_inputs(), trial.frame.buffers
    own = trial.picked(buffers["token_supplies"])
    expected = torch.where(own[:, None] > 0, buffers["supplied"][own - 1], trial.picked(x))
    yield Comparison(trial.run()[0], expected)


def _take_rows(trial: Trial) -> Iterator[Comparison]:
    [x] = trial.random_inputs()
    expected = x[trial.picked(trial.frame.buffers["row_tokens"])].float()
    yield Comparison(trial.run()[0], expected)


def _hidden(trial: Trial, op: ops.SaveHidden | ops.PreviousHidden) -> Iterator[Comparison]:
    """Compares the saved rings, or what is read from them, and leaves the pool as it was."""
    x, step, memory = trial.random_inputs(), trial.step.buffers, trial.frame.memory
    pieces, width = memory.blocks.pieces[op.layer], (op.inputs + op.outputs)[0].width
    rings = [
        memory.states[int(step.state_table[seat, column]), offset : offset + width]
        for seat in range(len(trial.step.spans))
        for column, offset in pieces.tolist()
    ]

    def fill(rows: Tensor) -> None:
        for ring, row in zip(rings, rows, strict=True):
            ring.copy_(row)

    before = torch.stack(rings)
    random = trial.randomise(before.clone())
    fill(random)
    if isinstance(op, ops.SaveHidden):
        trial.run()
        found = torch.stack(rings)
        fill(random)
        kernels.save_hidden(step, memory.states, pieces, x[0])
        expected = torch.stack(rings)
    else:
        [found], previous = trial.run(), torch.empty_like(trial.view(op.outputs[0]))
        kernels.previous_hidden(step, memory.states, pieces, x[0] if x else None, previous)
        expected = trial.picked(previous).float()
    fill(before)
    yield Comparison(found, expected)


def _sample(trial: Trial) -> Iterator[Comparison]:
    step, buffers, count = trial.step, trial.frame.buffers, trial.step.tokens
    logits = trial.view(trial.op.inputs[0])[:count].normal_(0, 3, generator=trial.generator)
    logits[:, buffers["history"][0, :4]] = logits.max() + 1  # So that the penalties matter.
    history = buffers["history"][:count, : step.spans[0].length + 1]
    written = [history, *(buffers[name][:count] for name in Draws._fields)]

    trial.run()
    found = [each.clone() for each in written]
    step.copy_to(buffers, trial.lists)
    sample(step.buffers, trial.lists, buffers, logits)
    return map(Comparison, found, written)
