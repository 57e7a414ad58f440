"""The readers of a map-style dataset, which run in a worker."""

import math
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

from trainvet.core.dtypes import decode
from trainvet.loaders.leaves import Leaf, fingerprint
from trainvet.loaders.sample_pass.readers import Reader, samples_in
from trainvet.loaders.sample_pass.recorder import Recorder
from trainvet.loaders.sample_pass.totals import Report
from trainvet.loaders.sample_pass.workers import COLLATING

_RANDOMNESS_RELOADS = 12
_MAX_ARRAY_BYTES = 1 << 25
_TORCH_DATASETS = (
    "torch.utils.data.dataset"  # where a __getitem__ only raises, or passes the call on
)


class Batch(NamedTuple):
    indices: list[Any]
    counted: int  # how many are checked; the rest only fill the batch


class Task(NamedTuple):
    batches: list[Batch]
    left_out: Collection[tuple[int, int]] = ()  # the batch and position of each crash or hang
    tests_randomness: bool = False


class IndexReader(Reader):
    _is_first_sample = True

    def __call__(self, task: Task) -> Report:
        parts = self._parts
        recorder = Recorder(parts.options, parts.data)
        report, reloads = recorder.report, _RANDOMNESS_RELOADS if task.tests_randomness else 0
        for number, (indices, counted) in enumerate(task.batches):
            for position, index in enumerate(indices):
                if (number, position) in task.left_out:
                    continue
                self._status.begin(number, position)
                if position >= counted:
                    recorder.add_filler(plain_index(index), partial(self._get, index))
                    continue
                found = self._load(recorder, plain_index(index), partial(self._get, index))
                if found and not number and position < reloads:
                    # In a small batch, each sample is reloaded more often.
                    for _ in range(math.ceil(reloads / len(indices))):
                        self._status.begin(number, position)
                        report.is_random = report.is_random or self._differs(index, found)
            self._status.begin(number, COLLATING)
            is_dropped = parts.drop_last and len(indices) < (parts.batch_size or 0)
            skips = is_dropped or (number, COLLATING) in task.left_out
            collate = None if skips else partial(self._collate, indices)
            is_valid = recorder.end_batch(collate, is_custom=parts.has_custom_collate)
            if is_valid and collate and all(batch != number for batch, _ in task.left_out):
                report.valid_batch = report.valid_batch or indices
        return recorder.finish()

    def _get(self, index: Any) -> Any:
        dataset = self._parts.data
        module = getattr(getattr(type(dataset), "__getitem__", None), "__module__", _TORCH_DATASETS)
        if module != _TORCH_DATASETS or not hasattr(dataset, "__getitems__"):
            return dataset[index]
        batch = dataset.__getitems__([index])
        return batch[0] if isinstance(batch, list) and len(batch) == 1 else samples_in(batch)[0]

    def _collate(self, indices: list[Any], items: list[Any]) -> Any:
        parts = self._parts
        try:
            return parts.collate_list(items)
        except Exception:
            # __getitems__ may give the collate function something other than a list of samples.
            has_all = parts.is_batched and len(items) == len(indices)
            if has_all and hasattr(parts.data, "__getitems__"):
                return parts.collate_list(parts.data.__getitems__(indices))
            raise

    def _leaves(self, index: Any) -> list[Leaf]:
        try:
            return self._parts.options.leaves(self._get(index))[0]
        except Exception:
            return []

    def _differs(self, index: Any, before: int) -> bool:
        return fingerprint([x for x in self._leaves(index) if x.role == "input"]) != before


class ArrayReader(IndexReader):
    """Returns each sample's arrays of two or more axes, for pictures."""

    def __call__(self, indices: Any) -> Any:
        return [self._arrays(index) for index in indices]

    def _arrays(self, index: Any) -> dict[Any, Any]:
        self._status.begin(0, 0)
        return {
            leaf.path: decode(leaf.element, leaf.values)
            for leaf in self._leaves(index)
            if leaf.values is not None
            and leaf.values.ndim > 1
            and leaf.values.nbytes < _MAX_ARRAY_BYTES
        }


def plain_index(index: Any) -> Any:
    """Convert an index to a number, a string or a tuple of them, for the report."""
    if type(index) is int or isinstance(index, str):
        return index
    if hasattr(index, "tolist"):
        index = index.tolist()
    if isinstance(index, list | tuple):
        return tuple(map(plain_index, index))
    return index if isinstance(index, int) else repr(index)
