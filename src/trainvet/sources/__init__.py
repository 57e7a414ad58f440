"""Opening a file, a folder or a live object as a tree. No other package knows a file format.

Readers and layouts are imported when they are needed, to keep start-up fast.
"""

import os
from collections.abc import Iterable

from trainvet.core.dtypes import DType
from trainvet.core.tree import Document
from trainvet.sources.file_format import RESERVED_NAME as RESERVED_NAME
from trainvet.sources.io.locations import list_files as list_files
from trainvet.sources.registry import FORMATS, TEXT_SUFFIXES, open_file


def open_source(source: object) -> Document:
    """Return the document for a path, a URL or a live object."""
    if not isinstance(source, str | os.PathLike):
        return live_document(source)
    path = os.fsdecode(source)
    if has_tensor_suffix(path) and os.path.isfile(path):  # the usual case needs no layouts
        return open_file(path)
    from trainvet.sources.layouts.folders import open_path

    return open_path(path)


def live_document(value: object) -> Document:
    """Return the document for a live object. A string is a value here, not a path."""
    from trainvet.sources.live.objects import open_live

    return open_live(value)


def find_checkpoints(path: str) -> list[str]:
    """Return the checkpoints in a run's folder or a glob's matches, or else the path itself."""
    from trainvet.sources.layouts.runs import find

    return find(path)


def holds_tensors(path: str) -> bool:
    """Return whether a local file exists here and is, or is named like, a checkpoint."""
    from trainvet.sources.layouts.runs import is_checkpoint_file

    return os.path.isfile(path) and is_checkpoint_file(path, with_fallbacks=True)


def has_tensor_suffix(name: str) -> bool:
    """Return whether a file is named like one that holds tensors."""
    return FORMATS.is_named_like(name, "checkpoint", "fallback", "data")


def non_data_suffixes() -> tuple[str, ...]:
    """Return the suffixes of text files, indexes, and parts that need their folder to be read."""
    from trainvet.sources.layouts.folders import LAYOUTS

    parts = [suffix for layout in LAYOUTS for suffix in layout.part_suffixes]
    return (*TEXT_SUFFIXES, *FORMATS.suffixes("index"), *parts)


def can_be_written(dtype: DType, shape: tuple[int, ...]) -> bool:
    """Return whether safetensors, the only format that is written, can hold such a tensor."""
    from trainvet.sources.formats.safetensors import DTYPE_CODES

    return dtype.name in DTYPE_CODES and (bool(shape) or dtype.values_per_element == 1)


def header_for(tensors: Iterable[tuple[str, DType, tuple[int, ...]]]) -> bytes:
    """Return the header for the row-major, little-endian data of these tensors, in this order."""
    from trainvet.sources.formats import safetensors

    return safetensors.header_for(tensors)
