"""The contents of one row of the tree, before they are fitted to a width."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from trainvet.contents.outline import Entry, TensorEntry
from trainvet.core.paths import path_text
from trainvet.core.text import count, digits_for, shape_text, size_text
from trainvet.report.blocks import Span
from trainvet.report.terminal import Line, Terminal, bars
from trainvet.report.values import figure_texts, non_finite_text, value_text, values_text
from trainvet.stats.measure import BINS
from trainvet.stats.summary import Summary

SAMPLED = "~"
_MAX_HISTOGRAMS_MERGED = 1000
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


def tensor_cells(tensors: Sequence[TensorEntry]) -> TensorCells:
    """Return the cells of one tensor, or of several similar ones with their statistics merged."""
    first = tensors[0]
    cells = TensorCells(first.dtype, shape_text(first.shape), first.device)
    remarks = [first.layout] if first.layout != "strided" else []
    if first.same_as is not None and len(tensors) == 1:
        remarks.append(f"same as {path_text(first.same_as)}")
    cells.remark = ", ".join(remarks)
    values = first.measured.values
    if values is not None and all(tensor.measured.values == values for tensor in tensors):
        summary = first.measured.summary
        text = values_text(values, digits_for(summary.min, summary.max, 4) if summary else 4)
        if first.shape or len(values) != 1:
            text = f"[{text}]" if values else "empty"
        cells.values = (text, "")
    elif absent := first.measured.absent:
        cells.values = (absent.reason, "error" if absent.code else "dim")
    if summaries := [tensor.measured.summary for tensor in tensors if tensor.measured.summary]:
        summary = reduce(Summary.merge, summaries)
        cells.non_finite = non_finite_text(summary)
        if summary.finite:
            cells.figures = figure_texts(summary, first.dtype)
            cells.histogram = _histogram(tensors, summary)
    return cells


def _histogram(tensors: Sequence[TensorEntry], merged: Summary) -> str:
    if not merged.min < merged.max:
        return ""
    if len(tensors) == 1:
        measured = tensors[0].measured
        return " " + bars(measured.histogram or [0]) + (SAMPLED if measured.is_sampled else "")
    # Each member's bins are spread over the joint range, by their overlap.
    heights, width = [0.0] * BINS, (merged.max / 2 - merged.min / 2) / BINS
    for tensor in tensors[:: 1 + len(tensors) // _MAX_HISTOGRAMS_MERGED]:
        part, counts = tensor.measured.summary, tensor.measured.histogram or (1,)
        if not (part and part.finite and width):
            continue
        low, high = ((value / 2 - merged.min / 2) / width for value in (part.min, part.max))
        step, weight = (high - low) / len(counts), part.finite / (sum(counts) or 1)
        for number, amount in enumerate(counts):
            start = low + number * step
            index = min(int(start), BINS - 1)
            inside = min((index + 1 - start) / step, 1) if step else 1
            heights[index] += amount * weight * inside
            heights[min(index + 1, BINS - 1)] += amount * weight * (1 - inside)
    return " " + bars(heights) + SAMPLED


def description(members: Sequence[Entry], room: int, terminal: Terminal, style: str) -> Line:
    """Describe entries that are not tensors. `style` is that of their finding, if any."""
    first = members[0]
    if first.kind in ("mapping", "object", "sequence"):
        return _container(first)
    lines = [_leaf(entry, room, terminal, style) for entry in (*members[:2], *members[2:][-1:])]
    contents = (first.values, first.length, first.same_as, first.numbers)
    if all((e.values, e.length, e.same_as, e.numbers) == contents for e in members[1:]):
        return lines[0]
    has_non_finite = any(e.numbers and (e.numbers.nan or e.numbers.inf) for e in members)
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
    if summaries := [entry.numbers for entry in members if entry.numbers]:
        summary = reduce(Summary.merge, summaries)
        if non_finite := non_finite_text(summary, sum(lengths)):
            line += [(", ", "dim"), (non_finite, style)]
        if summary.finite:
            low, high, mean, _ = figure_texts(summary, noun)
            line.append((f", {low} to {high}, mean {mean}", "dim"))
    return line
