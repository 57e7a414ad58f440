"""The sketches of a file's leaves, as its record stores them."""

import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from zlib_ng import zlib_ng

from trainvet.contents.measured import Contents
from trainvet.contents.outline import Entry
from trainvet.core.tree import Items
from trainvet.stats.sketches import thumbnails
from trainvet.stats.sketches.sketch import Sketch

_LIST_VALUES_IN_DIGEST = 8  # the statistics stand for the rest of a list of numbers


def sketch_fields(contents: Contents, leaves: Sequence[int]) -> dict[str, Any]:
    """Return the record's `sketches`, which is None for a checkpoint, and its `plain`."""
    if not contents.is_sketched:
        return {"sketches": None}
    lists = {id(path): node for path, node, _ in contents.selected if isinstance(node, Items)}
    entries = list(map(contents.outline.other, leaves))
    sketches = [
        _sketch_of_list(e, lists.get(id(e.path))) if e else contents.measured.sketch(number)
        for number, e in zip(leaves, entries, strict=True)
    ]
    return {"sketches": sketches, "plain": _plain_digest(filter(None, entries))}


def _sketch_of_list(entry: Entry, items: Items | None) -> Sketch | None:
    """Sketch a plain list of numbers, such as coordinates. It gets no digest."""
    # A list within a list is a row or a sample, and a file may have millions of those.
    is_named = bool(entry.path) and isinstance(entry.path[-1], str)
    if is_named and items and entry.numbers and entry.numbers.total == len(items):
        with suppress(struct.error):  # complex numbers, or integers that no float holds
            return Sketch(0, thumbnails.of_list(items.nodes))
    return None


def _plain_digest(entries: Iterable[Entry]) -> int:
    """Return a CRC-32 of the leaves that are no tensors, whatever the order of the keys."""
    digest = 0
    for entry in entries:
        values = tuple(entry.start[:_LIST_VALUES_IN_DIGEST]) if entry.numbers else entry.values
        digest += zlib_ng.crc32(ascii((values, entry.length, entry.numbers)).encode())
    return digest % 2**32
