"""The text writer: a report as lines that fit a terminal."""

import sys
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain

from trainvet.conventions.layer_names import fold_names
from trainvet.core.text import listing
from trainvet.findings import Finding, Result
from trainvet.findings.stories import MAX_EXAMPLES, Story, examples, stories_by_kind
from trainvet.report import blocks
from trainvet.report.blocks import Block, Paragraph, Report, Row, Table, blocks_for
from trainvet.report.terminal import Line, Terminal, more, with_all_hint
from trainvet.report.text.tables import draw_facts, draw_table

_MAX_FINDINGS_OF_A_KIND = 12
_MAX_LINES_OF_A_KIND, _MAX_LINES_OF_EXAMPLES = 24, 12  # without the hints
_MAX_NOT_CHECKED = 12


def to_text(result: Result, width: int | None, shows_all: bool) -> str:
    stdout = Terminal.of(sys.stdout)
    terminal = Terminal(width or stdout.width, False, stdout.unicode, shows_all)
    return "\n".join(map(terminal.paint, draw_result(result, terminal)))


def draw_result(result: Result, terminal: Terminal) -> Iterator[Line]:
    report = blocks.report_of(result)
    findings = _findings(result, report, terminal)
    if report.has_findings_first:
        yield from draw_report(report, terminal, findings)
    else:
        yield from chain(draw_report(report, terminal), findings)
    yield from _verdict(result, terminal)


def draw_report(
    report: Report, terminal: Terminal, after_summary: Iterable[Line] = ()
) -> Iterator[Line]:
    lines = list(terminal.break_lines(report.title, "bold")) if report.has_text_title else []
    lines += chain(_blocks(report.summary, terminal), after_summary)
    yield from lines
    has_started = bool(lines)
    for section in report.sections:
        if terminal.medium not in section.media:
            continue
        body = _blocks(section.blocks, terminal)
        if (first := next(body, None)) is None:
            continue
        if has_started:
            yield []
        has_started = True
        if section.title and section.has_text_title:
            *start, last = terminal.break_lines(section.title, "bold")
            yield from (*start, [*last, (f"  {section.note}", "dim")])
        yield from chain([first], body)


def _blocks(content: Iterable[Block], terminal: Terminal) -> Iterator[Line]:
    for block in blocks_for(terminal.medium, content):
        match block:
            case Paragraph():
                yield from _paragraph(block, terminal)
            case blocks.Names(is_inline=True):
                yield from _inline_names(block, terminal)
            case blocks.Names():
                rows = [Row(name) for name in _folded(block, terminal)]
                table = Table([blocks.Column("")], rows, block.limit)
                yield from draw_table(table, terminal, _blocks)
            case blocks.Omitted():
                yield more(block.total - block.shown, block.noun)
            case blocks.Facts():
                yield from draw_facts(block, terminal, _blocks)
            case Table():
                yield from draw_table(block, terminal, _blocks)
            case blocks.Charts():
                from trainvet.report.text.charts import draw_charts  # most reports have none

                yield from draw_charts(block, terminal)
            case blocks.Tree():  # late imports keep the other commands quick to start
                from trainvet.report.tree.text import draw_tree

                yield from draw_tree(block.outline, block.findings, terminal)
            case blocks.Pictures():
                from trainvet.report.text.pictures import draw_pictures

                yield from draw_pictures(block, terminal)
            case blocks.Tokens():
                from trainvet.report.text.tokens import draw_tokens

                yield from draw_tokens(block, terminal)


def _paragraph(block: Paragraph, terminal: Terminal) -> Iterable[Line]:
    text = " " * block.indent + block.text
    if block.overflow == "break":
        return terminal.break_lines(text, block.style)
    if block.overflow == "cut":
        return [[(text if terminal.shows_all else terminal.cut(text, terminal.width), block.style)]]
    lines = list(terminal.wrap(block.text, block.indent, block.style, block.lead))
    if block.limit and not terminal.shows_all:
        max_lines, size = block.limit
        if len(lines) > max_lines:
            rest = with_all_hint(f"… {size} in all")
            lines[max_lines - 1 :] = terminal.wrap(rest, block.indent, "dim")
    return lines


