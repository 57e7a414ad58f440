"""Named columns over the rows of one event, or of a batch of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

from trainvet.core.text import count
from trainvet.events import geometry, inputs

Move: TypeAlias = Callable[[Tensor], Tensor]


class Movable:
    """The base class of records whose tensors move to a device together."""

    def _moved(self, move: Move) -> Self:
        raise NotImplementedError

    def to(
        self,
        device: torch.device | str | int | torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
    ) -> Self:
        """Move every tensor to a device or a dtype.

        Args:
            device, non_blocking: As for `Tensor.to`.
            dtype: The new dtype of the floating-point tensors. Others keep theirs.

        Returns:
            A copy.
        """
        target, float_dtype = (None, device) if isinstance(device, torch.dtype) else (device, dtype)
        return self._moved(
            lambda values: values.to(
                device=target,
                dtype=float_dtype if values.is_floating_point() else None,
                non_blocking=non_blocking,
            )
        )

    def pin_memory(self) -> Self:
        """Return a copy in pinned memory. A DataLoader with `pin_memory=True` calls this."""
        return self._moved(lambda values: values.pin_memory())


class Collection(Movable):
    """A tensor per column, as an attribute or an item. `len()` is the number of rows.

    >>> jets = Collection(pt=[90.0, 40.0, 75.0], offsets=[0, 2, 2, 3])
    >>> jets.pt, jets.event
    (tensor([90., 40., 75.]), tensor([0, 0, 2]))

    Args:
        offsets: Event i owns rows `offsets[i]` to `offsets[i + 1]`, and the attribute `event` is
            each row's i. Without offsets, all rows belong to one event.
        **columns: One value per row, by the column's name.
    """

    # Columns are stored as attributes and nothing else is, so `trainvet.show` and `audit` give
    # paths such as pfcands/pt. The offsets of a single event are computed on request.
    offsets: Tensor
    event: Tensor

    def __init__(self, *, offsets: Any = None, **columns: Any) -> None:
        if not columns:
            raise inputs.bad("a collection needs a column", "Pass some, as in Collection(pt=...).")
        rows, device = None, None
        for name, value in columns.items():
            check_column_name(name)
            column = inputs.vector(name, inputs.tensor(name, value, device), rows)
            vars(self)[name], rows, device = column, len(column), column.device
        if offsets is not None:
            self.offsets = inputs.offsets("offsets", offsets, len(self), device)
            self.event = torch.repeat_interleave(self.offsets.diff(), output_size=len(self))

    @property
    def columns(self) -> dict[str, Tensor]:
        """Every column, by name."""
        return {name: values for name, values in vars(self).items() if name not in _LAYOUT}

    @property
    def n_events(self) -> int:
        return len(self.offsets) - 1 if "offsets" in vars(self) else 1

    @property
    def eta_phi(self) -> Tensor:
        """The positions, as (rows, 2): eta, phi."""
        return torch.stack([self["eta"], self["phi"]], dim=1)

    @property
    def four_momenta(self) -> Tensor:
        """The four-momenta, as (rows, 4): E, px, py, pz."""
        return geometry.four_momenta(self["pt"], self["eta"], self["phi"], self["mass"])

    def to_dict(self) -> dict[str, Tensor]:
        """Return the columns, `offsets` and `event`, by name."""
        return {**self.columns, "offsets": self.offsets, "event": self.event}

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __contains__(self, name: object) -> bool:
        return name in self.columns

    __iter__ = None  # ambiguous: `len` counts rows, and indexing gives columns

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.columns:
            raise inputs.missing("column", name, self.columns)
        column: Tensor = vars(self)[name]
        return column

    def __getattr__(self, name: str) -> Tensor:
        if name not in _LAYOUT:
            raise AttributeError(str(inputs.missing("column", name, self.columns)))
        device = next(iter(vars(self).values())).device
        if name == "offsets":
            return torch.tensor([0, len(self)], device=device)
        return torch.zeros(len(self), dtype=torch.int64, device=device)

    def __repr__(self) -> str:
        size = f"{count(len(self), 'row')} in {count(self.n_events, 'event')}"
        return f"Collection({size}: {', '.join(self.columns)})"

    def _moved(self, move: Move) -> Self:
        return self._of({name: move(values) for name, values in vars(self).items()})

    @classmethod
    def _of(cls, tensors: dict[str, Tensor]) -> Self:
        """Build a collection without validating its tensors."""
        collection = cls.__new__(cls)
        vars(collection).update(tensors)
        return collection


_LAYOUT = ("offsets", "event")


def check_column_name(name: str) -> None:
    if name in _LAYOUT or hasattr(Collection, name):
        raise inputs.bad(
            f"a column cannot be called {name!r}, which is an attribute of every collection",
            "Rename it. Rows are given to events by `offsets`.",
        )
