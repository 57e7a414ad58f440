"""Formatting numbers, sizes and lists for messages and reports."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

from trainvet.core.secrets import without_keys

MAX_LISTED_FILES = 20  # of those that were not checked
SEPARATOR = "\xff"
_NAMES_PER_EDIT = 1024  # their text stays in the processor's cache
_NUMBER = re.compile(r"([0-9][0-9]*)")  # which `re` finds twice as fast as [0-9]+


def count(number: int, noun: str) -> str:
    """Return text such as "1 batch" or "1,024 batches"."""
    return f"{number:,} {noun if number == 1 else plural(noun)}"


def plural(noun: str) -> str:
    ending = "es" if noun.endswith(("tch", "ss", "box")) else "s"
    return re.sub(r"(?<=[^aeiou])y$", "ie", noun) + ending


def rounded(value: float, digits: int = 3) -> str:
    """Format a number to significant digits, so that 1e-7 never shows as 0.000."""
    if 0.001 <= abs(value) < 10**digits - 0.5:  # as nearly all are
        return f"{value:.{digits}g}"
    if not math.isfinite(value):
        return "nan" if math.isnan(value) else "inf" if value > 0 else "-inf"
    if value == 0:
        return "0"
    if 10**digits - 0.5 <= abs(value) < 999_999.5:
        return f"{value:.0f}"
    mantissa, _, exponent = f"{value:.{digits}g}".partition("e")
    if not exponent and abs(value) < 0.001:
        mantissa, _, exponent = f"{value:.{digits - 1}e}".partition("e")
        mantissa = mantissa.rstrip("0").rstrip(".") if "." in mantissa else mantissa
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa


def digits_for(low: float, high: float, usual: int) -> int:
    """Return enough significant digits to tell values in this range apart, as in 1e6 ± 0.1."""
    spread, scale = high / 2 - low / 2, max(-low, high) / 2
    return min(usual + max(0, int(math.log10(scale / spread))), 12) if spread > 0 else usual


def percent(part: int, total: int) -> str:
    """Format a percentage, which is never rounded to 0% or 100%."""
    share = 100 * part / total if total else 0.0
    digits = 3
    while part < total and digits < 17 and float(rounded(share, digits)) >= 100:
        digits += 1
    if 1e-6 <= share < 1e-3:
        return f"{share:.{1 - math.floor(math.log10(share))}f}".rstrip("0") + "%"
    return f"{rounded(share, digits)}%"


def size_text(number: int) -> str:
    """Format a number of bytes, in powers of 1,000."""
    scaled = float(number)
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if scaled < 999.5 or unit == "TB":
            break
        scaled /= 1000
    return f"{rounded(scaled)} {unit}"


def listing(items: Sequence[str], max_items: int = 5) -> str:
    if len(items) > max_items:
        return f"{', '.join(items[:max_items])} and {len(items) - max_items:,} more"
    return ", ".join(items)


def printable(text: str) -> str:
    """Escape control characters, which could command a terminal, and hide API keys."""
    text = without_keys(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shell_quote(text: str) -> str:
    """Quote text so that it can be pasted into a command line."""
    import shlex

    return shlex.quote(text)


def natural_key(name: str) -> str:
    """Return a sort key under which layer2 comes before layer10."""
    parts = _NUMBER.split(name)
    parts[1::2] = map(_number_key, parts[1::2])
    return "".join(parts)


@lru_cache(maxsize=4096)
def _number_key(digits: str) -> str:
    """It starts with the lowest character, so that a1 comes before a.b, and then its length."""
    significant = digits.lstrip("0")
    return f"\0{chr(min(len(significant), 254))}{significant}"


def in_natural_order(names: Sequence[str], *columns: Iterable[Any]) -> Iterator[list[Any]]:
    """Yield the names as `natural_key` sorts them, and then each column in the same order."""
    keys = edit_each(natural_key, names)
    # `sorted` asks for each item's key in turn. Sorting positions would take an object for each.
    return (sorted(column, key=partial(next, iter(keys))) for column in (names, *columns))


def natural_sorted(names: Iterable[str]) -> list[str]:
    return next(in_natural_order(list(names)))


def edit_each(edit: Callable[[str], str], names: Sequence[str]) -> list[str]:
    """Return `map(edit, names)`, by editing many at once, joined by `SEPARATOR`."""
    edited: list[str] = []
    for start in range(0, len(names), _NAMES_PER_EDIT):
        batch = names[start : start + _NAMES_PER_EDIT]
        parts = edit(SEPARATOR.join(batch)).split(SEPARATOR)
        edited += parts if len(parts) == len(batch) else map(edit, batch)
    return edited


def shape_text(shape: Sequence[object]) -> str:
    """Format a shape as 3×32×32. An axis may be given as text, such as 8..10."""
    return "×".join(map(str, shape)) or "()"
