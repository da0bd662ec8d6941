"""A folder's `tokenizer.json`, and the bytes that each of its tokens stands for."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tokenizers

from playhead.checkpoint.folder import Folder
from playhead.errors import ModelError

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_ADDED_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SPECIAL_LISTS = ("additional_special_tokens", "extra_special_tokens")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the rest from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(0x100 + i): b for i, b in enumerate(others)}


_BYTE_ALPHABET = _byte_alphabet()


def _read_config(folder: Folder) -> dict[str, Any]:
    """The fields that bear on encoding and decoding."""
    config = folder.read_json("tokenizer_config.json", optional=True)
    if "added_tokens_decoder" not in config:  # The layout before Transformers 4.34.
        config |= folder.read_json("special_tokens_map.json", optional=True)
        added = folder.read_json("added_tokens.json", optional=True)
        config["added_tokens_decoder"] = {str(id): {"content": text} for text, id in added.items()}
    wanted = ("_token", "_special_tokens", "added_tokens_decoder")
    return {name: value for name, value in config.items() if name.endswith(wanted)}


def tokenizer_digest(folder: Folder) -> bytes:
    """Equal for folders that give the same tokenizer."""
    digest = hashlib.sha256(json.dumps(_read_config(folder), sort_keys=True).encode())
    digest.update(folder.read_text("tokenizer.json").encode())
    return digest.digest()


class Tokenizer:
    def __init__(self, folder: Folder) -> None:
        self._config = _read_config(folder)
        # Such as bos_token, for chat templates.
        self.named_tokens = {
            name: text
            for name, value in self._config.items()
            if name.endswith("_token") and (text := _content(value))
        }
        source = folder.read_text("tokenizer.json")
        try:
            self._inner = tokenizers.Tokenizer.from_str(source)
            self._inner.add_tokens([*self._missing_tokens()])
        except Exception as error:  # The library raises nothing more specific.
            raise ModelError(f"{folder.name}: cannot load tokenizer.json: {error}") from error
        self._inner.no_padding()
        self._inner.no_truncation()
        self._inner.encode_special_tokens = bool(self._config.get("split_special_tokens"))

        extra = self._inner.get_added_tokens_decoder()
        self._bytes = {id: token.content.encode() for id, token in extra.items()}
        named = {*self._special_texts()}
        self.special_ids = frozenset(
            id for id, token in extra.items() if token.special or token.content in named
        )
        self._decoder = self._inner.decoder
        steps = json.dumps(json.loads(self._decoder.__getstate__())) if self._decoder else ""
        self._byte_level = '"type": "ByteLevel"' in steps
        self._byte_fallback = '"type": "ByteFallback"' in steps
        # Whether a text's first word is written with a space that decoding takes off again.
        self.adds_leading_space = not self._byte_level and self._decode(["▁a"]) != " a"

    @property
    def end_id(self) -> int | None:
        text = self.named_tokens.get("eos_token")
        return self._inner.token_to_id(text) if text else None

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call is the one that lets go of the GIL.
        encoded = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoded[0].ids
        return ids

    def token_bytes(self, id: int) -> bytes:
        """What the token adds to a text that has begun. It need not be whole characters."""
        if (known := self._bytes.get(id)) is None:
            known = self._bytes[id] = self._look_up(id)
        return known

    def all_token_bytes(self, ids: int) -> list[bytes]:
        return [self._bytes.get(id) or self._look_up(id) for id in range(ids)]

    def special_among(self, texts: Iterable[str]) -> dict[str, int]:
        """The ids of those that are special tokens."""
        ids = {text: self._inner.token_to_id(text) for text in texts}
        return {text: id for text, id in ids.items() if id in self.special_ids}

    def token_id(self, name: str) -> int | None:
        id: int | None = self._inner.token_to_id(name)
        return id

    def token_name(self, id: int) -> str:
        """As `tokenizer.json` lists it."""
        return self._inner.id_to_token(id) or ""

    def token_text(self, id: int) -> str:
        """For lists of logprobs. Part of a character is written as OpenAI writes it."""
        piece = self.token_bytes(id)
        try:
            return piece.decode()
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def _look_up(self, id: int) -> bytes:
        token = self._inner.id_to_token(id)
        if token is None:  # Models pad their vocabulary past the tokenizer's.
            return b""
        if self._byte_level and all(char in _BYTE_ALPHABET for char in token):
            return bytes(_BYTE_ALPHABET[char] for char in token)
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        return self._decode(["a", token])[1:].encode()

    def _decode(self, tokens: list[str]) -> str:
        return str(self._decoder.decode(tokens)) if self._decoder else " ".join(tokens)

    def _special_texts(self) -> Iterator[str]:
        yield from self.named_tokens.values()
        for name in _SPECIAL_LISTS:
            listed = self._config.get(name) or []
            values = listed.values() if isinstance(listed, dict) else listed
            yield from filter(None, map(_content, values))

    def _missing_tokens(self) -> Iterator[tokenizers.AddedToken]:
        """Tokens that only `tokenizer_config.json` declares, which Transformers adds at load."""
        known = {token.content for token in self._inner.get_added_tokens_decoder().values()}
        declared: Mapping[str, Any] = self._config.get("added_tokens_decoder") or {}
        for _, token in sorted(declared.items(), key=lambda item: int(item[0])):
            if token["content"] not in known:
                known.add(token["content"])
                flags = {flag: token[flag] for flag in _ADDED_FLAGS if flag in token}
                yield tokenizers.AddedToken(token["content"], **flags)
        for text in self._special_texts():
            if text not in known:
                yield tokenizers.AddedToken(text, special=True, normalized=False)


def _content(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
