"""The report of `scan`."""

from collections.abc import Iterator

from trainvet.commands.scan.run import ScanResult
from trainvet.core.text import count, listing, percent, rounded, size_text
from trainvet.findings import Finding
from trainvet.report import blocks
from trainvet.report.blocks import Column, Medium, Paragraph, Report, Row, Section, Table, number
from trainvet.report.links import path_key, severities_by_path
from trainvet.report.values import FIGURES, figure_cells, path_label
from trainvet.stats.across_files.path_stats import PathStats, shape_text

_MAX_ROWS = 60
_FEW_ROWS = 12  # if more paths have findings than could be shown anyway
_MAX_CHANNELS = 8


def layout(result: ScanResult) -> Report:
    paths = count(len(result.tensors), "tensor path")
    facts = [count(result.files, "file"), size_text(result.size), paths]
    if result.from_journal:
        facts.append(f"{result.from_journal:,} from the journal")
    sections = [
        Section("files to look at", _flagged_files(result), media=Medium.PAGE),
        Section("all files together", _tensors(result), has_text_title=False),
        Section("by channel", _channel_table(result), media=Medium.PAGE),
    ]
    return Report(listing(result.paths, 3), [Paragraph(" · ".join(facts))], sections)


def _flagged_files(result: ScanResult) -> Iterator[Table]:
    by_file: dict[str | None, list[Finding]] = {}
    for finding in result.findings:
        by_file.setdefault(finding.file, []).append(finding)
    rows = []
    for file in result.flagged:
        findings = by_file.get(file, [])
        codes = ", ".join(finding.code for finding in findings)
        style = findings[0].severity if findings else "warning"
        rows.append(Row(file, [codes], style=style, key=("file", file)))
    yield Table([Column("file"), Column("findings")], rows)


def _tensors(result: ScanResult) -> Iterator[blocks.Block]:
    in_every_file = all(tensor.count == result.files for tensor in result.tensors)
    media = Medium.PAGE if in_every_file else Medium.ANY
    columns = [
        Column("path"),
        Column("files", True, True, style="dim", media=media),
        Column("dtype", is_minor=True, style="dim"),
        Column("shape"),
        *(Column(title, True, title in ("min", "max")) for title in (*FIGURES, "NaN", "Inf")),
    ]
    severities = severities_by_path(result.findings)
    rows = [
        Row(
            path_label(tensor.path),
            _cells(tensor),
            style=tensor.severity or severities.get(repr(tensor.path), ""),
            details=[blocks.Only(Medium.TEXT, _channel_lines(tensor))] if tensor.channels else (),
            key=path_key(tensor.path),
        )
        for tensor in result.tensors
    ]
    is_widespread = sum(row.style in ("error", "warning") for row in rows) > _MAX_ROWS
    yield Table(columns, rows, _FEW_ROWS if is_widespread else _MAX_ROWS, keeps_flagged=True)
    if any(None in tensor.shape for tensor in result.tensors):
        yield Paragraph("* marks an axis whose length varies.", "dim")


def _cells(tensor: PathStats) -> Iterator[blocks.Cell]:
    yield from (number(tensor.count), str(tensor.dtype), shape_text(tensor.shape))
    yield from figure_cells(tensor.summary, str(tensor.dtype))
    if summary := tensor.summary:
        for n in (summary.nan, summary.inf):
            yield number(n, f"{n:,} ({percent(n, summary.total)})" if n else "")


def _channel_lines(tensor: PathStats) -> Iterator[blocks.Names]:
    for name in ("mean", "std"):
        values = [getattr(channel, name) for channel in tensor.channels or ()]
        texts = ["-" if value is None else rounded(value, 4) for value in values]
        prefix = f"{name} by channel: "
        yield blocks.Names(texts, _MAX_CHANNELS, is_inline=True, prefix=prefix, indent=4)


def _channel_table(result: ScanResult) -> Iterator[Table]:
    titles, rows = ("mean", "std", "min", "max"), []
    for tensor in result.tensors:
        name = path_label(tensor.path)
        if tensor.channels:
            rows.append(Row(name))
        for index, stats in enumerate(tensor.channels or ()):
            cells = [number(getattr(stats, title), digits=6) for title in titles]
            rows.append(Row(str(index), cells, depth=1, full_name=f"{name} {index}"))
    yield Table([Column("path"), *(Column(title, True) for title in titles)], rows)
