"""Writing an event folder, without holding its events in memory.

The metadata is written last, so a folder that has it is complete.
"""

from __future__ import annotations

import os
import pickle
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from trainvet.core.atomic import open_atomically, write_atomically
from trainvet.core.errors import ExistsError, ExternalError, TrainvetError
from trainvet.events import inputs
from trainvet.events.batch import read_events
from trainvet.events.collection import Collection
from trainvet.events.folder import METADATA, check_name, offsets_key, table_file
from trainvet.events.preset import DEFAULT_PRESET, Preset, column_names, resolve_preset

_BLOCK_ROWS = 1 << 16


def write_events(
    folder: str | os.PathLike[str],
    events: Iterable[Mapping[str, Any]],
    *,
    preset: Preset | None = DEFAULT_PRESET,
) -> None:
    """Write events as a folder that `EventDataset` reads.

    No file is ever replaced, and a call that fails leaves none behind.

    Args:
        folder: Where to write. It is created if need be.
        events: Any iterable. Each event maps names to 2-D arrays in the preset's column order, to
            mappings of columns, or to Collections.
        preset: The column names. None means the default ones.
    """
    folder = inputs.path("folder", folder, "Pass the folder first, and then the events.")
    preset = resolve_preset(preset)
    _unused_path(folder, METADATA)  # now, and not only after hours of events
    with ExitStack() as undo, ExitStack() as spools:
        for level in reversed([Path(folder), *Path(folder).parents]):
            if not os.path.lexists(level):
                undo.callback(_try_remove, os.rmdir, level)
        with _writing(folder):
            os.makedirs(folder, exist_ok=True)
        tables: dict[str, _Table] = {}
        for event in read_events(events, preset):
            # Not around the loop: an OSError from the caller's generator is not about this folder.
            with _writing(folder):
                for name, collection in event.items():
                    if name not in tables:
                        check_name(name)
                        path = _unused_path(folder, table_file(name))
                        spool = spools.enter_context(tempfile.TemporaryFile(dir=folder))
                        tables[name] = _Table(name, path, spool, preset)
                    tables[name].add(collection)
        if not tables:
            raise inputs.bad("there are no events to write", "A generator can be used only once.")

        metadata: dict[str, object] = {"attrs": list(tables)}
        for name, table in tables.items():
            # Again, for names that differ only in case, where the file system ignores that.
            undo.callback(_try_remove, os.unlink, _unused_path(folder, table_file(name)))
            table.write()
            metadata["n_events"] = len(table.offsets) - 1
            metadata[offsets_key(name)] = torch.from_numpy(np.array(table.offsets))
        metadata_path = _unused_path(folder, METADATA)
        # An interrupt can come just after the rename, and must not leave metadata without tables.
        undo.callback(_try_remove, os.unlink, metadata_path)
        write_atomically(metadata_path, pickle.dumps(metadata, protocol=4))
        undo.pop_all()


class _Table:
    """One collection's rows. Fortran order needs their number, so they wait in a temporary file."""

    def __init__(self, name: str, path: str, spool: IO[bytes], preset: Preset) -> None:
        self.offsets = array("q", [0])
        self._name, self._path, self._spool, self._preset = name, path, spool, preset
        self._columns = column_names(preset, name, None)
        self._dtype = "<f4"

    def add(self, collection: Collection) -> None:
        if len(collection):
            columns = self._in_order(collection)
            rows = torch.stack([values.detach().cpu().double() for values in columns], dim=1)
            if not all(map(inputs.fits_float32, columns)):
                self._dtype = "<f8"
            self._spool.write(rows.numpy().data)
        self.offsets.append(self.offsets[-1] + len(collection))

    def write(self) -> None:
        rows, width = self.offsets[-1], len(self._columns)
        header = {"descr": self._dtype, "fortran_order": True, "shape": (rows, width)}
        with open_atomically(self._path) as file:
            np.lib.format.write_array_header_1_0(file, header)
            start = file.tell()
            self._spool.seek(0)
            for row in range(0, rows, _BLOCK_ROWS):
                block = np.frombuffer(self._spool.read(_BLOCK_ROWS * width * 8)).reshape(-1, width)
                for index, column in enumerate(np.array(block.T, self._dtype, order="C")):
                    file.seek(start + (index * rows + row) * column.itemsize)
                    file.write(column.data)

    def _in_order(self, collection: Collection) -> list[torch.Tensor]:
        given = collection.columns
        if self._name == self._preset.points:
            given.pop("origin", None)  # a dataset adds it
        where = f"in event {len(self.offsets) - 1}"
        if not self.offsets[-1]:
            try:
                self._columns = column_names(self._preset, self._name, len(given))
            except TrainvetError as error:
                raise inputs.bad(f"{where}, {error.message}", error.hint) from None
        if set(given) != set(self._columns):
            raise inputs.bad(
                f"{where}, {self._name} has the columns {', '.join(given)}, and needs "
                f"{', '.join(self._columns)}",
                "Give every event the same columns. For other ones, pass a Preset that names them.",
            )
        return [given[name] for name in self._columns]


def _unused_path(folder: str, name: str) -> str:
    path = os.path.join(folder, name)
    if os.path.lexists(path):
        hint = "Name another folder, or delete this one first."
        raise ExistsError(f"it already holds {name}", hint, folder)
    return path


def _try_remove(remove: Callable[[Any], None], path: str | Path) -> None:
    with suppress(OSError):
        remove(path)


@contextmanager
def _writing(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = "Check that it is a folder, is writable and has room."
        message = f"it could not be written: {error.strerror}"
        raise ExternalError(message, hint, folder) from None