def _folded(block: blocks.Names, terminal: Terminal) -> Sequence[str]:
    if block.folds and not terminal.shows_all:
        return fold_names(block.names, brief=not block.is_inline)
    return block.names


def _inline_names(block: blocks.Names, terminal: Terminal) -> Iterator[Line]:
    names = _folded(block, terminal)
    if terminal.shows_all or block.limit is None or len(names) <= block.limit:
        text = ", ".join(names)
    else:
        text = with_all_hint(listing(names, block.limit))
    return terminal.wrap(block.prefix + text, block.indent, "dim")


def _findings(result: Result, report: Report, terminal: Terminal) -> Iterator[Line]:
    kinds, folder = stories_by_kind(result.findings).values(), report.folder
    for told in kinds:
        shown = told if terminal.shows_all else _shortened(told, report, len(kinds), terminal)
        yield []
        for story, following in zip(shown, [*shown[1:], None], strict=True):
            finding = story.finding
            yield from _finding(finding, folder, terminal)
            if story.folded or following is None or following.finding.hint != finding.hint:
                prose, *code_lines = finding.hint.split("\n")  # wrapping would break the code
                yield from terminal.wrap(prose, 4, "dim")
                yield from ([(f"  {line}", "")] for line in code_lines)
            if terminal.shows_all:
                for folded in story.folded:
                    yield from _finding(folded, folder, terminal, indent=4)
            elif story.folded:
                yield from terminal.wrap(with_all_hint(f"… {story.summary}"), 4, "dim")
        if rest := len(told) - len(shown):
            yield [*_lead(told[0].finding), (with_all_hint(f"and {rest:,} more"), "")]


def _shortened(
    told: Sequence[Story], report: Report, kinds: int, terminal: Terminal
) -> Sequence[Story]:
    """Where some of a kind are left out, long messages leave room for fewer of them."""
    chosen = examples(told, max(MAX_EXAMPLES // kinds, 1)) if report.sums_up_findings else told
    chosen = terminal.first(chosen, _MAX_FINDINGS_OF_A_KIND)
    if len(chosen) == len(told):
        return told
    max_lines = _MAX_LINES_OF_EXAMPLES if report.sums_up_findings else _MAX_LINES_OF_A_KIND
    lengths = (len(list(_finding(story.finding, report.folder, terminal))) for story in chosen)
    return chosen[: max(bisect_right(list(accumulate(lengths)), max_lines), 1)]


def _finding(finding: Finding, folder: str, terminal: Terminal, indent: int = 0) -> Iterable[Line]:
    where = f"{finding.file.removeprefix(folder)}: " if finding.file else ""
    return terminal.wrap(where + finding.text, indent + 4, "", *_lead(finding, indent))


def _lead(finding: Finding, indent: int = 0) -> list[blocks.Span]:
    severity = finding.severity
    return [(f"{' ' * indent}{severity} ", severity), (f"{finding.code}  ", "bold")]


def _verdict(result: Result, terminal: Terminal) -> Iterator[Line]:
    labels, detail = result._verdict()
    style = next((style for _, style in labels if style != "note"), "good")
    ignored = f" ({result.ignored:,} ignored)" if result.ignored else ""
    lead = f"{', '.join(text for text, _ in labels)}{ignored}. "
    yield []
    yield from terminal.wrap(detail, 2, "", (lead, style))
    not_checked = result.coverage.not_checked
    for text in (shown := terminal.first(not_checked, _MAX_NOT_CHECKED)):
        yield from terminal.wrap(f"Not checked: {text}.", 2, "dim")
    if rest := len(not_checked) - len(shown):
        yield from terminal.wrap(with_all_hint(f"Not checked: {rest:,} more"), 2, "dim")
