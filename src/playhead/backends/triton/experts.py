"""The launches of `Route`, `Grouped` and `Combine`."""

from collections.abc import Iterator

from torch import Tensor

from playhead.backends.device.weights import Matrix
from playhead.backends.triton import tiles
from playhead.backends.triton.kernels import experts
from playhead.backends.triton.launches import Frame, Launch, by_rows, launch
from playhead.backends.triton.tiles import power_of_two
from playhead.graph import ops
from playhead.step import ceil_div


def _lists(count: int, frame: Frame) -> dict[str, object]:
    """They serve each `Grouped` until the next `Route`."""
    listed = frame.routes[power_of_two(count, 4) :]
    return {"totals": frame.routes, "listed": listed, "room": frame.capacity.tokens}


def route_launches(op: ops.Route, bias: Tensor | None, frame: Frame) -> Iterator[Launch]:
    weights, ids = map(frame.memory.view, op.outputs)
    count, uses, how = op.inputs[0].width, weights.shape[1], op.routing
    yield launch(
        experts.route,
        (frame.rows,),
        logits=frame.router_logits(count),
        bias=bias,
        weights=weights,
        ids=ids,
        EXPERTS=count,
        USES=uses,
        GROUPS=how.groups,
        KEPT_GROUPS=how.kept_groups,
        SIGMOID=how.sigmoid,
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


def grouped_launches(op: ops.Grouped, stack: Matrix, frame: Frame) -> Iterator[Launch]:
    x, *ids = map(frame.memory.view, op.inputs)
    count, items, (outputs, inputs) = (
        len(op.modules),
        frame.rows * op.uses,
        op.modules[0].weight.shape,
    )
    tile_rows, tile_outputs = tiles.linear_tile(2 * items // count)
    common = {
        **vars(stack),
        **(_lists(count, frame) if ids else {"totals": None, "listed": None, "room": 0}),
        "x": x,
        "out": frame.memory.view(op.outputs[0]),
        "USES": op.uses,
        "SHARES_INPUT": x.shape[1] == inputs,
        "INPUTS": inputs,
        "OUTPUTS": outputs,
    }
    down = (
        min(items, items // tile_rows + count) if ids else count * ceil_div(frame.rows, tile_rows)
    )
    yield launch(
        experts.grouped_linear,
        (down, ceil_div(outputs, tile_outputs)),
        common,
        rows=frame.rows,
        KIND=stack.kind,
        MATRICES=count,
        DEPTH=0 if stack.scales is None else stack.scales.shape[1] * stack.group,
        GROUP=stack.group,
        RUN=stack.run or tiles.FLOAT_RUN,
        BLOCK_MATRICES=power_of_two(count),
        TILE_ROWS=tile_rows,
        TILE_OUTPUTS=tile_outputs,
        num_warps=tile_outputs // 16,
        num_stages=2 if x.element_size() == 4 else 3,
    )
    if frame.adapted:
        chosen = ids[0] if ids else None
        yield launch(
            experts.patch_item, (items,), common, frame.adapters(op), ids=chosen, BLOCK=256
        )


def combine_launches(op: ops.Combine, frame: Frame) -> Iterator[Launch]:
    x, weights, out = map(frame.memory.view, (*op.inputs, *op.outputs))
    yield by_rows(experts.combine, out, frame, x=x, weights=weights, USES=weights.shape[1])
