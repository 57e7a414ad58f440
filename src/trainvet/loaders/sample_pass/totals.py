"""The settings of a pass, the facts that a worker reports for one task, and their sum."""

import math
from array import array
from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainvet.core.tree import Path
from trainvet.findings import Skipped
from trainvet.loaders.data_source import DataSource
from trainvet.loaders.sample_pass.collation import FailedBatch, explain
from trainvet.loaders.sample_pass.forking import context_for, holds_connections
from trainvet.loaders.sample_pass.observations import LoadFailure, Observation, ObservationGroup
from trainvet.loaders.samples.fields import Field
from trainvet.loaders.samples.group_keys import GroupKeys
from trainvet.loaders.samples.sample import SampleOptions
from trainvet.tokens.totals import TokenTotals

MAX_SLOWEST = 5
_MAX_FIELDS = 500
_MAX_UNEXPLAINED_BATCHES = 200


class SlowSample(NamedTuple):
    sample: Any
    seconds: float
    file: str | None


@dataclass(kw_only=True)
class _Totals:
    checked: int = 0  # samples, including those that failed
    seconds: float = 0.0  # spent in the user's code
    # For each sample that loaded: its index, and fingerprints of its inputs and of its file.
    samples: MutableSequence[Any] = field(default_factory=list)
    inputs: "array[int]" = field(default_factory=lambda: array("Q"))
    files: "array[int]" = field(default_factory=lambda: array("Q"))  # content and path in turn
    group_keys: GroupKeys = field(default_factory=GroupKeys)
    fields: dict[Path, Field] = field(default_factory=dict)
    batch_fields: dict[Path, Field] = field(default_factory=dict)  # after a custom collate_fn
    tokens: TokenTotals = field(default_factory=TokenTotals)
    failed_batches: list[FailedBatch] = field(default_factory=list)  # not yet explained
    slowest: list[SlowSample] = field(default_factory=list)
    skipped: set[Skipped] = field(default_factory=set)
    valid_batch: list[Any] | None = None  # the indices of a batch that loaded and collated
    is_random: bool = False  # a sample's inputs changed when it was loaded again
    has_random_files: bool = False  # it opened other files then
    has_indices_as_samples: bool = False  # the collate function looks the data up
    has_unsplit_batches: bool = False  # some could not be taken apart into samples

    def keep_slowest(self, *samples: SlowSample) -> None:
        self.slowest = sorted([*self.slowest, *samples], key=lambda s: -s.seconds)[:MAX_SLOWEST]


@dataclass
class PartialTotals(_Totals):
    observations: list[Observation] = field(default_factory=list)
    tags: list[int] = field(default_factory=list)  # of a stream: fingerprints of the non-inputs
    has_ended: bool = False
    is_cut_short: bool = False  # by the deadline

    def shift(self, start: int) -> None:
        """Turn positions in a batch into positions in the stream."""
        for samples in (self.samples, *(batch.samples for batch in self.failed_batches)):
            samples[:] = [start + position for position in samples]
        self.tokens.shift(start)
        self.slowest = [slow._replace(sample=start + slow.sample) for slow in self.slowest]
        self.observations = [
            o._replace(samples=tuple(start + s for s in o.samples)) for o in self.observations
        ]


@dataclass(frozen=True, slots=True)
class PassSettings:
    source: DataSource
    options: SampleOptions
    timeout: float  # for one sample; with 0, samples are read in this process
    may_add_workers: bool = False  # the user has not chosen their number
    fails_in_fork: bool = False  # as an earlier try has shown
    # Of each reader's own CPU time, so that a busy machine reads as much as an idle one.
    max_seconds: float = math.inf
    suspects: Sequence[int] = ()  # indices to read first, of a dataset that is not read in full
    has_options: bool = True  # the command has those of `audit`, so that advice may name them

    def advice(self, text: str) -> str:
        """Return text that names an option of `audit`, if the user can follow it."""
        return text if self.has_options else ""

    @property
    def context(self) -> Any:
        """The multiprocessing context of the workers, or None to read in this process."""
        source = self.source
        data = source.batches if source.loader is None else source.dataset
        if not self.timeout or self.fails_in_fork:
            return None
        if not source.workers and holds_connections(data):
            return None
        return context_for(source.loader)

    @property
    def adds_fork(self) -> bool:
        """Whether samples are read in a forked process, although the loader has no workers."""
        return not self.source.workers and self.context is not None

    @property
    def processes(self) -> int:
        return max(self.source.workers, 1) if self.timeout else 1

    @property
    def tries_workers(self) -> bool:
        """Whether a dataset without a loader is also tried with workers."""
        return self.may_add_workers and self.source.is_wrapped and self.context is not None


