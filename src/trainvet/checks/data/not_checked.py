"""The samples that a pass did not read, and the checks that the kind of loader rules out."""

from trainvet.checks.data.collation import COLLATE_ERROR
from trainvet.checks.data.dropped_samples import DROPPED_SAMPLES
from trainvet.checks.data.load_failures import TIMEOUT, WORKER_CRASH
from trainvet.checks.data.workers import EPOCH_REPEATS, WORKER_DUPLICATES, WORKER_RNG
from trainvet.findings import Outcomes, Skipped, check
from trainvet.loaders.probed_loader import ProbedLoader
from trainvet.loaders.sample_pass.totals import SamplePass


@check
def not_read(sample_pass: SamplePass) -> Outcomes:
    size = sample_pass.source.dataset_len
    if not sample_pass.is_complete:
        total = f" of {sample_pass.total:,}" if sample_pass.total else ""
        why = sample_pass.stop_reason or "--samples all reads the rest"
        yield Skipped("samples", f"{sample_pass.checked:,}{total} were read; {why}")
    elif sample_pass.follows_sampler and size:
        drawn = sample_pass.distinct + sample_pass.checked - len(sample_pass.inputs)
        if drawn < size:
            reason = f"in this epoch the sampler drew {drawn:,} of the dataset's {size:,}"
            yield Skipped("samples", reason)
    if sample_pass.settings.context is None:
        for entry in (WORKER_CRASH, TIMEOUT):
            yield entry.skipped("samples were read in this process")
    yield from sorted(sample_pass.skipped, key=lambda entry: (entry.check, entry.reason))


@check
def not_applicable(probed: ProbedLoader) -> Outcomes:
    source = probed.source
    if source.loader is None:
        for entry in (COLLATE_ERROR, WORKER_RNG, EPOCH_REPEATS, WORKER_DUPLICATES, DROPPED_SAMPLES):
            yield entry.skipped("it yields batches, but is not a DataLoader")
    elif not source.workers and not probed.sample_pass.settings.tries_workers:
        entry = WORKER_RNG if source.is_indexed else WORKER_DUPLICATES
        yield entry.skipped("the loader has no workers; try --workers 2")
