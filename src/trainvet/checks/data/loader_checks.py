"""Findings on a loader as a whole: its workers, its epochs, its start and what it drops."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from trainvet.checks.data import overlap
from trainvet.checks.data.outcomes import Outcomes
from trainvet.core.paths import path_text
from trainvet.core.text import count, listing, rounded
from trainvet.core.tree import Path
from trainvet.findings.finding import Finding, Severity
from trainvet.loaders.loader_copies import with_workers
from trainvet.loaders.opening import DataSource, is_map_style, length
from trainvet.loaders.rng_probe import Trial, trial
from trainvet.loaders.sample_pass import sampling
from trainvet.loaders.sample_pass.driver import Surveyor
from trainvet.loaders.sample_pass.totals import SamplePass
from trainvet.user_code.tracebacks import Failure

_SLOW_START = 0.5  # seconds more than a batch takes
_SUPPOSED_WORKERS = 2
_SUPPOSED_SAMPLES = 200
_WOULD = f"with {_SUPPOSED_WORKERS} workers, "


def observe(surveyor: Surveyor, sample_pass: SamplePass, found: Outcomes) -> None:
    source = surveyor.source
    if not surveyor.workers and not surveyor.supposes_workers:
        check = "worker-rng" if surveyor.is_indexed else "worker-duplicates"
        found.skip("the loader has no workers; try --workers 2", check)
    if surveyor.is_indexed:
        _of_indexed(surveyor, sample_pass, found)
    else:
        _of_stream(surveyor, sample_pass, found)
    found.findings += dropped_samples(source, sample_pass)


def _of_indexed(surveyor: Surveyor, sample_pass: SamplePass, found: Outcomes) -> None:
    source = surveyor.source
    if not source.is_evaluation and sampling.repeats_its_order(source.loader):
        found.findings.append(_same_order(source))
    if sample_pass.valid_batch is None:
        found.skip("no batch loaded whole", "worker-rng", "epoch-repeats", "slow-start")
        return
    real = trial(surveyor, sample_pass, source.loader)
    found.first_batch_seconds = real.first_batch_seconds
    if real.failure:
        _failed(real, real.failure, found)
        return
    found.random_fields = real.random_fields
    found.findings += _randomness(real, "note" if source.is_evaluation else "warning", "")
    found.findings += _slow_start(source, sample_pass, real)
    if surveyor.supposes_workers and real.random_fields:
        supposed = trial(surveyor, sample_pass, with_workers(source.loader, _SUPPOSED_WORKERS))
        if supposed.failure:
            found.skip(f"{_WOULD}it fails: {supposed.failure.text}", "worker-rng")
        else:
            found.findings += _randomness(supposed, "note", _WOULD)


def _failed(real: Trial, failure: Failure, found: Outcomes) -> None:
    if not real.first_batch_seconds:
        verb = "raised " if real.code == "sample-error" else ""
        message = f"its samples load one by one, but the loader itself {verb}{failure.text}"
        hint = failure.hint("Look at how its workers start, and at what they must pickle.")
        found.findings.append(Finding(real.code, "error", message, hint))
    found.skip(f"a trial run failed: {failure.text}", "worker-rng", "epoch-repeats")


def _of_stream(surveyor: Surveyor, sample_pass: SamplePass, found: Outcomes) -> None:
    source, would = surveyor.source, ""
    found.skip("a stream cannot be asked for one sample twice", "worker-rng", "epoch-repeats")
    if sample_pass.cut_short or sample_pass.ledger.stops_training:
        found.skip("the stream fails", "slow-start")
    else:
        real = trial(surveyor, sample_pass, source.loader)
        found.first_batch_seconds = real.first_batch_seconds
        if real.failure:
            _failed(real, real.failure, found)
        else:
            found.findings += _slow_start(source, sample_pass, real)
            found.stream_varies = real.epochs[0] != real.epochs[1]
    if surveyor.supposes_workers and not sample_pass.cut_short:
        supposed = replace(source, batches=with_workers(source.loader, _SUPPOSED_WORKERS))
        sample_pass, would = replace(surveyor, source=supposed).run(_SUPPOSED_SAMPLES, None), _WOULD
    if evidence := next(
        overlap.worker_duplicates(sample_pass, source.dataset_len, found.stream_varies), None
    ):
        message = f"{would}{evidence}: each worker reads everything"
        hint = "In __iter__, take a share by torch.utils.data.get_worker_info()."
        found.findings.append(
            Finding("worker-duplicates", "note" if would else "error", message, hint)
        )
    elif found.stream_varies and len(sample_pass.tags) > 1:
        found.skip(
            "none were seen, but the stream is random, which can hide them", "worker-duplicates"
        )
    elif surveyor.workers > surveyor.processes:
        found.skip("--timeout 0 reads without workers", "worker-duplicates")


def _randomness(found: Trial, severity: Severity, would: str) -> Iterator[Finding]:
    def finding(code: str, paths: list[Path], what: str, hint: str) -> Finding:
        also = f" (also in {listing([path_text(p) for p in paths[1:]])})" if paths[1:] else ""
        return Finding(code, severity, would + what + also, hint, paths[0])

    if paths := found.shared_by_workers():
        hint = (
            "Each has a copy of one generator, or the same seed. Draw from the global generators, "
            "which torch seeds for you, or seed your own from torch.initial_seed() in the worker."
        )
        yield finding("worker-rng", paths, "the workers draw the same random values", hint)
    if paths := found.repeated_by_epochs():
        hint = (
            "Workers start each epoch from the same state. A seed must come from "
            "torch.initial_seed(), which changes with the epoch, not from the worker's id alone."
        )
        yield finding(
            "epoch-repeats", paths, "epoch 2 draws the same random values as epoch 1", hint
        )


def _same_order(source: DataSource) -> Finding:
    sampler = sampling.index_sampler(source.loader)
    owner = next(
        (s for s in (source.loader.batch_sampler, sampler) if hasattr(s, "set_epoch")), None
    )
    if owner is None:
        message = "the sampler gives the same order in every epoch"
        return Finding("epoch-repeats", "note", message, "Shuffle anew in its __iter__.")
    message = (
        f"{type(owner).__name__} gives the same order in every epoch unless set_epoch is called"
    )
    hint = (
        "A loader cannot show whether your loop calls sampler.set_epoch(epoch). Check that it does."
    )
    return Finding("epoch-repeats", "note", message, hint)


def _slow_start(source: DataSource, sample_pass: SamplePass, found: Trial) -> Iterator[Finding]:
    if len(found.first_batch_seconds) < 2 or not found.workers or source.loader.persistent_workers:
        return
    size = len(sample_pass.valid_batch or ()) or source.loader.batch_size or 1
    usual, waited = size * sample_pass.seconds_per_sample, min(found.first_batch_seconds)
    if waited - 2 * usual > _SLOW_START:
        message = f"each epoch waits {rounded(waited, 2)} s for its first batch"
        message += f", which takes {rounded(usual, 2)} s to load"
        hint = "Workers are started anew for each epoch. Pass persistent_workers=True to keep them."
        yield Finding("slow-start", "note", message, hint)


def dropped_samples(source: DataSource, sample_pass: SamplePass) -> Iterator[Finding]:
    loader = source.loader
    if loader is None or not getattr(loader.batch_sampler, "drop_last", False):
        return
    size, samples = getattr(loader.batch_sampler, "batch_size", 0), None
    if is_map_style(loader):
        total = length(sampling.index_sampler(loader)) or 0
        dropped = total % size if size else 0
        is_fixed = not sampling.is_shuffled(sampling.index_sampler(source.original))
        samples = tuple(range(total - dropped, total)) if is_fixed else None
    else:
        total, dropped, is_fixed = sample_pass.checked, sample_pass.dropped, False
    # In training it is usual, and harmless where each epoch drops others.
    if dropped and (source.is_evaluation or is_fixed):
        where = f" of {source.split}" if source.split else ""
        message = f"drop_last leaves out {dropped:,} of the {count(total, 'sample')}{where}"
        hint = "Set drop_last=False for evaluation, or the score changes with the batch size."
        is_training = source.split is not None and not source.is_evaluation
        if is_training:
            hint = "Without shuffling they are the same ones in every epoch."
        yield Finding(
            "dropped-samples", "note" if is_training else "warning", message, hint, samples=samples
        )
