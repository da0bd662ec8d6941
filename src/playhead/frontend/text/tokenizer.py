"""A model's tokenizer, and the bytes that each of its tokens stands for."""

import re
from collections.abc import Iterable, Mapping

from playhead.checkpoint.folder import Folder
from playhead.errors import ModelError
from playhead.frontend.text.lengths import check_length, lane_for
from playhead.frontend.text.tokenizer_files import (
    TokenizerFiles,
    build_pipeline,
    has_decoder,
    listed_special_tokens,
    read_tokenizer_files,
)
from playhead.frontend.workers import yield_point

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Maps byte-level BPE's characters to bytes: printable ones as they are, others from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(0x100 + i): b for i, b in enumerate(others)}


_BYTE_ALPHABET = _byte_alphabet()


class Tokenizer:
    """A tokenizer that encodes as Transformers' `AutoTokenizer` does, without importing it."""

    def __init__(self, source: Folder | TokenizerFiles) -> None:
        files = read_tokenizer_files(source) if isinstance(source, Folder) else source
        self.files = files
        try:
            # The named tokens, such as bos_token, are for chat templates.
            self.pipeline, self.named_tokens = build_pipeline(files)
            self.declared_control_tokens = frozenset(files.config.get("chat_control_tokens") or ())
        except Exception as error:  # The library raises nothing more specific.
            raise ModelError(f"{files.origin}: cannot load tokenizer.json: {error}") from error
        self.added_tokens = added = self.pipeline.get_added_tokens_decoder()
        listed = listed_special_tokens(files)
        # What `skip_special_tokens` leaves out. The config may list more as special.
        self.skipped_ids = frozenset(id for id, token in added.items() if token.special)
        self.special_ids = self.skipped_ids | {
            id for id, token in added.items() if token.content in listed
        }
        self.byte_fallback = has_decoder(self.pipeline, "ByteFallback")
        self._byte_level = has_decoder(self.pipeline, "ByteLevel")
        self._decoder = self.pipeline.decoder
        self._bytes: dict[int, bytes] = {}
        self._special_within: dict[tuple[str, ...], dict[str, int]] = {}

    @property
    def end_id(self) -> int | None:
        text = self.named_tokens.get("eos_token")
        return self.token_id(text) if text else None

    def encode(self, text: str, add_special_tokens: bool, most: int | None = None) -> list[int]:
        """Returns a text's ids. Raises `TooManyTokensError` if they are well over `most`."""
        if most is not None:
            check_length(self.pipeline, text, most)
        with lane_for(text):  # The batch call is the one that lets go of the GIL.
            encoded = self.pipeline.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoded[0].ids
        return ids

    def token_bytes(self, id: int) -> bytes:
        """Returns what a token adds to a text that has begun. It need not be whole characters."""
        if (known := self._bytes.get(id)) is None:
            known = self._bytes[id] = self._look_up(id)
        return known

    def first_token_bytes(self, id: int) -> bytes:
        """Returns a token's bytes at the start of a text, where a decoder may drop a space."""
        piece = self.token_bytes(id)
        if self._byte_level or b" " not in piece:
            return piece
        return self._decode([self.pipeline.id_to_token(id) or ""]).encode()

    def all_token_bytes(self, ids: int) -> list[bytes]:
        pieces = []
        for id in range(ids):
            yield_point()
            pieces.append(self._bytes.get(id) or self._look_up(id))
        return pieces

    def special_among(self, texts: Iterable[str]) -> dict[str, int]:
        """Returns the id of each of the texts that is a special token."""
        ids = {text: self.pipeline.token_to_id(text) for text in texts}
        return {text: id for text, id in ids.items() if id in self.special_ids}

    def special_within(self, markers: tuple[str, ...]) -> Mapping[str, int]:
        """Returns the id of each special token that is all or part of one of the markers."""
        if (known := self._special_within.get(markers)) is None:
            tokens = {self.token_name(id): id for id in sorted(self.special_ids)}
            known = self._special_within[markers] = {
                token: id
                for token, id in tokens.items()
                # Ordinary text has no other spelling, even if a config names it as padding.
                if len(token.strip()) > 1 and any(token in marker for marker in markers)
            }
        return known

    def token_id(self, name: str) -> int | None:
        id: int | None = self.pipeline.token_to_id(name)
        return id

    def token_name(self, id: int) -> str:
        """Returns a token as `tokenizer.json` lists it."""
        if added := self.added_tokens.get(id):
            return str(added.content)
        return self.pipeline.id_to_token(id) or ""

    def token_text(self, id: int) -> str:
        """Returns a token for a list of logprobs. Part of a character is written as OpenAI does."""
        piece = self.token_bytes(id)
        try:
            return piece.decode()
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def _look_up(self, id: int) -> bytes:
        token: str | None = self.pipeline.id_to_token(id)
        if token is None:  # Models pad their vocabulary past the tokenizer's.
            return b""
        if self._byte_level and all(char in _BYTE_ALPHABET for char in token):
            piece = bytes(_BYTE_ALPHABET[char] for char in token)
            # The library would decode an added "café" as bytes too, and lose its last letter.
            is_added = id in self.added_tokens and self.pipeline.model.token_to_id(token) is None
            is_broken = is_added and "\ufffd" in piece.decode(errors="replace")
            return token.encode() if is_broken else piece
        if self.byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        return self._decode(["a", token])[1:].encode()

    def _decode(self, tokens: list[str]) -> str:
        return str(self._decoder.decode(tokens)) if self._decoder else " ".join(tokens)
