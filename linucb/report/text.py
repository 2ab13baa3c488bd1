"""Values as people read them, on a page or in a terminal."""

import re

# Python does not call these printable, but names are written with them: wide and no-break spaces, the
# joiners and marks of Arabic and Indic scripts, and emoji that are newer than its tables, with their tags.
_IN_NAMES = re.compile(
    "[\u00a0\u2000-\u200a\u200c-\u200f\u202f\u205f\u3000\U0001f000-\U0001faff\U000e0020-\U000e007f]"
)


def printable(text: str) -> str:
    return "".join(
        c if c.isprintable() or _IN_NAMES.match(c) else c.encode("unicode_escape").decode() for c in text
    )


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "" if value is None else printable(str(value))


def rough_duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"
