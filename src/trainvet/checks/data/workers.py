"""Faults of workers and epochs: repeated random values, slow starts and unsharded streams."""

from collections.abc import Iterator

from trainvet.conventions.frameworks import webdataset
from trainvet.core.paths import path_text
from trainvet.core.text import listing, rounded
from trainvet.findings import Finding, FindingType, Outcomes, Severity, check
from trainvet.loaders.leaks import overlap
from trainvet.loaders.probed_loader import TRIAL_WORKERS, ProbedLoader
from trainvet.loaders.probes.epochs import Probe
from trainvet.loaders.samplers import batch_sampler_of, index_sampler
from trainvet.loaders.wrappers import sets_epochs

WORKER_RNG = FindingType(
    "worker-rng",
    "warning",
    cause="Workers draw the same augmentations.",
    cure="Each has a copy of one generator, or the same seed. Draw from the global generators, "
    "which torch seeds for you, or seed your own from torch.initial_seed() in the worker.",
    note="the split is for evaluation, or a dataset without a loader was tried with workers",
)
EPOCH_REPEATS = FindingType(
    "epoch-repeats",
    "warning",
    cause="Epoch 2 draws the same augmentations as epoch 1, or the same shuffled order.",
    cure="Workers start each epoch from the same state. A seed must come from "
    "torch.initial_seed(), which changes with the epoch, not from the worker's id alone.",
    note=f"only the order repeats and no loop was seen, {WORKER_RNG.note}",
)
SLOW_START = FindingType(
    "slow-start",
    "note",
    cause="Each epoch waits over half a second for its workers to start.",
    cure="Workers are restarted for each epoch. Pass persistent_workers=True to keep them.",
)
_MAX_WAIT = 0.5  # seconds, beyond the time for loading batches
WORKER_DUPLICATES = FindingType(
    "worker-duplicates",
    "error",
    cause="Each worker of an iterable dataset yields all of it.",
    cure="In __iter__, shard the data by torch.utils.data.get_worker_info().",
    note="a dataset without a loader was tried with workers",
)
STREAM_READS_ONCE = "a stream cannot load one sample twice"
RESAMPLES = "shards are drawn with replacement, so samples repeat by design"


@check
def repeated_order(probed: ProbedLoader) -> Outcomes:
    if not probed.repeats_order or probed.was_order_repeated is False:
        return
    message, hint = "the sampler gives the same order in every epoch", "Shuffle in its __iter__."
    samplers = (batch_sampler_of(probed.source.loader), index_sampler(probed.source.loader))
    if owners := [type(sampler).__name__ for sampler in samplers if hasattr(sampler, "set_epoch")]:
        if probed.was_order_repeated:
            message = f"{owners[0]} gave the same order in two epochs: set_epoch is never called"
            yield EPOCH_REPEATS(message, hint="Call sampler.set_epoch(epoch) before each epoch.")
            return
        if sets_epochs(probed.source.batches):
            return
        if not probed.sample_pass.settings.has_options:  # a script's loop could have shown it
            yield EPOCH_REPEATS.skipped("it takes two epochs to see whether set_epoch is called")
            return
        message = f"{owners[0]} gives the same order in every epoch unless set_epoch is called"
        hint = "Check that your loop calls sampler.set_epoch(epoch): the loader cannot show that."
    yield EPOCH_REPEATS(message, severity="note", hint=hint)


