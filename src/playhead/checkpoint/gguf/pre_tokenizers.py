"""How text is cut into words before BPE, by llama.cpp's name for each way.

The patterns are those of each family's tokenizer.json, except where llama.cpp cuts otherwise.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    """Each pattern cuts the pieces that the one before has left."""

    patterns: tuple[str, ...]
    takes_whole_words: bool = False  # A word that is a token is not merged from its letters.
    adds_bos: bool = False  # If the file does not say.


_ENDING = r"'(?:[sStTmMdD]|[rR][eE]|[vV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    marks = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_ENDING}|{_LEAD}[{letters}]+|\p{{N}}{digits}|{marks}|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    """Also cuts where a word's case changes. llama.cpp knows the case of ASCII letters only."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    _HAN_AND_KANA,
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_DEEPSEEK_HAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# The letters that have a case, as of Unicode 13, but for Georgian's modern alphabet.
_DEEPSEEK_LETTERS = r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10d0}-\x{10ff}\x{1d400}-\x{1d7ff}]]"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?{_DEEPSEEK_LETTERS}+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
    r"\s+\z",
    _DEEPSEEK_HAN,
    r"\p{N}+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_HAN, r"\p{N}")

_BY_NAMES = {
    "llama-bpe llama3 llama-v3 falcon3 lfm2": PreTokenizer((_words("{1,3}"),), True, True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_words("{1,3}"),)),
    "glm4 glm5": PreTokenizer((_words("{1,3}"),), True),
    "qwen2 deepseek-r1-qwen megrez": PreTokenizer((_words(""),)),
    "qwen35": PreTokenizer((_words("", r"\p{L}\p{M}"),)),
    "smollm starcoder refact command-r minerva-7b": PreTokenizer((r"\p{N}", _GPT2)),
    "gpt-2 phi-2 mpt olmo gigachat mellum trillion granite-docling": PreTokenizer((_GPT2,)),
    "tekken pixtral": PreTokenizer((_cased_words(""),), True, True),
    "gpt-4o llama4 minimax-m2": PreTokenizer((_cased_words("{1,3}", f"(?:{_ENDING})?"),)),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
}
PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
