"""Paths, Python values and a tensor's statistics, as short text and as cells."""

from collections.abc import Iterable
from typing import cast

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
    return _texts(*_figures(summary), dtype)


def figure_cells(summary: Summary | None, dtype: str) -> list[Cell]:
    if not (summary and summary.finite):
        return [""] * len(FIGURES)
    figures = _figures(summary)
    return list(map(number, figures, _texts(*figures, dtype)))


def _figures(summary: Summary) -> tuple[float, float, float, float | None]:
    return cast("tuple[float, float, float, float | None]", Stats.of(summary)[-len(FIGURES) :])


def _texts(low: float, high: float, mean: float, std: float | None, dtype: str) -> tuple[str, ...]:
    is_integer = dtype.startswith(("int", "uint", "bool"))  # also Python's own int, in a sample
    digits = digits_for(low, high, 3)
    return (
        f"{low:.0f}" if is_integer and abs(low) < 1e8 else rounded(low, digits),
        f"{high:.0f}" if is_integer and abs(high) < 1e8 else rounded(high, digits),
        rounded(mean, digits),
        "" if std is None else rounded(std),
    )


def non_finite_cell(summary: Summary | None) -> Cell:
    return number(summary.nan + summary.inf if summary else None, non_finite_text(summary))


def non_finite_text(summary: Summary | None, total: int = 0) -> str:
    """Return text such as "3 NaN (1.5%)", which is empty if every value is finite."""
    if not (summary and (summary.nan or summary.inf)):
        return ""
    total = total or summary.total
    counts = ((summary.nan, "NaN"), (summary.inf, "Inf"))
    return ", ".join(f"{n:,} {name} ({percent(n, total)})" for n, name in counts if n)
