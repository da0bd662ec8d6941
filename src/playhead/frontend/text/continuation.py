"""Encodes text that does not start a document."""

from collections.abc import Callable

from playhead.frontend.text.tokenizer import Tokenizer

_LEAD = "\N{WHITE SMILING FACE}"  # It merges with nothing that follows it.


def encode_continuation(
    tokenizer: Tokenizer, text: str, encode: Callable[[str], list[int]]
) -> list[int]:
    """Returns `encode(text)`, but without the space that SentencePiece puts before a text."""
    lead = tokenizer.encode(_LEAD, add_special_tokens=False)
    if lead and tokenizer.token_bytes(lead[0]).startswith(b" "):
        ids = encode(_LEAD + text)
        if ids[: len(lead)] == lead:
            return ids[len(lead) :]
    return encode(text)
