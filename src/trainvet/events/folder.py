"""Reading an event folder: `metadata.pkl` and a table per collection, as docs/events.md has them.

Nothing is unpickled by Python, so no code in a folder runs. Tables are mapped, never loaded.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainvet.contents.load import load
from trainvet.core.errors import (
    DamagedFileError,
    ExternalError,
    NotFoundError,
    TrainvetError,
    TruncatedFileError,
    errors_in,
)
from trainvet.core.tensor import Absent, Tensor
from trainvet.core.text import count
from trainvet.events import inputs

METADATA = "metadata.pkl"
_REWRITE_HINT = "Copy the folder again, or write it again with write_events."


def table_file(name: str) -> str:
    return f"{name}.pkl"


def offsets_key(name: str) -> str:
    return f"{name}_batch_idx"


def check_name(name: object) -> None:
    """Reject a name whose file would lie outside the folder, or replace the metadata."""
    is_plain = isinstance(name, str) and name.isprintable() and not set(name) & set("/\\:")
    if not name or not is_plain or table_file(str(name)).lower() == METADATA:
        raise inputs.bad(f"a collection cannot be called {name!r}", "Its name is that of its file.")


def read_folder(folder: str) -> tuple[int, dict[str, tuple[tuple[int, ...], NDArray[np.int64]]]]:
    """Validate a folder. Return the number of events, and each collection's shape and offsets."""
    path = os.path.join(folder, METADATA)
    if not os.path.isdir(folder):
        what = "it is not a folder" if os.path.exists(folder) else "there is no such folder"
        raise NotFoundError(what, f"Name the folder that holds {METADATA}.", folder)
    if not os.path.lexists(path):
        hint = "Name an event folder. If this is one, its writing or copying was cut off."
        raise NotFoundError(f"it has no {METADATA}", hint, folder)
    with errors_in(path):
        metadata = load(path)
        n_events, names = _entry(metadata, "n_events"), _entry(metadata, "attrs")
        if isinstance(n_events, Tensor) and n_events.size == 1:
            n_events = n_events.numpy().item()
        if type(n_events) is not int or n_events < 0:
            raise _InvalidFolderError(f"n_events is {n_events!r}, not a count")
        if isinstance(names, str) or not isinstance(names, Sequence) or not names:
            raise _InvalidFolderError("attrs is not a list of collections")
        collections = {}
        for name in names:
            check_name(name)
            _check_complete(folder, name)
            shape = map_table(folder, name).shape
            collections[name] = shape, _offsets(metadata, name, n_events, shape[0])
    return n_events, collections


def _check_complete(folder: str, name: str) -> None:
    """Open a table with trainvet's reader, which unlike NumPy's says what is wrong with it."""
    path = os.path.join(folder, table_file(name))
    with errors_in(path):
        if not os.path.exists(path):
            message = f"the collection {name!r} is missing, although {METADATA} lists it"
            raise NotFoundError(message, _REWRITE_HINT)
        stored = load(path)
        if isinstance(stored, Tensor) and isinstance(stored.data, Absent):
            raise TruncatedFileError(f"its table is incomplete: {stored.data.reason}")


def map_table(folder: str, name: str) -> NDArray[Any]:
    path = os.path.join(folder, table_file(name))
    with errors_in(path):
        try:
            table: NDArray[Any] = np.lib.format.open_memmap(path, mode="r")
        except ValueError:
            raise _InvalidFolderError(
                "it is not an array of numbers in npy format, or is cut off"
            ) from None
        except OSError as error:
            hint = "Check that it is still there and can be read."
            raise ExternalError(f"it could not be mapped: {error.strerror}", hint) from None
        if table.shape == (0,):
            table = table.reshape(0, 0)
        if table.ndim != 2 or table.dtype.kind != "f" or table.itemsize > 8:
            raise _InvalidFolderError(
                f"it holds {table.dtype} of shape {table.shape}, not a 2-D float array"
            )
        if len(table) and not table.shape[1]:
            raise _InvalidFolderError("its table has no columns")
    return np.asarray(table)  # the same memory; np.memmap's own indexing is slow


def _offsets(metadata: Any, name: str, n_events: int, rows: int) -> NDArray[np.int64]:
    key = offsets_key(name)
    stored = _entry(metadata, key)
    # Checked before reading, since a few bytes can describe a tensor of any size.
    length = stored.size if isinstance(stored, Tensor) else None
    if isinstance(stored, Sequence):
        stored, length = list(stored), len(stored)
    if length != n_events + 1:
        found = "no offsets" if length is None else count(length, "offset")
        raise _InvalidFolderError(
            f"{key} holds {found}, and {count(n_events, 'event')} need {n_events + 1:,}"
        )
    values = stored.numpy() if isinstance(stored, Tensor) else stored
    try:
        return inputs.offsets(f"the offsets of {name}", values, rows, inputs.CPU).numpy()
    except TrainvetError as error:
        raise _InvalidFolderError(error.message) from None


def _entry(metadata: Any, key: str) -> Any:
    if not isinstance(metadata, Mapping) or key not in metadata:
        raise _InvalidFolderError(f"it has no entry {key!r}")
    return metadata[key]


class _InvalidFolderError(DamagedFileError, ValueError):
    default_hint = _REWRITE_HINT
