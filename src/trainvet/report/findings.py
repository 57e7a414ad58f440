"""The end of every report: findings, what was not checked, and the verdict."""

from __future__ import annotations

from collections.abc import Iterator

from trainvet.findings.finding import Finding
from trainvet.findings.result import Result
from trainvet.report.terminal import Line, Terminal

_MOST_OF_A_KIND = 12


def by_kind(result: Result) -> dict[tuple[str, str], list[Finding]]:
    """By severity and code."""
    kinds: dict[tuple[str, str], list[Finding]] = {}
    for finding in result.findings:
        kinds.setdefault((finding.severity, finding.code), []).append(finding)
    return kinds


def draw_findings(result: Result, terminal: Terminal) -> Iterator[Line]:
    for (severity, code), findings in by_kind(result).items():
        shown = findings if terminal.shows_all else findings[:_MOST_OF_A_KIND]
        yield []
        for finding, following in zip(shown, [*shown[1:], None], strict=True):
            text = f"{finding.file}: {finding.text}" if finding.file else finding.text
            yield from terminal.wrap(
                text, 4, lead=[(f"{severity} ", severity), (f"{code}  ", "bold")]
            )
            if following is None or following.hint != finding.hint:
                yield from _hint(finding.hint, terminal)
        if rest := len(findings) - len(shown):
            yield [
                (f"{severity} ", severity),
                (f"{code}  ", "bold"),
                (f"and {rest:,} more (--all)", ""),
            ]


def _hint(hint: str, terminal: Terminal) -> Iterator[Line]:
    """Lines after the first are code, which wrapping would break."""
    prose, *code = hint.split("\n")
    yield from terminal.wrap(prose, 4, "dim")
    for line in code:
        yield [(f"  {line}", "")]


def draw_verdict(result: Result, terminal: Terminal) -> Iterator[Line]:
    labels, detail = result._verdict()
    style = next((style for _, style in labels if style != "note"), "good")
    ignored = f" ({result.ignored:,} ignored)" if result.ignored else ""
    lead = f"{', '.join(text for text, _ in labels)}{ignored}. "
    yield []
    yield from terminal.wrap(detail, 2, lead=[(lead, style)])
    for text in result.coverage.not_checked:
        yield from terminal.wrap(f"Not checked: {text}.", 2, "dim")
