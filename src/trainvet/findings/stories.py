"""Telling one event once: findings are folded under the one that explains them.

A check marks a consequence with `finding.under(cause)`. It stays a finding like any other, for
`--ignore`, the exit status and the JSON. It is folded only while its cause is in the same report
and is at least as severe, so that folding never hides the worst.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from trainvet.core.text import count, listing
from trainvet.findings.finding import SEVERITIES, Finding

MAX_EXAMPLES = 3


def causes_of(findings: Sequence[Finding]) -> list[int | None]:
    """Return for each finding the position of the one that it is folded under, if any."""
    if all(finding._part_of is None for finding in findings):
        return [None] * len(findings)
    positions = {f._identity: n for n, f in reversed(list(enumerate(findings)))}

    def first_cause(own: int) -> int | None:
        chain = [own]
        while (cause := positions.get(findings[chain[-1]]._part_of)) is not None:
            if cause in chain:
                return None
            before, after = (SEVERITIES.index(findings[n].severity) for n in (cause, chain[-1]))
            if before > after:
                break
            chain.append(cause)
        return chain[-1] if chain[1:] else None

    return [first_cause(n) for n in range(len(findings))]


class Story(NamedTuple):
    finding: Finding
    folded: list[Finding]

    @property
    def summary(self) -> str:
        """Such as "5 findings are part of this: nan (4), inf"."""
        counts = Counter(finding.code for finding in self.folded)
        codes = [code if n == 1 else f"{code} ({n:,})" for code, n in counts.items()]
        verb = "are" if self.folded[1:] else "is"
        return f"{count(len(self.folded), 'more finding')} {verb} part of this: {listing(codes)}"


def stories(findings: Sequence[Finding]) -> list[Story]:
    """Return the findings that are told in their own right, each with those folded under it."""
    causes = causes_of(findings)
    told = {n: Story(findings[n], []) for n, cause in enumerate(causes) if cause is None}
    for finding, cause in zip(findings, causes, strict=True):
        if cause is not None:
            told[cause].folded.append(finding)
    return list(told.values())


def stories_by_kind(findings: Sequence[Finding]) -> dict[tuple[str, str], list[Story]]:
    """Group them by severity and code, in the order in which each kind first occurs."""
    kinds: dict[tuple[str, str], list[Story]] = {}
    for story in stories(findings):
        kinds.setdefault((story.finding.severity, story.finding.code), []).append(story)
    return kinds


def examples(told: Sequence[Story], limit: int = MAX_EXAMPLES) -> Sequence[Story]:
    """Choose among many of a kind: those about a whole file, and the first with each other hint."""
    if len(told) <= limit + 1:
        return told
    chosen: list[Story] = []
    for story in told:
        hints = (other.finding.hint for other in chosen)
        is_new = len(chosen) < limit and not any(h.startswith(story.finding.hint) for h in hints)
        if is_new or story.finding.path is None:
            chosen.append(story)
    return chosen
