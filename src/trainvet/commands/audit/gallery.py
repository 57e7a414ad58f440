"""The samples with findings, for the page: as pictures, or by their files if they have none."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from trainvet.checks.data.duplicates import DUPLICATES
from trainvet.checks.data.leaks import LEAK
from trainvet.commands.audit.pictured import Group, PicturedSample
from trainvet.commands.audit.run import AuditResult
from trainvet.conventions.field_roles import field_text
from trainvet.core.text import count
from trainvet.findings import Finding
from trainvet.pictures.sheets import Panel
from trainvet.report.blocks import Block, Column, Paragraph, Pictures, Row, Table
from trainvet.report.thumbnails import sample_thumbnails

_CODE_NAMES = {"nan": "NaN", "inf": "Inf"}


class _Picture(NamedTuple):
    panel: Panel
    key: Hashable
    title: str
    file: str | None


def flagged_samples(result: AuditResult) -> Iterator[Block]:
    cards: list[list[_Picture]] = []
    rows: list[Row] = []
    shown: set[str] = set()
    for group in result.pictured:
        own = [f for f in result.findings if group[0].sample in (f.samples or ())]
        if found := list(_cards(group, own)):
            cards += found
        elif len(group) > 1 and any(member.file for member in group):
            rows += _file_rows(group)
        else:
            continue
        shown |= {repr(member.sample) for member in group if member.split is None}
    if shown and len(shown) < result.flagged_samples:
        total = count(result.flagged_samples, "sample")
        text = f"Showing {len(shown):,} of the {total} that the findings name."
        yield Paragraph(f"{text} `--json` lists the others.", "dim")
    if cards:
        yield _gallery(cards)
    yield Table([Column("sample"), Column("file")], rows)


def _cards(group: Group, findings: Sequence[Finding]) -> Iterator[list[_Picture]]:
    """Yield a card for each field. Copies share theirs."""
    first, flagged = group[0], [f.path for f in findings if f.path]
    key = ("code", _pair_code(group)) if len(group) > 1 else ("sample", first.sample)
    problems = ", ".join(dict.fromkeys(_CODE_NAMES.get(f.code, f.code) for f in findings))
    by_field = zip(
        *(sample_thumbnails(member.arrays, flagged, member.known) for member in group), strict=False
    )
    for panels in by_field:
        card = []
        for member, panel in zip(group, panels, strict=True):
            field, what = field_text(panel.path) or panel.name, _relation(member, group) or problems
            card.append(_Picture(panel, key, f"{_name(member)}, {field}: {what}", member.file))
        yield card


def _gallery(cards: Sequence[Sequence[_Picture]]) -> Pictures:
    panels, keys, titles, files = zip(*(picture for card in cards for picture in card), strict=True)
    numbers = iter(range(len(panels)))
    indices = [[next(numbers) for _ in card] for card in cards]
    return Pictures(panels, keys, titles, files=files, cards=indices)


def _file_rows(group: Group) -> Iterator[Row]:
    for member in group:
        label = f"{_name(member)}: {_relation(member, group)}"
        yield Row(label, text=member.file or "", key=("code", _pair_code(group)))


def _pair_code(group: Group) -> str:
    return DUPLICATES.code if group[-1].split is None else LEAK.code


def _name(member: PicturedSample, noun: str = "Sample") -> str:
    return f"{noun} {member.sample}" if member.split is None else f"{member.split}[{member.sample}]"


def _relation(member: PicturedSample, group: Group) -> str:
    if len(group) == 1:
        return ""
    twin = group[1] if member is group[0] else group[0]
    return f"{'leak, ' if _pair_code(group) == LEAK.code else ''}same as {_name(twin, 'sample')}"
