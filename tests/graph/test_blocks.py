"""Every layer's state has a place of its own in the blocks, and little is wasted."""

import random
from itertools import pairwise

import pytest

from playhead.graph.blocks import lay_out_blocks
from playhead.graph.state import Paged, Recurrent


def repeated(*kinds):
    """Each kind is a count and a state."""
    return {f"{i}.{n}": state for i, (count, state) in enumerate(kinds) for n in range(count)}


def qwen3_5(full, key_heads, recurrent, value_heads, key_scan_heads=16):
    channels = 128 * (2 * key_scan_heads + value_heads)
    scan, conv = Recurrent(value_heads, 128 * 128), Recurrent(channels // 256, 3 * 256)
    return repeated((full, Paged(2 * 256 * key_heads)), (recurrent, scan), (recurrent, conv))


SHAPES = {
    "Gemma 3 1B": repeated((4, Paged(512)), (22, Paged(512, 512))),
    "Gemma 3 27B": repeated((10, Paged(4096)), (52, Paged(4096, 1024))),
    "gpt-oss-120b": repeated((18, Paged(1024)), (18, Paged(1024, 128))),
    "Qwen3.5 0.8B": qwen3_5(6, 2, 18, 16),
    "Qwen3.5 0.8B with MTP": qwen3_5(7, 2, 18, 16),
    "Qwen3.5 27B": qwen3_5(16, 4, 48, 48),
    "Qwen3.5 397B": qwen3_5(15, 2, 45, 64),
    "Qwen3.5 397B on 8 ranks": qwen3_5(15, 1, 45, 8, 2),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_request_of_8192_tokens_fills_nine_tenths_of_its_blocks(name):
    blocks = lay_out_blocks(SHAPES[name], 2)
    counts = [1 if g.kind == "recurrent" else (g.window or 8192) // 16 for g in blocks.groups]
    used = sum(n * group.used_bytes for n, group in zip(counts, blocks.groups, strict=True))
    taken = sum(n * group.blocks for n, group in zip(counts, blocks.groups, strict=True))
    assert used > 0.9 * taken * blocks.size


def test_with_only_full_attention_a_block_is_a_page_of_every_layer_in_order():
    blocks = lay_out_blocks({"a": Paged(6), "b": Paged(10), "c": Paged(6)}, 2)
    assert (blocks.size, blocks.windows, blocks.state_blocks) == (16 * 22 * 2, (0,), 0)
    assert [*blocks.pages.values()] == [(0, 0), (0, 192), (0, 512)]


@pytest.mark.parametrize("seed", range(50))
def test_no_two_layers_overlap(seed):
    rng, states = random.Random(seed), {}
    for layer in map(str, range(rng.randint(1, 12))):
        paged = Paged(rng.choice([6, 40, 300]), rng.choice([0, 0, 9, 64]))
        states[layer] = rng.choice([paged, Recurrent(rng.randint(1, 9), rng.choice([5, 700]))])
    blocks, taken = lay_out_blocks(states, 2), {}
    for layer, state in states.items():
        if isinstance(state, Paged):
            table, offset = blocks.pages[layer]
            assert blocks.windows[table] == state.window
            taken.setdefault(table, []).append((offset, offset + 32 * state.numbers))
        else:
            assert len(blocks.pieces[layer]) == state.pieces
            for column, offset in blocks.pieces[layer].tolist():
                assert column < blocks.state_blocks
                assert offset % 16 == 0
                taken.setdefault(-1 - column, []).append((4 * offset, 4 * (offset + state.floats)))
    for runs in map(sorted, taken.values()):
        assert all(a[1] <= b[0] for a, b in pairwise([*runs, (blocks.size, 0)]))
