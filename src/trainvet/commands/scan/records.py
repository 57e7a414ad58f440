"""What is kept of one file: a line of JSON, which is also what the journal stores."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from trainvet.checks.files.damage import without_each_loss
from trainvet.commands.show.run import examine
from trainvet.contents.outline import Entry
from trainvet.core.errors import NoMatchError, TrainvetError, UnsupportedError, UsageError
from trainvet.core.paths import Globs, path_json
from trainvet.core.storage import FileInfo
from trainvet.core.urls import is_url, without_secrets
from trainvet.findings.ignore import Ignore
from trainvet.parallel.executor import release
from trainvet.sources import open_source
from trainvet.stats.summary import Summary

_DATA_NAME = re.compile(
    r".*\.(pt|pth|ckpt|safetensors|np[yz]|pkl|pickle|h5|hdf5)(\.(gz|xz|bz2))?", re.I | re.S
)
_FIGURES = 10  # of a Summary: all but its sample


class Wanted(NamedTuple):
    """The options that change a record."""

    only: tuple[str, ...] = ()
    channel_axis: int | str | None = None  # "auto" tells it from each shape

    def to_dict(self) -> dict[str, Any]:
        """Only those that are set, so that a new option leaves old journals valid."""
        every = {"only": sorted(set(self.only)) or None, "channel_axis": self.channel_axis}
        return {name: value for name, value in every.items() if value is not None}


class Leaf(NamedTuple):
    path: tuple[Any, ...]
    dtype: str | None  # None for what is no tensor
    shape: list[int]
    summary: Summary | None
    channels: list[Summary] | None


def key_of(path: str) -> str:
    """A file's name in the journal, whichever folder the scan is run from."""
    return without_secrets(path) if is_url(path) else os.path.abspath(path)


def is_named_as_data(path: str) -> bool:
    return bool(_DATA_NAME.fullmatch(without_secrets(path)))


def leaves_in(record: dict[str, Any]) -> Iterator[Leaf]:
    for path, dtype, shape, figures, channels in record.get("leaves", ()):
        parts = channels and [Summary(*channel) for channel in channels]
        yield Leaf(tuple(path), dtype, shape, figures and Summary(*figures), parts)


def line_for(file: FileInfo, wanted: Wanted, **fields: Any) -> bytes:
    head = {
        "file": key_of(file.path),
        "version": file.version,
        "options": wanted.to_dict(),
        "release": release(),
    }
    return json.dumps(head | fields, separators=(",", ":")).encode() + b"\n"


def network_failure_in(line: bytes) -> list[str] | None:
    """Its code, message and hint. Few lines have one, and the others are not parsed."""
    return json.loads(line)["error"] if b',"error":["network",' in line else None


def read_file(file: FileInfo, wanted: Wanted) -> bytes:
    try:
        return line_for(file, wanted, **_examined(file.path, wanted))
    except UsageError:
        raise
    except TrainvetError as error:
        is_other = isinstance(error, UnsupportedError) and not is_named_as_data(file.path)
        return line_for(file, wanted, error=[error.code, error.message, error.hint], other=is_other)
    except Exception as error:  # of ours, and still no reason to lose the other files
        hint = "This is a bug in trainvet. Please report it, with what `show --traceback` prints."
        return line_for(file, wanted, error=["internal", f"unexpected {error!r}", hint])


def _examined(path: str, wanted: Wanted) -> dict[str, Any]:
    document, globs = open_source(path), Globs.of(wanted.only)
    try:
        shown = examine(document, globs, True, Ignore(()), None)
    except NoMatchError:
        return {"leaves": [], "findings": [], "skipped": []}
    channels: dict[str, list[Summary]] = {}
    if wanted.channel_axis is not None:
        from trainvet.commands.scan.channels import by_channel

        channels = by_channel(document, shown.tensors, wanted.channel_axis)
    leaves = (entry for entry in shown.outline.preorder() if not entry.children)
    return {
        "leaves": [_leaf(entry, channels.get(repr(entry.path))) for entry in leaves],
        "findings": [
            [f.code, f.severity, f.message, f.hint, None if f.path is None else path_json(f.path)]
            for f in without_each_loss(document, shown.findings)
        ],
        "skipped": [[entry.check, entry.reason] for entry in shown.skipped],
    }


def _leaf(entry: Entry, channels: list[Summary] | None) -> list[Any]:
    tensor = entry.tensor
    if tensor is None:
        return [path_json(entry.path), None, [], None, None]
    summary = tensor.measured.summary
    parts = [channel[:_FIGURES] for channel in channels] if channels else None
    return [
        path_json(entry.path),
        tensor.dtype,
        tensor.shape,
        summary and summary[:_FIGURES],
        parts,
    ]
