"""A tokenizer's files as they were read, and the pipeline that `AutoTokenizer` makes of them."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from playhead.checkpoint.folder import Folder

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)

_ADDED_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SPECIAL_LISTS = ("additional_special_tokens", "extra_special_tokens")
_CLASS_FIELDS = ("tokenizer_class", "legacy", "add_prefix_space")
_WANTED = ("_token", "_tokens", "added_tokens_decoder", *_CLASS_FIELDS)

# Transformers takes these model types' tokenizer.json as it is, whatever class their config names.
_TYPES_WITHOUT_CLASS = (
    *("mistral", "ministral", "ministral3", "mistral3", "mixtral", "minimax_m2"),
    *("phi3", "granite", "glm4_moe", "glm4_moe_lite"),
)
# It gives these their own class, since their published configs name another.
_FIXED_CLASSES = {
    "qwen2": "Qwen2",
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5"),
}
_DEFAULT_CLASSES = {
    "qwen3": "Qwen2",
    "qwen3_moe": "Qwen2",
    "qwen3_next": "Qwen2",
    "gemma3": "Gemma",
    "gemma3_text": "Gemma",
}
_END_OF_TEXT = "<|endoftext|>"
_DEFAULT_TOKENS = {
    "Llama": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "CodeLlama": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "Gemma": {f"{name}_token": f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")},
    "Qwen2": dict.fromkeys(("unk_token", "eos_token", "pad_token"), _END_OF_TEXT),
    "Qwen3_5": dict.fromkeys(("unk_token", "eos_token", "pad_token"), _END_OF_TEXT),
    "GPT2": dict.fromkeys(("unk_token", "bos_token", "eos_token"), _END_OF_TEXT),
}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[LETTERS]+|\p{N}| ?[^\sLETTERS\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_LETTERS = {"Qwen2": r"\p{L}", "Qwen3_5": r"\p{L}\p{M}"}


@dataclass(frozen=True)
class TokenizerFiles:
    """The contents of a tokenizer's files, which later changes on disk do not affect."""

    origin: str
    source: bytes = field(repr=False)  # Of tokenizer.json.
    small_files: Mapping[str, Mapping[str, Any]] = field(repr=False)
    model_type: str

    @cached_property
    def config(self) -> dict[str, Any]:
        """The fields that bear on encoding and decoding."""
        config = dict(self.small_files.get("tokenizer_config.json", {}))
        if "added_tokens_decoder" not in config:  # The layout before Transformers 4.34.
            config |= self.small_files.get("special_tokens_map.json", {})
            added = self.small_files.get("added_tokens.json", {})
            config["added_tokens_decoder"] = {
                str(id): {"content": text} for text, id in added.items()
            }
        return {name: value for name, value in config.items() if name.endswith(_WANTED)}

    @cached_property
    def digest(self) -> bytes:
        """A hash that is equal for files that give the same tokenizer."""
        digest = hashlib.sha256(json.dumps([self.model_type, self.config], sort_keys=True).encode())
        digest.update(self.source)
        return digest.digest()


def files_in_use(folder: Folder) -> tuple[str, ...]:
    """Names the files that bear on a folder's tokenizer. No other need be downloaded."""
    config = folder.read_json("tokenizer_config.json", optional=True)
    return TOKENIZER_FILES[:2] if "added_tokens_decoder" in config else TOKENIZER_FILES


def read_tokenizer_files(folder: Folder, base: TokenizerFiles | None = None) -> TokenizerFiles:
    """Reads a folder's tokenizer. An adapter's takes what it lacks from `base`."""
    small: dict[str, Mapping[str, Any]] = {
        file: folder.read_json(file) for file in files_in_use(folder)[1:] if folder.find(file)
    }
    if base and not folder.find("tokenizer.json"):
        source = base.source
    else:
        source = folder.read_text("tokenizer.json").encode()
    if base is None:
        model_type = folder.read_json("config.json", optional=True).get("model_type")
        return TokenizerFiles(folder.name, source, small, str(model_type))
    config = small.get("tokenizer_config.json")
    if config is None:
        small = {**base.small_files, **small}
    elif "tokenizer_class" not in config:
        inherited = {name: base.config[name] for name in _CLASS_FIELDS if name in base.config}
        small["tokenizer_config.json"] = {**inherited, **config}
    return TokenizerFiles(folder.name, source, small, base.model_type)


