"""A short pass over a loader that a script has built and used."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler, Subset, TensorDataset

from trainvet.conventions.frameworks.framework import Classes
from trainvet.findings import Outcomes
from trainvet.loaders.data_source import DataSource
from trainvet.loaders.index_limits import IndexLimit
from trainvet.loaders.loader_copies import copy_with, with_workers
from trainvet.loaders.probed_loader import ProbedLoader, probe_loader
from trainvet.loaders.probes.batch_counts import BatchCount, count_batches
from trainvet.loaders.sample_pass.driver import run_pass
from trainvet.loaders.sample_pass.forking import fork_context
from trainvet.loaders.sample_pass.totals import PassSettings, SamplePass
from trainvet.loaders.samplers import index_sampler
from trainvet.loaders.samples.sample import Sample, SampleOptions
from trainvet.loaders.wrappers import length
from trainvet.tokens.options import TokenOptions
from trainvet.user_code.calling import BuiltTarget
from trainvet.user_code.dataset_wrappers import only_slices_tensors

_MAX_SAMPLES, _MAX_SUSPECTS = 4000, 100
_MAX_STORED_VALUES = 1 << 25
_MAX_WORKERS = 2  # enough to show what workers share
_TIMEOUT, _STREAM_TIMEOUT = 60.0, 5.0
_COUNTING_SECONDS = 2.0
_PROBE_BATCH = 4
_MAX_SECONDS_PER_PROBED_SAMPLE = 0.05


def read_briefly(
    loader: Any,
    name: str,
    split: str | None,
    checks: Sequence[Callable[[Sample], Outcomes]],
    limits: Sequence[IndexLimit],
    seconds: float,
    tokens: TokenOptions | None = None,
) -> SamplePass | None:
    """Return a short pass, or None for a stream that cannot be forked and so might block."""
    source = _copy_as_source(loader, name, split)
    if source.workers > _MAX_WORKERS and source.is_indexed:
        source = source.with_loader(with_workers(source.loader, _MAX_WORKERS))
    timeout = _STREAM_TIMEOUT if source.is_stream else _TIMEOUT
    if only_slices_tensors(loader.dataset) and not source.workers:
        timeout = 0  # it can neither crash nor hang, so it needs no process
    options = SampleOptions(checks, Classes(None), limits=limits, tokens=tokens or TokenOptions())
    settings = PassSettings(source, options, timeout, max_seconds=seconds, has_options=False)
    if source.is_indexed and (source.dataset_len or 0) > _MAX_SAMPLES:
        settings = replace(settings, suspects=_suspects(loader, limits))
    if source.is_stream and settings.context is None:
        return None
    return run_pass(settings, _MAX_SAMPLES)


def count_briefly(loader: Any) -> BatchCount:
    """Count the batches of an epoch, unless that takes long."""
    source = _copy_as_source(loader, "", "train")
    if source.is_stream and not fork_context():
        return BatchCount(0, False, "only a fork can safely read the stream again")
    return count_batches(source, _COUNTING_SECONDS, _STREAM_TIMEOUT)


def _copy_as_source(loader: Any, name: str, split: str | None) -> DataSource:
    copied = copy_with(loader)
    if copied.num_workers and fork_context():  # any other way would import the script again
        copied.multiprocessing_context = "fork"
    return DataSource(copied, BuiltTarget(loader, None, name), split, copied, original=loader)


def _suspects(loader: Any, limits: Sequence[IndexLimit]) -> list[int]:
    """Return the indices whose stored label or token is out of range, to be read first."""
    dataset, size = loader.dataset, len(loader.dataset)
    is_distributed = isinstance(index_sampler(loader), DistributedSampler)
    if loader.batch_sampler is None or not (
        is_distributed or length(index_sampler(loader)) == size
    ):
        return []  # its sampler may leave them out on purpose
    rows = torch.arange(size)
    while isinstance(dataset, Subset):
        rows = torch.as_tensor(dataset.indices)[rows]
        dataset = dataset.dataset
    is_suspect = torch.zeros(size, dtype=torch.bool)
    for limit in limits:
        if (stored := _stored_field(dataset, limit)) is not None:
            is_wrong = limit.is_broken_by(limit.part_of(stored))
            is_suspect |= is_wrong.reshape(len(stored), -1).any(1).cpu()[rows]
    return is_suspect.nonzero().flatten()[:_MAX_SUSPECTS].tolist()


def _stored_field(dataset: Any, limit: IndexLimit) -> Tensor | None:
    if type(dataset) is TensorDataset:
        slots = enumerate(dataset.tensors)
        stored: Any = next((tensor for n, tensor in slots if (n,) == limit.path), None)
    else:  # as torchvision's datasets keep them
        own = getattr(dataset, "__dict__", {}) if limit.kind == "label" else {}
        stored = own.get("targets", own.get("labels"))
    with suppress(TypeError, ValueError, RuntimeError):  # such as names, or None
        stored = torch.as_tensor(stored)
        if stored.shape[:1] == (len(dataset),) and stored.numel() <= _MAX_STORED_VALUES:
            return stored  # type: ignore[no-any-return]
    return None


def probe_briefly(sample_pass: SamplePass) -> ProbedLoader | None:
    """Run the probes, or return None if the samples are too slow for that."""
    if sample_pass.seconds_per_sample > _MAX_SECONDS_PER_PROBED_SAMPLE:
        return None
    if sample_pass.valid_batch and not sample_pass.source.has_custom_collate:
        sample_pass.valid_batch = sample_pass.valid_batch[:_PROBE_BATCH]
    return probe_loader(sample_pass)
