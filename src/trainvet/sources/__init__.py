"""Anything to a tree. Nothing outside this package knows a file format."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from trainvet.core.dtypes import DType
from trainvet.core.storage import FileInfo
from trainvet.core.tree import Document

RESERVED_NAME = "__metadata__"  # no tensor that is written may have it


def open_source(source: object) -> Document:
    """The document for a path, or for a live object."""
    if isinstance(source, str | os.PathLike):
        from trainvet.sources.registry import open_path

        return open_path(os.fsdecode(source))
    return live_document(source)


def live_document(value: object) -> Document:
    """Here a string is itself, and not a path."""
    from trainvet.sources.live.objects import open_live

    return open_live(value)


def find_checkpoints(path: str) -> list[str]:
    """The checkpoints that a run's folder holds or a glob matches; any other path as it is."""
    from trainvet.sources.layouts.runs import find

    return find(path)


def list_files(path: str) -> Iterator[FileInfo]:
    """The files in a folder at any depth, those that a glob matches, or the one that is named."""
    from trainvet.sources.io import locations

    return locations.list_files(path)


def holds_tensors(path: str) -> bool:
    """Whether there is a file here that is, or is named like, a checkpoint."""
    from trainvet.sources.layouts.runs import is_checkpoint

    name = os.path.basename(path)
    return os.path.isfile(path) and any(is_checkpoint(name, path, loose) for loose in (False, True))


def can_be_written(dtype: DType, shape: tuple[int, ...]) -> bool:
    """Whether safetensors, the one format that is written, has a place for such a tensor."""
    from trainvet.sources.formats.safetensors import CODES

    return dtype.name in CODES and (bool(shape) or dtype.values_per_element == 1)


def header_for(tensors: Iterable[tuple[str, DType, tuple[int, ...]]]) -> bytes:
    """What comes before the row-major, little-endian data of these tensors, in this order."""
    from trainvet.sources.formats import safetensors

    return safetensors.header_for(tensors)
