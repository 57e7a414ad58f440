"""A tensor's statistics as the cells of a row."""

from trainvet.core.text import digits_for, percent, rounded
from trainvet.report.blocks import Cell, number
from trainvet.stats.field_stats import Stats
from trainvet.stats.summary import Summary

FIGURES = ("min", "max", "mean", "std")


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


def non_finite_text(summary: Summary | None, total: int = 0) -> str:
    """Return text such as "3 NaN (1.5%)", which is empty if every value is finite."""
    if not summary:
        return ""
    total = total or summary.finite + summary.nan + summary.inf
    counts = ((summary.nan, "NaN"), (summary.inf, "Inf"))
    return ", ".join(f"{n:,} {name} ({percent(n, total)})" for n, name in counts if n)
