"""Batches that have some rows of the bad one, and innocent rows in the other places.

Swapping rows keeps the shapes, and so the dropout masks. Where rows cannot be swapped, as in a
padded or a concatenated batch, the samples are collated anew. All values are in their stored form.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from trainvet.loop.incidents.batches import stored
from trainvet.loop.replaying.batches.fields import are_equal, fields_of
from trainvet.loop.replaying.batches.reloading import Reloader


class Mixer(Protocol):
    size: int
    is_exact: bool  # without its bad rows, nothing is left of the bad batch but its size
    is_reloaded: bool  # with all of them it may differ from the bad batch, as by augmentation

    @property
    def samples(self) -> Sequence[Any] | None:
        """The dataset index of each row, if that is known."""

    def batch(self, rows: Collection[int], shift: int) -> Any: ...
    def row(self, row: int) -> Any: ...


class Rows:
    """A batch, split into fields that may each have the samples along one axis."""

    def __init__(self, value: Any, size: int | None) -> None:
        """`size` is a guess, since a collate function may drop samples or add views of them."""
        self.size = size if size and any(_has_rows(f, size) for f in _split(value, size)[0]) else 0
        self.size = self.size or _leading_size(value)
        self.fields, self.structure = _split(value, self.size)
        self.axes = [_axis(field, self.size) for field in self.fields]

    def row(self, row: int) -> Any:
        fields = (
            None if axis is None else field[(*[slice(None)] * axis, row) if axis else row]
            for field, axis in zip(self.fields, self.axes, strict=True)
        )
        return tree_unflatten(list(fields), self.structure)

    def fits(self, other: "Rows") -> bool:
        """Whether the rows of one can take the places of the other's."""
        return (self.structure, self.axes) == (other.structure, other.axes) and all(
            isinstance(one, Tensor) == isinstance(two, Tensor)
            and (
                not isinstance(one, Tensor)
                or one.select(axis, 0).shape == two.select(axis, 0).shape
            )
            for one, two, axis in zip(self.fields, other.fields, self.axes, strict=True)
            if axis is not None
        )

    def mixed(self, other: "Rows", order: Sequence[int]) -> list[Any]:
        """Return the fields with these rows, of which those from `size` on are the other's."""
        fields = []
        for one, two, axis in zip(self.fields, other.fields, self.axes, strict=True):
            if axis is None:
                fields.append(one)
            elif isinstance(one, Tensor):
                fields.append(torch.cat([one, two], axis).index_select(axis, torch.tensor(order)))
            else:
                fields.append(type(one)([*one, *two][row] for row in order))
        return fields


class Swapper:
    is_reloaded = False

    def __init__(
        self, bad: Rows, samples: Sequence[Any] | None, donor: Rows, innocent: Sequence[int]
    ) -> None:
        self.size, self.samples = bad.size, samples
        self._bad, self._donor, self._innocent = bad, donor, innocent
        pairs = zip(bad.fields, donor.fields, bad.axes, strict=True)
        shared = ((one, two) for one, two, axis in pairs if axis is None)
        self.is_exact = donor is not bad and all(are_equal(*pair) for pair in shared)

    def batch(self, rows: Collection[int], shift: int) -> Any:
        order = _mix(range(self.size), rows, [self.size + row for row in self._innocent], shift)
        return tree_unflatten(self._bad.mixed(self._donor, order), self._bad.structure)

    def row(self, row: int) -> Any:
        return self._bad.row(row)


class Collator:
    is_exact = is_reloaded = True

    def __init__(self, reloader: Reloader, samples: Sequence[Any], innocent: Sequence[Any]) -> None:
        self.size, self.samples = len(samples), samples
        self._reloader, self._innocent = reloader, innocent

    def batch(self, rows: Collection[int], shift: int) -> Any:
        return self._reloader.batch(_mix(self.samples, rows, self._innocent, shift))

    def row(self, row: int) -> Any:
        return stored(self._reloader.sample(self.samples[row]))


def _mix(bad: Sequence[Any], rows: Collection[int], others: Sequence[Any], shift: int) -> list[Any]:
    return [own if n in rows else others[(n + shift) % len(others)] for n, own in enumerate(bad)]


def mixers_for(
    bad: Rows,
    samples: Sequence[Any] | None,
    good: Rows | None,
    good_samples: Sequence[Any] | None,
    loader: Any,
    reloader: Reloader | None,
) -> Iterator[Mixer]:
    """Yield the ways to mix this batch, the most faithful first."""
    of_rows = _samples_of_rows(bad, samples, loader, reloader)
    swapper = Swapper(bad, of_rows, good, range(good.size)) if good and bad.fits(good) else None
    is_best = swapper is not None and swapper.is_exact and of_rows is not None
    if swapper and is_best:
        yield swapper
    if reloader and samples and good_samples:
        yield Collator(reloader, samples, good_samples)
    if swapper and not is_best:
        yield swapper
    # Which of its own rows are innocent is not known, so a few are tried.
    for row in dict.fromkeys((0, bad.size - 1, bad.size // 2)):
        yield Swapper(bad, of_rows, bad, [row])


def _samples_of_rows(
    bad: Rows, samples: Sequence[Any] | None, loader: Any, reloader: Reloader | None
) -> Sequence[Any] | None:
    """Return each row's dataset index, or None if the collate function may have sorted them."""
    if not samples or len(samples) not in (1, bad.size):
        return None
    if len(samples) == 1:  # which may be a whole batch
        return [*samples] * bad.size
    if loader.batch_sampler is None or loader.collate_fn is torch.utils.data.default_collate:
        return samples
    return samples if reloader and _keeps_order(reloader, samples) else None


def _keeps_order(reloader: Reloader, samples: Sequence[Any]) -> bool:
    """Whether the samples in reverse give the rows in reverse, in each field that is not random."""
    batches = (
        reloader.batch(samples),
        reloader.batch(samples, collate_seed=1),
        reloader.batch(samples[::-1]),
    )
    forth, again, back = (Rows(batch, len(samples)) for batch in batches)
    mirrored = forth.mixed(forth, range(forth.size)[::-1])
    fields = zip(forth.fields, again.fields, mirrored, back.fields, strict=False)
    changed = [(m, b) for f, a, m, b in fields if are_equal(f, a) and not are_equal(f, b)]
    return bool(changed) and all(are_equal(*pair) for pair in changed)


def _split(value: Any, size: int) -> tuple[list[Any], Any]:
    def is_list_of_rows(item: Any) -> bool:
        is_sized = isinstance(item, list | tuple) and len(item) == size
        return is_sized and not all(_has_rows(part, size) for part in item)

    return tree_flatten(value, is_leaf=is_list_of_rows)


def _has_rows(value: Any, size: int) -> bool:
    fields, _ = _split(value, size)
    return bool(fields) and all(_axis(field, size) is not None for field in fields)


def _axis(field: Any, size: int) -> int | None:
    """Return the axis that has the samples, which is 1 for a sequence-first tensor, or None."""
    if isinstance(field, Tensor):
        with suppress(ValueError):
            return field.shape[:2].index(size)
    return 0 if isinstance(field, list | tuple) else None


def _leading_size(value: Any) -> int:
    return next((len(field) for field in fields_of(value).values() if field.ndim and len(field)), 1)
