"""What went wrong with single samples, gathered in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainvet.core.text import count, listing
from trainvet.core.tree import Path
from trainvet.findings.finding import Finding, Severity

MOST_SAMPLES_LISTED = 10_000
_MOST_TOLD_APART = {"sample-error": 1000, "worker-crash": 1000, "timeout": 1000}
_USUALLY_TOLD_APART = 20


class Fault(NamedTuple):
    code: str
    severity: Severity
    samples: tuple[Any, ...]
    text: str  # completes "sample 3 ..."
    hint: str
    path: Path | None = None
    file: str | None = None
    first: tuple[int, ...] | None = None
    field: Path | None = None  # by which faults are grouped, with `kind`
    kind: str = ""

    def finding(self) -> Finding:
        message = f"{sample_names(self.samples)} {self.text}".strip()
        return Finding(
            self.code,
            self.severity,
            message,
            self.hint,
            self.path,
            self.file,
            self.first,
            self.samples,
        )


def sample_names(samples: tuple[Any, ...]) -> str:
    noun = "" if not samples else "sample " if len(samples) == 1 else "samples "
    return noun + listing([str(sample) for sample in samples], 8)


def in_order(samples: Any) -> tuple[Any, ...]:
    try:
        return tuple(sorted(set(samples)))
    except TypeError:
        return tuple(samples)


@dataclass(slots=True)
class _Group:
    faults: list[Fault] = field(default_factory=list)
    samples: dict[Any, None] = field(default_factory=dict)
    total: int = 0


class Ledger:
    def __init__(self) -> None:
        self._groups: dict[tuple[str, str, Path | None, str], _Group] = {}

    def add(self, fault: Fault) -> None:
        group = self._groups.setdefault(
            (fault.code, fault.severity, fault.field, fault.kind), _Group()
        )
        new = [sample for sample in fault.samples if sample not in group.samples]
        if group.faults and not new:  # drawn again, or in another item of the same list
            return
        group.total += len(new)
        group.samples.update(dict.fromkeys(new[: MOST_SAMPLES_LISTED - len(group.samples)]))
        if len(group.faults) <= _MOST_TOLD_APART.get(fault.code, _USUALLY_TOLD_APART):
            group.faults.append(fault)

    @property
    def stops_training(self) -> bool:
        return any(key[0] in (*_MOST_TOLD_APART, "collate-error") for key in self._groups)

    def count(self, code: str, field: Path | None, kind: str) -> int:
        """How many samples have this fault."""
        return sum(
            g.total for k, g in self._groups.items() if (k[0], *k[2:]) == (code, field, kind)
        )

    def forget(self, code: str, field: Path | None, kind: str) -> int:
        """Returns how many samples had it."""
        total = self.count(code, field, kind)
        self._groups = {
            k: g for k, g in self._groups.items() if (k[0], *k[2:]) != (code, field, kind)
        }
        return total

    def findings(self, checked: int) -> Iterator[Finding]:
        for group in sorted(self._groups.values(), key=lambda g: repr(g.faults[0].field)):
            ranks = {sample: rank for rank, sample in enumerate(in_order(group.samples))}
            faults = sorted(
                group.faults, key=lambda f: min((ranks.get(s, 0) for s in f.samples), default=0)
            )
            first = faults[0]
            if len(faults) <= _MOST_TOLD_APART.get(first.code, _USUALLY_TOLD_APART):
                yield from (fault.finding() for fault in faults)
                continue
            source = f" ({first.file})" if first.file else ""
            example = f"{sample_names(first.samples)}{source} {first.text}"
            message = f"in {group.total:,} of {count(checked, 'sample')}. For example, {example}"
            yield Finding(
                first.code, first.severity, message, first.hint, first.field, samples=tuple(ranks)
            )
