"""Fill in the middle: finds a model's tokens for it, and lays out a prompt as it was trained."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from playhead.frontend.prompts import Infill
from playhead.frontend.text.continuation import encode_continuation
from playhead.frontend.text.tokenizer import Tokenizer


class _Convention(NamedTuple):
    """The names of a family's tokens, and the order of its parts."""

    prefix: str
    suffix: str
    middle: str | None
    suffix_first: bool = False


_DEEPSEEK = "<\uff5cfim▁%s\uff5c>"
_CONVENTIONS = (
    _Convention("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    _Convention("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    _Convention("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Convention(_DEEPSEEK % "begin", _DEEPSEEK % "hole", _DEEPSEEK % "end"),
    _Convention("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM-4.5
    _Convention("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _Convention("[PREFIX]", "[SUFFIX]", None, suffix_first=True),  # Codestral
    _Convention("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed
)
_REPOSITORY = ("<|repo_name|>", "<repo_name>", "<reponame>", "<|fim_repo|>")
_SEPARATORS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
# A chat model's config may list none of these, though its middles end with one.
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "▁<EOT>", "[MIDDLE]", "<|fim_pad|>", "<fim_pad>")

_PREFIX_SHARE = 0.75  # Of the room, when both the prefix and the suffix must be cut.


@dataclass(frozen=True)
class InfillFormat:
    """The ids with which one tokenizer marks the parts of an `Infill`."""

    tokenizer: Tokenizer
    prefix: int
    suffix: int
    middle: int | None
    suffix_first: bool
    repository: int | None
    separator: int | None
    marks: frozenset[int]  # All of those and the ends. A middle stops at any, and text holds none.

    def encode(
        self, prompt: Infill, encode: Callable[[str], list[int]], keep: int | None = None
    ) -> list[int]:
        """Returns a prompt's ids. `encode` encodes plain text.

        To come down to `keep` tokens, the first files go, and then the text furthest from the gap.
        """
        sample = self.tokenizer.pipeline.encode("a", add_special_tokens=True)
        start = sample.ids[: sample.sequence_ids.index(0)]  # BOS, if the tokenizer adds it.
        middle = [] if self.middle is None else [self.middle]
        prefix = encode(prompt.prefix)
        suffix = encode_continuation(self.tokenizer, prompt.suffix, encode)
        opening, files, closing = self._files(prompt, encode)

        if keep is not None:
            room = max(0, keep - len(start) - len(middle) - 2)
            left = room - len(prefix) - len(suffix) - len(opening) - len(closing)
            size, gone = sum(map(len, files)), 0
            while gone < len(files) and size > left:
                size, gone = size - len(files[gone]), gone + 1
            files = files[gone:]
            suffix = suffix[: room - min(len(prefix), round(room * _PREFIX_SHARE))]
            prefix = prefix[max(0, len(prefix) + len(suffix) - room) :]

        context = [*opening, *(id for file in files for id in file), *closing] if files else []
        before, after = [self.prefix, *prefix], [self.suffix, *suffix]
        gap = after + before if self.suffix_first else before + after
        return [*start, *context, *gap, *middle]

    def prefix_end(self, ids: Sequence[int]) -> int:
        """Returns where the text before the gap ends in a prompt's ids."""
        follower = self.middle if self.suffix_first else self.suffix
        return len(ids) if follower is None else len(ids) - 1 - ids[::-1].index(follower)

    def _files(
        self, prompt: Infill, encode: Callable[[str], list[int]]
    ) -> tuple[list[int], list[list[int]], list[int]]:
        """Returns the ids that open the other files, those of each, and those that follow them."""
        if self.separator is None:
            return [], [encode(f"# {name}\n{text}\n") for name, text in prompt.files], []
        opening = [] if self.repository is None else [self.repository, *encode("project\n")]
        files = [[self.separator, *encode(f"{name}\n{text}")] for name, text in prompt.files]
        return opening, files, [self.separator, *encode(f"{prompt.filename}\n")]


def find_infill_format(tokenizer: Tokenizer) -> InfillFormat | None:
    """Finds a tokenizer's tokens by their names, or as a GGUF file declares them."""
    declared: Mapping[str, str] = tokenizer.files.config.get("infill_tokens") or {}

    def first(*names: str | None) -> int | None:
        ids = (tokenizer.token_id(name) for name in names if name)
        return next((id for id in ids if id is not None), None)

    conventions = list(_CONVENTIONS)
    if {"prefix", "suffix"} <= declared.keys():
        own = _Convention(declared["prefix"], declared["suffix"], declared.get("middle"))
        conventions = [each for each in conventions if each.prefix == own.prefix] + [own]
    for convention in conventions:
        prefix, suffix, middle = map(first, convention[:3])
        if prefix is None or suffix is None or (middle is None and convention.middle):
            continue
        repository = first(declared.get("repository"), *_REPOSITORY)
        separator = first(declared.get("separator"), *_SEPARATORS)
        ends = map(first, (*_ENDS, declared.get("padding")))
        marks = {prefix, suffix, middle, repository, separator, *ends}
        return InfillFormat(
            tokenizer,
            prefix,
            suffix,
            middle,
            convention.suffix_first,
            repository,
            separator,
            frozenset(id for id in marks if id is not None),
        )
    return None
