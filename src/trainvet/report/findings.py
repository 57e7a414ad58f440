"""The end of every report: findings, what was not checked, and the verdict."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from trainvet.core.text import count
from trainvet.findings.finding import SEVERITIES, Finding
from trainvet.findings.result import Result
from trainvet.report.terminal import Line, Terminal

_MOST_OF_A_KIND = 12


def by_kind(result: Result) -> dict[tuple[str, str], list[Finding]]:
    """By severity and code."""
    kinds: dict[tuple[str, str], list[Finding]] = {}
    for finding in result.findings:
        kinds.setdefault((finding.severity, finding.code), []).append(finding)
    return kinds


def tally_of(result: Result) -> list[tuple[str, str]]:
    """Each severity that occurs, the gravest first, with its count in words."""
    counts = Counter(finding.severity for finding in result.findings)
    return [(name, count(counts[name], name)) for name in SEVERITIES if counts[name]]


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


def draw_verdict(result: Result, terminal: Terminal, checked: str = "") -> Iterator[Line]:
    counts = tally_of(result)
    tally = ", ".join(text for _, text in counts)
    style = next((severity for severity, _ in counts if severity != "note"), "good")
    ignored = f" ({result.ignored:,} ignored)" if result.ignored else ""
    yield []
    yield from terminal.wrap(checked, 2, lead=[(f"{tally or 'No findings'}{ignored}. ", style)])
    yield from draw_skipped(result, terminal)


def draw_skipped(result: Result, terminal: Terminal) -> Iterator[Line]:
    for text in skipped_texts(result):
        yield from terminal.wrap(f"Not checked: {text}.", 2, "dim")


def skipped_texts(result: Result) -> list[str]:
    """Checks that were left out for one reason share a line."""
    checks: dict[str, dict[str, None]] = {}
    for entry in result.skipped:
        checks.setdefault(entry.reason, {})[entry.check] = None
    return [f"{', '.join(names)} ({reason})" for reason, names in checks.items()]
