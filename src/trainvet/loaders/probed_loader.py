"""A loader with the results of all experiments on it, and a pair of splits."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from trainvet.core.tree import Path
from trainvet.loaders.opening import DataSource
from trainvet.loaders.overlap import Duplicates, find_duplicates, has_file_per_sample
from trainvet.loaders.rng_probe import Probe, run_probe
from trainvet.loaders.sample_pass.driver import run_pass
from trainvet.loaders.sample_pass.totals import SamplePass

TRIAL_WORKERS = 2
_TRIAL_SAMPLES = 200


@dataclass
class ProbedLoader:
    source: DataSource
    sample_pass: SamplePass
    repeats_order: bool = False  # it shuffles for training, but in the same way in each epoch
    probe: Probe | None = None  # None without a DataLoader, or if its samples fail
    # A dataset without a loader is also tried with workers: a probe if indexed, or else a pass.
    probe_with_workers: Probe | None = None
    pass_with_workers: SamplePass | None = None

    @property
    def random_fields(self) -> tuple[Path, ...] | None:
        """The fields that change when a sample is loaded again, or None if that is not known."""
        if self.source.is_indexed and self.probe and not self.probe.error:
            return self.probe.random_fields
        return None

    @property
    def stream_varies(self) -> bool:
        if self.source.is_stream and self.probe and not self.probe.error:
            return self.probe.epochs[0] != self.probe.epochs[1]
        return False

    @property
    def is_random(self) -> bool:
        return self.sample_pass.is_random or self.stream_varies

    @cached_property
    def duplicates(self) -> Duplicates:
        by_file = self.is_random and has_file_per_sample(self.sample_pass)
        return find_duplicates(self.sample_pass, by_file)


class SplitPair(NamedTuple):
    audited: ProbedLoader
    other: SamplePass
    other_name: str


def probe_loader(sample_pass: SamplePass) -> ProbedLoader:
    """Run the experiments that suit the loader of a finished pass."""
    settings, source = sample_pass.settings, sample_pass.source
    probed = ProbedLoader(source, sample_pass)
    if source.loader is None:
        return probed
    from trainvet.loaders.loader_copies import with_workers
    from trainvet.loaders.sample_pass.sampling import repeats_its_order

    if source.is_indexed:
        probed.repeats_order = not source.is_evaluation and repeats_its_order(source.loader)
        if sample_pass.valid_batch is not None:
            probed.probe = run_probe(sample_pass, source.loader)
        if settings.tries_workers and probed.random_fields:
            trial_loader = with_workers(source.loader, TRIAL_WORKERS)
            probed.probe_with_workers = run_probe(sample_pass, trial_loader)
    elif not sample_pass.stop_reason:
        if not sample_pass.has_failures:
            probed.probe = run_probe(sample_pass, source.loader)
        if settings.tries_workers:
            trial = replace(source, batches=with_workers(source.loader, TRIAL_WORKERS))
            probed.pass_with_workers = run_pass(replace(settings, source=trial), _TRIAL_SAMPLES)
    return probed
