"""Event, EventBatch, and `collate`, which joins events without padding."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable, Iterator, KeysView, Mapping
from itertools import accumulate
from typing import Any, Self, overload

import torch
from torch import Tensor

from trainvet.core.errors import TrainvetError
from trainvet.core.text import count
from trainvet.events import inputs
from trainvet.events.collection import Collection, Movable, Move
from trainvet.events.labels import Labels, assign_labels
from trainvet.events.preset import DEFAULT_PRESET, Preset, column_names

Roles = tuple[str, str]  # the default points and centers
_DEFAULT_ROLES = (DEFAULT_PRESET.points, DEFAULT_PRESET.centers)


class Event(Mapping[str, Collection]):
    """One sample: its collections, by name."""

    def __init__(self, collections: dict[str, Collection], roles: Roles) -> None:
        self._collections = collections
        self._roles = roles

    def __getitem__(self, name: str) -> Collection:
        if name not in self._collections:
            raise inputs.missing("collection", name, self._collections)
        return self._collections[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._collections)

    def __len__(self) -> int:
        return len(self._collections)

    def __repr__(self) -> str:
        return f"Event({_sizes(self._collections)})"


class EventBatch(Movable):
    """Events joined by `collate`. `len()` is the number of events.

    `batch["pfcands"]` is that collection over all events, and `batch[3]` is one event.
    """

    # Not a Mapping, whose length would have to count collections. They are stored as attributes,
    # so that `trainvet.show` gives a batch's tensors the paths that they have in an event.
    _roles = _DEFAULT_ROLES

    def __init__(self, collections: dict[str, Collection], roles: Roles) -> None:
        vars(self).update(collections)
        if roles != self._roles:
            self._roles = roles

    @property
    def _collections(self) -> dict[str, Collection]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Collection)}

    def labels(
        self, points: str | None = None, centers: str | None = None, *, radius: float = 0.8
    ) -> Labels:
        """Run `assign_labels` on two collections.

        Args:
            points, centers: The names of the collections. The defaults are the preset's.
            radius: The distance beyond which a point is noise.

        Returns:
            Labels, with `center_four_momenta` if the centers have pt and mass.
        """
        rows, true = self[points or self._roles[0]], self[centers or self._roles[1]]
        found = assign_labels(rows.eta_phi, rows.offsets, true.eta_phi, true.offsets, radius=radius)
        if "pt" in true and "mass" in true:
            return dataclasses.replace(found, center_four_momenta=true.four_momenta)
        return found

    def keys(self) -> KeysView[str]:
        """Return the names of the collections."""
        return self._collections.keys()

    def to_dict(self) -> dict[str, Tensor]:
        """Return every tensor, under names such as `pfcands/pt` and `pfcands/offsets`."""
        return {
            f"{name}/{column}": values
            for name, collection in self._collections.items()
            for column, values in collection.to_dict().items()
        }

    @overload
    def __getitem__(self, key: str) -> Collection: ...
    @overload
    def __getitem__(self, key: int) -> Event: ...
    def __getitem__(self, key: str | int) -> Collection | Event:
        if isinstance(key, str):
            return Event(self._collections, self._roles)[key]
        index = checked_index(key, len(self))
        parts = {}
        for name, whole in self._collections.items():
            rows = slice(*whole.offsets[index : index + 2].tolist())
            parts[name] = Collection._of({k: values[rows] for k, values in whole.columns.items()})
        return Event(parts, self._roles)

    def __len__(self) -> int:
        return next(iter(self._collections.values())).n_events

    def __iter__(self) -> Iterator[Event]:
        return (self[index] for index in range(len(self)))

    def __contains__(self, name: object) -> bool:
        return name in self._collections

    def __repr__(self) -> str:
        return f"EventBatch({count(len(self), 'event')}; {_sizes(self._collections)})"

    def _moved(self, move: Move) -> Self:
        moved = {name: collection._moved(move) for name, collection in self._collections.items()}
        return type(self)(moved, self._roles)


def collate(events: Iterable[Mapping[str, Any]]) -> EventBatch:
    """Concatenate each collection's rows over the events, with no padding.

    >>> batch = collate([{"jets": {"pt": [90.0, 40.0]}}, {"jets": {"pt": [75.0]}}])
    >>> len(batch), batch["jets"].pt, batch["jets"].offsets
    (2, tensor([90., 40., 75.]), tensor([0, 2, 3]))

    Args:
        events: Each maps names to Collections, to mappings of columns, or to 2-D arrays with the
            default preset's columns.

    Returns:
        An EventBatch.
    """
    given = list(events)
    parts = list(read_events(given, DEFAULT_PRESET))
    if not parts:
        raise inputs.bad("there are no events to collate", "Pass at least one.")
    joined = {name: _join(name, [event[name] for event in parts]) for name in parts[0]}
    batch = EventBatch(joined, getattr(given[0], "_roles", _DEFAULT_ROLES))
    return _packed(batch) if torch.utils.data.get_worker_info() else batch


def read_events(events: Iterable[Any], preset: Preset) -> Iterator[dict[str, Collection]]:
    """Convert events of any accepted form, and check that they have the same collections."""
    names = None
    for index, event in enumerate(events):
        if not isinstance(event, Mapping) or not event:
            what = "empty" if isinstance(event, Mapping) else f"a {type(event).__name__}"
            hint = "Pass a list of events, each a mapping from a collection's name to its rows."
            raise inputs.bad(f"event {index} is {what}", hint)
        names = names or set(event)
        if unshared := names ^ set(event):
            name = min(unshared, key=str)
            has, lacks = (0, index) if name in names else (index, 0)
            raise inputs.bad(
                f"the collection {name!r} is missing from event {lacks}, but event {has} has it",
                "Give every event the same collections; one may have no rows.",
            )
        try:
            collections = {name: _collection(name, event[name], preset) for name in event}
        except TrainvetError as error:
            raise inputs.bad(f"in event {index}, {error.message}", error.hint) from None
        yield collections


def checked_index(index: int, length: int) -> int:
    if not -length <= operator.index(index) < length:
        raise IndexError(f"there is no event {index} among {count(length, 'event')}")
    return operator.index(index) % length


def _collection(name: object, value: Any, preset: Preset) -> Collection:
    if not isinstance(name, str):
        raise inputs.bad(f"a collection is called {name!r}", "Name it with a string.")
    if hasattr(EventBatch, name):
        message = f"a collection cannot be called {name!r}, which is a method of a batch"
        raise inputs.bad(message, "Rename it.")
    if isinstance(value, Mapping):
        value = Collection(**value)
    if isinstance(value, Collection):
        if value.n_events != 1:
            raise inputs.bad(f"{name} holds {value.n_events:,} events", "Pass them one by one.")
        return value
    rows = inputs.tensor(name, value)
    rows = rows.float() if inputs.fits_float32(rows) else rows.double()
    if rows.shape == (0,):
        rows = rows.reshape(0, len(column_names(preset, name, None)))
    if rows.dim() != 2 or not rows.shape[1]:
        raise inputs.bad(f"{name} has shape {tuple(rows.shape)}", "Pass (rows, columns).")
    names = column_names(preset, name, rows.shape[1])
    return Collection._of(dict(zip(names, rows.T, strict=True)))


def _join(name: str, parts: list[Collection]) -> Collection:
    sizes = [len(part) for part in parts]
    # Empty collections are left out: they may lack an optional column, or have another dtype.
    indices = [index for index, size in enumerate(sizes) if size] or [0]
    tables = [parts[index].columns for index in indices]
    for index, table in zip(indices, tables, strict=True):
        if table.keys() != tables[0].keys():
            raise inputs.bad(
                f"{name} has the columns {', '.join(table)} in event {index}, but "
                f"{', '.join(tables[0])} in event {indices[0]}",
                "Give every event the same columns.",
            )
    columns = {key: torch.cat([table[key] for table in tables]) for key in tables[0]}
    return Collection(offsets=[0, *accumulate(sizes)], **columns)


def _packed(batch: EventBatch) -> EventBatch:
    """Return a copy of the batch with one storage per dtype.

    A worker sends each storage as a file descriptor. At a hundred tensors a batch that is slow, and
    a few prefetched batches pass the usual limit of 1,024 open files.
    """
    by_type: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    for values in batch.to_dict().values():
        by_type.setdefault((values.dtype, values.device), []).append(values)
    views: dict[int, Tensor] = {}
    for tensors in by_type.values():
        pieces = torch.split(torch.cat(tensors), [len(values) for values in tensors])
        views.update(zip(map(id, tensors), pieces, strict=True))
    return batch._moved(lambda values: views[id(values)])


def _sizes(collections: Mapping[str, Collection]) -> str:
    return ", ".join(f"{name}: {count(len(rows), 'row')}" for name, rows in collections.items())
