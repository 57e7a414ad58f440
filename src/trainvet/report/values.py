"""Paths, Python values and a tensor's statistics, as short text and as cells."""

from collections.abc import Iterable

from trainvet.core.paths import path_text
from trainvet.core.text import digits_for, percent, rounded
from trainvet.core.tree import Path
from trainvet.report.blocks import Cell, number
from trainvet.stats.field_stats import Stats
from trainvet.stats.summary import Summary

FIGURES = ("min", "max", "mean", "std")


def path_label(path: Path) -> str:
    return path_text(path) or "(the whole)"


def value_text(value: object, digits: int = 6) -> str:
    if isinstance(value, float):
        text = rounded(value, digits)
        if value.is_integer() and abs(value) < 2**53 and float(text) != value:
            return repr(value)  # such as a step count
        return text + ".0" if text.lstrip("-").isdecimal() and value.is_integer() else text
    if isinstance(value, complex):
        sign = "-" if value.imag < 0 else "+"
        return f"{rounded(value.real, digits)}{sign}{rounded(abs(value.imag), digits)}j"
    if isinstance(value, list | tuple):
        return f"[{values_text(value, digits)}]"
    if isinstance(value, dict):
        pairs = (f"{key}: {value_text(item, digits)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    return repr(value) if isinstance(value, str | bytes) else str(value)


def values_text(values: Iterable[object], digits: int = 6) -> str:
    return ", ".join(value_text(value, digits) for value in values)


def figure_texts(summary: Summary, dtype: str) -> tuple[str, ...]:
    """Return the FIGURES of a summary that has finite values."""
    is_integer = dtype.startswith(("int", "uint", "bool"))  # also Python's own int, in a sample
    digits, std = digits_for(summary.min, summary.max, 3), Stats.of(summary).std
    ends = [
        f"{value:.0f}" if is_integer and abs(value) < 1e8 else rounded(value, digits)
        for value in (summary.min, summary.max)
    ]
    return (*ends, rounded(summary.mean, digits), "" if std is None else rounded(std))


def figure_cells(summary: Summary | None, dtype: str) -> list[Cell]:
    if not (summary and summary.finite):
        return [""] * len(FIGURES)
    stats = Stats.of(summary)
    values = (stats.min, stats.max, stats.mean, stats.std)
    return list(map(number, values, figure_texts(summary, dtype)))


def non_finite_cell(summary: Summary | None) -> Cell:
    return number(summary.nan + summary.inf if summary else None, non_finite_text(summary))


def non_finite_text(summary: Summary | None, total: int = 0) -> str:
    """Return text such as "3 NaN (1.5%)", which is empty if every value is finite."""
    if not summary:
        return ""
    total = total or summary.total
    counts = ((summary.nan, "NaN"), (summary.inf, "Inf"))
    return ", ".join(f"{n:,} {name} ({percent(n, total)})" for n, name in counts if n)
