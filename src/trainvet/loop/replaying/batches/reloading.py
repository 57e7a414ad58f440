"""Loading single samples again from the script's own data set."""

import functools
import itertools
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import Subset

from trainvet.loaders.samples.leaves import leaves_of
from trainvet.loaders.samples.source_files import file_of_sample, watch_opened_files
from trainvet.loaders.wrappers import length
from trainvet.loop.frames import Site, is_users_file
from trainvet.loop.incidents.batches import stored
from trainvet.loop.incidents.micro_step import KeptBatch
from trainvet.loop.replaying.batches.fields import are_equal, bad_fields, equal_elements, fields_of
from trainvet.loop.tracing.preprocessing import failing_calls
from trainvet.user_code.dataset_wrappers import subsets_around
from trainvet.user_code.random_state import fork_random_state, random_state, seeds_for

_CLOSE = 1e-3
_MIN_EQUAL_SHARE = 0.7  # of a field's values, if it is the same data with a few samples corrected


class Reloader:
    """Loads samples with fixed seeds, so that each is augmented alike in every start."""

    def __init__(self, loader: Any, full_indices: Mapping[Any, int]) -> None:
        self._loader, self._dataset = loader, _split_as_in_run(loader.dataset, full_indices)

    def sample(self, index: Any, seed: int = 0) -> Any:
        with fork_random_state(seeds_for(index, seed)[0]):
            return self._fetch(index)

    def _fetch(self, index: Any) -> Any:
        fetch = getattr(self._dataset, "__getitems__", None)
        return fetch([index])[0] if fetch else self._dataset[index]

    def is_random(self, indices: Sequence[Any]) -> bool:
        """Whether loading them draws random numbers, if only to decide against a rare transform."""
        with fork_random_state(None):
            before = random_state()
            batch = stored(self._loader.collate_fn(list(map(self._fetch, indices))))
            has_drawn = not are_equal(before, random_state())
        return has_drawn or not are_equal(batch, self.batch(indices))

    def batch(self, indices: Sequence[Any], seed: int = 0, collate_seed: int = 0) -> Any:
        """Return the samples as the loader would collate them, in their stored form."""
        samples = [self.sample(index, seed) for index in indices]
        with fork_random_state(seed + collate_seed):
            return stored(self._loader.collate_fn(samples))

    def others(self, indices: Sequence[Any]) -> tuple[int, ...]:
        """Return as many other indices, if the data set has them."""
        free = (n for n in range(length(self._dataset) or 0) if n not in indices)
        return tuple(itertools.islice(free, len(indices)))

    def gives(self, kept: KeptBatch) -> bool:
        """Whether the batch's indices still mean its samples, unlike after a new shuffle."""
        if not kept.samples or self._loader.batch_sampler is None:
            return False
        try:
            first, second = (fields_of(self.batch(kept.samples, seed)) for seed in (0, 1))
        except Exception:  # The data set may need what a worker sets up.
            return False
        return all(
            _is_same_data(then, now)
            for name, then in fields_of(kept.value).items()
            if (now := first.get(name)) is not None and now.shape == then.shape and now.numel()
            if are_equal(now, second.get(name))
        )

    def failing_call(self, index: Any, innocent: Sequence[Any]) -> tuple[str, Site] | None:
        """Return the call that computes this sample's NaN or Inf, if it is made during loading."""

        def is_bad(*indices: Any) -> bool:
            return bool(indices and bad_fields(self.batch(indices)))

        if not is_bad(index, *innocent):
            return None
        # What fails for good samples too is harmless, like a log under `where`.
        harmless = failing_calls(lambda: is_bad(*innocent))
        calls = failing_calls(lambda: is_bad(index, *innocent))
        return next(((op, at) for op, at in calls if at.file and (op, at) not in harmless), None)

    def has_edits_since(self, time: float, indices: Sequence[Any]) -> bool:
        """Whether the user has saved a module of the script since, or a file of these samples."""
        modules = (getattr(m, "__dict__", {}).get("__file__") for m in list(sys.modules.values()))
        files = [file for file in (*modules, sys.argv[0]) if file and is_users_file(file)]
        files += filter(None, map(self.file_of, indices))
        return any(os.path.exists(file) and os.path.getmtime(file) > time for file in files)

    def file_of(self, index: Any) -> str | None:
        opened = _opened_files()
        opened.clear()
        sample = self.sample(index)
        files, (leaves, _) = opened.copy(), leaves_of(sample)
        return file_of_sample(self._dataset, index, leaves, files, next(iter(leaves), None))


def _split_as_in_run(dataset: Any, full_indices: Mapping[Any, int]) -> Any:
    """Give these indices their samples back, since an unseeded split differs in each start."""
    subsets = subsets_around(dataset)
    if not (subsets and full_indices) or any(type(subset) is not Subset for subset in subsets):
        return dataset
    indices = list(range(len(dataset)))
    for subset in subsets:
        indices = [int(subset.indices[index]) for index in indices]
    return Subset(subsets[-1].dataset, [full_indices.get(n, now) for n, now in enumerate(indices)])


def _is_same_data(then: Tensor, now: Tensor) -> bool:
    """Whether most values are close. A fix replaces bad ones, and an eps shifts the rest."""
    matches = equal_elements(then, now)
    if then.is_floating_point() and (is_finite := then.isfinite()).any():
        then, now = then[is_finite].double(), now[is_finite].double()
        matches = then.isclose(now, rtol=_CLOSE, atol=_CLOSE * float(then.abs().median()))
    return bool(matches.float().mean() >= _MIN_EQUAL_SHARE)


@functools.cache
def _opened_files() -> list[str]:
    files: list[str] = []
    watch_opened_files(files, lambda file: None)
    return files
