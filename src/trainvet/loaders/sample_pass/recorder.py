"""Recording the facts of the samples that a worker loads. Only the report leaves the worker."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from trainvet.core.errors import TrainvetError
from trainvet.findings import Finding, Skipped
from trainvet.loaders.sample_pass.collation import FailedBatch, fails_as_first, group_by_collating
from trainvet.loaders.sample_pass.observations import LoadFailure, NoneSample, Observation
from trainvet.loaders.sample_pass.token_rows import TokenRecorder
from trainvet.loaders.sample_pass.totals import MAX_SLOWEST, PartialTotals, SlowSample
from trainvet.loaders.samples.fields import FieldAccumulator
from trainvet.loaders.samples.leaves import Leaf, fingerprint
from trainvet.loaders.samples.sample import Sample, SampleOptions
from trainvet.loaders.samples.source_files import file_fingerprints, file_of_error, file_of_sample
from trainvet.user_code.tracebacks import Failure

Collate = Callable[[list[Any]], Any]


class _Loaded(NamedTuple):
    index: Any
    item: Any
    leaves: list[Leaf]
    opened: Sequence[str]  # files


class Recorder:
    def __init__(self, options: SampleOptions, dataset: Any = None) -> None:
        """`dataset` is None for a stream."""
        self._options, self._dataset = options, dataset
        counts_words = options.classes.number is not None
        self._fields = FieldAccumulator(of_samples=True, counts_words=counts_words)
        self._batch_fields = FieldAccumulator(of_samples=False, counts_words=counts_words)
        self._tokens = TokenRecorder(options.tokens)
        self.report = PartialTotals()
        self._start_batch()

    def _start_batch(self) -> None:
        self._tokens.end_batch()
        self._batch: list[_Loaded] = []
        self._codes: set[str] = set()  # of the findings in its samples
        self._has_errors = self._has_filler = self._is_unsplit = False

    def _file(self, loaded: _Loaded, leaf: Leaf | None = None) -> str | None:
        return file_of_sample(self._dataset, loaded.index, loaded.leaves, loaded.opened, leaf)

    def add_error(
        self, index: Any, error: BaseException, opened: Sequence[str], is_batch: bool = False
    ) -> None:
        file = file_of_error(error, opened) or self._file(_Loaded(index, None, [], opened))
        fact = LoadFailure("exception", Failure.of(error), "batch" if is_batch else "sample")
        variant = type(error).__name__
        self.report.observations.append(Observation(fact, (index,), file, variant=variant))
        self.report.checked += 1
        self._has_errors = True

    def add_batch_failure(self, indices: tuple[Any, ...], fact: LoadFailure, variant: str) -> None:
        self.report.observations.append(Observation(fact, indices, variant=(fact.stage, variant)))

    def add_unsplit(self, indices: list[Any], counted: int, seconds_each: float) -> None:
        """Count the samples of a batch that cannot be taken apart. It is checked once collated."""
        report = self.report
        report.checked += counted
        report.seconds += counted * seconds_each
        report.samples.extend(indices[:counted])
        report.inputs.extend([0] * counted)
        report.files.extend([0, 0] * counted)
        report.has_unsplit_batches = self._is_unsplit = True
        self._batch = [_Loaded(index, (), [], ()) for index in indices]

    def add(self, index: Any, item: Any, seconds: float, opened: Sequence[str]) -> int:
        """Record and check a sample, and return the fingerprint of its inputs."""
        report = self.report
        report.checked += 1
        report.seconds += seconds
        leaves = [] if item is None else self._leaves(item)
        loaded = _Loaded(index, item, leaves, opened)
        self._fields.add(leaves, counts_classes=True)
        self._tokens.add_sample(index, leaves)
        for observation, leaf in self._run_checks(leaves, (index,), is_batch=False):
            self._codes.add(observation.fact.code)
            report.observations.append(observation._replace(file=self._file(loaded, leaf)))
        report.group_keys.add(len(report.samples), leaves, opened)
        report.samples.append(index)
        report.inputs.append(fingerprint([leaf for leaf in leaves if leaf.role == "input"]))
        report.files.extend(file_fingerprints(opened) if opened else (0, 0))
        if self._dataset is None:
            report.tags.append(fingerprint([leaf for leaf in leaves if leaf.role != "input"]))
        for leaf in leaves:
            leaf.values = None  # It may be the dataset's own memory.
        if len(report.slowest) < MAX_SLOWEST or seconds > report.slowest[-1].seconds:
            report.keep_slowest(SlowSample(index, seconds, self._file(loaded)))
        self._batch.append(loaded)
        return report.inputs[-1]

    def add_filler(self, index: Any, load: Callable[[], Any]) -> None:
        """Load a sample that only fills the batch, and is not checked."""
        try:
            item = load()
            self._batch.append(_Loaded(index, item, self._options.leaves(item)[0], ()))
            self._tokens.add_sample(index, self._batch[-1].leaves, is_filler=True)
            self._has_filler = True
        except Exception:
            self._has_errors = True

    def _leaves(self, item: Any, is_batch: bool = False) -> list[Leaf]:
        try:
            leaves, unread = self._options.leaves(item, is_batch, may_share=True)
        except TrainvetError as error:
            leaves, unread = [], [f"a sample, since {error.message}"]
        for reason in unread:
            self.report.skipped.add(Skipped("values", reason))
        return leaves

    def _run_checks(
        self, leaves: list[Leaf], indices: tuple[Any, ...], is_batch: bool
    ) -> Iterator[tuple[Observation, Leaf | None]]:
        sample = Sample(leaves, self._options, is_batch, [])
        for check in self._options.checks:
            for outcome in check(sample):
                if isinstance(outcome, Finding):
                    sample.findings.append((None, outcome))
                else:
                    self.report.skipped.add(outcome)
        for kind, finding in sample.findings:
            leaf = next((leaf for leaf in leaves if leaf.path == finding.path), None)
            field, variant = leaf.field if leaf else finding.path, (finding.code, finding.severity)
            yield Observation(finding, indices, None, field, variant, kind, is_batch), leaf

    def end_batch(self, collate: Collate | None, *, is_custom: bool = False) -> bool:
        """Collate the samples since the last batch. Return whether all loaded and collated."""
        is_valid = bool(self._batch) and not self._has_errors
        if collate and self._batch:
            collate = partial(_collate_copies, collate) if is_custom else collate
            is_valid &= self._collate(collate, is_custom)
        self._start_batch()
        return is_valid

    def end_fetched_batch(self, collate: Callable[[], Any], *, is_custom: bool) -> bool:
        """As `end_batch`, where the collate function gets something other than the samples."""
        is_valid, start = True, time.perf_counter()
        try:
            batch = collate()
        except Exception as error:
            indices, is_valid = tuple(loaded.index for loaded in self._batch), False
            fact = LoadFailure("exception", Failure.of(error), "collate")
            self.add_batch_failure(indices, fact, type(error).__name__)
        self.report.seconds += time.perf_counter() - start
        if is_valid and (is_custom or self._is_unsplit):
            self._check_batch(batch)
        self._start_batch()
        return is_valid

    def _collate(self, collate: Collate, is_custom: bool) -> bool:
        items, start = [loaded.item for loaded in self._batch], time.perf_counter()
        try:
            batch = collate(list(items))
            sizes = [len(loaded.leaves) for loaded in self._batch]
            # torch takes the first sample's keys, so another order of these could fail.
            if not is_custom and sizes[0] < max(sizes):
                collate([items[sizes.index(max(sizes))], items[0]])
        except Exception as error:
            if len(items) > 1 or not self._has_errors:
                failed = FailedBatch(
                    Failure.of(error),
                    [loaded.index for loaded in self._batch],
                    [self._file(loaded) for loaded in self._batch],
                    [{x.field: (x.dtype, x.shape) for x in s.leaves} for s in self._batch],
                    *group_by_collating(collate, items, is_custom),
                )
                self.report.failed_batches.append(failed)
            return False
        self.report.seconds += time.perf_counter() - start
        for loaded in self._batch:
            if loaded.item is None:
                file = self._file(loaded)
                self.report.observations.append(Observation(NoneSample(), (loaded.index,), file))
            elif not is_custom and (fact := fails_as_first(collate, loaded.item, loaded.leaves)):
                self.report.observations.append(fact.observed(loaded.index, self._file(loaded)))
        if is_custom:
            self._check_batch(batch)
            if all(type(x.item) is int and x.item == x.index for x in self._batch):
                self.report.has_indices_as_samples = True
        return True

    def _check_batch(self, batch: Any) -> None:
        """Record and check the output of a custom collate function."""
        leaves = self._leaves(batch, is_batch=True)
        indices = tuple(loaded.index for loaded in self._batch)
        has_labels = any(leaf.role == "label" for loaded in self._batch for leaf in loaded.leaves)
        self._batch_fields.add(leaves, counts_classes=not has_labels)
        self._tokens.add_batch(indices, leaves)
        for observation, _ in self._run_checks(leaves, indices, is_batch=True):
            # Blame the batch only for what cannot have come from one of its samples.
            is_own = observation.fact.code not in self._codes and not self._has_filler
            if is_own or observation.kind is not None:  # a deferred one is judged later
                self.report.observations.append(observation)

    def finish(self) -> PartialTotals:
        self.report.fields = self._fields.finish()
        self.report.batch_fields = self._batch_fields.finish()
        self.report.tokens = self._tokens.finish()
        return self.report


def _collate_copies(collate: Collate, items: list[Any]) -> Any:
    """Collate shallow copies, since a collate function may pop keys and is tried again."""

    def copied(item: Any) -> Any:
        if type(item) is tuple:
            return tuple(map(copied, item))
        return copy.copy(item) if isinstance(item, dict | list) else item

    return collate(list(map(copied, items)))
