"""Without a DataLoader, the index of a sample is that of its row in the script's own data."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainvet.loop.events import Op
from trainvet.loop.frames import users_frames
from trainvet.loop.observer import Observer
from trainvet.loop.recording.names import variables_in
from trainvet.loop.replaying.batches.fields import equal_elements
from trainvet.loop.replaying.batches.mixing import Rows
from trainvet.loop.tensors import has_plain_values, is_plain_data, tensor_marks

_PROBED_COLUMNS = 16


class DataRows(Observer):
    def __init__(self) -> None:
        self.drawn_from = tensor_marks()  # of each tensor that is rows of another
        self._data: list[Any] = []
        self._pickers = tensor_marks()  # the shape of `data`, for each `data[indices]`
        self._picker_names: dict[str, torch.Size] = {}

    def after_op(self, op: Op, result: Any) -> None:
        if draws_rows(op, result):
            self.drawn_from[result] = data = op.args[0]
            if isinstance(op.args[1], Tensor) and result.ndim > 1 and data not in self.drawn_from:
                self._pickers[op.args[1]] = data.shape
        elif op.name in ("to", "cuda") and op.args[0] in self.drawn_from:
            self.drawn_from[result] = self.drawn_from[op.args[0]]

    def look_around(self) -> None:
        """Note the script's arrays while its loop is running."""
        variables = variables_in(list(users_frames()))
        arrays = [(n, v) for n, v in variables if issubclass(type(v), Tensor | np.ndarray)]
        self._data = list({id(array): array for _, array in arrays}.values())
        self._picker_names |= {n: self._pickers[v] for n, v in arrays if v in self._pickers}

    def index_of(self, batch: Rows, row: int, variables: dict[str, Any]) -> int | None:
        """Return the row's index in the script's data, or None if that is unknown or ambiguous."""
        columns = [f for f, axis in zip(batch.fields, batch.axes, strict=True) if axis == 0]
        columns = [column for column in columns if isinstance(column, Tensor)]
        indices = [c for c in columns if c.dtype == torch.int64 and c.ndim == 1]
        telling = [c for c in columns if c.ndim > 1 or c.is_floating_point()]  # unlike a label
        found: set[int] = set()
        by_labels: set[int] = set()
        for data in self._tensors(batch.size):
            for column in (c for c in telling if c.shape[1:] == data.shape[1:]):
                places = places_of(column[row], data)
                if len(places) > 1:  # Among copies, the step's own indices may tell.
                    places = [int(i[row]) for i in indices if _gives(i, data, column)][:1]
                if places and places_of(column[row - 1], data):
                    found.add(places[0])
            # The inputs may be transformed, but a variable that picks the labels has the indices.
            for column in (c for c in indices if data.ndim == 1):
                picking = (i for i in indices if _kinds(i) > _kinds(column) > 1)
                by_labels.update(int(i[row]) for i in picking if _gives(i, data, column))
        # Or a variable has picked the model's input from the longest array, not from a table.
        longest = max(map(len, self._tensors(batch.size)), default=0)
        by_inputs = {
            int(variables[name][row])
            for name, shape in self._picker_names.items()
            if any(variables.get(name) is i for i in indices)
            if shape == (longest, *columns[0].shape[1:])
        }
        found = found or by_labels or by_inputs
        return found.pop() if len(found) == 1 else None

    def _tensors(self, batch_size: int) -> Iterator[Tensor]:
        for data in self._data:
            if isinstance(data, np.ndarray) and data.dtype.kind in "iuf" and data.flags.contiguous:
                with warnings.catch_warnings(action="ignore"):  # that it is read-only
                    data = torch.from_numpy(data)
            if has_plain_values(data) and data.ndim and len(data) > batch_size:
                # A shuffled copy has another order in each epoch.
                is_shuffled = len(self.drawn_from.get(data, ())) == len(data)
                if not (is_shuffled or data.requires_grad):
                    yield data


def draws_rows(op: Op, result: Any) -> bool:
    """Whether it is such as `data[start:end]` or `data[indices]`."""
    if op.name != "__getitem__" or not isinstance(op.args[1], slice | Tensor | np.ndarray | list):
        return False
    return is_plain_data(result) and result.ndim == op.args[0].ndim > 0


def places_of(row: Tensor, data: Tensor) -> list[int]:
    """Return the indices at which `data` has this row. A few columns rule out most, for speed."""
    table, row = data.reshape(len(data), -1), row.reshape(-1).to(data.device)
    stride = len(row) // _PROBED_COLUMNS + 1
    likely = equal_elements(table[:, ::stride].to(row), row[::stride]).all(1).nonzero()[:, 0]
    return likely[equal_elements(table[likely].to(row), row).all(1)].tolist()


def _kinds(column: Tensor) -> int:
    return len(set(column.tolist()))


def _gives(indices: Tensor, data: Tensor, column: Tensor) -> bool:
    are_within = indices.min() >= 0 and indices.max() < len(data)
    return bool(are_within and equal_elements(data[indices].to(column), column).all())
