"""The scalars in TensorBoard's event files."""

import re
import struct
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from trainvet.core.curves import Log, Tally
from trainvet.core.errors import MissingPackageError, TrainvetError, errors_in
from trainvet.core.storage import ByteSource
from trainvet.core.text import count, natural_key
from trainvet.core.urls import file_name
from trainvet.sources.io.locations import open_location
from trainvet.sources.layouts.layout import Folder
from trainvet.sources.logs.event_records import records_of
from trainvet.sources.logs.names import EVENT_FILE, SPLIT_FOLDER
from trainvet.sources.logs.restarts import SERIES_BYTES, VALUE_BYTES, RawSeries, Session, logs_from
from trainvet.sources.logs.scalar_columns import Scalar, scalars_in
from trainvet.sources.scope import Scope

# By TensorFlow's number for a dtype: the field with its values, and their format as bytes.
_DTYPES = {
    1: ("float_val", "<f"),
    2: ("double_val", "<d"),
    3: ("int_val", "<i"),
    9: ("int64_val", "<q"),
}
_HALF, _BFLOAT16 = 19, 14
_PEEKED_EVENTS = 20
_PEEKED_BYTES = 4096
_BATCH = 256  # records that are parsed at once


class _EventFile(NamedTuple):
    started: float
    subfolder: str
    path: str


def read(file: ByteSource, path: str, scope: Scope) -> list[Log]:
    reader = _Reader(scope)
    reader.add(file, "", "")
    return reader.logs(path)


def read_folder(folder: Folder, path: str, scope: Scope) -> list[Log]:
    """Read a folder's event files as one log, with those of the subfolders that are its parts."""
    files = []
    for name in ("", *parts_of(folder)):
        for file in event_files(folder.subfolder(name) if name else folder):
            with errors_in(file):
                first = next(_first_events(file), None)
            files.append(_EventFile(first.wall_time if first else 0, name, file))
    reader, seen = _Reader(scope), set[str]()
    for _, subfolder, file in sorted(files, key=lambda f: (f.started, natural_key(f.path))):
        if subfolder in seen:  # a process opens one file in each folder
            reader.sessions.append(Session({}))
            seen.clear()
        seen.add(subfolder)
        with errors_in(file):
            reader.add(open_location(file), subfolder, f" of {file_name(file)}")
    return reader.logs(path)


def event_files(folder: Folder) -> list[str]:
    return [folder.path_of(n) for n in folder.matching(EVENT_FILE) if not folder.is_subfolder[n]]


def parts_of(folder: Folder) -> list[str]:
    """Return the subfolders with more series of the same run, as opposed to those of other runs."""
    has_own, parts = bool(event_files(folder)), []
    for name in (name for name in folder.names if folder.is_subfolder[name]):
        is_split = re.fullmatch(SPLIT_FOLDER, name)
        if is_split or (has_own and "_" in name):
            with suppress(TrainvetError):
                files = event_files(folder.subfolder(name))
                if files and (is_split or _key_of(name, _first_tag(files[0]))):
                    parts.append(name)
    return parts


def _first_tag(path: str) -> str:
    return next((str(v.tag) for event in _first_events(path) for v in event.summary.value), "")


def _first_events(path: str) -> Iterator[Any]:
    return islice(_events(records_of(open_location(path), [], _PEEKED_BYTES)), _PEEKED_EVENTS)


def _key_of(subfolder: str, tag: str) -> str | None:
    """`add_scalars("a/b", {"key": 1})` writes the tag a/b into the subfolder a_b_key."""
    prefix = tag.replace("/", "_") + "_"
    return subfolder.removeprefix(prefix) if tag and subfolder.startswith(prefix) else None


def _events(records: Iterable[bytes]) -> Iterator[Any]:
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
    except ImportError:
        hint = "pip install tensorboard"
        raise MissingPackageError("it is an event file, which needs tensorboard", hint) from None
    for data in records:
        try:
            yield Event.FromString(data)
        except DecodeError:  # a record of some other kind, as in a dataset's TFRecord file
            continue


def _scalars_of(records: Iterator[bytes]) -> Iterator[list[Scalar] | int]:
    """Yield them in batches, and between these each step from which a writer purges the log."""
    is_first = True  # That batch has the file's version, and shows that tensorboard is installed.
    while batch := list(islice(records, _BATCH)):
        if not is_first and (scalars := scalars_in(batch)):
            yield scalars
            continue
        is_first, rows = False, list[Scalar]()
        for event in _events(batch):
            values = event.summary.value[:]  # Iterating over the field itself ends in an exception.
            if not values and event.session_log.status == event.session_log.START:
                yield rows
                yield event.step
                rows = []
            for value in values:
                # An absent field reads as 0, so only that needs a closer look.
                if (number := value.simple_value or _scalar(value)) is not None:
                    rows.append((str(value.tag), event.step, number, event.wall_time))
        yield rows


