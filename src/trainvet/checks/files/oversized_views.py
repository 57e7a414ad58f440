"""Slices that keep a large storage in the file."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainvet.core.storage import Storage
from trainvet.core.tensor_data.strided import Strided
from trainvet.core.text import size_text
from trainvet.findings import Finding, FindingType, check

if TYPE_CHECKING:
    from trainvet.contents.measured import Contents

_MIN_WASTE = 64 << 10  # bytes
OVERSIZED_VIEW = FindingType(
    "oversized-view",
    "note",
    cause="A storage is at least twice as large as, and 64 KiB larger than, what the file's "
    "tensors use of it.",
    cure="torch.save writes all of the tensor that a slice came from. Call .clone() on the slice "
    "before saving it.",
)


@check
def oversized_views(contents: Contents) -> Iterator[Finding]:
    used: dict[Storage, int] = {}
    # Not only the selected ones: views that divide a storage between them waste nothing.
    for tensor in contents.bare_tensors:
        if type(data := tensor.data) is Strided and data.storage.source.size >= _MIN_WASTE:
            used[data.storage] = used.get(data.storage, 0) + tensor.size * tensor.element.size
    wasteful = {
        storage: needed
        for storage, needed in used.items()
        if storage.source.size - needed >= max(needed, _MIN_WASTE)
    }
    for path, tensor in contents.tensors if wasteful else ():
        if type(data := tensor.data) is Strided and data.storage in wasteful:
            stored, needed = data.storage.source.size, wasteful.pop(data.storage)
            message = f"keeps {size_text(stored)} of storage for {size_text(needed)} of values"
            yield OVERSIZED_VIEW(message, path)
