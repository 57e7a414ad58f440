"""Lists of Python objects in a dataset, of which each forked worker comes to hold its own copy.

Reading an object writes its reference count, and the system then copies the page that it is on.
An array, a tensor or an Arrow table has one count for all of its values, so they stay shared.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from types import CodeType
from typing import Any, NamedTuple

from trainvet.user_code.dataset_wrappers import inner_datasets
from trainvet.user_code.introspection import names_used_by

_MIN_ITEMS = 1000
_ITEMS_MEASURED, _MAX_OBJECTS_PER_ITEM = 64, 5000
_PAGE = 4096  # Only the start of a larger object is written to.
_NOT_READING = ("__init__", "__len__", "__repr__")


class ObjectList(NamedTuple):
    dataset: type
    attribute: str | None  # None if the dataset is the list
    items: int
    size: int  # in bytes, estimated


def object_lists(dataset: Any) -> list[ObjectList]:
    """Return those that loading a sample may read, the largest first."""
    found: dict[int, ObjectList] = {}
    for part in inner_datasets(dataset):
        for name, value in [(None, part), *getattr(part, "__dict__", {}).items()]:
            is_long = _holds_objects(value) and len(value) >= _MIN_ITEMS
            if is_long and (name is None or _is_read(type(part), name)):
                found[id(value)] = ObjectList(type(part), name, len(value), _size_of(value))
    return sorted(found.values(), key=lambda each: -each.size)


def _holds_objects(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if numpy and type(value) is numpy.ndarray:
        return bool(value.ndim == 1 and value.dtype == object)
    return type(value) in (list, tuple, dict)


def _is_read(kind: type, attribute: str) -> bool:
    """Whether a method of the class that may load a sample names this attribute."""
    methods = (v for base in kind.__mro__ for n, v in vars(base).items() if n not in _NOT_READING)
    codes = (getattr(getattr(method, "fget", method), "__code__", None) for method in methods)
    return any(attribute in names_used_by(code) for code in codes if isinstance(code, CodeType))


def _size_of(items: Any) -> int:
    step = len(items) // _ITEMS_MEASURED
    measured = list(islice(items.values(), 0, None, step) if type(items) is dict else items[::step])
    objects = [dict(_objects_in(item)) for item in measured]
    # What several items share, such as a key or a small number, exists only once.
    holders = Counter(key for of_item in objects for key in of_item)
    own = sum(size for of_item in objects for key, size in of_item.items() if holders[key] == 1)
    return own * len(items) // len(measured)


def _objects_in(item: Any) -> Iterator[tuple[int, int]]:
    """Yield the id of each object in it, and the bytes that reading this makes the system copy."""
    waiting = [item]
    for value in islice(waiting, _MAX_OBJECTS_PER_ITEM):
        yield id(value), min(sys.getsizeof(value, 0), _PAGE)
        if type(value) in (list, tuple, dict):
            waiting += islice(
                value.values() if type(value) is dict else value, _MAX_OBJECTS_PER_ITEM
            )
        elif not callable(value) and type(attributes := getattr(value, "__dict__", 0)) is dict:
            waiting += attributes.values()
