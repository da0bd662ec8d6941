"""Writes fixed text in Lark, where a special token matches only by its id and in no terminal."""

import json
import re
from collections.abc import Callable, Mapping
from itertools import groupby


class LarkText:
    """Makes the bodies of rules from text. `terminal` defines a terminal, and returns its name."""

    def __init__(self, special: Mapping[str, int], terminal: Callable[[str], str]) -> None:
        self._special = special
        self._terminal = terminal
        longest_first = sorted(special, key=len, reverse=True)
        self._tokens = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def has_token(self, text: str) -> bool:
        return bool(self._tokens.search(text))

    def literal(self, text: str) -> str:
        return self.around(text, "", "")

    def around(self, before: str, pattern: str, after: str) -> str:
        """Returns Lark for a terminal's `pattern` between two texts.

        All that lies between two special tokens is one terminal, since the lexer is greedy: a
        string that might go on would otherwise never end.
        """
        pieces = [*self._pieces(before), *filter(None, [pattern]), *self._pieces(after)]
        items: list[str] = []
        for is_token, run in groupby(pieces, lambda piece: isinstance(piece, int)):
            if is_token:
                items += (f"<[{id}]>" for id in run)
            else:
                items.append(self._terminal(" ".join(map(str, run))))
        return " ".join(items)

    def _pieces(self, text: str) -> list[int | str]:
        pieces = filter(None, self._tokens.split(text))
        return [self._special.get(piece, json.dumps(piece)) for piece in pieces]
