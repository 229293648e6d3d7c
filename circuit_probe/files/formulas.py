"""The one escape that keeps a spreadsheet from running text as a formula.

Text that starts with `=`, `+`, `-`, `@`, a tab, a line break or an apostrophe, even after spaces,
gets an apostrophe in front.
"""

import re

_RISKY = re.compile(r"\s*[=+\-@'\t\r\n]")


def escape(text: str) -> str:
    return "'" + text if _RISKY.match(text) else text


def unescape(text: str) -> str:
    return text[1:] if text.startswith("'") and _RISKY.match(text, 1) else str(text)


def is_escaped(text: str) -> bool:
    """Whether `escape` could have written this."""
    return escape(unescape(text)) == text
