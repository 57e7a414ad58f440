"""An event folder as a torch dataset."""

from __future__ import annotations

import os
from typing import Any, Literal
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from trainvet.core.errors import FileChangedError, errors_in
from trainvet.core.text import count
from trainvet.events import inputs
from trainvet.events.augment import NEEDED_COLUMNS, augmented
from trainvet.events.batch import Event, checked_index, collate
from trainvet.events.collection import Collection
from trainvet.events.folder import map_table, read_folder, table_file
from trainvet.events.preset import DEFAULT_PRESET, Preset, column_names, resolve_preset

# A memory map holds its file open, and a process may be limited to 256 open files. All datasets
# together keep this many maps, and map any further table again for each read.
_MAX_KEPT_MAPS = 128
_kept_maps: WeakValueDictionary[int, NDArray[Any]] = WeakValueDictionary()


class EventDataset(Dataset[Event]):
    """The events of a folder, cut and then augmented. Its tables are memory-mapped.

    >>> EventDataset("events-v1", root="tests/fixtures")[0]["jets"].pt
    tensor([210., 120.])

    Args:
        folder: A folder as `write_events` writes it.
        root: The folder that a relative `folder` starts from.
        preset: Column names and cuts. None keeps the default names and cuts nothing.
        augment: How to augment the preset's points, if at all.
        seed: With an event's index, it determines the augmentation.
    """

    collate_fn = staticmethod(collate)

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        root: str | os.PathLike[str] | None = None,
        preset: Preset | None = DEFAULT_PRESET,
        augment: Literal["soft", "collinear"] | None = None,
        seed: int = 0,
    ) -> None:
        inputs.choice("augment", augment, (None, "soft", "collinear"))
        if not isinstance(seed, int | np.integer):
            raise inputs.bad(f"seed is {seed!r}", "Pass an integer.")
        hint = "Make a dataset per folder; make_loaders and ConcatDataset join them."
        parts = inputs.path("root", root or "", hint), inputs.path("folder", folder, hint)
        # Absolute, so that workers find it whatever the working directory has become.
        self.folder = os.path.join(os.getcwd(), *parts)
        self.preset = resolve_preset(preset)
        self.augment = augment
        self.seed = int(seed)
        self._length, stored = read_folder(self.folder)
        self._tables: dict[str, NDArray[Any]] = {}
        self._offsets = {name: offsets for name, (_, offsets) in stored.items()}
        self._shapes = {name: shape for name, (shape, _) in stored.items()}
        self._columns = {}
        for name, (_, width) in self._shapes.items():
            with errors_in(os.path.join(self.folder, table_file(name))):
                self._columns[name] = column_names(self.preset, name, width or None)
        if augment:
            with errors_in(self.folder):
                self._check_points()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Event:
        index = checked_index(index, len(self))
        collections = {}
        for name in self._columns:
            columns = self._read(name, index)
            if name == self.preset.points:
                # Also without augmentation, so that datasets with and without can share a batch.
                columns["origin"] = torch.arange(len(Collection._of(columns)), device=inputs.CPU)
                if self.augment:
                    columns = augmented(columns, self.augment, index, self.seed)
            collections[name] = Collection._of(columns)
        return Event(collections, (self.preset.points, self.preset.centers))

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the tables, which pickling would copy whole into every spawned worker."""
        return {**vars(self), "_tables": {}}

    def __repr__(self) -> str:
        return f"EventDataset({self.folder!r}, {count(len(self), 'event')})"

    def _check_points(self) -> None:
        points = self.preset.points
        if points not in self._columns:
            raise inputs.missing("collection to augment called", points, self._columns)
        for column in NEEDED_COLUMNS:
            if column not in self._columns[points]:
                raise inputs.missing(f"column of {points} called", column, self._columns[points])

    def _table(self, name: str) -> NDArray[Any]:
        if name in self._tables:
            return self._tables[name]
        table = map_table(self.folder, name)
        if table.shape != self._shapes[name]:
            message = f"{table_file(name)} has changed since the dataset was made"
            raise FileChangedError(message, "Make the dataset again.", self.folder)
        if len(_kept_maps) < _MAX_KEPT_MAPS:
            self._tables[name] = _kept_maps[id(table)] = table
        return table

    def _read(self, name: str, index: int) -> dict[str, Tensor]:
        table, names = self._table(name), self._columns[name]
        start, end = self._offsets[name][index : index + 2]
        dtype = np.float64 if table.itemsize == 8 else np.float32
        block = np.array(table[start:end].T, dtype, order="C").reshape(len(names), end - start)
        if cut := self.preset.cuts.get(name):
            mask = cut(Collection._of(_named(names, block)))
            keep = inputs.tensor(f"the cut on {name}", mask, inputs.CPU)
            if keep.dtype != torch.bool or keep.shape != block.shape[1:]:
                raise inputs.bad(
                    f"the cut on {name} gave {keep.dtype} of shape {tuple(keep.shape)} for the "
                    f"{count(block.shape[1], 'row')} of event {index}",
                    "A cut gives one bool per row.",
                )
            block = block.compress(keep.numpy(), axis=1)
        return _named(names, block)


def _named(names: list[str], block: NDArray[Any]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(column) for name, column in zip(names, block, strict=True)}
