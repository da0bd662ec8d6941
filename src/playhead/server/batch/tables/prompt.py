"""A prompt with `{column}` where a row's cells go."""

import re
from collections.abc import Mapping

# A name that starts with a quote is a key, in an example of JSON.
_BRACES = re.compile(r"""\{\{|\{(?!\s*["'}])([^{}\n]+)\}|\}\}|\{|\}""")


class PromptTemplate:
    """Texts with a column between each two. `{{` and `}}` are braces, and so is any other brace.

    Unlike `str.format`, it takes any column's name, and an example of JSON needs no escapes.
    """

    def __init__(self, source: str) -> None:
        self.texts = [""]
        self.columns: list[str] = []
        place = depth = 0
        while found := _BRACES.search(source, place):
            self.texts[-1] += source[place : found.start()]
            place = found.end()
            if found[1]:
                self.columns.append(found[1])
                self.texts.append("")
                continue
            self.texts[-1] += found[0][0]
            if found[0] == "{":
                depth += 1
            elif depth and found[0][0] == "}":  # It closes nested JSON, and is no escape.
                depth, place = depth - 1, found.start() + 1
        self.texts[-1] += source[place:]

    def pieces(self, cells: Mapping[str, str]) -> list[tuple[str, bool]]:
        """Returns the prompt's parts, each with whether it is the template's own text."""
        pieces = [(self.texts[0], True)]
        for column, text in zip(self.columns, self.texts[1:], strict=True):
            pieces += [(cells[column], False), (text, True)]
        return pieces

    def fill(self, cells: Mapping[str, str]) -> str:
        return "".join(text for text, _ in self.pieces(cells))
