"""Users' text in a CSV file."""

import re

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")


def as_text(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
