"""Writes a tokenizer's files from a GGUF file's vocabulary, so that its ids are llama.cpp's."""

from collections.abc import Iterable
from enum import IntEnum
from functools import cached_property
from itertools import chain
from typing import Any

from playhead.checkpoint.config import Config
from playhead.checkpoint.gguf.keys import Fields
from playhead.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer

_SPACE = "▁"
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# The keys of the fill-in-the-middle tokens, in older files and in newer ones.
_INFILL = {"prefix": "prefix", "suffix": "suffix", "middle": "middle"}
_INFILL |= {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_INFILL |= {"fim_rep": "repository", "fim_sep": "separator", "fim_pad": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# The file names one or two tokens that end a reply. llama.cpp knows the others by their text.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<|eot|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"),
    *("<\uff5cend▁of▁sentence\uff5c>", "[EOT]", "[EOS]", "[e~["),
)
# These are special in the originals. The converter unmarks them, for llama.cpp's parser to see.
_UNMARKED = {
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<tool_response|>",
    '<|"|>',
}
# Settings that llama.cpp has for other vocabularies, with the value at which each changes nothing.
_NEUTRAL = {
    "remove_extra_whitespaces": False,
    "normalizer.lowercase": False,
    "normalizer.strip_accents": False,
}
_WAY_OUT = "give the original model as --tokenizer-path"
_LONGEST_PIECE = 256  # Finding a piece's merges takes the square of its length.


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_ADDED = (_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED)


class Vocabulary:
    """The keys under `tokenizer.ggml`, checked."""

    def __init__(self, source: str, metadata: Config) -> None:
        prefix, fields = "tokenizer.ggml.", metadata.fields
        own = {key.removeprefix(prefix): fields[key] for key in fields if key.startswith(prefix)}
        self._keys = keys = Config(own, source, prefix)
        self._metadata = metadata
        self._model = keys.text("model")
        self.tokens = [text or f"[EMPTY_{id}]" for id, text in enumerate(keys.texts("tokens"))]
        self._ids = {text: id for id, text in enumerate(self.tokens)}
        if not self.tokens or len(self._ids) < len(self.tokens):
            keys.refuse("tokens", "must list each token once")
        self._kinds = self._by_token("token_type", _Kind.NORMAL)
        self._ends = {self._ids[text] for text in _ENDS if text in self._ids}
        for id in self._ends:
            self._kinds[id] = _Kind.CONTROL

    def tokenizer(self) -> Fields:
        """Returns the contents of tokenizer.json."""
        takes_whole_words = self._pre.takes_whole_words
        added = [id for id, kind in enumerate(self._kinds) if kind in _ADDED]
        is_bytes = self._model == "gpt2"
        merges = self._merges_by_score() if self._model == "llama" else self._keys.texts("merges")
        model = {
            "type": "BPE",
            "vocab": dict(zip(self.tokens, range(self._model_size()), strict=False)),
            "merges": merges,
            "byte_fallback": not is_bytes,
            "ignore_merges": takes_whole_words,
        }
        return {
            "version": "1.0",
            "added_tokens": [self._added_token(id) for id in added],
            "model": model,
            "post_processor": self._post_processor(),
            **(self._byte_level_steps() if is_bytes else self._sentencepiece_steps()),
        }

    def tokenizer_config(self) -> Fields:
        """Returns the contents of tokenizer_config.json."""
        ids = {name: self._id(key) for name, key in _NAMED.items()}
        # A token that is named here is never spelled out, so an ordinary one must not be.
        config: Fields = {
            f"{name}_token": self.tokens[id]
            for name, id in ids.items()
            if id is not None and self._kinds[id] in _ADDED
        }
        keys = {
            "default": "tokenizer.chat_template",
            "tool_use": "tokenizer.chat_template.tool_use",
        }
        if templates := {
            n: self._metadata.text(k) for n, k in keys.items() if self._metadata.has(k)
        }:
            config["chat_template"] = [{"name": n, "template": t} for n, t in templates.items()]
        for key, part in _INFILL.items():
            if (id := self._id(key)) is not None:
                config.setdefault("infill_tokens", {})[part] = self.tokens[id]
        return config | {"added_tokens_decoder": {}}

    def generation_config(self) -> Fields:
        """Returns the contents of generation_config.json."""
        ends = set(self._ends)
        if "<|return|>" in self._ids:  # In Harmony, this ends one of a reply's messages.
            ends.discard(self._ids.get("<|end|>", -1))
        ends.update(id for id in map(self._id, ("eos", "eot", "eom")) if id is not None)
        fields: Fields = {"eos_token_id": sorted(ends)}
        if suppressed := self._keys.token_ids("suppress_tokens"):
            fields["suppress_tokens"] = suppressed
        names = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
        for key in (*names, "top_k", "top_p", "min_p"):
            if self._metadata.has(f"general.sampling.{key}"):
                fields[names.get(key, key)] = self._metadata.fields[f"general.sampling.{key}"]
        return fields

    @cached_property
    def _pre(self) -> PreTokenizer:
        """Checks how text is encoded. With `--tokenizer-path`, nothing asks for it."""
        keys = self._keys
        keys.expect("model", "gpt2", "llama", "gemma4")
        for name, value in _NEUTRAL.items():
            keys.expect(name, value)
        if self._model != "llama":
            keys.expect("metaspace.prepend_scheme", "never")
        if self._model != "gpt2":
            return PreTokenizer((r"\n+",) if self._model == "gemma4" else (), adds_bos=True)
        if not keys.has("pre"):
            keys.refuse("pre", f"is missing, so words would be cut wrongly; {_WAY_OUT}")
        if keys.text("pre") not in PRE_TOKENIZERS:
            known = ", ".join(PRE_TOKENIZERS)
            keys.refuse("pre", f"is not supported; the known ones are {known}; {_WAY_OUT}")
        return PRE_TOKENIZERS[keys.text("pre")]

    def _by_token(self, key: str, default: float) -> list[Any]:
        values = self._keys.fields.get(key, [default] * len(self.tokens))
        is_listed = isinstance(values, list) and len(values) == len(self.tokens)
        if not is_listed or isinstance(values[0], str):
            self._keys.refuse(key, "must have a number for each token")
        return list(values)

    def _id(self, name: str) -> int | None:
        """Reads a special token's id. Converters write one that is out of range for none."""
        default = _SENTENCEPIECE_IDS.get(name) if self._model == "llama" else None
        id = self._keys.fields.get(f"{name}_token_id", default)
        return id if type(id) is int and 0 <= id < len(self.tokens) else None

    def _model_size(self) -> int:
        """Counts the tokens before the last added ones, and the padding that follows those."""
        size = len(self.tokens)
        for kinds in ((_Kind.UNUSED,), _ADDED if self._model == "gpt2" else ()):
            while size and self._kinds[size - 1] in kinds:
                size -= 1
        return size

    def _added_token(self, id: int) -> Fields:
        text, name = self.tokens[id], str(self._metadata.fields.get("general.name")).lower()
        # No key says that Phi-3's tokens take the spaces after them, so llama.cpp goes by its name.
        strips = ("phi-3" in name or "phi3" in name) and text not in (
            "<unk>",
            "<s>",
            "<|endoftext|>",
        )
        flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        is_special = self._kinds[id] != _Kind.USER_DEFINED or text in _UNMARKED
        return {"id": id, "content": text, "special": is_special, "rstrip": strips, **flags}

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """Lists BPE's merges for SentencePiece, which joins the pair whose piece scores highest.

        Of equal pairs it joins the leftmost, so a run of spaces grows from its start. Preferring
        the longest left part has that effect. Other pieces tie only if the converter had no scores,
        and then their ids are the original's order.
        """
        ids, scores = self._ids, self._by_token("scores", 0)
        found = [
            (-scores[id], id if piece.strip(_SPACE) else len(ids), -cut, piece[:cut], piece[cut:])
            for id, piece in enumerate(self.tokens)
            if self._kinds[id] == _Kind.NORMAL and len(piece) <= _LONGEST_PIECE
            for cut in range(1, len(piece))
            if piece[:cut] in ids and piece[cut:] in ids
        ]
        return [(left, right) for *_, left, right in sorted(found)]

    def _byte_level_steps(self) -> Fields:
        flags = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
        to_bytes = {"type": "ByteLevel", **flags}
        return {"pre_tokenizer": self._splits([to_bytes]), "decoder": to_bytes}

    def _sentencepiece_steps(self) -> Fields:
        def replace(old: str, new: str) -> Fields:
            return {"type": "Replace", "pattern": {"String": old}, "content": new}

        normalizers = [replace(" ", _SPACE)]
        decoders = [replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._model == "llama" and self._keys.flag("add_space_prefix", True):
            normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": self._splits([]) if self._pre.patterns else None,
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _splits(self, then: Iterable[Fields]) -> Fields:
        splits = (
            {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
            for each in self._pre.patterns
        )
        return {"type": "Sequence", "pretokenizers": list(chain(splits, then))}

    def _post_processor(self) -> Fields:
        # Early files of Gemma 4 say that it has no BOS token, which llama.cpp overrides.
        has_bos = self._keys.flag("add_bos_token", self._pre.adds_bos) or self._model == "gemma4"
        wanted = {"bos": has_bos, "eos": self._keys.flag("add_eos_token")}
        ids = {name: id for name in wanted if wanted[name] and (id := self._id(name)) is not None}
        parts = [{"Sequence": {"id": "A", "type_id": 0}}]
        for name in ids:
            parts.insert(len(parts) * (name == "eos"), {"SpecialToken": {"id": name, "type_id": 0}})
        tokens = {n: {"id": n, "ids": [id], "tokens": [self.tokens[id]]} for n, id in ids.items()}
        pair = [*parts, {"Sequence": {"id": "B", "type_id": 1}}]
        return {
            "type": "TemplateProcessing",
            "single": parts,
            "pair": pair,
            "special_tokens": tokens,
        }
