"""The report of `show`."""

import math
from collections import Counter
from collections.abc import Iterator

from trainvet.commands.show.extent import Extent, Places, extent_of, has_many
from trainvet.commands.show.gradients import Gradients
from trainvet.commands.show.run import ShowResult
from trainvet.conventions.layer_names import summarize_names
from trainvet.core.text import count, listing, percent, rounded, size_text
from trainvet.report import blocks
from trainvet.report.blocks import Column, Facts, Medium, Paragraph, Report, Row, Section, Table
from trainvet.report.thumbnails import previews
from trainvet.report.values import path_label

_FIND_LAST_GOOD = "`trainvet compare --deep` on the run's folder names the last good checkpoint."


def layout(result: ShowResult) -> Report:
    extent = extent_of(result.outline, result.findings)
    tree = [blocks.Tree(result.outline, result.findings)]
    summed_up = [Facts(list(_extent_rows(extent, result)), wraps=True)] if extent else []
    sections = [
        Section("extent", summed_up, media=Medium.PAGE),
        Section("contents", tree, has_text_title=False),
        Section("extent", summed_up, media=Medium.TEXT),
        Section("gradients", _gradients(result.backward)),
        Section("pictures", previews(result.preview), media=Medium.PAGE),
    ]
    return Report(
        result.file or result.format,
        _summary(result),
        sections,
        has_text_title=bool(result.file),
        sums_up_findings=has_many(result.findings),
    )


def _summary(result: ShowResult) -> Iterator[blocks.Block]:
    table = result.outline.tensors
    copies = Counter(table.form_numbers[position] for position in table.same_as)
    tensors, elements = Counter[str](), Counter[str]()  # by dtype
    for form_number, amount in Counter(table.form_numbers).items():
        dtype, shape, _, _ = table.forms[form_number]
        tensors[dtype] += amount
        elements[dtype] += math.prod(shape) * (amount - copies[form_number])

    facts = [result.format] if result.size is None else [result.format, size_text(result.size)]
    facts.append(count(len(table), "tensor"))
    if devices := list(dict.fromkeys(form.device for form in table.forms)):
        facts[-1] += f" on {listing(devices)}"
        facts.append(count(elements.total(), "element"))
    if table.same_as:
        facts[-1] += f" ({count(len(table.same_as), 'tensor')} shared)"
    if result.only:
        facts.append(f"only {listing(result.only)}")
    yield Paragraph(" · ".join(facts))

    columns = [Column(""), Column("", True, style="dim"), Column("", True, style="dim")]
    rows = [
        Row(dtype, [_padded_count(tensors[dtype], "tensor"), _padded_count(number, "element")])
        for dtype, number in elements.most_common()
    ]
    yield Table(columns, rows, long_labels="overflow")
    for key, value in result.metadata.items():
        yield Paragraph(f"metadata {key}: {value}", "dim", 2, overflow="cut")


def _extent_rows(extent: Extent, result: ShowResult) -> Iterator[Row]:
    table = result.outline.tensors
    for fault in extent.faults:
        text = f"{len(fault.positions):,} of {count(len(table), 'tensor')}"
        if fault.values:
            text += f", and {percent(fault.values, extent.values)} of all values"
        if 0 < fault.filled < len(fault.positions):
            text += f" ({count(fault.filled, 'tensor')} with nothing else)"
        if len(fault.positions) < len(table):
            text += f": {_places_text(fault.places)}"
        yield Row(fault.code, text=text)
    yield Row("first", text=path_label(table.paths[extent.first]))
    healthy = count(extent.healthy, "tensor") if extent.healthy else "no tensor"
    if extent.all_zero:
        healthy += f" ({extent.all_zero:,} all zero)"
    if extent.healthy:
        healthy += f": {_places_text(extent.healthy_places)}"
    if extent.values:  # otherwise nothing was read
        yield Row("healthy", text=healthy)
    if result.file and any(fault.values and fault.is_error for fault in extent.faults):
        yield Row("next", text=_FIND_LAST_GOOD)


def _places_text(places: Places) -> str:
    if places.parts:
        return ", ".join(f"{amount:,} of {size:,} in {key}" for key, amount, size in places.parts)
    names = [name if is_exact else f"some of {name}" for name, is_exact in places.names]
    return ", ".join(names) + (f" and {places.rest:,} more" if places.rest else "")


def _gradients(gradients: Gradients | None) -> Iterator[blocks.Block]:
    if gradients is None:
        return
    if gradients.norm is not None:
        yield Paragraph(f"total norm {rounded(gradients.norm)}", indent=2)
    for what, names in (("none for", gradients.missing), ("all zero for", gradients.all_zero)):
        if names:
            yield Paragraph(f"{what} {summarize_names(names)}", indent=2)
    yield blocks.Tree(gradients.contents.outline, ())


def _padded_count(number: int, noun: str) -> str:
    """A space stands in for the plural's s, so that the numbers line up."""
    return f"1 {noun} " if number == 1 else count(number, noun)
