"""A tokenizer's vocabulary as llguidance takes it, and whether another tokenizer can share it."""

from playhead.core.matchers import Endings
from playhead.frontend.text.tokenizer import Tokenizer


class Vocabulary:
    """The tokenizer as llguidance takes it, with the very bytes that a reply's text is made of."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, end_ids: frozenset[int], size: int) -> None:
        self._tokenizer = tokenizer
        self.end_ids = end_ids
        self.eos_token_id = min(end_ids)
        pieces = tokenizer.all_token_bytes(size)
        # An id with no token is special too, so that an adapter may give it one.
        unused = {id for id, piece in enumerate(pieces) if not piece}
        self._special = tokenizer.special_ids | end_ids | unused
        self.special_token_ids = sorted(id for id in self._special if id < size)
        self.tokens = [piece or b"<[%d]>" % id for id, piece in enumerate(pieces)]
        self._id_of_byte = {
            piece[0]: id
            for id, piece in enumerate(self.tokens)
            if len(piece) == 1 and id not in self._special
        }

    def __call__(self, text: bytes) -> list[int]:
        """Returns ids that spell exactly `text`, which a grammar forces."""
        for before in ("", "\n"):  # Some tokenizers put a space before the start of a text.
            ids = self._tokenizer.encode(before + text.decode(errors="replace"), False)
            unspelt = len(text)
            for place in reversed(range(len(ids))):
                if ids[place] in self._special or ids[place] >= len(self.tokens):
                    break
                piece = self.tokens[ids[place]]
                if not text.endswith(piece, 0, unspelt):
                    break
                unspelt -= len(piece)
                if not unspelt:
                    return ids[place:]
        return [self._id_of_byte[byte] for byte in text if byte in self._id_of_byte]

    def endings(self, end_ids: frozenset[int]) -> Endings:
        """Describes the end tokens of a model that uses this vocabulary's index."""
        as_text = end_ids - self._special
        spellings = {id: self._id_of_byte.get(self.tokens[id][0]) for id in as_text}
        return Endings(end_ids, self.end_ids, spellings)

    def differences(self, tokenizer: Tokenizer, end_ids: frozenset[int]) -> set[str] | None:
        """Returns the names of the special tokens that another tokenizer has otherwise.

        Returns None if the two differ in a token of text, and so cannot share an index.
        """
        names = set()
        for id, piece in enumerate(tokenizer.all_token_bytes(len(self.tokens))):
            is_text = piece and id not in tokenizer.special_ids
            if id not in self._special:
                if not is_text or piece != self.tokens[id]:
                    return None
            elif is_text and id not in end_ids:
                return None
            elif piece and piece != self.tokens[id]:
                names |= {tokenizer.token_name(id), self._tokenizer.token_name(id)}
        return names - {""}
