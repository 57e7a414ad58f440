"""The inert records that a pickle's opcodes build.

Besides these there are plain scalars, blobs, tuples, and lists, in which a run of numbers is
one `array`. Never hash, compare or print a whole record: a few bytes can describe a tuple that is
too deep or too wide for that. `_opcodes.c` fills the slots of these classes by their names.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from types import EllipsisType
from typing import Any

from trainvet.core.errors import DamagedFileError, TrainvetError
from trainvet.core.limits import MAX_RANK
from trainvet.core.tree import Node
from trainvet.sources.bounds import as_shape
from trainvet.sources.scope import Scope


class Global:
    """The name of a class or function, in Python 3's spelling. It is never imported."""

    __slots__ = ("module", "name")

    def __init__(self, module: str, name: str) -> None:
        self.module = module
        self.name = name  # with its module: `torch.nn.Linear`


class Dict:
    __slots__ = ("items",)

    def __init__(self, items: list[object]) -> None:
        self.items = items  # key, value, key, value


class Set:
    __slots__ = ("items", "type_name")

    def __init__(self, type_name: str, items: list[object]) -> None:
        self.type_name = type_name
        self.items = items


class Call:
    """A call that is never made, with the state and items that its result would be given."""

    __slots__ = ("appended", "args", "assigned", "function", "keywords", "name", "node", "state")

    def __init__(self, function: object, args: tuple[object, ...]) -> None:
        if not isinstance(args, tuple):
            raise TypeError
        self.function = function
        self.name = function.name if isinstance(function, Global) else ""
        self.args = args
        self.keywords: Dict | None = None
        self.state: object = None
        self.appended: list[object] | None = None
        self.assigned: list[object] | None = None
        self.node: Node | EllipsisType = ...  # until it has been converted


class NumberTuple:
    """A tuple of floats or of integers that is longer than any shape."""

    __slots__ = ("values",)

    def __init__(self, values: array[Any]) -> None:
        self.values = values


class Persistent:
    """A reference to something outside the pickle, such as a torch storage."""

    __slots__ = ("id",)

    def __init__(self, id: object) -> None:
        self.id = id


class Python2String(str):
    """Python 2's `str`, which is text or bytes. Held as Latin-1, which keeps every byte."""

    __slots__ = ()


def malformed(what: str) -> TrainvetError:
    return DamagedFileError(f"{what} is not pickled in a form that trainvet knows")


def unpacked(records: Iterable[object], scope: Scope) -> Iterator[object]:
    """Yield a list's items, unpacking its runs of numbers."""
    for record in records:
        if isinstance(record, array):
            scope.spend_opcodes(len(record))
            yield from record
        else:
            yield record


def pairs_in(flat: list[object] | None) -> Iterator[tuple[object, object]]:
    """Pair up a list of key, value, key, value."""
    items = iter(flat or ())
    return zip(items, items, strict=True)


def pairs_of(record: object, scope: Scope) -> Iterator[tuple[object, object]]:
    """Return the items of a dict or the attributes of an object. Other records have none."""
    if isinstance(record, Call):
        record = Dict(record.assigned) if record.assigned else record.state
    # An object with slots has two dicts.
    parts = record if isinstance(record, tuple) and len(record) == 2 else (record,)
    items = [item for part in parts if isinstance(part, Dict) for item in part.items]
    scope.spend_opcodes(len(items) + 1)
    return pairs_in(items)


def attributes_of(record: object, scope: Scope) -> dict[str, object]:
    return {key: value for key, value in pairs_of(record, scope) if isinstance(key, str)}


def shape_in(record: object) -> tuple[int, ...] | None:
    """Return the shape in a torch.Size, a tuple or a list, or None if it is not valid."""
    if isinstance(record, Call) and record.name == "torch.Size" and record.args:
        record = record.args[0]
    if isinstance(record, list) and len(record) == 1 and isinstance(record[0], array):
        record = record[0][: MAX_RANK + 1].tolist()
    return as_shape(record)