@check
def repeated_random_values(probed: ProbedLoader) -> Outcomes:
    source, probe, reasons = probed.source, probed.probe, []
    if source.is_stream:
        reasons.append(STREAM_READS_ONCE)
    if probe and probe.error:
        reasons.append(f"a trial run failed: {probe.error.failure.text}")
    elif source.is_indexed and probe:
        # A dataset that a running script has told the epoch may seed itself by it.
        knows_epoch = getattr(source.dataset, "epoch", 0) and hasattr(source.dataset, "set_epoch")
        found = _repeats(probed, probe, "note" if source.is_evaluation else "warning", "")
        yield from (f for f in found if not (knows_epoch and f.code == EPOCH_REPEATS.code))
    elif source.is_indexed:
        reasons.append("no batch loaded without errors")
    yield from (entry.skipped(why) for why in reasons for entry in (WORKER_RNG, EPOCH_REPEATS))
    if trial := probed.probe_with_workers:
        lead = f"with {TRIAL_WORKERS} workers, "
        if trial.error:
            yield WORKER_RNG.skipped(f"{lead}it fails: {trial.error.failure.text}")
        else:
            yield from _repeats(probed, trial, "note", lead)


def _repeats(
    probed: ProbedLoader, probe: Probe, severity: Severity, lead: str
) -> Iterator[Finding]:
    for entry, paths, what in (
        (WORKER_RNG, probe.same_in_workers, "the workers draw the same random values"),
        (EPOCH_REPEATS, probe.same_in_epochs, "epoch 2 draws the same random values as epoch 1"),
    ):
        if paths := [path for path in paths if not probed.is_mutated(path)]:
            also = f" (also in {listing([path_text(p) for p in paths[1:]])})" if paths[1:] else ""
            yield entry(lead + what + also, paths[0], severity=severity)


@check
def slow_start(probed: ProbedLoader) -> Outcomes:
    source, probe, sample_pass = probed.source, probed.probe, probed.sample_pass
    if source.loader is not None and not probe:
        reason = "no batch loaded without errors"
        if source.is_stream:
            reason = "the stream cannot be run through as batches"
        yield SLOW_START.skipped(reason)
    if not probe or probe.error or len(probe.first_batch_seconds) < 2:
        return
    size = len(sample_pass.valid_batch or ()) or source.loader.batch_size or 1
    usual, waited = size * sample_pass.seconds_per_sample, min(probe.first_batch_seconds)
    if source.workers and not source.loader.persistent_workers and waited - 2 * usual > _MAX_WAIT:
        message = f"each epoch waits {rounded(waited, 2)} s for its first batch"
        yield SLOW_START(f"{message}, which takes {rounded(usual, 2)} s to load")


@check
def worker_duplicates(probed: ProbedLoader) -> Outcomes:
    if not probed.source.is_stream:
        return
    if webdataset.resamples(probed.source.dataset):
        yield WORKER_DUPLICATES.skipped(RESAMPLES)
    elif evidence := evidence_of_no_sharding(probed):
        message = f"{evidence}: each worker reads everything"
        if probed.pass_with_workers:
            yield WORKER_DUPLICATES(f"with {TRIAL_WORKERS} workers, {message}", severity="note")
        else:
            yield WORKER_DUPLICATES(message)
    elif probed.stream_varies and len((probed.pass_with_workers or probed.sample_pass).tags) > 1:
        reason = "none were seen, but the stream is random, which can hide them"
        yield WORKER_DUPLICATES.skipped(reason)
    elif probed.source.workers > probed.sample_pass.settings.processes:
        yield WORKER_DUPLICATES.skipped("--timeout 0 reads without workers")


def evidence_of_no_sharding(probed: ProbedLoader) -> str | None:
    sample_pass = probed.pass_with_workers or probed.sample_pass
    workers = sorted(set(sample_pass.worker_ids))
    if len(workers) < 2:
        return None
    yielded, declared = f"{sample_pass.checked:,} yielded", probed.source.dataset_len
    if overlap.workers_share_inputs(sample_pass, *workers[:2]):
        return f"{yielded}, {overlap.count_distinct(sample_pass.inputs):,} distinct"
    if probed.stream_varies and overlap.workers_share_ids(sample_pass, *workers[:2]):
        return f"{yielded}, and each worker gives the same ids"
    if sample_pass.is_complete and declared and sample_pass.checked == declared * len(workers):
        return f"{yielded} by a dataset of length {declared:,}"
    return None
