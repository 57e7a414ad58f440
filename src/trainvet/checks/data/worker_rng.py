"""Random values that repeat between workers or between epochs."""

from trainvet.core.paths import path_text
from trainvet.core.text import listing
from trainvet.findings import FindingType, Outcomes, Severity, check
from trainvet.loaders.opening import index_sampler
from trainvet.loaders.probed_loader import TRIAL_WORKERS, ProbedLoader
from trainvet.loaders.rng_probe import Probe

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
    note=f"only the order repeats, {WORKER_RNG.note}",
)


@check
def repeated_order(probed: ProbedLoader) -> Outcomes:
    if not probed.repeats_order:
        return
    message, hint = "the sampler gives the same order in every epoch", "Shuffle in its __iter__."
    samplers = (probed.source.loader.batch_sampler, index_sampler(probed.source.loader))
    if owners := [type(sampler).__name__ for sampler in samplers if hasattr(sampler, "set_epoch")]:
        message = f"{owners[0]} gives the same order in every epoch unless set_epoch is called"
        hint = "Check that your loop calls sampler.set_epoch(epoch): the loader cannot show that."
    yield EPOCH_REPEATS(message, severity="note", hint=hint)


@check
def repeated_random_values(probed: ProbedLoader) -> Outcomes:
    source, probe, reasons = probed.source, probed.probe, []
    if source.is_stream:
        reasons.append("a stream cannot load one sample twice")
    if probe and probe.error:
        reasons.append(f"a trial run failed: {probe.error.failure.text}")
    elif source.is_indexed and probe:
        yield from _repeats(probe, "note" if source.is_evaluation else "warning", "")
    elif source.is_indexed:
        reasons.append("no batch loaded without errors")
    yield from (entry.skipped(why) for why in reasons for entry in (WORKER_RNG, EPOCH_REPEATS))
    if trial := probed.probe_with_workers:
        lead = f"with {TRIAL_WORKERS} workers, "
        if trial.error:
            yield WORKER_RNG.skipped(f"{lead}it fails: {trial.error.failure.text}")
        else:
            yield from _repeats(trial, "note", lead)


def _repeats(probe: Probe, severity: Severity, lead: str) -> Outcomes:
    for entry, paths, what in (
        (WORKER_RNG, probe.same_in_workers, "the workers draw the same random values"),
        (EPOCH_REPEATS, probe.same_in_epochs, "epoch 2 draws the same random values as epoch 1"),
    ):
        if paths:
            also = f" (also in {listing([path_text(p) for p in paths[1:]])})" if paths[1:] else ""
            yield entry(lead + what + also, paths[0], severity=severity)
