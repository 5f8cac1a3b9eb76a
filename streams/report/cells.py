"""Users' text in a CSV file."""

import re

_FORMULA = re.compile(r"\t|\s*[=+\-@]")


def as_text(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    text = value.replace("\r", "\\r")  # older Pythons leave it unquoted, and what follows would start a row
    return f"'{text}" if _FORMULA.match(text) else text
