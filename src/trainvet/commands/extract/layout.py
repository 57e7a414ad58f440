"""The report of `extract`."""

from collections.abc import Iterator

from trainvet.commands.extract.run import ExtractResult
from trainvet.core.paths import path_text
from trainvet.core.text import count, size_text
from trainvet.report import blocks
from trainvet.report.blocks import Column, Medium, Paragraph, Report, Row, Section, Table
from trainvet.report.links import path_key

_MAX_NAMES = 4


def layout(result: ExtractResult) -> Report:
    total = count(len(result.saved) + len(result.lost), "tensor")
    saved = f"{len(result.saved):,} of {total}" if result.lost else total
    origin = f"{result.file} ({result.format})" if result.file else result.format
    summary = (
        Paragraph(f"safetensors · {size_text(result.size)} · {saved} from {origin}"),
        blocks.Only(Medium.TEXT, [blocks.Names(result.names, _MAX_NAMES, is_inline=True)]),
    )
    lost = [Row(path_text(path), style="error", key=path_key(path)) for path in result.lost]
    sections = [
        Section("lost", [Table([Column("path")], lost)], media=Medium.PAGE, key="any"),
        Section("saved", _saved(result), media=Medium.PAGE),
    ]
    return Report(result.written[0], summary, sections)


def _saved(result: ExtractResult) -> Iterator[Table]:
    pairs = zip(result.saved, result.names, strict=True)
    rows = [Row(path_text(path), [name], key=path_key(path)) for path, name in pairs]
    yield Table([Column("path"), Column("saved as")], rows)
