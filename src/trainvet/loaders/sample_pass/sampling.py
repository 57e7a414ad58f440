"""Choosing which samples of a map-style dataset are read, and in which batches."""

import copy
import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from torch.utils import data

from trainvet.loaders.data_source import DataSource
from trainvet.loaders.sample_pass.index_reader import Batch, plain_index
from trainvet.loaders.samplers import (
    batch_sampler_of,
    has_own_batching,
    index_sampler,
    is_shuffled,
    is_stock,
    outer_sampler,
)
from trainvet.loaders.wrappers import length
from trainvet.user_code.tracebacks import user_errors

_GOLDEN_RATIO = 0.6180339887
_INDICES_COMPARED = 1000
_MAX_FROM_ENDLESS_SAMPLER = 100_000


class Selection(NamedTuple):
    batches: Iterator[Batch]
    total: int | None  # how many samples an epoch has
    follows_sampler: bool  # which may miss some samples and repeat others
    max_samples: int | None  # also set for a sampler that may never end


def _sampler_copy(loader: Any) -> Any:
    """Copy the sampler, since drawing from it advances its generator and may count an epoch."""
    sampler = outer_sampler(loader)
    if is_stock(sampler, "BatchSampler"):  # torchdata's may hold an iterator, which has no copy
        sampler = data.BatchSampler(sampler.sampler, sampler.batch_size, sampler.drop_last)
    try:
        return copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})
    except Exception:
        return sampler


def _epoch(loader: Any, sampler: Any) -> Iterator[list[Any]]:
    """Yield the indices of each batch of one epoch, even if the sampler then starts over."""
    draws_lists = batch_sampler_of(loader) is not None
    with user_errors("the sampler"):
        for drawn in islice(sampler, length(loader)):
            yield list(drawn) if draws_lists else [drawn]


def _first_indices(loader: Any, sampler: Any, limit: int) -> list[Any]:
    return list(islice(map(plain_index, chain.from_iterable(_epoch(loader, sampler))), limit))


def _drawable_indices(loader: Any) -> Sequence[Any] | None:
    """Return every index that one of torch's samplers can draw, or None for other samplers."""
    if has_own_batching(loader):
        return None
    kind = type(sampler := index_sampler(loader))
    if kind is data.SequentialSampler or is_stock(sampler, "RandomSampler"):
        return range(len(sampler.data_source))
    if kind is data.DistributedSampler:
        return range(len(sampler.dataset))
    if kind is data.WeightedRandomSampler:
        return memoryview(sampler.weights.nonzero().flatten().numpy())
    return sampler.indices if kind is data.SubsetRandomSampler else None


def indices_of_epoch(loader: Any, limit: int) -> Sequence[Any]:
    """Return every index that torch's samplers can draw, or the first that any other one draws."""
    indices = _drawable_indices(loader)
    return _first_indices(loader, _sampler_copy(loader), limit) if indices is None else indices


def select(source: DataSource, max_samples: int | None) -> Selection:
    loader = source.loader
    batcher, sampler = batch_sampler_of(loader), index_sampler(loader)
    if (indices := _drawable_indices(loader)) is not None:
        size = 1 if batcher is None else batcher.batch_size
        positions = _shuffled_batches if is_shuffled(sampler) else _sequential_batches
        wanted = min(len(indices), max_samples or len(indices))
        batches = (
            Batch([indices[position] for position in batch], counted)
            for batch, counted in positions(len(indices), size, wanted)
        )
        return Selection(batches, len(indices), False, max_samples)
    total = length(sampler)
    if has_own_batching(loader):
        number = length(batcher)
        total = None if number is None or not source.batch_size else number * source.batch_size
    if max_samples is None and length(loader) is None:  # it may never end
        max_samples = max(length(loader.dataset) or 0, _MAX_FROM_ENDLESS_SAMPLER)
    epoch = _epoch(loader, _sampler_copy(loader))
    return Selection(_first(epoch, max_samples), total, True, max_samples)


def _stride(total: int) -> int:
    """Return a step that visits all of range(total), and spreads any run of steps evenly."""
    stride = max(1, round(total * _GOLDEN_RATIO))
    while math.gcd(stride, total) > 1:
        stride += 1
    return stride


def _shuffled_batches(total: int, size: int, wanted: int) -> Iterator[Batch]:
    """Yield evenly spread batches. The last is filled, since any two samples may meet."""
    stride = _stride(total)
    for start in range(0, wanted, size):
        positions = [n * stride % total for n in range(start, start + min(size, total))]
        yield Batch(positions, min(len(positions), wanted - start))


def _sequential_batches(total: int, size: int, wanted: int) -> Iterator[Batch]:
    """Yield the loader's own batches, unmixed, since the data may be sorted by shape."""
    batches = -(-total // size)
    stride = 1 if wanted == total else _stride(batches)
    starts = (n * stride % batches * size for n in range(batches))
    return _first((list(range(start, min(start + size, total))) for start in starts), wanted)


def _first(batches: Iterator[list[Any]], max_samples: int | None) -> Iterator[Batch]:
    for batch in batches:
        yield Batch(batch, len(batch[:max_samples]))
        if max_samples is not None and (max_samples := max_samples - len(batch)) <= 0:
            return


def repeats_its_order(loader: Any) -> bool:
    """Whether it shuffles, and yet begins two epochs in the same order."""
    sampler = _sampler_copy(loader)
    if isinstance(getattr(sampler, "sampler", None), data.SequentialSampler):
        return False

    first, second = (_first_indices(loader, sampler, _INDICES_COMPARED) for _ in range(2))
    is_long = len(set(first)) >= 8  # or it could be chance
    return (
        is_long and first == second and first != sorted(first, key=lambda i: (type(i).__name__, i))
    )
