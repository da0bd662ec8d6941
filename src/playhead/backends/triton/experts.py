"""The launches of `Route`, `Grouped` and `Combine`."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from playhead.backends.device.weights import Matrix
from playhead.backends.triton.kernels import experts
from playhead.backends.triton.launches import Frame, Launch, by_rows, launch, matrix_arguments
from playhead.backends.triton.products import problem_of
from playhead.backends.triton.table import Tile
from playhead.backends.triton.tiles import power_of_two
from playhead.graph import ops
from playhead.step import ceil_div


def _lists(count: int, frame: Frame) -> dict[str, object]:
    """Returns the lists of each expert's items, which serve until the next `Route`."""
    listed = frame.routes[power_of_two(count, 4) :]
    return {"totals": frame.routes, "listed": listed, "room": frame.capacity.tokens}


def route_launches(op: ops.Route, vectors: list[Tensor], frame: Frame) -> Iterator[Launch]:
    bias, scales = op.bias_and_scales(vectors)
    weights, ids = map(frame.memory.view, op.outputs)
    count, uses, how = op.inputs[0].width, weights.shape[1], op.routing
    yield launch(
        experts.route,
        (frame.rows,),
        frame.buffers,
        table=vectors[0] if op.by_token else None,
        context=frame.capacity.context if op.by_token else None,
        VOCAB=len(vectors[0]) if op.by_token else 0,
        logits=frame.router_logits(count),
        bias=bias,
        scales=scales,
        weights=weights,
        ids=ids,
        EXPERTS=count,
        USES=uses,
        GROUPS=how.groups,
        KEPT_GROUPS=how.kept_groups,
        SIGMOID=how.sigmoid,
        SOFTPLUS=how.softplus,
        NORMALISES=how.normalises,
        FACTOR=how.scale,
        BLOCK=power_of_two(count),
        num_warps=1,
    )
    yield launch(
        experts.list_items,
        (count,),
        _lists(count, frame),
        ids=ids,
        live_rows=frame.buffers["counts"],
        USES=uses,
        PART=0 if frame.part == "body" else 2,
        BLOCK=1024,
    )


def grouped_launches(
    op: ops.Grouped, stack: Matrix, biases: Tensor | None, frame: Frame
) -> Iterator[Launch]:
    x, *ids = map(frame.memory.view, op.inputs)
    x, out = x[: frame.rows], frame.memory.view(op.outputs[0])
    held, items = len(op.modules), frame.rows * op.uses
    tile = frame.table.own(problem_of(stack, x, ceil_div(items, op.choices)))
    lists = _lists(op.choices, frame) if ids else None
    yield grouped_product(x, stack, out, lists, tile, biases, op.first)
    if op.clears:
        yield launch(
            experts.clear_item,
            (items,),
            out=out,
            ids=ids[0],
            first=op.first,
            held=held,
            USES=op.uses,
            OUTPUTS=stack.outputs,
            BLOCK=1024,
        )
    if frame.adapted:
        yield launch(
            experts.patch_item,
            (items,),
            frame.adapters(op),
            x=x,
            out=out,
            ids=ids[0] if ids else None,
            biases=biases,
            first_held=op.first,
            held=held,
            USES=op.uses,
            SHARES_INPUT=x.shape[1] == stack.inputs,
            INPUTS=stack.inputs,
            OUTPUTS=stack.outputs,
            BLOCK=256,
        )


def grouped_product(
    x: Tensor,
    stack: Matrix,
    out: Tensor,
    lists: Mapping[str, object] | None,
    tile: Tile,
    biases: Tensor | None = None,
    first: int = 0,
) -> Launch:
    """Launches the products of a stack. Without `lists`, every row uses every matrix.

    With them, the stack has the experts from `first` on.
    """
    count, uses = len(stack.data), out.shape[1] // stack.outputs
    down, items = count * ceil_div(len(x), tile.rows), len(x) * uses
    if lists:
        down = min(items, items // tile.rows + count)
    return launch(
        experts.grouped_linear,
        (down * ceil_div(stack.outputs, tile.outputs),),
        matrix_arguments(stack, stack.inputs, tile),
        lists or {"totals": None, "listed": None, "room": 0},
        x=x,
        out=out,
        biases=biases,
        first=first,
        rows=len(x),
        MATRICES=count,
        USES=uses,
        SHARES_INPUT=x.shape[1] == stack.inputs,
        BLOCK_MATRICES=power_of_two(count),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def combine_launches(op: ops.Combine, frame: Frame) -> Iterator[Launch]:
    x, weights, out = map(frame.memory.view, (*op.inputs, *op.outputs))
    yield by_rows(experts.combine, out, frame, x=x, weights=weights, USES=weights.shape[1])
