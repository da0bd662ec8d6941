"""The PyTorch forms of sparse attention's ops.

Lengths come from the host's buffers, so that nothing waits for the device.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from playhead.backends.device.sizes import FLOATS_AT_A_TIME
from playhead.backends.torch.cache import from_cached, to_cached
from playhead.backends.torch.frame import Frame
from playhead.backends.torch.kernels import sequences
from playhead.backends.torch.recurrent import Pieces
from playhead.graph.ops import KeepSelection, KeyCache, Pool, Select, SparseAttention, StoreKeys
from playhead.step import PAGE_SIZE


def store_keys(op: StoreKeys, frame: Frame) -> None:
    cache, held = op.cache, frame.memory.keys(op.cache)
    slots = frame.memory.tables(cache, frame.tensors)["token_slots"][: frame.rows]
    counted = frame.tensors["token_positions"][: frame.rows] + 1 - cache.first
    slots = torch.where((counted > 0) & (counted % cache.group == 0), slots, 0)  # The spare page.
    keys = to_cached(torch.cat(frame.inputs(op), 1).float() / cache.scale, held.dtype)
    held[slots // PAGE_SIZE, slots % PAGE_SIZE // cache.group] = keys


def read_keys(frame: Frame, cache: KeyCache, seat: int, indices: Tensor) -> Tensor:
    """Returns some of a seat's keys in float32, along one more axis than the indices have."""
    held, table = frame.memory.keys(cache), frame.memory.tables(cache, frame.tensors)["page_table"]
    ends = cache.first + (indices + 1) * cache.group - 1
    found = held[table[seat, ends // PAGE_SIZE], ends % PAGE_SIZE // cache.group]
    return from_cached(found) * cache.scale


def pool(op: Pool, bias: Tensor, frame: Frame) -> None:
    x, [out] = torch.cat(frame.inputs(op), 1).float(), frame.outputs(op)
    pieces, ring = Pieces.of(op, frame.memory, frame.tensors), op.state.pieces
    group, reach = op.group, (1 + op.overlap) * op.group
    out.zero_()
    for first, end, seat, start in sequences(frame.step):
        held, positions = pieces[seat], torch.arange(start, start + end - first, device=x.device)
        earlier = torch.arange(start + 1 - reach, start, device=x.device)
        known = torch.cat([held[earlier % ring], x[first:end]])
        exists = (torch.cat([earlier, positions]) >= op.first)[:, None]
        keys, gates = known.chunk(2, 1)
        keys, gates = keys.where(exists, 0), gates.where(exists, -torch.inf)
        # The first token of the span that ends a group.
        skip = max((op.first - 1 - start) % group, op.first + group - 1 - start)
        if skip < end - first:
            keys, gates = (each[skip:].unfold(0, reach, group).mT for each in (keys, gates))
            gates = gates + bias.repeat(1 + op.overlap, 1)
            if op.overlap:
                keys, gates = (_overlapping(each, group) for each in (keys, gates))
            out[first + skip : end : group] = (gates.softmax(1) * keys).sum(1)
        held[positions[-ring:] % ring] = x[first:end][-ring:]
        pieces[seat] = held


def _overlapping(x: Tensor, group: int) -> Tensor:
    before, own = x.chunk(2, 2)
    return torch.cat([before[:, :group], own[:, group:]], 1)


def indices_in(rows: Tensor) -> Tensor:
    """Returns the int32s that a selection's rows of the arena hold."""
    return rows.view(torch.int32)[:, : rows.shape[1] // 2]


def select(op: Select, frame: Frame) -> None:
    (q, weights, _), out = frame.inputs(op), indices_in(frame.outputs(op)[0])
    q, cache = q.unflatten(1, (op.heads, -1)), op.keys
    out[:] = torch.arange(op.count, device=q.device)
    for first, end, seat, start in sequences(frame.step):
        if op.as_first_draft:
            end = first + int(start == frame.step.state_from[seat])
        if (total := (start + end - first - cache.first) // cache.group) <= op.count:
            continue
        indices = torch.arange(total, device=q.device)
        keys = read_keys(frame, cache, seat, indices)
        for tokens in _runs(first, end, op.heads * total):
            scores = (weights[tokens, :, None] * (q[tokens].float() @ keys.T).relu()).sum(1)
            seen = (frame.tensors["token_positions"][tokens, None] + 1 - cache.first) // cache.group
            scores = scores.masked_fill(indices >= seen, -torch.inf)
            best = scores.sort(dim=1, descending=True, stable=True).indices[:, : op.count]
            out[tokens] = best.sort(dim=1).values


def keep_selection(op: KeepSelection, frame: Frame) -> None:
    x, out = indices_in(frame.inputs(op)[0]), indices_in(frame.outputs(op)[0])
    [[column, offset]] = frame.memory.blocks.pieces[op.layer].tolist()
    for first, end, seat, start in sequences(frame.step):
        block = frame.memory.states[int(frame.step.state_table[seat, column])]
        kept = block.view(torch.int32)[offset : offset + x.shape[1]]
        if start == frame.step.state_from[seat]:
            kept[:] = x[first]
        out[first:end] = kept


def attention(op: SparseAttention, sinks: Tensor | None, frame: Frame) -> None:
    [out], view = frame.outputs(op), frame.memory.view
    parts = [view(part).unflatten(1, (op.heads, -1)) for part in (op.inputs[0], op.tails) if part]
    out.zero_()
    for first, end, seat, start in sequences(frame.step):
        length = start + end - first
        if length <= op.caches[0].first or not (most := op.most_keys(length)):
            continue
        for tokens in _runs(first, end, most * (op.heads + op.caches[0].width)):
            found = [*_keys_read(op, frame, seat, tokens, length)]
            if not found:
                continue
            keys, is_read = (torch.cat(each, 1) for each in zip(*found, strict=True))
            keys = keys.where(is_read[..., None], 0)
            q = torch.cat([part[tokens] for part in parts], 2).float() * op.scale
            scores = (q @ keys.mT).masked_fill(~is_read[:, None], -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None].expand(len(q), -1, 1)], 2)
            weights = scores.softmax(2)[..., : keys.shape[1]].where(is_read[:, None], 0)
            out[tokens] = (weights @ keys[..., : op.value_dim]).flatten(1)


def _keys_read(
    op: SparseAttention, frame: Frame, seat: int, tokens: slice, length: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields keys as [token, key, number], and which of them each token reads."""
    first = op.caches[0].first
    positions = frame.tensors["token_positions"][tokens, None]
    if op.as_first_draft:
        positions = torch.full_like(positions, int(frame.step.state_from[seat]))
    counted = (positions + 1 - first).clamp(min=0)
    groups, device = counted // op.group, counted.device
    if op.keys and (most := min((length - first) // op.group, op.count or length)):
        each = op.keys_per_index
        nth = torch.arange(most * each, device=device)
        is_read, indices = nth // each < groups, nth.expand(len(counted), -1)
        if op.selection:
            chosen = indices_in(frame.memory.view(op.selection))[tokens]
            indices = chosen[:, nth // each] * each + nth % each
        yield read_keys(frame, op.keys, seat, indices.where(is_read, 0)), is_read
    if op.recent:
        window = op.recent.window
        oldest = (counted - window).clamp(min=0) if window else groups * op.group
        indices = oldest + torch.arange(window or op.group, device=device)
        is_read = indices < counted
        yield read_keys(frame, op.recent, seat, indices.where(is_read, 0)), is_read


def _runs(first: int, end: int, floats_per_token: int) -> Iterator[slice]:
    some = max(1, FLOATS_AT_A_TIME // floats_per_token)
    return (slice(i, min(end, i + some)) for i in range(first, end, some))
