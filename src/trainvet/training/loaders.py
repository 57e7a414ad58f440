"""Loaders for train, val and test."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset

from trainvet.core.errors import UsageError
from trainvet.core.text import count
from trainvet.core.validation import require_int
from trainvet.training.argument_checks import choose
from trainvet.training.seeded_loader import SeededLoader
from trainvet.training.seeded_sampler import SeededOrder, SeededSampler
from trainvet.user_code.dataset_wrappers import dataset_collate_fn


class Loaders(NamedTuple):
    """What `make_loaders` returns.

    Attributes:
        train: The training loader, whose position `save` and `resume` keep.
        val: The validation loader, if there is a validation set.
        test: A loader for each name that was given.
    """

    train: DataLoader[Any]
    val: DataLoader[Any] | None
    test: dict[str, DataLoader[Any]]


def make_loaders(
    train: Any,
    val: Any = None,
    test: Mapping[str, Any] | None = None,
    *,
    batch_size: int,
    workers: int = 0,
    collate: Callable[[list[Any]], Any] | None = None,
    shuffle: bool = True,
    seed: int = 0,
    limits: Mapping[str, int | None] | None = None,
) -> Loaders:
    """Build loaders whose order and augmentation depend only on `seed`, epoch and sample index.

    >>> loaders = make_loaders(range(10), range(3), batch_size=4, shuffle=False)
    >>> [batch.tolist() for batch in loaders.train], len(loaders.val)
    ([[0, 1, 2, 3], [4, 5, 6, 7]], 1)

    Args:
        train, val: Each is a dataset, a list of Datasets to join, or a list of samples.
        test: More of those, by name.
        batch_size: The batch size. Only `train` drops a partial batch.
        workers: The number of worker processes of each loader.
        collate: The collate function. By default, the dataset's own `collate_fn` if it has one.
        shuffle: Whether to shuffle `train`.
        seed: The seed of the order, and of the random numbers that samples draw.
        limits: How many of the first samples to keep of "train", "val" or each set of "test".

    Returns:
        The loaders, as `.train`, `.val` and `.test`.
    """
    if test is not None and not isinstance(test, Mapping):
        hint = "Pass test={'name': dataset}."
        raise UsageError("test must be a mapping from name to dataset", hint)
    batch_size, seed = require_int("batch_size", batch_size, 1), require_int("seed", seed, 0)
    options: dict[str, Any] = {
        "batch_size": batch_size,
        "num_workers": require_int("workers", workers, 0),
        "persistent_workers": bool(workers),
        "pin_memory": torch.cuda.is_available() or torch.xpu.is_available(),
    }
    limit_of = {
        choose("split to limit", split, Loaders._fields): require_int("a limit", limit, 0)
        for split, limit in (limits or {}).items()
        if limit is not None
    }

    def loader(split: str, given: Any) -> DataLoader[Any]:
        dataset, is_train = _dataset(split, given, limit_of.get(split)), split == "train"
        own = {"collate_fn": collate or dataset_collate_fn(dataset, "collate_fn"), **options}
        if isinstance(dataset, IterableDataset):  # which keeps its own order
            generator = torch.Generator().manual_seed(seed)
            return DataLoader(dataset, drop_last=is_train, generator=generator, **own)
        kind = SeededSampler if is_train else SeededOrder
        sampler = kind(len(dataset), seed, bool(shuffle) and is_train, is_train)
        if is_train and len(sampler) < batch_size:
            each = " for each rank" if sampler.shard[1] > 1 else ""
            has = f"train has {count(len(sampler), 'sample')}{each}"
            hint = "Train drops a partial batch. Use a smaller batch_size, or more samples."
            raise UsageError(f"{has}, which fill no batch of {batch_size:,}", hint)
        return SeededLoader(dataset, sampler, sampler=sampler, drop_last=is_train, **own)

    of_train, of_val = loader("train", train), None if val is None else loader("val", val)
    return Loaders(of_train, of_val, {name: loader("test", s) for name, s in (test or {}).items()})


def _dataset(split: str, given: Any, limit: int | None) -> Any:
    if isinstance(given, list) and given and all(isinstance(part, data.Dataset) for part in given):
        streams = {isinstance(part, IterableDataset) for part in given}
        if len(streams) > 1:
            message = f"{split} mixes IterableDatasets with indexed ones, which cannot be joined"
            raise UsageError(message)
        given = data.ChainDataset(given) if True in streams else data.ConcatDataset(given)
    if isinstance(given, IterableDataset):
        if limit is not None:
            message = f"{split} is an IterableDataset, which has no indices to limit"
            raise UsageError(message, "End the stream in its __iter__ instead.")
        return given
    is_indexed = hasattr(given, "__getitem__") and hasattr(given, "__len__")
    if not is_indexed or isinstance(given, str) or (isinstance(given, dict) and 0 not in given):
        hint = "Pass a dataset with __len__ and __getitem__, a list of those, or a list of samples."
        raise UsageError(f"{split} is of type {type(given).__name__}", hint)
    return given if limit is None or limit >= len(given) else data.Subset(given, range(limit))
