"""What a pass over the data found, merged from the reports of its workers."""

from __future__ import annotations

from array import array
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from typing import Any

from trainvet.core.tree import Path
from trainvet.loaders.fields import MAX_FIELDS, Field, merge_fields
from trainvet.loaders.sample_pass import collation
from trainvet.loaders.sample_pass.observations import Fault, Ledger
from trainvet.loaders.sample_pass.recorder import MOST_SLOWEST, Report
from trainvet.loaders.sample_pass.workers import COLLATING, STARTING, WorkerFailure

_MOST_CLASHES_HELD = 200
_HINTS = {
    "worker-crash": "A DataLoader only says that a worker exited. Mend or remove the sample.",
    "timeout": "Training would hang there. If it is only slow, raise --timeout.",
}


@dataclass(slots=True)
class SamplePass:
    """All that one pass found. Only the arrays grow with the data."""

    checked: int = 0
    total: int | None = None
    how: str = "the first of the stream"
    is_drawn: bool = False  # by a sampler that may miss some of the dataset
    is_complete: bool = False
    samples: MutableSequence[Any] = field(default_factory=lambda: array("q"))
    inputs: array[int] = field(default_factory=lambda: array("Q"))
    files: array[int] = field(default_factory=lambda: array("Q"))  # content and path, if any
    readers: array[int] = field(default_factory=lambda: array("H"))  # of a stream: whose each is
    tags: dict[int, list[int]] = field(default_factory=dict)  # of a stream: each worker's first
    fields: dict[Path, Field] = field(default_factory=dict)
    batch_fields: dict[Path, Field] = field(default_factory=dict)
    ledger: Ledger = field(default_factory=Ledger)
    clashes: list[collation.Clash] = field(default_factory=list)
    slowest: list[tuple[float, Any, str | None]] = field(default_factory=list)
    seconds: float = 0.0
    unread: set[str] = field(default_factory=set)
    valid_batch: list[Any] | None = None
    is_random: bool = False
    dropped: int = 0  # by drop_last, at the end of a stream
    cut_short: str | None = None

    def take(self, report: Report) -> None:
        self.checked += report.tried
        self.seconds += report.seconds
        if isinstance(self.samples, array) and not all(type(s) is int for s in report.samples):
            self.samples = list(self.samples)
        self.samples.extend(report.samples)
        if self.files or any(content for content, _ in report.files):
            # Zeros for the earlier samples, none of which had a file.
            self.files.frombytes(bytes(8 * (2 * len(self.inputs) - len(self.files))))
            self.files.extend(number for pair in report.files for number in pair)
        self.inputs.extend(report.inputs)
        fit = (
            merge_fields(self.fields, report.fields),
            merge_fields(self.batch_fields, report.batch_fields),
        )
        if not all(fit):
            self.unread.add(f"statistics of more than the first {MAX_FIELDS} fields")
        for fault in report.faults:
            self.ledger.add(fault)
        self.clashes += report.clashes
        if len(self.clashes) > _MOST_CLASHES_HELD:
            self.settle_clashes()
        slow = [(seconds, sample, file) for seconds, _, sample, file in report.slowest]
        self.slowest = sorted([*self.slowest, *slow], key=lambda s: -s[0])[:MOST_SLOWEST]
        if len(self.unread) < MAX_FIELDS:
            self.unread |= report.unread
        self.valid_batch = self.valid_batch or report.valid_batch
        self.is_random |= report.is_random

    @property
    def seconds_per_sample(self) -> float:
        return self.seconds / max(len(self.inputs), 1)

    @property
    def distinct(self) -> int:
        """How many different samples loaded."""
        import numpy as np

        return len(set(self.samples) if isinstance(self.samples, list) else np.unique(self.samples))

    def settle_clashes(self) -> None:
        """As late as can be, when most is known of which shapes are usual."""
        for clash in self.clashes:
            for fault in collation.faults_of(clash, self.fields):
                self.ledger.add(fault)
        self.clashes.clear()

    def lose(self, lost: WorkerFailure, samples: tuple[Any, ...], file: str | None) -> None:
        doing = {STARTING: "starting a worker ", COLLATING: "were being collated when that "}
        text = doing.get(lost.position, "") + lost.failure.text
        hint = lost.failure.hint(_HINTS[lost.code])
        self.ledger.add(Fault(lost.code, "error", samples, text, hint, file=lost.file or file))
        self.checked += lost.position >= 0
