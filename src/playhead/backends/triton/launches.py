"""Turns each op into launches whose grids and arguments are fixed by the bucket alone."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from playhead.backends.device.memory import StepMemory
from playhead.backends.device.pool import AdapterPool
from playhead.backends.device.weights import Matrix
from playhead.backends.triton import tiles
from playhead.backends.triton.kernels import attention, embed, rowwise, sample
from playhead.backends.triton.tiles import ceil_div, power_of_two
from playhead.graph import ops
from playhead.graph.ops import Op
from playhead.step import Capacity

Launch = Callable[[], object]

_ROW_BLOCK = 1024


@dataclass(frozen=True)
class KernelLaunch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: Mapping[str, object]

    def __call__(self) -> None:
        self.kernel[self.grid](**self.arguments)


def launch(
    kernel: Any, grid: tuple[int, ...], *given: Mapping[str, object], **named: object
) -> KernelLaunch:
    """Takes the kernel's arguments that are not `named` from the mappings, by their names."""
    found = {name: of[name] for of in given for name in kernel.arg_names if name in of}
    return KernelLaunch(kernel, grid, found | named | {"enable_fp_fusion": True})


@dataclass(frozen=True)
class Frame:
    """What the launches of one recording are made for."""

    rows: int  # The bucket.
    adapted: bool
    part: str
    capacity: Capacity
    attention: tiles.AttentionTiles
    memory: StepMemory
    buffers: Mapping[str, Tensor]
    pool: AdapterPool
    floats: Tensor
    arranged: Tensor
    seen: Tensor

    def adapters(self, op: Op) -> dict[str, object]:
        """The arguments by which a kernel finds each row's patch."""
        return {
            "pool": self.pool.words if self.adapted else None,
            "adapters": self.buffers[f"{self.part}_adapters"],
            "site": self.pool.sites[op.modules[0].name] if op.modules else 0,
        }


def embed_launches(op: ops.Embed, table: Matrix, frame: Frame) -> Iterator[Launch]:
    out, block = frame.memory.view(op.outputs[0]), 256
    yield launch(
        embed.embed,
        (frame.rows, ceil_div(table.inputs, block)),
        frame.buffers,
        frame.adapters(op),
        vars(table),
        context=frame.capacity.context,
        out=out,
        KIND=table.kind,
        VOCAB=table.outputs,
        WIDTH=table.inputs,
        GROUP=table.group,
        RUN=table.run,
        BLOCK=block,
    )


def norm_launches(op: ops.RmsNorm, gains: Tensor, frame: Frame) -> Iterator[Launch]:
    x, *skipped = map(frame.memory.view, op.inputs)
    out, *total = map(frame.memory.view, op.outputs)
    width, block = x.shape[1], power_of_two(len(gains))
    yield launch(
        rowwise.rms_norm,
        (frame.rows, width // len(gains)),
        frame.adapters(op),
        x=x,
        skipped=skipped[0] if skipped else None,
        total=total[0] if total else None,
        out=out,
        gains=gains,
        X_STRIDE=x.stride(0),
        WIDTH=width,
        SIZE=len(gains),
        EPS=op.eps,
        BLOCK=block,
        num_warps=min(16, max(1, block // 512)),
    )


def gated_launches(op: ops.Gated, frame: Frame) -> Iterator[Launch]:
    gate, up, out = map(frame.memory.view, (*op.inputs, *op.outputs))
    width = out.shape[1]
    grid = frame.rows, ceil_div(width, _ROW_BLOCK)
    shapes = {"STRIDE": gate.stride(0), "WIDTH": width, "BLOCK": _ROW_BLOCK}
    yield launch(rowwise.gated, grid, shapes, gate=gate, up=up, out=out)


def take_rows_launches(op: ops.TakeRows, frame: Frame) -> Iterator[Launch]:
    x, out = map(frame.memory.view, (*op.inputs, *op.outputs))
    width = out.shape[1]
    grid = frame.rows, ceil_div(width, _ROW_BLOCK)
    yield launch(
        rowwise.take_rows, grid, frame.buffers, x=x, out=out, WIDTH=width, BLOCK=_ROW_BLOCK
    )


def attention_launches(
    op: ops.RotaryAttention, frequencies: Tensor, gains: list[Tensor], frame: Frame
) -> Iterator[Launch]:
    q, k, v, out = map(frame.memory.view, (*op.inputs, *op.outputs))
    cache, group, block_dim = (
        frame.memory.layer(op),
        tiles.query_group(op),
        power_of_two(op.head_dim, 16),
    )
    common = {
        **frame.buffers,
        "q": q,
        "cache": cache,
        "out": out,
        "partials": frame.floats,
        "STRIDE": q.stride(0),
        "KEY_HEADS": op.key_heads,
        "GROUP": group,
        "DIM": op.head_dim,
        "BLOCK_DIM": block_dim,
    }
    yield launch(
        attention.turn_and_store,
        (frame.rows, op.key_heads),
        common,
        frame.adapters(op),
        k=k,
        v=v,
        frequencies=frequencies,
        query_gains=gains[0] if gains else None,
        key_gains=gains[1] if gains else None,
        EPS=op.eps,
        MAGNITUDE=op.magnitude,
        BLOCK_GROUP=power_of_two(group),
        BLOCK_HALF=block_dim // 2,
        num_warps=2,
    )
    key_bytes = block_dim * cache.element_size()
    yield launch(
        attention.attend,
        (op.key_heads, frame.attention.pieces(frame.rows)),
        common,
        table_width=frame.buffers["page_table"].shape[1],
        SCALE=op.scale,
        WINDOW=op.window,
        BLOCK_ROWS=tiles.query_rows(op),
        # 16 KiB of keys at a time, so that the stages fit any GPU's shared memory.
        BLOCK_KEYS=min(64, (16 << 10) // key_bytes),
        num_stages=3 if key_bytes <= 512 else 2,
    )
    heads = op.key_heads * group
    grid = frame.attention.merges(frame.rows), heads
    yield launch(attention.merge_pieces, grid, common, HEADS=heads, BLOCK_PIECES=32)


def sample_launches(op: ops.Sample, frame: Frame) -> Iterator[Launch]:
    logits = frame.memory.view(op.inputs[0])
    width = logits.shape[1]
    blocks = ceil_div(width, tiles.SCORE_BLOCK)
    summaries = 4 * len(logits) * blocks
    common = {
        **frame.buffers,
        "logits": logits,
        "summaries": frame.floats,
        "scores": frame.floats[summaries:],
        "seen": frame.seen,
        "context": frame.capacity.context,
        "WIDTH": width,
    }
    yield launch(sample.count_tokens, (frame.rows,), common, BLOCK=_ROW_BLOCK)
    yield launch(sample.score_block, (frame.rows, blocks), common, BLOCK=tiles.SCORE_BLOCK)
    yield launch(
        sample.draw,
        (frame.rows,),
        common,
        SUMMARIES=blocks,
        BLOCK_SUMMARIES=power_of_two(blocks),
        BLOCK=min(4096, power_of_two(width)),
        num_warps=16,
    )
