"""A loader with what its pass and the experiments on it have shown."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

from trainvet.core.tree import Path
from trainvet.loaders.data_source import DataSource
from trainvet.loaders.leaks.overlap import (
    NO_OVERLAP,
    Duplicates,
    Overlap,
    find_duplicates,
    find_overlap,
    has_file_per_sample,
    ways_to_compare,
)
from trainvet.loaders.probes.epochs import Probe, probe_copy, probe_stream
from trainvet.loaders.probes.rereads import Rereads, read_again
from trainvet.loaders.sample_pass.driver import run_pass
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.loaders.samplers import samplers_restored
from trainvet.loaders.wrappers import changer_of_batches, is_running, length

TRIAL_WORKERS = 2
_TRIAL_SAMPLES = 200


@dataclass
class ProbedLoader:
    source: DataSource
    sample_pass: SamplePass
    repeats_order: bool = False  # it shuffles for training, but in the same way in each epoch
    was_order_repeated: bool | None = None  # in the epochs of a script, where they were seen
    meets_batch_norm: bool | None = None  # whether a script trains such a layer on every batch
    probe: Probe | None = None  # None without a DataLoader, or if its samples fail
    # A dataset without a loader is also tried with workers: a probe if indexed, or else a pass.
    probe_with_workers: Probe | None = None
    pass_with_workers: SamplePass | None = None
    # What a wrapper or a subclass really yields, if it may differ from the collated samples.
    output: SamplePass | None = None

    @property
    def random_fields(self) -> tuple[Path, ...] | None:
        """The fields that change when a sample is loaded again, or None if that is not known."""
        if self.source.is_indexed and self.probe and not self.probe.error:
            return tuple(path for path in self.probe.random_fields if not self.is_mutated(path))
        return None

    @cached_property
    def rereads(self) -> Rereads | None:
        """What repeated reads showed, or None if its samples could not be read again."""
        is_sound_stream = self.source.is_stream and self.probe and not self.probe.error
        return read_again(self.sample_pass) if self.source.is_indexed or is_sound_stream else None

    def is_mutated(self, path: Path) -> bool:
        """Whether a field of a batch may change because reading changes what the dataset stores."""
        if not (self.rereads and self.rereads.mutated):
            return False
        return path in self.rereads.mutated or path not in self.sample_pass.fields

    @property
    def stream_varies(self) -> bool:
        if self.source.is_stream and self.probe and not self.probe.error:
            return self.probe.epochs[0] != self.probe.epochs[1]
        return False

    @property
    def is_random(self) -> bool:
        return self.sample_pass.is_random or self.stream_varies

    @property
    def bypasses_dataset(self) -> bool:
        """Whether it yields batches, although no sample loads in the way that torch loads it."""
        return bool(self.output and self.output.inputs and not self.sample_pass.inputs)

    @cached_property
    def duplicates(self) -> Duplicates:
        # Samples that draw files at random, as for a mosaic, can share one by chance.
        by_file = self.is_random and not self.sample_pass.has_random_files
        return find_duplicates(self.sample_pass, by_file and has_file_per_sample(self.sample_pass))


@dataclass
class SplitPair:
    audited: ProbedLoader
    other: SamplePass
    other_name: str
    own_name: str | None = None  # by default, that of the audited split

    @property
    def name(self) -> str:
        """The name of the audited split."""
        return self.own_name or self.audited.source.split or "train"

    @cached_property
    def probed_other(self) -> ProbedLoader:
        """The other split, which is probed only if it is a stream."""
        probe = probe_stream(self.other) if self.other.source.is_stream else None
        return ProbedLoader(self.other.source, self.other, probe=probe)

    @cached_property
    def compares_files(self) -> bool:
        return has_file_per_sample(self.audited.sample_pass) and has_file_per_sample(self.other)

    @cached_property
    def overlap(self) -> Overlap:
        """The largest overlap that any way of comparing finds."""
        from trainvet.loaders.leaks.rows import shared_rows
        from trainvet.loaders.leaks.windows import shared_windows

        own, other = self.audited.sample_pass, self.other
        found = [find_overlap(own, other, way) for way in ways_to_compare(own, other)]
        rows = shared_rows(own.source, other.source)
        if rows.pairs and not (self.audited.rereads or Rereads()).ignores_index:
            found.append(rows)
        most = max(found, key=lambda each: each.shared, default=NO_OVERLAP)
        return most if most.pairs else shared_windows(own, other)


def probe_loader(sample_pass: SamplePass) -> ProbedLoader:
    """Run the experiments that suit the loader of a finished pass."""
    settings, source = sample_pass.settings, sample_pass.source
    probed = ProbedLoader(source, sample_pass)
    if source.loader is None:
        return probed
    from trainvet.loaders.sample_pass.sampling import repeats_its_order

    # A loader that is already running would lose the batches that were read.
    may_run = not (sample_pass.has_crashed or is_running(source.loader))
    if changer_of_batches(source.batches) and may_run:
        with samplers_restored(source.loader):
            probed.output = _read_output(sample_pass)
    if source.is_indexed:
        with samplers_restored(source.loader):  # not every sampler can be copied
            probed.repeats_order = not source.is_evaluation and repeats_its_order(source.loader)
        if sample_pass.valid_batch is not None:
            probed.probe = probe_copy(sample_pass, source.loader)
        if settings.tries_workers and probed.random_fields:
            probed.probe_with_workers = probe_copy(sample_pass, _with_trial_workers(source.loader))
    elif not sample_pass.stop_reason:
        probed.probe = probe_stream(sample_pass)
        if settings.tries_workers:
            trial = source.with_loader(_with_trial_workers(source.loader))
            probed.pass_with_workers = run_pass(replace(settings, source=trial), _TRIAL_SAMPLES)
    return probed


@dataclass(frozen=True, slots=True)
class _FirstBatches:
    batches: Iterable[Any]
    number: int | None

    def __iter__(self) -> Iterator[Any]:
        return islice(self.batches, self.number)


def _read_output(sample_pass: SamplePass) -> SamplePass:
    """Iterate as a training loop would, over about as many samples as the pass has read."""
    settings, source = sample_pass.settings, sample_pass.source
    size = source.batch_size or 1
    # The number of batches ends a loader that repeats, even if its batches cannot be taken apart.
    is_complete = sample_pass.is_complete and length(source.batches) is not None
    number = length(source.batches) if is_complete else -(-sample_pass.checked // size)
    batches = DataSource(_FirstBatches(source.batches, number), source.built, source.split)
    timeout = settings.timeout * size
    limit = None if is_complete else sample_pass.checked
    return run_pass(replace(settings, source=batches, timeout=timeout), limit)


def _with_trial_workers(loader: Any) -> Any:
    from trainvet.loaders.loader_copies import with_workers

    trial = with_workers(loader, TRIAL_WORKERS)
    trial.multiprocessing_context = "fork"  # as the pass was, so that nothing need be picklable
    return trial