@dataclass(kw_only=True)
class SamplePass(_Totals):
    """All that one pass found. Only the arrays grow with the data."""

    settings: PassSettings
    samples: MutableSequence[Any] = field(default_factory=lambda: array("q"))
    total: int | None = None  # the number of samples in an epoch
    follows_sampler: bool = False  # which may miss some of the dataset
    is_complete: bool = False
    stop_reason: str | None = None  # if failures ended it early
    deadline: float = math.inf  # by time.monotonic, for samples that wait and do not compute
    # Only for a stream: each sample's worker, each worker's first tags, and what drop_last drops.
    worker_ids: "array[int]" = field(default_factory=lambda: array("H"))
    tags: dict[int, list[int]] = field(default_factory=dict)
    dropped: int = 0
    _groups: dict[tuple[Any, ...], ObservationGroup] = field(default_factory=dict)

    @property
    def source(self) -> DataSource:
        return self.settings.source

    @property
    def all_fields(self) -> list[Field]:
        return [*self.fields.values(), *self.batch_fields.values()]

    @property
    def input_fields(self) -> list[Field]:
        return [field for field in self.fields.values() if field.role == "input"]

    @property
    def seconds_per_sample(self) -> float:
        return self.seconds / max(len(self.inputs), 1)

    def samples_within(self, seconds: float, least: int, most: int) -> int:
        """Return how many samples load in this time, within these bounds."""
        return max(least, min(most, int(seconds / (self.seconds_per_sample + 1e-9))))

    def spread_indices(self, number: int) -> list[Any]:
        """Return up to this many indices that are known to load, from all over the pass."""
        samples = self.samples
        if isinstance(samples, list):  # They are not numbers, and only stand for what was drawn.
            return (self.valid_batch or [])[:number]
        number = min(number, len(samples))
        return list(dict.fromkeys(samples[n * len(samples) // number] for n in range(number)))

    @property
    def has_crashed(self) -> bool:
        """Whether a worker crashed or hung, so that reading in this process is unsafe."""
        return any(group.first.fact.cause != "exception" for group in self.groups(LoadFailure))

    @property
    def distinct(self) -> int:
        """The number of different samples that loaded."""
        import numpy as np

        return len(set(self.samples) if isinstance(self.samples, list) else np.unique(self.samples))

    @property
    def drawn_of_dataset(self) -> int | None:
        """How many samples a whole epoch drew, or None if that is all of them or not known."""
        if not (self.is_complete and self.follows_sampler):
            return None
        drawn = self.distinct + self.checked - len(self.inputs)
        return drawn if drawn < (self.source.dataset_len or 0) else None

    def groups(self, kind: object, field: Field | None = None) -> list[ObservationGroup]:
        """Return the groups of observations of one kind, in one field or in all."""
        groups = [group for key, group in self._groups.items() if key[0] == kind]
        groups.sort(key=lambda group: repr(group.first.field))
        return [group for group in groups if field is None or group.first.field == field.path]

    def observe(self, observation: Observation) -> None:
        key = (observation.kind or type(observation.fact), observation.field, observation.variant)
        self._groups.setdefault(key, ObservationGroup(observation)).add(observation)

    def add(self, report: PartialTotals) -> None:
        self.checked += report.checked
        self.seconds += report.seconds
        if isinstance(self.samples, array) and not all(type(s) is int for s in report.samples):
            self.samples = list(self.samples)
        self.samples.extend(report.samples)
        if self.files or any(report.files):
            # Zeros for the earlier samples, none of which had a file.
            self.files.frombytes(bytes(8 * (2 * len(self.inputs) - len(self.files))))
            self.files += report.files
        self.group_keys.extend(report.group_keys, len(self.inputs), len(report.inputs))
        self.inputs += report.inputs
        self._merge_fields(self.fields, report.fields)
        self._merge_fields(self.batch_fields, report.batch_fields)
        self.tokens.merge(report.tokens)
        for observation in report.observations:
            self.observe(observation)
        self.failed_batches += report.failed_batches
        if len(self.failed_batches) > _MAX_UNEXPLAINED_BATCHES:
            self.explain_failed_batches()
        self.keep_slowest(*report.slowest)
        if len(self.skipped) < _MAX_FIELDS:
            self.skipped |= report.skipped
        self.valid_batch = self.valid_batch or report.valid_batch
        self.is_random |= report.is_random
        self.has_random_files |= report.has_random_files
        self.has_indices_as_samples |= report.has_indices_as_samples
        self.has_unsplit_batches |= report.has_unsplit_batches

    def _merge_fields(self, into: dict[Path, Field], fields: dict[Path, Field]) -> None:
        for path, new in fields.items():
            if path in into:
                into[path].merge(new)
            elif len(into) < _MAX_FIELDS:
                into[path] = new
            else:
                reason = f"statistics of more than the first {_MAX_FIELDS} fields"
                self.skipped.add(Skipped("values", reason))

    def explain_failed_batches(self) -> None:
        """Record which samples spoil each failed batch. Call it late, to know more shapes."""
        for batch in self.failed_batches:
            for observation in explain(batch, self.fields):
                self.observe(observation)
        self.failed_batches.clear()
