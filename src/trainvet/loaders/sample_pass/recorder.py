"""Examining the samples of some batches. It runs in a worker, and only its report leaves."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from trainvet.checks.data import values
from trainvet.conventions.frameworks.framework import Classes
from trainvet.core.errors import TrainvetError
from trainvet.core.paths import Globs, path_text
from trainvet.loaders.fields import Field, FieldAccumulator
from trainvet.loaders.leaves import Leaf, fingerprint, leaves_of
from trainvet.loaders.roles import assign_roles, force_role, rename_slots
from trainvet.loaders.sample_pass.collation import Clash, Member, diagnose
from trainvet.loaders.sample_pass.observations import Fault
from trainvet.loaders.sample_pass.source_files import file_fingerprints, file_of_leaf
from trainvet.user_code.tracebacks import Failure

MOST_SLOWEST = 5


@dataclass(frozen=True, slots=True)
class SampleOptions:
    """How samples are to be read and judged."""

    classes: Classes
    names: Sequence[str] = ()
    labels: Globs | None = None
    inputs: Globs | None = None

    def leaves(self, sample: Any) -> tuple[list[Leaf], list[str]]:
        leaves, unread = leaves_of(sample)
        assign_roles(leaves)
        if isinstance(sample, tuple | list) and len(sample) == len(self.names):
            rename_slots(leaves, self.names)
        if self.inputs:
            force_role(leaves, self.inputs, "input")
        if self.labels:
            force_role(leaves, self.labels, "label")
        return leaves, unread


@dataclass(slots=True)
class Report:
    tried: int = 0
    samples: list[Any] = field(default_factory=list)  # those that loaded, and for each:
    inputs: list[int] = field(default_factory=list)  # the fingerprint of its inputs,
    tags: list[int] = field(default_factory=list)  # and of all else, for a stream
    files: list[tuple[int, int]] = field(default_factory=list)  # and of its file
    fields: list[Field] = field(default_factory=list)
    batch_fields: list[Field] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    clashes: list[Clash] = field(default_factory=list)
    slowest: list[tuple[float, int, Any, str | None]] = field(default_factory=list)
    seconds: float = 0.0  # spent in the user's code
    unread: set[str] = field(default_factory=set)
    valid_batch: list[Any] | None = None
    is_random: bool = False
    has_ended: bool = False


class Recorder:
    def __init__(
        self, rules: SampleOptions, listed_file: Callable[[Any], str | None] | None
    ) -> None:
        """`listed_file` is None for a stream."""
        self._rules, self._listed_file = rules, listed_file
        self._tally, self._batch_tally = FieldAccumulator(), FieldAccumulator()
        self._items: list[Any] = []
        self._seen: list[tuple[Any, list[Leaf], Sequence[str]]] = []
        self._codes: set[str] = set()  # of the faults in the current batch
        self.report = Report()

    def _file(
        self, sample: Any, leaf: Leaf | None, leaves: list[Leaf], opened: Sequence[str]
    ) -> str | None:
        if found := file_of_leaf(leaf, leaves, opened):
            return found
        return self._listed_file(sample) if self._listed_file and not opened else None

    def failed(self, sample: Any, error: BaseException, opened: Sequence[str]) -> None:
        failure, named = Failure.of(error), getattr(error, "filename", None)
        file = named if isinstance(named, str) else self._file(sample, None, [], opened[-1:])
        self.report.tried += 1
        self._codes.add("sample-error")
        self.report.faults.append(sample_error((sample,), failure, file))

    def add(self, sample: Any, item: Any, seconds: float, opened: Sequence[str]) -> int:
        """Returns the fingerprint of its inputs."""
        report = self.report
        report.tried += 1
        report.seconds += seconds
        try:
            leaves, unread = ([], []) if item is None else self._rules.leaves(item)
        except TrainvetError as error:
            leaves, unread = [], [f"a sample, since {error.message}"]
        report.unread.update(unread)
        for leaf in leaves:
            for fault in self._faults(leaf, self._tally, checks_labels=True):
                self._codes.add(fault.code)
                file = self._file(sample, leaf, leaves, opened)
                report.faults.append(fault._replace(samples=(sample,), file=file))
        report.samples.append(sample)
        report.inputs.append(fingerprint([leaf for leaf in leaves if leaf.role == "input"]))
        report.files.append(file_fingerprints(opened) if opened else (0, 0))
        if self._listed_file is None:
            report.tags.append(fingerprint([leaf for leaf in leaves if leaf.role != "input"]))
        for leaf in leaves:
            leaf.values = None  # a copy, which need not last until the batch is full
        if len(report.slowest) < MOST_SLOWEST or seconds > report.slowest[0][0]:
            entry = (seconds, report.tried, sample, self._file(sample, None, leaves, opened))
            report.slowest = sorted([*report.slowest, entry])[-MOST_SLOWEST:]
        self._items.append(item)
        self._seen.append((sample, leaves, opened))
        return report.inputs[-1]

    def accompany(self, sample: Any, get: Callable[[], Any]) -> None:
        """A sample that only fills the batch."""
        try:
            item = get()
            self._seen.append((sample, self._rules.leaves(item)[0], ()))
        except Exception:
            self._codes.add("sample-error")
            return
        self._items.append(item)
        self._codes |= {"nan", "inf"}  # any in the batch may be its own

    def _faults(self, leaf: Leaf, tally: FieldAccumulator, *, checks_labels: bool) -> list[Fault]:
        faults = list(values.non_finite_faults(leaf)) if tally.add(leaf) else []
        if leaf.unread and leaf.unread.code:
            fault = sample_error((), Failure(leaf.unread.reason, ()), None)
            faults.append(
                fault._replace(text=f"is unreadable: {leaf.unread.reason}", path=leaf.path)
            )
        elif leaf.unread:
            self.report.unread.add(f"{path_text(leaf.field)}: {leaf.unread.reason}")
        if leaf.role == "label" and checks_labels and (counts := values.class_counts(leaf)):
            tally.count_classes(leaf, counts)
            faults += filter(None, [values.label_fault(leaf, counts, self._rules.classes)])
        return faults

    def end_batch(
        self, collate: Callable[[list[Any]], Any] | None, *, is_custom: bool = False
    ) -> bool:
        """Whether the batch was made from all of its samples."""
        items, seen, codes = self._items, self._seen, self._codes
        self._items, self._seen, self._codes = [], [], set()
        is_integer = "sample-error" not in codes
        if collate is None or not items:
            return is_integer and bool(items)
        collate = partial(_on_copies, collate) if is_custom else collate
        start = time.perf_counter()
        try:
            batch = collate(list(items))
            sizes = [len(leaves) for _, leaves, _ in seen]
            # torch takes the first sample's keys, so another order of these could fail.
            if not is_custom and sizes[0] < max(sizes):
                collate([items[sizes.index(max(sizes))], items[0]])
        except Exception as error:
            members = [
                Member(
                    sample,
                    self._file(sample, None, leaves, opened),
                    {x.field: (x.dtype, x.shape) for x in leaves},
                )
                for sample, leaves, opened in seen
            ]
            if is_integer or len(items) > 1:
                self.report.clashes.append(diagnose(collate, items, members, Failure.of(error)))
            return False
        self.report.seconds += time.perf_counter() - start
        for item, (sample, _, opened) in zip(items, seen, strict=True):
            if item is None:
                text = "is None, and the collate function lets it pass"
                hint = "If it stands for a sample that failed to load, that sample is never used."
                file = self._file(sample, None, [], opened[-1:])
                self.report.faults.append(
                    Fault("dropped-samples", "warning", (sample,), text, hint, file=file)
                )
        if is_custom:
            has_labels = any(leaf.role == "label" for _, leaves, _ in seen for leaf in leaves)
            self._examine_batch(batch, tuple(sample for sample, _, _ in seen), codes, has_labels)
        return is_integer

    def _examine_batch(
        self, batch: Any, samples: tuple[Any, ...], known: set[str], has_labels: bool
    ) -> None:
        """A collate function may compute anything: tokens, labels, normalised images."""
        leaves, unread = self._rules.leaves(batch)
        self.report.unread.update(unread)
        for leaf in leaves:
            for fault in self._faults(leaf, self._batch_tally, checks_labels=not has_labels):
                if fault.code not in known:
                    text = f"make a batch that {fault.text}"
                    self.report.faults.append(fault._replace(samples=samples, text=text))

    def finish(self) -> Report:
        self.report.fields = self._tally.fields()
        self.report.batch_fields = self._batch_tally.fields()
        return self.report


def _on_copies(collate: Callable[[list[Any]], Any], items: list[Any]) -> Any:
    """A collate function may pop keys, and the samples are needed again if it fails."""

    def copied(item: Any) -> Any:
        if type(item) is tuple:
            return tuple(map(copied, item))
        return copy.copy(item) if isinstance(item, dict | list) else item

    return collate(list(map(copied, items)))


def sample_error(samples: tuple[Any, ...], failure: Failure, file: str | None) -> Fault:
    hint = failure.hint("Training stops when it gets there. Mend the sample, or leave it out.")
    return Fault(
        "sample-error",
        "error",
        samples,
        f"raised {failure.text}",
        hint,
        file=file,
        kind=failure.text.partition(":")[0],
    )
