"""Rows of one dataset that two loaders both draw. No sample is read, so augmentation hides none."""

import re
from typing import Any

import numpy as np

from trainvet.core.errors import TrainvetError
from trainvet.loaders.data_source import DataSource
from trainvet.loaders.leaks.overlap import NO_OVERLAP, Overlap
from trainvet.loaders.sample_pass.observations import MAX_SAMPLES_LISTED
from trainvet.loaders.samplers import samplers_restored
from trainvet.user_code.dataset_wrappers import inner_datasets

_MAX_DRAWS = 200_000  # of a sampler that has to be run
_MAX_ROWS = 1 << 25
_PREPARATION = re.compile("(?i)transform|tfm|augment|preprocess")


def shared_rows(own: DataSource, other: DataSource) -> Overlap:
    if (drawn := rows_drawn(own, other)) is None:
        return NO_OVERLAP
    (my_indices, my_rows), (their_indices, their_rows) = drawn
    shared = np.flatnonzero(np.isin(their_rows, my_rows))
    listed = their_rows[shared[:MAX_SAMPLES_LISTED]]
    is_listed = np.isin(my_rows, listed)
    mine = dict(zip(my_rows[is_listed].tolist(), my_indices[is_listed].tolist(), strict=True))
    theirs = their_indices[shared[: len(listed)]].tolist()
    pairs = tuple(zip(theirs, map(mine.__getitem__, listed.tolist()), strict=True))
    return Overlap("row", pairs, tuple(sorted(mine.values())), len(shared), len(their_indices))


def rows_drawn(*sources: DataSource) -> list[tuple[Any, Any]] | None:
    """For each source, return the indices that it draws and their rows, numbered alike for both.

    Return None unless the two sources have a dataset in common.
    """
    if not all(source.is_indexed and source.dataset_len for source in sources):
        return None
    own, other = (inner_datasets(source.dataset) for source in sources)
    originals = {id(b): next((a for a in own if _is_same_data(a, b)), b) for b in other}
    if not {id(original) for original in originals.values()} & set(map(id, own)):
        return None
    try:
        starts, total = {}, 0
        for dataset in (*own, *other):
            if id(dataset) not in starts:
                starts[id(dataset)], total = total, total + len(dataset)
        if total > _MAX_ROWS:
            return None
        starts |= {key: starts[id(original)] for key, original in originals.items()}
        indices = list(map(_indices, sources))
        return [(i, _rows(s.dataset, starts)[i]) for s, i in zip(sources, indices, strict=True)]
    except (TypeError, ValueError, LookupError, RuntimeError, TrainvetError):  # not positions
        return None


def _is_same_data(first: Any, second: Any) -> bool:
    """Whether they are one dataset, or shallow copies that differ only in their transform."""
    if first is second:
        return True
    mine, theirs = (getattr(dataset, "__dict__", {}) for dataset in (first, second))
    if type(first) is not type(second) or mine.keys() != theirs.keys():
        return False
    stored = [name for name in mine if not _PREPARATION.search(name)]
    has_data = any(hasattr(type(mine[name]), "__len__") for name in stored)
    return has_data and all(mine[name] is theirs[name] for name in stored)


def _indices(source: DataSource) -> Any:
    from trainvet.loaders.sample_pass.sampling import indices_of_epoch

    with samplers_restored(source.loader):
        indices = indices_of_epoch(source.loader, _MAX_DRAWS)
    return _as_array(indices) if isinstance(indices, range) else np.unique(_as_array(indices))


def _as_array(indices: Any) -> Any:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step, dtype="int32")
    array = np.asarray(indices)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise TypeError("the indices are not positions")
    return array


def _rows(dataset: Any, starts: dict[int, int]) -> Any:
    from torch.utils.data import ConcatDataset, Subset

    if isinstance(dataset, Subset):
        return _rows(dataset.dataset, starts)[_as_array(dataset.indices)]
    if isinstance(dataset, ConcatDataset):
        return np.concatenate([_rows(part, starts) for part in dataset.datasets])
    return np.arange(len(dataset), dtype="int32") + starts[id(dataset)]
