"""Writes docs/findings.md from the catalogue. A test fails while the page is out of date."""

from pathlib import Path

from trainvet.findings import SEVERITIES, FindingType
from trainvet.findings.catalogue import groups

PAGE = Path(__file__).parent.parent / "docs" / "findings.md"
INTRODUCTION = """\
<!-- Written by scripts/make_findings_page.py from src/trainvet/checks. Edit it there. -->
# Findings

An **error** is certainly wrong, a **warning** is probably wrong, and a **note** is worth knowing. A
healthy file or loader gets no error and no warning. `--ignore CODE` or `--ignore CODE:GLOB` leaves
one out.
"""


def row(entry: FindingType) -> str:
    exceptions = [
        f"{'An' if severity == 'error' else 'A'} **{severity}** if {condition}."
        for severity in SEVERITIES
        if (condition := getattr(entry, severity))
    ]
    cells = (f"`{entry.code}`", entry.severity, " ".join([entry.cause, *exceptions]), entry.cure)
    # A cure is also a hint, and so is not written as Markdown.
    return f"| {' | '.join(cells)} |".replace("__", r"\_\_")


def page() -> str:
    lines, listed = [INTRODUCTION], set()
    for group in groups():
        lines += [f"## {group.title}", "", "| code | severity | cause | cure |", "| --- " * 4 + "|"]
        # A group may also report the findings of an earlier one.
        lines += [*(row(entry) for entry in group.types if entry not in listed), ""]
        listed.update(group.types)
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
