"""Lark terminals, as expressions of regexes with `&`, `|` and `~`, and questions about them."""

from collections.abc import Iterable
from functools import cache, lru_cache

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

NO_TEXT = r"/[^\s\S]/"


class TerminalError(ValueError):
    """A terminal is not valid, or is too complex for llguidance."""


def any_of(terminals: Iterable[str]) -> str:
    return f"({' | '.join(terminals) or NO_TEXT})"


def all_of(terminals: Iterable[str]) -> str:
    return f"({' & '.join(terminals)})"


def is_empty(terminal: str) -> bool:
    return _matcher(terminal) is None


def matches(terminal: str, text: str) -> bool:
    matcher = _matcher(terminal)
    tokens = [*text.encode(errors="surrogatepass"), _Bytes.eos_token_id]
    return matcher is not None and matcher.validate_tokens(tokens) == len(tokens)


def compiles(rule: str) -> bool:
    return not LLMatcher.validate_grammar(f"start: {rule}")


@lru_cache(256)
def _matcher(terminal: str) -> LLMatcher | None:
    matcher = LLMatcher(_tokenizer(), f"start: TEXT\nTEXT: {terminal}", log_level=0)
    matcher.compute_bitmask()
    if matcher.get_error().startswith("NoExtensionBias"):  # No first byte is allowed.
        return None
    if matcher.is_error():
        raise TerminalError("it is not valid, or too complex")
    return matcher


@cache
def _tokenizer() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Bytes()), slices=[])


class _Bytes:
    """A vocabulary that has a token for each byte."""

    bos_token_id = None
    eos_token_id = 256
    special_token_ids = (eos_token_id,)
    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")

    def __call__(self, text: bytes) -> list[int]:
        return list(text)