class _Reader:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.sessions = [Session({})]
        self.unread: list[str] = []

    def add(self, file: ByteSource, subfolder: str, of_file: str) -> None:
        by_tag: dict[str, RawSeries] = {}
        damage: list[range] = []
        for batch in _scalars_of(records_of(file, damage)):
            if isinstance(batch, int):
                # An earlier subfolder's file belongs to the same process, and is not purged.
                earlier = {} if by_tag else self.sessions.pop().series
                self.sessions.append(Session(earlier, batch))
                by_tag = {}
                continue
            self._scope.hold(VALUE_BYTES * len(batch))
            for tag, step, value, time in batch:
                if (series := by_tag.get(tag)) is None:
                    series = by_tag[tag] = self._new_series(tag, subfolder)
                series.steps.append(step)
                series.values.append(value)
                series.order.append(time)
        if damage:
            lost = count(sum(map(len, damage)), "damaged byte")
            self.unread.append(f"{lost}{of_file}, from byte {damage[0].start:,}")

    def logs(self, path: str) -> list[Log]:
        logs = logs_from(self.sessions, path, "TensorBoard", unread=self.unread)
        return list(map(_with_epochs, _without_other_ranks(logs)))

    def _new_series(self, tag: str, subfolder: str) -> RawSeries:
        self._scope.hold(SERIES_BYTES + len(tag))
        key = _key_of(subfolder, tag)
        name = f"{tag}/{key}" if key else f"{subfolder}/{tag}" if subfolder else tag
        times = array("d")
        series = RawSeries("step", array("d"), array("d"), times, times=times)
        return self.sessions[-1].series.setdefault(name, series)


def _without_other_ranks(logs: list[Log]) -> list[Log]:
    """A script may let each of its processes log. Of runs at the same time, keep the longest."""
    groups: list[list[Log]] = []
    for log in logs:
        earlier, own = groups[-1][0].time_span if groups else None, log.time_span
        if earlier and own and earlier[0] < own[1] and own[0] < sum(earlier) / 2:
            groups[-1].append(log)
        else:
            groups.append([log])
    kept = []
    for group in groups:
        unread = [part for log in group for part in log.unread]
        if others := len(group) - 1:
            unread.append(f"the values of {count(others, 'other writer')} at the same time")
        kept.append(replace(max(group, key=len), unread=unread))
    return kept


def _with_epochs(log: Log) -> Log:
    """Lightning and the Trainer log the epoch as a scalar, beside each of their values."""
    clock = log.series.get("epoch") or log.series.get("train/epoch")
    if not clock or clock.axis != "step":
        return log
    series = {name: own for name, own in log.series.items() if own is not clock}
    for name, own in series.items():
        # Much smaller steps are not steps: the script has logged those values by epoch.
        if own.axis == "step" and 2 * own.steps[-1] >= clock.steps[-1]:
            places = (max(bisect_right(clock.steps, step) - 1, 0) for step in own.steps)
            series[name] = replace(own, epochs=array("d", map(clock.values.__getitem__, places)))
    others = {clock.name: Tally(len(clock), clock.values[-1]), **log.others}
    return replace(log, series=series, others=others)


def _scalar(value: Any) -> float | None:
    """Return the number in a summary's value, or None for an image, a histogram or a text."""
    kind, tensor = value.WhichOneof("value"), value.tensor
    if kind != "tensor":
        return 0.0 if kind == "simple_value" else None
    is_scalar = all(dimension.size == 1 for dimension in tensor.tensor_shape.dim)
    if not is_scalar or value.metadata.plugin_data.plugin_name not in ("", "scalars"):
        return None
    data = tensor.tensor_content
    if tensor.dtype in (_HALF, _BFLOAT16):
        data = data or b"".join(struct.pack("<H", bits & 0xFFFF) for bits in tensor.half_val[:1])
        code, data = ("<e", data) if tensor.dtype == _HALF else ("<f", b"\0\0" + data)
    elif tensor.dtype in _DTYPES:
        field, code = _DTYPES[tensor.dtype]
        if numbers := getattr(tensor, field):
            return float(numbers[0])
    else:
        return None
    return float(struct.unpack(code, data)[0]) if len(data) == struct.calcsize(code) else None
