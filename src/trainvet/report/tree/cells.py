"""The contents of one row of the tree, before they are fitted to a width."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trainvet.contents.outline import CONTAINER_KINDS, Entry, summarize_numbers
from trainvet.contents.tensor_table import TensorEntry, TensorTable
from trainvet.core.paths import path_text
from trainvet.core.text import count, digits_for, shape_text, size_text
from trainvet.report.blocks import Span
from trainvet.report.terminal import Line, Terminal, bars
from trainvet.report.values import figure_texts, non_finite_text, value_text, values_text
from trainvet.stats.summary import Summary

SAMPLED = "~"
_BRACKETS = {"list": ("[", "]"), "tuple": ("(", ")"), "set": ("{", "}")}


@dataclass(slots=True)
class TensorCells:
    dtype: str
    shape: str
    device: str
    figures: tuple[str, ...] = ()  # min, max, mean, std
    histogram: str = ""
    values: Span | None = None  # replaces the figures: a tiny tensor's values, or why it has none
    non_finite: str = ""
    remark: str = ""


def tensor_cells(tensors: TensorTable, positions: Sequence[int]) -> TensorCells:
    """Return the cells of one tensor, or of several similar ones with their statistics merged."""
    first, is_single = tensors[positions[0]], len(positions) == 1
    measured, own = tensors.measured, first.measured
    cells = TensorCells(first.dtype, shape_text(first.shape), first.device)
    cells.remark = remark_on(first, is_single)
    if own.values is not None and all(measured.values(n) == own.values for n in positions[1:]):
        cells.values = (tiny_values_text(first), "")
    elif absent := own.absent:
        differs = any(measured.absent[n].reason != absent.reason for n in positions[1:])
        reason = f"the first: {absent.reason}" if differs else absent.reason
        cells.values = (reason, "error" if absent.code else "dim")
    if summary := own.summary if is_single else measured.merged(positions):
        cells.non_finite = non_finite_text(summary)
        if summary.finite:
            cells.figures = figure_texts(summary, first.dtype)
        if summary.min < summary.max and is_single:
            cells.histogram = " " + bars(own.histogram or [0]) + (SAMPLED if own.is_sampled else "")
        elif summary.min < summary.max:
            cells.histogram = " " + bars(measured.merged_histogram(positions, summary)) + SAMPLED
    return cells


def remark_on(tensor: TensorEntry, is_single: bool = True) -> str:
    remarks = [tensor.layout] if tensor.layout != "strided" else []
    if tensor.same_as is not None and is_single:
        remarks.append(f"same as {path_text(tensor.same_as)}")
    return ", ".join(remarks)


def tiny_values_text(tensor: TensorEntry) -> str:
    values, summary = tensor.measured.values or (), tensor.measured.summary
    text = values_text(values, digits_for(summary.min, summary.max, 4) if summary else 4)
    if tensor.shape or len(values) != 1:
        return f"[{text}]" if values else "empty"
    return text


def description(members: Sequence[Entry], room: int, terminal: Terminal, style: str) -> Line:
    """Describe entries that are not tensors. `style` is that of their finding, if any."""
    first = members[0]
    if first.kind in CONTAINER_KINDS:
        return _container(first)
    lines = [_leaf(entry, room, terminal, style) for entry in (*members[:2], *members[2:][-1:])]
    contents = (first.values, first.length, first.same_as, first.numbers)
    if all((e.values, e.length, e.same_as, e.numbers) == contents for e in members[1:]):
        return lines[0]
    has_non_finite = any(entry.has_non_finite for entry in members)
    if first.kind == "list" and ((first.length or 0) > 4 or has_non_finite):
        return _long_list(members, style)
    texts = ["".join(text for text, _ in line) for line in lines]
    if len(members) > 3:
        texts.insert(2, "…")
    return [(", ".join(texts), "")]


def _container(entry: Entry) -> Line:
    if entry.kind == "object":
        return [(entry.type_name, "note")]
    noun = "key" if entry.kind == "mapping" else "item"
    length = count(entry.length, noun) if entry.length else "empty"
    shown = f", {len(entry.children):,} shown" if len(entry.children) < (entry.length or 0) else ""
    return [(f"{entry.type_name}, {length}{shown}", "dim")]


def _leaf(entry: Entry, room: int, terminal: Terminal, style: str) -> Line:
    if entry.kind == "value":
        value = entry.values[0]
        text = value_text(value)
        if isinstance(value, str | bytes) and (
            terminal.measure(text) > room or len(value) < (entry.length or 0)
        ):
            length = f" ({size_text(entry.length or 0)})" if len(value) >= 100 else ""
            return [(terminal.cut(text + " " * room, room - len(length)), ""), (length, "dim")]
        return [(text, style if isinstance(value, float) else "")]
    opening, closing = _BRACKETS.get(entry.type_name, (f"{entry.type_name}[", "]"))
    text = opening + values_text(entry.values) + closing
    if len(entry.values) == entry.length and terminal.measure(text) <= room:
        return [(text, style)]
    if entry.same_as is not None:
        return [(f"same as {path_text(entry.same_as) or 'the top'}", "dim")]
    line = _long_list([entry], style)
    room -= terminal.measure_line(line) + 2
    return [*line, (f": {terminal.cut(text, room)}" if room > 12 else "", "")]


def _long_list(members: Sequence[Entry], style: str) -> Line:
    first = members[0]
    noun = first.item_type if first.item_type in ("int", "float", "str") else "item"
    lengths = [entry.length or 0 for entry in members]
    shortest = f"{min(lengths):,} to " if min(lengths) < max(lengths) else ""
    line = [(f"{first.type_name} of {shortest}{count(max(lengths), noun)}", "dim")]
    packed: list[Any] = [entry.start for entry in members if entry.is_short_integers]
    together = summarize_numbers(array("i", b"".join(packed)))
    others = (entry.numbers for entry in members if not entry.is_short_integers)
    if summaries := list(filter(None, [*others, together])):
        summary = _range_and_mean(summaries) if summaries[1:] else summaries[0]
        if non_finite := non_finite_text(summary, sum(lengths)):
            line += [(", ", "dim"), (non_finite, style)]
        if summary.finite:
            low, high, mean, _ = figure_texts(summary, noun)
            line.append((f", {low} to {high}, mean {mean}", "dim"))
    return line


def _range_and_mean(summaries: Sequence[Summary]) -> Summary:
    """Merge all but their spread, which a list does not show and which takes most of the time."""
    nan, inf = sum(s.nan for s in summaries), sum(s.inf for s in summaries)
    parts = [s for s in summaries if s.finite]
    finite = sum(s.finite for s in parts)
    low, high = min((s.min for s in parts), default=0.0), max((s.max for s in parts), default=0.0)
    mean = 2 * math.fsum(s.mean / 2 * (s.finite / finite) for s in parts)  # halves cannot overflow
    return Summary(finite, nan, inf, min=low, max=high, origin=mean)
