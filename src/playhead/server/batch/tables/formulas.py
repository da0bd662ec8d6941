"""The apostrophe that keeps a spreadsheet from running a cell of a CSV file as a formula."""

import re

# The full-width signs start a formula in East Asian locales.
_FORMULA = re.compile(r"[\t\r]|\s*(?:[=@\uff1d\uff20]|[-+\uff0b\uff0d]\s*\S)")
_NUMBER = re.compile(r" *[-+][$€£]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?(?: ?[%€])? *")


def is_formula(text: str) -> bool:
    """Returns whether a spreadsheet would run the text. It reads -5 as a number."""
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)


def guarded(text: str) -> str:
    """Returns text that stays text. What has a guard starts no formula, so it gets no second."""
    return f"'{text}" if is_formula(text) else text


def unguarded(text: str) -> str:
    return text[1:] if text.startswith("'") and is_formula(text[1:]) else text
