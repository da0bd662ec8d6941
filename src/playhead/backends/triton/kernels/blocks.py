"""The copy of whole blocks of the pool."""

import triton
import triton.language as tl

from playhead.backends.triton.kernels.common import wait_for_inputs


@triton.jit
def copy_blocks(
    rows: tl.tensor, pairs: tl.tensor, WORDS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    wait_for_inputs()
    pair, word = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(pairs + pair).to(tl.int64)
    target = tl.load(pairs + tl.num_programs(0) + pair).to(tl.int64)
    words = tl.load(rows + source * WORDS + word, word < WORDS)
    tl.store(rows + target * WORDS + word, words, word < WORDS)
