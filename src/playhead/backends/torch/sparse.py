"""The PyTorch forms of sparse attention's ops.

Lengths come from the host's buffers, so that nothing waits for the device.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from playhead.backends.device.sizes import FLOATS_AT_A_TIME
from playhead.backends.torch.cache import from_cached, to_cached
from playhead.backends.torch.frame import Frame
from playhead.backends.torch.kernels import sequences
from playhead.backends.torch.recurrent import Pieces
from playhead.graph.ops import (
    NO_MERIT,
    PART_TAIL,
    KeepSelection,
    KeyCache,
    Pool,
    Select,
    SparseAttention,
    StoreKeys,
)
from playhead.step import PAGE_SIZE


def store_keys(op: StoreKeys, frame: Frame) -> None:
    cache, held = op.cache, frame.memory.keys(op.cache)
    slots = frame.memory.tables(cache, frame.tensors)["token_slots"][: frame.rows]
    counted = frame.tensors["token_positions"][: frame.rows] + 1 - cache.first
    is_held = (counted > 0) & (
        counted % cache.apart == (cache.shard + 1) * cache.group % cache.apart
    )
    slots = torch.where(is_held, slots, 0)  # The spare page.
    keys = to_cached(torch.cat(frame.inputs(op), 1).float() / cache.scale, held.dtype)
    held[slots // PAGE_SIZE, slots % PAGE_SIZE // cache.apart] = keys


def read_keys(frame: Frame, cache: KeyCache, seat: int, indices: Tensor) -> Tensor:
    """Returns some of a seat's keys in float32, along one more axis than the indices have."""
    held, table = frame.memory.keys(cache), frame.memory.tables(cache, frame.tensors)["page_table"]
    ends = cache.first + (indices + 1) * cache.group - 1
    found = held[table[seat, ends // PAGE_SIZE], ends % PAGE_SIZE // cache.apart]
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
    if cache.shards > 1:
        out[:, : op.count], out[:, op.count :] = 0, NO_MERIT
    else:
        out[:] = torch.arange(op.count, device=q.device)
    for first, end, seat, start in sequences(frame.step):
        if op.as_first_draft:
            end = first + int(start == frame.step.state_from[seat])
        if (total := (start + end - first - cache.first) // cache.group) <= max(
            op.count, cache.shard
        ):
            continue
        indices = torch.arange(cache.shard, total, cache.shards, device=q.device)
        keys = read_keys(frame, cache, seat, indices)
        for tokens in _runs(first, end, op.heads * total):
            scores = (weights[tokens, :, None] * (q[tokens].float() @ keys.T).relu()).sum(1)
            seen = (frame.tensors["token_positions"][tokens, None] + 1 - cache.first) // cache.group
            scores = scores.masked_fill(indices >= seen, -torch.inf)
            best = scores.sort(dim=1, descending=True, stable=True).indices[:, : op.count]
            best = best.sort(dim=1).values
            if cache.shards == 1:
                out[tokens] = best
                continue
            is_listed, kept = (indices[best] < seen) & (seen > op.count), best.shape[1]
            out[tokens, :kept] = indices[best].where(is_listed, 0)
            merits = _merits(scores.gather(1, best)).where(is_listed, NO_MERIT)
            out[tokens, op.count : op.count + kept] = merits


def _merits(scores: Tensor) -> Tensor:
    """Returns integers in the order of the scores. The two zeros are one."""
    bits = scores.view(torch.int32)
    return torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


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
    out = out.unflatten(1, (op.heads, -1))
    if op.shards > 1:
        out[..., op.value_dim] = -torch.inf
    # Unless tokens read keys of their own, one copy of those serves all.
    by_key = op.heads + op.caches[0].width * bool(op.selection or op.recent)
    for first, end, seat, start in sequences(frame.step):
        length = start + end - first
        if length <= op.caches[0].first or not (most := op.most_keys(length)):
            continue
        for tokens in _runs(first, end, most * by_key):
            found = [*_keys_read(op, frame, seat, tokens, length)]
            if not found:
                continue
            keys, is_read = (torch.cat(each, 1) for each in zip(*found, strict=True))
            q = torch.cat([part[tokens] for part in parts], 2).float() * op.scale
            scores = (q @ keys.mT).masked_fill(~is_read[:, None], -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None].expand(len(q), -1, 1)], 2)
            weights = scores.softmax(2)[..., : keys.shape[1]].where(is_read[:, None], 0)
            out[tokens, :, : op.value_dim] = weights @ keys[..., : op.value_dim]
            if op.shards > 1:
                out[tokens, :, op.value_dim :] = _part_tail(scores.logsumexp(2), out.dtype)


def _part_tail(logarithms: Tensor, dtype: torch.dtype) -> Tensor:
    high = logarithms.to(dtype).float()
    low = (logarithms - high).where(logarithms != -torch.inf, 0)
    return pad(torch.stack([high, low], 2), (0, PART_TAIL - 2))


def _keys_read(
    op: SparseAttention, frame: Frame, seat: int, tokens: slice, length: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields keys as [token, key, number], and which of them each token reads.

    If all tokens take their keys from the same ones, the first axis has only one place.
    """

    def masked(cache: KeyCache, indices: Tensor, is_read: Tensor) -> tuple[Tensor, Tensor]:
        is_read = is_read & (indices % cache.shards == cache.shard)
        keys = read_keys(frame, cache, seat, indices.where(is_read, 0))
        return keys.where(is_read[..., None], 0), is_read

    first = op.caches[0].first
    positions = frame.tensors["token_positions"][tokens, None]
    if op.as_first_draft:
        positions = torch.full_like(positions, int(frame.step.state_from[seat]))
    counted = (positions + 1 - first).clamp(min=0)
    groups, device = counted // op.group, counted.device
    if op.keys and (most := min((length - first) // op.group, op.count or length)):
        each = op.keys_per_index
        nth = torch.arange(most * each, device=device)
        if op.selection:
            chosen = indices_in(frame.memory.view(op.selection))[tokens]
            yield masked(op.keys, chosen[:, nth // each] * each + nth % each, nth // each < groups)
        elif len(held := nth[op.keys.shard :: op.shards]):
            is_read = held // each < groups
            if op.recent:
                yield masked(op.keys, held, is_read)
            else:
                yield read_keys(frame, op.keys, seat, held[None]), is_read
    if op.recent:
        window = op.recent.window
        oldest = (counted - window).clamp(min=0) if window else groups * op.group
        indices = oldest + torch.arange(window or op.group, device=device)
        yield masked(op.recent, indices, indices < counted)


def _runs(first: int, end: int, floats_per_token: int) -> Iterator[slice]:
    some = max(1, FLOATS_AT_A_TIME // floats_per_token)
    return (slice(i, min(end, i + some)) for i in range(first, end, some))
