"""Opening a file, a folder or a live object as a tree. No other package knows a file format.

Readers and layouts are imported when they are needed, to keep start-up fast.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any, BinaryIO

from trainvet.core.dtypes import DType
from trainvet.core.errors import DamagedFileError, NotFoundError, TrainvetError, UnsupportedError
from trainvet.core.tree import Document
from trainvet.core.urls import is_url, join
from trainvet.sources.file_format import RESERVED_NAME as RESERVED_NAME
from trainvet.sources.io.locations import file_info
from trainvet.sources.io.locations import is_folder as is_folder
from trainvet.sources.io.locations import is_pattern as is_pattern
from trainvet.sources.io.locations import list_files as list_files
from trainvet.sources.io.locations import open_location as open_location
from trainvet.sources.registry import FORMATS, TEXT_SUFFIXES, open_file

if TYPE_CHECKING:
    from trainvet.core.curves import Log
    from trainvet.sources.layouts.runs import Found
    from trainvet.sources.logs.search import Candidate


def open_source(source: object, *, is_run: bool = False) -> Document:
    """Return the document for a path, a URL or a live object.

    With `is_run`, the caller accounts for what the folder holds beside this checkpoint.
    """
    if not isinstance(source, str | os.PathLike):
        return live_document(source)
    path = os.fsdecode(source)
    if has_tensor_suffix(path) and os.path.isfile(path):  # the usual case needs no layouts
        return open_file(path)
    from trainvet.sources.layouts.folders import open_path

    try:
        return open_path(path, is_run=is_run)
    except (UnsupportedError, DamagedFileError) as error:
        raise log_error(path, error) from None


def log_error(path: str, error: TrainvetError) -> TrainvetError:
    """Return an error that names the commands for logs if the path is one, or else `error`."""
    from trainvet.sources.logs.search import in_place_of_tensors

    return in_place_of_tensors(path, error)


def live_document(value: object) -> Document:
    """Return the document for a live object. A string is a value here, not a path."""
    from trainvet.sources.live.objects import open_live

    return open_live(value)


def find_checkpoints(path: str) -> Found:
    """Return the checkpoints in a run's folder or a glob's matches, or else the path itself."""
    from trainvet.sources.layouts.runs import find

    return find(path)


def incident_description(folder: str) -> dict[str, Any]:
    """Return the values in an incident's incident.json, if this release reads its format."""
    from trainvet.sources.layouts.incident import description_in

    return description_in(folder)


def find_logs(path: str, is_metric: Callable[[str], bool] = bool) -> list[str]:
    """Return the file if it is a log, or the logs in a folder, the oldest first.

    In a folder, a table is a log only if `is_metric` accepts the name of one of its columns.
    """
    from trainvet.sources.logs.search import logs_at

    return logs_at(path, is_metric)


def logs_around(
    home: str, checkpoints: Collection[str], named: str | None, is_metric: Callable[[str], bool]
) -> list[Candidate]:
    """Return the logs that may be of the checkpoints in a folder, except those of `watch`."""
    from trainvet.sources.logs import search

    return search.logs_around(home, checkpoints, named, is_metric)


def log_in_checkpoint(folder: str) -> str | None:
    """Return the log that is a part of a checkpoint, as of a Trainer's."""
    from trainvet.sources.logs.names import TRAINER_STATE

    return None if is_gone(path := join(folder, TRAINER_STATE)) else path


def watch_logs_near(run: str, since: float, until: float) -> tuple[list[str], list[str]]:
    """Return the logs of `watch` inside a run's local folder, and those of that time beside it."""
    from trainvet.sources.logs import watch_search

    return watch_search.logs_inside(run), watch_search.logs_beside(run, since, until)


def read_log(path: str) -> list[Log]:
    """Return a log for each run in a file, or in a folder of event files."""
    from trainvet.sources.logs import registry

    return registry.read(path)


def is_gone(path: str) -> bool:
    """Return whether nothing is at this path any more. A link to nothing is still there."""
    if not is_url(path):
        return not os.path.lexists(path)
    try:
        if not is_folder(path):
            file_info(path)
    except TrainvetError as error:
        return isinstance(error, NotFoundError)
    return False


def holds_tensors(path: str) -> bool:
    """Return whether a local file exists here and is, or is named like, a checkpoint."""
    from trainvet.sources.layouts.runs import role_of

    return os.path.isfile(path) and role_of(path) != "unknown"


def checkpoint_around(file: str) -> str | None:
    """Return the checkpoint that a local file is, or the folder of one that it is part of."""
    from trainvet.sources.layouts.runs import checkpoint_of

    return checkpoint_of(file)


def has_tensor_suffix(name: str) -> bool:
    """Return whether a file is named like one that holds tensors."""
    return FORMATS.is_named_like(name, "checkpoint", "fallback", "data")


def non_data_suffixes() -> tuple[str, ...]:
    """Return the suffixes of text files and indexes."""
    return (*TEXT_SUFFIXES, *FORMATS.suffixes("index"))


def part_suffixes() -> tuple[str, ...]:
    """Return the suffixes of files that can be read only together with their folder."""
    from trainvet.sources.layouts.folders import LAYOUTS

    return tuple(suffix for layout in LAYOUTS for suffix in layout.part_suffixes)


def folder_marks() -> Callable[[str], object]:
    """Return a test for the name of a file whose folder is a checkpoint of several files."""
    from trainvet.sources.layouts.folders import LAYOUTS

    return re.compile("|".join(layout.marks for layout in LAYOUTS if layout.marks)).fullmatch


def holds_no_tensors(name: str) -> bool:
    """Return whether a file is named like a log, a config, a picture or a tokenizer."""
    from trainvet.sources.layouts import other_files

    return other_files.holds_no_tensors(name)


def is_failed_checkpoint(name: str, error: TrainvetError) -> bool:
    """Return whether it is an empty .bin, or a pointer or an error page in place of one."""
    from trainvet.sources.layouts import runs

    return runs.is_failed_checkpoint(name, error)


def can_be_written(dtype: DType, shape: tuple[int, ...]) -> bool:
    """Return whether safetensors, the only format that is written, can hold such a tensor."""
    from trainvet.sources.formats.safetensors import DTYPE_CODES

    return dtype.name in DTYPE_CODES and (bool(shape) or dtype.values_per_element == 1)


def write_header(file: BinaryIO, tensors: Iterable[tuple[str, DType, tuple[int, ...]]]) -> None:
    """Start a file for the row-major, little-endian data of these tensors, in this order."""
    from trainvet.sources.formats import safetensors

    safetensors.write_header(file, tensors)
