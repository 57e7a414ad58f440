"""Making a DataLoader for a dataset, and changed copies of the user's own."""

import copy
from typing import Any

from torch.utils import data

from trainvet.conventions.frameworks import torch_geometric, webdataset
from trainvet.core.errors import UsageError
from trainvet.loaders.batch_slots import Uncollated
from trainvet.loaders.samplers import batch_sampler_of, indexes_by_batch, is_stock
from trainvet.loaders.wrappers import is_running, shallow_copy
from trainvet.user_code.dataset_wrappers import dataset_collate_fn, inner_dataset, is_datapipe
from trainvet.user_code.target_options import TargetOptions
from trainvet.user_code.tracebacks import Failure

_COLLATE_NAMES = ("collate_fn", "collate", "collater")
_PREFETCH = 2  # DataLoader's default


def default_loader(dataset: Any, batch_size: int, workers: int) -> data.DataLoader[Any]:
    if webdataset.yields_batches(dataset) or _is_batched_datapipe(dataset):
        return data.DataLoader(dataset, None, num_workers=workers)
    collate = dataset_collate_fn(dataset, *_COLLATE_NAMES)
    collate = collate or torch_geometric.collate_fn_for(inner_dataset(dataset))
    return data.DataLoader(dataset, batch_size, num_workers=workers, collate_fn=collate)


def _is_batched_datapipe(pipe: Any) -> bool:
    while is_datapipe(pipe) and not type(pipe).__name__.startswith("UnBatcher"):
        if type(pipe).__name__.startswith("Batcher"):
            return True
        pipe = vars(pipe).get("datapipe")  # the stage before it
    return False


def copy_with(loader: Any, **attributes: Any) -> Any:
    """Copy the loader and set attributes. A subclass keeps its behaviour and its arguments."""
    copied = copy.copy(loader) if hasattr(type(loader), "__copy__") else shallow_copy(loader)
    # DataLoader forbids setting these once it is built.
    vars(copied).update(attributes, _iterator=None)
    if vars(copied).get("_initial_iter_for_state_dict"):  # a StatefulDataLoader would reuse it
        copied._initial_iter_for_state_dict = False
    for name, inner in vars(loader).items():  # Accelerate's loaders delegate to an inner one
        is_other = isinstance(inner, data.DataLoader) and inner is not loader  # its own collate_fn
        if is_other and inner.dataset is loader.dataset:
            vars(copied)[name] = copy_with(inner, **attributes)
    return copied


def plain_loader(loader: Any, **changes: Any) -> Any:
    """Build a plain DataLoader from the same parts, bypassing what a subclass overrides."""
    names = ["collate_fn", "num_workers", "worker_init_fn", "generator"]
    if loader.num_workers:
        names += ["multiprocessing_context", "prefetch_factor", "persistent_workers", "timeout"]
    return data.DataLoader(loader.dataset, **{n: getattr(loader, n) for n in names} | changes)


def collate_or_list(samples: list[Any]) -> Any:
    try:
        return data.default_collate(samples)
    except (TypeError, RuntimeError, KeyError) as error:
        batch = Uncollated(samples)
        batch.reason = Failure.of(error).text
        return batch


def with_workers(loader: Any, workers: int) -> Any:
    if workers:
        prefetch = loader.prefetch_factor or _PREFETCH
        return copy_with(loader, num_workers=workers, prefetch_factor=prefetch)
    return copy_with(loader, num_workers=0, persistent_workers=False, timeout=0)


def apply_options(loader: Any, options: TargetOptions) -> tuple[Any, tuple[str, ...]]:
    """Return the loader with the options applied, and remarks on any that could not be."""
    remarks, original = [], loader
    # A loader may count epochs or keep its place, and ours must not be among them.
    if not (is_running(loader) or hasattr(type(loader), "__del__")):
        loader = copy_with(loader)
    if options.batch_size:
        loader = _with_batch_size(loader, options.batch_size)
    workers = 0 if options.debug else options.workers
    if workers is not None and workers != loader.num_workers:
        loader = with_workers(loader, workers)
    if options.debug and not isinstance(loader.dataset, data.IterableDataset):
        slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
        sampler = getattr(loader, slot)
        if (in_order := _unshuffled(sampler)) is not None:
            inner = getattr(in_order, "sampler", loader.sampler)
            loader = copy_with(loader, **{"sampler": inner, slot: in_order})
        else:
            name = type(getattr(sampler, "sampler", sampler)).__name__
            remarks.append(f"--debug leaves the order to {name}, which has no `shuffle` to unset")
    if loader is not original and is_running(original):
        hint = "Change it with --set or --arg, or give its dataset as the target."
        message = f"{type(original).__name__} starts as it is built, so options cannot change it"
        raise UsageError(message, hint)
    return loader, tuple(remarks)


def _copy_setting(holder: Any, name: str, value: Any) -> Any:
    copied = copy.copy(holder)
    setattr(copied, name, value)
    return copied


def _with_batch_size(loader: Any, size: int) -> Any:
    batch_sampler = batch_sampler_of(loader)
    if "batch_size" not in getattr(batch_sampler, "__dict__", ()):
        origin = "its dataset or sampler" if batch_sampler is None else type(batch_sampler).__name__
        hint = "Change it with --set or --arg, or let the target take `batch_size`."
        raise UsageError(f"--batch-size: the batches are made by {origin}", hint)
    batch_sampler = _copy_setting(batch_sampler, "batch_size", size)
    if indexes_by_batch(loader):
        outer = None if loader.batch_sampler is None else data.BatchSampler(batch_sampler, 1, False)
        return copy_with(loader, sampler=batch_sampler, batch_sampler=outer)
    return copy_with(loader, batch_sampler=batch_sampler, batch_size=loader.batch_size and size)


def _unshuffled(sampler: Any) -> Any:
    """Return an unshuffled sampler, or None if this sampler is not supported."""
    if isinstance(sampler, data.SequentialSampler | list | tuple | range):
        return sampler
    if isinstance(sampler, data.RandomSampler) or is_stock(sampler, "RandomSampler"):
        return data.SequentialSampler(sampler.data_source)
    if isinstance(sampler, data.SubsetRandomSampler):
        return [int(index) for index in sampler.indices]
    if isinstance(sampler, data.WeightedRandomSampler):
        return [int(index) for index in sampler.weights.nonzero()]
    attributes = getattr(sampler, "__dict__", {})
    if isinstance(attributes.get("shuffle"), bool):
        return _copy_setting(sampler, "shuffle", False)
    inner = _unshuffled(attributes["sampler"]) if "sampler" in attributes else None
    return None if inner is None else _copy_setting(sampler, "sampler", inner)
