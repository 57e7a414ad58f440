"""`audit` as a page."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from trainvet.commands.audit import layout
from trainvet.commands.audit.run import AuditResult
from trainvet.core.paths import path_text
from trainvet.core.text import rounded
from trainvet.loaders.fields import Field
from trainvet.report import loader
from trainvet.report.html import charts
from trainvet.report.html.blocks import (
    Column,
    Facts,
    Page,
    Section,
    Table,
    histogram,
    marks,
    number,
    path_key,
)
from trainvet.report.html.config import config_section
from trainvet.report.html.pictures import Pictures, thumbnails
from trainvet.report.tree.cells import fault_spans
from trainvet.sources import live_document

_MOST_CHARTS = 12
_MOST_CLASS_BARS = 300


def page(result: AuditResult) -> Page:
    drawn = [chart for field in result.fields for chart in _distribution(field)][:_MOST_CHARTS]
    sections = [
        Section(
            "Samples to look at",
            list(_portraits(result)),
            "loaded again, so an augmentation may differ",
        ),
        Section("Fields", list(_fields(result.fields, result))),
        Section("Distributions", [charts.Charts(drawn)] if drawn else []),
        Section("After collating", list(_fields(result.batch_fields, result))),
        Section(
            "Speed and randomness",
            [Facts(list(layout.behaviour(result)))],
            key=("code", "slow-start"),
        ),
        config_section(result.about),
    ]
    return Page(result.about.target, loader.facts(result.about), sections)


def _portraits(result: AuditResult) -> Iterator[Pictures]:
    panels, titles = [], []
    keys: list[Hashable] = []
    for sample, arrays in result.portraits.items():
        codes = dict.fromkeys(f.code for f in result.findings if sample in (f.samples or ()))
        named = {path_text(path) or "sample": array for path, array in arrays.items()}
        for panel in thumbnails(live_document(named).root, is_batch=False)[:3]:
            panels.append(panel)
            titles.append(f"sample {sample}, {panel.name}: {', '.join(codes)}")
            keys.append(("sample", sample))
    if panels:
        yield Pictures(panels, keys, titles, is_gallery=True)


def _fields(fields: Sequence[Field], result: AuditResult) -> Iterator[Table | Facts]:
    titles = (
        Column(title, place > 2, place in (0, 1, 5, 6))
        for place, title in enumerate(layout.TITLES[1:])
    )
    table = Table(
        [Column("field"), *titles, Column("histogram", is_minor=True), Column("NaN, Inf")]
    )
    severities, details = marks(result.findings), []
    for field, texts in zip(fields, layout.details(fields, False), strict=True):
        name, *cells = layout.cells(field)
        stats, faults = field.stats, fault_spans(field.summary, "") if field.summary else []
        values = (stats.min, stats.max, stats.mean, stats.std) if stats else (None,) * 4
        figures = [number(value, text) for value, text in zip(values, cells[3:], strict=True)]
        row = [
            *cells[:3],
            *figures,
            histogram(field.histogram(16), True),
            "".join(t for t, _ in faults),
        ]
        table.add(name, row, mark=severities.get(repr(field.path), ""), key=path_key(field.path))
        details += [(name, text) for text in texts]
    if fields:
        yield table
        yield Facts(details)


def _distribution(field: Field) -> Iterator[charts.Chart]:
    name, classes = path_text(field.path) or "the sample", field.classes
    if classes and max(classes) - min(classes) < _MOST_CLASS_BARS:
        labels = range(min(classes), max(classes) + 1)
        tips = [f"class {label}: {classes[label]:,}" for label in labels]
        heights = [classes[label] for label in labels]
        yield charts.bars(
            f"{name}: count by class",
            "class",
            labels[0] - 0.5,
            labels[-1] + 0.5,
            heights,
            tips,
            is_whole=True,
        )
    elif field.summary and (counts := field.histogram()) and any(counts):
        shares = [100 * n / sum(counts) for n in counts]
        tips = [f"{rounded(share, 2)}%" for share in shares]
        title = f"{name}: % of values" + ", from a sample" * (field.summary.level > 0)
        yield charts.bars(title, "value", field.summary.min, field.summary.max, shares, tips)
