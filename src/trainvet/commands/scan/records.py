"""What is kept of one file: a line of JSON, which is also what the journal stores."""

import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import trainvet
from trainvet.checks.files import CHECKS
from trainvet.checks.files.damage import without_lost_tensors
from trainvet.commands.scan.channels import summaries_by_channel
from trainvet.commands.scan.sketches import sketch_fields
from trainvet.contents.measured import Contents
from trainvet.contents.outline import Outline
from trainvet.core.errors import NoMatchError, TrainvetError, error_for
from trainvet.core.paths import Globs, path_json
from trainvet.core.storage import FileInfo
from trainvet.core.urls import is_url, without_secrets
from trainvet.findings import Finding, Ignore, common_fields
from trainvet.sources import open_source
from trainvet.stats.across_files.file_leaf import FileLeaf
from trainvet.stats.sketches.sketch import Sketch
from trainvet.stats.summary import Summary

Record = dict[str, Any]  # docs/scan.md has its fields
_STORED_FIELDS = 10  # of a Summary: all but its sample


class Options(NamedTuple):
    """The options that change a record."""

    only: tuple[str, ...] = ()
    channel_axis: int | str | None = None  # "auto" infers it from each shape

    def to_dict(self) -> dict[str, Any]:
        """Return only those that are set, so that a new option leaves old journals valid."""
        every = {"only": sorted(set(self.only)) or None, "channel_axis": self.channel_axis}
        return {name: value for name, value in every.items() if value is not None}


def file_key(path: str) -> str:
    """Return a file's name in the journal, which does not depend on the working directory."""
    return without_secrets(path) if is_url(path) else os.path.abspath(path)


def leaves_in(record: Record) -> Iterator[FileLeaf]:
    sketches = record.get("sketches") or [None] * len(record["leaves"])
    for leaf, sketch in zip(record["leaves"], sketches, strict=True):
        path, dtype, shape, summary, channels = leaf
        channels = channels and [Summary(*channel) for channel in channels]
        summary, sketch = summary and Summary(*summary), sketch and Sketch._make(sketch)
        yield FileLeaf(tuple(path), dtype, shape, summary, channels, sketch)


def findings_in(record: Record) -> Iterator[Finding]:
    for code, severity, message, hint, path in record["findings"]:
        yield Finding(code, severity, message, hint, None if path is None else tuple(path))


def error_in(line: bytes) -> TrainvetError | None:
    """Few lines have an error, and the others are not parsed."""
    return error_for(*json.loads(line)["error"]) if b',"error":[' in line else None


def error_line(file: FileInfo, options: Options, error: TrainvetError, **fields: Any) -> bytes:
    return _line(file, options, error=[error.code, error.message, error.hint], **fields)


def contents_line(file: FileInfo, options: Options) -> bytes:
    """Read the file, and run the checks of `show` on it."""
    try:
        contents = Contents(open_source(file.path), Globs.of(options.only), sketches=True)
    except NoMatchError:
        return _line(file, options, leaves=[], findings=[], skipped=[], sketches=None)
    axis = options.channel_axis
    channels = {} if axis is None else summaries_by_channel(contents, axis)
    outline = contents.outline
    numbers = [number for number in outline.numbers() if not outline.children_of(number)]
    leaves = [_leaf(outline, number, channels) for number in numbers]
    checked = common_fields(contents.run_checks(CHECKS), Ignore(()))
    findings = [
        [f.code, f.severity, f.message, f.hint, None if f.path is None else path_json(f.path)]
        for f in without_lost_tensors(contents.document, checked["findings"])
    ]
    skipped = [[entry.check, entry.reason] for entry in checked["skipped"]]
    sketches = sketch_fields(contents, numbers)
    return _line(file, options, leaves=leaves, findings=findings, skipped=skipped, **sketches)


def _leaf(outline: Outline, number: int, by_path: dict[str, list[Summary]]) -> list[Any]:
    path, tensors = outline.paths[number], outline.tensors
    if outline.other(number):
        return [path_json(path), None, [], None, None]
    form, summary = tensors.forms[tensors.form_numbers[number]], tensors.measured.summary(number)
    channels = [each[:_STORED_FIELDS] for each in by_path.get(repr(path), ())] if by_path else None
    stored = summary and summary[:_STORED_FIELDS]
    return [path_json(path), form.dtype, form.shape, stored, channels or None]


def _line(file: FileInfo, options: Options, **fields: Any) -> bytes:
    record = {"file": file_key(file.path), "version": file.version, "options": options.to_dict()}
    record |= {"release": trainvet.__version__, **fields}
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"
