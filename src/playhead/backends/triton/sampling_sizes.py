"""How the sampler cuts up a row of logits, and its scratch. Planning needs no Triton."""

from playhead.step import ceil_div, round_up

BLOCK = 2048  # The ids of one program, in the passes over the whole vocabulary.
GROUP = 64  # Consecutive ids that become candidates together.
SUMMARY_WORDS = 5  # The fields are named in `kernels/sample.py`.


def scratch_parts(rows: int, width: int) -> dict[str, int]:
    """Returns the 32-bit words of each array, by the kernels' name for it. Each ends aligned."""
    blocks, groups = ceil_div(width, BLOCK), ceil_div(width, GROUP)
    per_row = {
        "adjusted": 1,
        "cuts": 2,
        "summaries": SUMMARY_WORDS * blocks,
        "logit_maxima": groups,
        "score_maxima": groups,
        "listed": groups,
        "scores": width,
    }
    return {name: round_up(rows * words, 4) for name, words in per_row.items()}


def sampling_floats(rows: int, width: int) -> int:
    return sum(scratch_parts(rows, width).values())


def candidate_parts(rows: int, vocab: int, candidates: int) -> list[int]:
    """Returns the words of `ChoosePath`'s logits and ids: of each block, and then of each row."""
    of_rows = round_up(rows * candidates, 4)
    of_blocks = of_rows * ceil_div(vocab, BLOCK)
    return [of_blocks, of_blocks, of_rows, of_rows]
