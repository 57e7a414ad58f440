"""Choosing which range of a remote file to fetch, and remembering the last few."""

import threading
from collections.abc import Callable
from typing import NamedTuple

_MIN_FETCH, _MAX_FETCH = 8 << 10, 8 << 20
# Tensors are not read in the order of the file, so a single range would be fetched again and again.
_MAX_KEPT, _MAX_KEPT_BYTES = 32, 20 << 20


class Range(NamedTuple):
    file: object
    start: int
    data: bytes

    @property
    def end(self) -> int:
        return self.start + len(self.data)


class _Recent(threading.local):
    """A thread's ranges, last used first. All files share them, however many shards are open."""

    def __init__(self) -> None:
        self.ranges: list[Range] = []


_RECENT = _Recent()


def range_at(
    file: object, size: int, offset: int, wanted: int, fetch: Callable[[int, int], bytes]
) -> Range:
    """Return a range that holds `offset`. The read-ahead grows as long as reads are in order."""
    recent = _RECENT.ranges
    own = [kept for kept in recent if kept.file is file]
    found = next((kept for kept in own if kept.start <= offset < kept.end), None)
    if found is None:
        ahead = max((2 * len(kept.data) for kept in own if kept.end == offset), default=0)
        end = offset + min(max(wanted, ahead, _MIN_FETCH), _MAX_FETCH)
        end = min([end, size, *(kept.start for kept in own if kept.start >= offset + wanted)])
        start = max(0, min(offset, end - _MIN_FETCH))  # a zip's index is read from the end back
        found = Range(file, start, fetch(start, end))
    recent[:] = [found, *(kept for kept in recent if kept is not found)][:_MAX_KEPT]
    while sum(len(kept.data) for kept in recent) > _MAX_KEPT_BYTES:
        recent.pop()
    return found