def build_pipeline(files: TokenizerFiles) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """Builds the tokenizer, and names its special tokens as chat templates know them."""
    pipeline = tokenizers.Tokenizer.from_buffer(files.source)
    pipeline.no_padding()
    pipeline.no_truncation()
    if isinstance(pipeline.model, models.BPE):
        pipeline.model.dropout = None
    if kind := _tokenizer_class(files, pipeline):
        _rebuild(pipeline, kind, files.config)

    defaults = _DEFAULT_TOKENS.get(kind, {})
    config = {n: text for n, text in defaults.items() if pipeline.token_to_id(text) is not None}
    config |= files.config
    named = {name: value for name, value in config.items() if name.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        named |= extra
    named = {name: value for name, value in named.items() if _content(value)}

    pipeline.add_tokens([*_declared_tokens(pipeline, config)])
    known = {token.content: token for token in pipeline.get_added_tokens_decoder().values()}
    special = [*named.values(), *_listed_tokens(config)]
    missing = [_special_token(value) for value in special if _content(value) not in known]
    present = [known[text] for text in map(_content, named.values()) if text in known]
    pipeline.add_special_tokens([*missing, *(token for token in present if not token.special)])
    if kind == "Qwen2":  # It adds them all again, without their flags.
        pipeline.add_special_tokens([_special_token(_content(value)) for value in special])
    pipeline.encode_special_tokens = bool(config.get("split_special_tokens"))
    return pipeline, {name: _content(value) for name, value in named.items()}


def listed_special_tokens(files: TokenizerFiles) -> set[str]:
    return {_content(value) for value in _listed_tokens(files.config)}


def has_decoder(pipeline: tokenizers.Tokenizer, kind: str) -> bool:
    steps = json.loads(pipeline.decoder.__getstate__()) if pipeline.decoder else None
    return f'"type": "{kind}"' in json.dumps(steps)


def _tokenizer_class(files: TokenizerFiles, pipeline: tokenizers.Tokenizer) -> str:
    """Names the class whose steps take the place of tokenizer.json's, if there is one.

    The choice is AutoTokenizer's, except where that would discard what the model was trained with.
    """
    declared = str(files.config.get("tokenizer_class") or "")
    declared = declared.removesuffix("Fast").removesuffix("Tokenizer")
    if files.model_type in _TYPES_WITHOUT_CLASS or not isinstance(pipeline.model, models.BPE):
        return ""
    kind = declared or _DEFAULT_CLASSES.get(files.model_type, "")
    kind = _FIXED_CLASSES.get(files.model_type, kind)
    if not has_decoder(pipeline, "ByteLevel"):
        return kind if kind in ("Llama", "CodeLlama", "Gemma") else ""
    # SmolLM2, for one, names GPT-2's class and was trained with each digit split off.
    has_own_splits = isinstance(pipeline.pre_tokenizer, pre_tokenizers.Sequence)
    if has_own_splits and declared not in _QWEN_LETTERS:
        return ""
    return kind if kind in (*_QWEN_LETTERS, "GPT2") else ""


def _rebuild(pipeline: tokenizers.Tokenizer, kind: str, config: Mapping[str, Any]) -> None:
    """Sets a Transformers class's steps. The vocabulary, merges and post-processor stay."""
    prefix = config.get("add_prefix_space")
    pipeline.model.ignore_merges = False
    pipeline.normalizer = None
    if kind == "GPT2":
        pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix))
        return
    if kind in _QWEN_LETTERS:
        pattern = _QWEN_WORDS.replace("LETTERS", _QWEN_LETTERS[kind])
        words = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix), use_regex=False)
        pipeline.normalizer = normalizers.NFC()
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
        return

    pipeline.model.byte_fallback = pipeline.model.fuse_unk = True
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if kind == "Gemma":
        pipeline.normalizer = normalizers.Replace(" ", "▁")
        pipeline.pre_tokenizer = None
    else:
        scheme = "always" if config.get("legacy") and kind == "Llama" else "first"
        scheme = "never" if prefix is False else scheme
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        if scheme != "never" or kind == "CodeLlama":
            steps.append(decoders.Strip(left=1))
    pipeline.decoder = decoders.Sequence(steps)


def _declared_tokens(
    pipeline: tokenizers.Tokenizer, config: Mapping[str, Any]
) -> Iterator[AddedToken]:
    """Yields the added tokens that the config has and tokenizer.json lacks, or has otherwise."""
    known = {token.content: token for token in pipeline.get_added_tokens_decoder().values()}
    special = {_content(value) for name, value in config.items() if name.endswith("_token")}
    special |= set(map(_content, _listed_tokens(config)))
    declared: Mapping[str, Any] = config.get("added_tokens_decoder") or {}
    for _, entry in sorted(declared.items(), key=lambda item: int(item[0])):
        flags = {flag: entry[flag] for flag in _ADDED_FLAGS if flag in entry}
        if (token := known.get(entry["content"])) is None:
            yield AddedToken(entry["content"], **{"special": entry["content"] in special, **flags})
        elif any(getattr(token, flag) != value for flag, value in flags.items()):
            yield AddedToken(entry["content"], **flags)


def _listed_tokens(config: Mapping[str, Any]) -> Iterator[object]:
    for name in _SPECIAL_LISTS:
        if isinstance(listed := config.get(name), list):
            yield from filter(_content, listed)


def _special_token(value: object) -> AddedToken:
    fields = value if isinstance(value, dict) else {}
    flags = {flag: fields[flag] for flag in _ADDED_FLAGS if flag in fields}
    return AddedToken(_content(value), **flags | {"special": True})


def _content(token: object) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""
