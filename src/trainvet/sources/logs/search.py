"""Finding the logs in a folder, and those that may belong to the checkpoints in one.

Which of them do belong is decided when they are joined. Folders with the checkpoints of another
run are never entered.
"""

import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Literal, NamedTuple

from trainvet.core.errors import TrainvetError, UnknownFormatError, error_for
from trainvet.core.text import natural_key
from trainvet.core.urls import file_name, is_url, parent
from trainvet.core.watch_log import NAME_PATTERN
from trainvet.sources.bounds import read_up_to
from trainvet.sources.io.locations import is_folder, open_location
from trainvet.sources.layouts.layout import Folder
from trainvet.sources.logs import names
from trainvet.sources.registry import FORMATS

IsMetric = Callable[[str], bool]
# "own" is in the run's folder, "near" in a folder of logs that other runs may share, and "far"
# in one further up.
Distance = Literal["own", "near", "far"]

MAX_ENTRIES = 200  # that are looked at in a folder, which may hold a whole dataset
_MAX_OWN_ENTRIES = 20_000  # in a folder with the checkpoints, or above them
_MAX_DEPTH = 3  # as in logs/name/version_0


class Candidate(NamedTuple):
    path: str
    distance: Distance

    def overlaps(self, since: float, until: float) -> bool:
        """Whether it may have been written at that time, judging without reading it."""
        if is_url(self.path):
            return True
        files = [self.path] if os.path.isfile(self.path) else _event_files(self.path)
        with suppress(OSError, ValueError):
            return _started(files) <= until and max(map(os.path.getmtime, files)) >= since
        return False


def logs_at(path: str, is_metric: IsMetric) -> list[str]:
    """Return the file if it is a log, or the logs in a folder, the oldest first."""
    from trainvet.sources.logs.registry import format_by_name, identify

    with suppress(TrainvetError):  # opening it will give the reason
        if not is_folder(path):
            return [path] if format_by_name(path) or identify(open_location(path)) else []
        search = _Search(is_metric, with_watch=True)
        return oldest_first(search.below(Folder(path), _MAX_DEPTH, is_shared=True))
    return []


def in_place_of_tensors(path: str, error: TrainvetError) -> TrainvetError:
    """Return the error for what a command that reads tensors could not open, if it is a log."""
    from trainvet.sources.logs.registry import identify

    with suppress(TrainvetError):
        if not is_folder(path) and (found := identify(open_location(path))):
            hint = "Use `trainvet info` for its curves, or `trainvet compare` on its run."
            return UnknownFormatError(f"it is {found[0].title}, with no tensors", hint, path)
        if is_folder(path) and not _is_a_run(Folder(path)) and logs_at(path, bool):
            hint = f"{error.hint} `trainvet info` draws the curves of its log."
            return error_for(error.code, error.message, hint, error.file)
    return error


def logs_around(
    home: str, checkpoints: Collection[str], named: str | None, is_metric: IsMetric
) -> list[Candidate]:
    """Return the logs that may be of the checkpoints in `home`, except those of `watch`.

    `named` is the folder that the user has called the run's.
    """
    search = _Search(is_metric)
    search.passed = set(map(_real, checkpoints))
    if not (folder := listed(home, _MAX_OWN_ENTRIES)):
        return []
    found: dict[str, Distance] = dict.fromkeys(search.below(folder, _MAX_DEPTH), "own")
    is_inner = _is_for_checkpoints(folder)
    # Listing a URL costs a request, and the folder above may be a whole bucket.
    if (is_inner or not is_url(home)) and (above := search.go_above(folder)):
        is_run = is_inner or (named is not None and _real(named) == _real(above.path))
        run_name = above.name if is_inner else folder.name
        found |= search.beside(above, run_name, is_run=is_run)
        is_nested = is_inner or _is_for_checkpoints(above)
        if is_nested and not is_url(home) and (top := search.go_above(above)):
            is_named = named is not None and _real(named) == _real(top.path)
            found |= search.beside(top, run_name, is_run=is_named and not is_inner)
    return [Candidate(p if is_url(p) else os.path.normpath(p), d) for p, d in found.items()]


class _Search:
    def __init__(self, is_metric: IsMetric, *, with_watch: bool = False) -> None:
        self._is_metric, self._with_watch = is_metric, with_watch
        self.passed: set[str] = set()

    def go_above(self, folder: Folder) -> Folder | None:
        self.passed.add(_real(path := folder.path))
        above = parent(path) if is_url(path) else os.path.normpath(os.path.join(path, os.pardir))
        return listed(above, _MAX_OWN_ENTRIES)

    def beside(self, folder: Folder, run_name: str, *, is_run: bool) -> dict[str, Distance]:
        """Return the logs in a folder above the checkpoints, which may be the run's own folder."""
        found: dict[str, Distance] = dict.fromkeys(self.inside(folder) if is_run else (), "own")
        for inner in self.subfolders(folder, names.LOG_FOLDER):
            for log in self.below(inner, _MAX_DEPTH - 1, is_shared=True):
                path = re.split(r"[/\\]", log.removeprefix(inner.path).strip("/\\"))
                # As in checkpoints/NAME beside runs/NAME or logs/NAME.csv.
                is_mirrored = run_name in (*path, path[-1].rpartition(".")[0])
                is_direct = log == inner.path or inner.is_subfolder.get(path[0]) is False
                is_own = is_mirrored or (is_run and is_direct)
                found[log] = "own" if is_own else "near" if is_run else "far"
        return found

    def below(self, folder: Folder, depth: int, *, is_shared: bool = False) -> list[str]:
        """Outside of folders of logs, only the event files of direct subfolders are taken."""
        logs, parts = self.inside(folder), _parts_of(folder)
        pattern = names.LOG_FOLDER if is_url(folder.path) and not is_shared else ".*"
        for inner in self.subfolders(folder, pattern) if depth else ():
            if inner.name in parts:
                continue
            if is_shared or re.fullmatch(names.LOG_FOLDER, inner.name):
                # The subfolders of a folder with event files are `add_hparams`' or the profiler's.
                if not (folder.matching(names.EVENT_FILE) and re.match(r"[0-9]{9}", inner.name)):
                    logs += self.below(inner, depth - 1, is_shared=True)
            elif inner.matching(names.EVENT_FILE) and not folder.matching(names.EVENT_FILE):
                logs.append(inner.path)
            elif "vis_data" in inner.names:  # mmengine's, below a folder named for the time
                logs += self.below(inner, 1)
        return logs

    def inside(self, folder: Folder) -> list[str]:
        has_events = folder.matching(names.EVENT_FILE) or _parts_of(folder)
        files = (n for n in folder.matching(names.TEXT_LOG) if not folder.is_subfolder[n])
        logs = [folder.path] if has_events else []
        logs += (folder.path_of(n) for n in islice(files, MAX_ENTRIES) if self._is_log(folder, n))
        if names.TRAINER_STATE in folder.names:
            logs.append(folder.path_of(names.TRAINER_STATE))
        return logs

    def subfolders(self, folder: Folder, pattern: str) -> Iterator[Folder]:
        paths = (folder.path_of(n) for n in folder.matching(pattern) if folder.is_subfolder[n])
        others = (p for p in paths if _real(p) not in self.passed)
        for path in islice(others, MAX_ENTRIES):
            if (inner := listed(path)) and (self._with_watch or not _is_a_run(inner)):
                yield inner

    def _is_log(self, folder: Folder, name: str) -> bool:
        from trainvet.sources.logs.registry import identify

        if NAME_PATTERN.fullmatch(name):
            return self._with_watch
        is_named = re.fullmatch(names.KNOWN_LOG, name) is not None
        if not is_named and re.search(names.DATA_FILE, name):
            return False
        with suppress(TrainvetError):
            file = open_location(folder.path_of(name))
            if found := identify(file):
                return is_named or any(map(self._is_metric, found[1]))
            return is_named and b"\0" in read_up_to(file, 0, 8)  # reading it says what is wrong
        return False


def _parts_of(folder: Folder) -> list[str]:
    """Return the subfolders whose event files are read together with the folder's own."""
    splits = [name for name in folder.matching(names.SPLIT_FOLDER) if folder.is_subfolder[name]]
    if not folder.matching(names.EVENT_FILE):
        inner = filter(None, (listed(folder.path_of(name)) for name in splits))
        return [f.name for f in inner if f.matching(names.EVENT_FILE) and not _is_a_run(f)]
    from trainvet.sources.logs.tensorboard import parts_of

    return parts_of(folder)


def _is_a_run(folder: Folder) -> bool:
    """Whether it has checkpoints, whose logs are then their own."""
    inner = (name for name in folder.matching(names.CHECKPOINT_FOLDER) if folder.is_subfolder[name])
    has_files = any(FORMATS.is_named_like(name, "checkpoint") for name in folder.names)
    return has_files or any(inner) or any(folder.is_subfolder[name] for name in folder.saves)


class _FirstEntries(Folder):
    """The first entries of a local folder, which may hold a whole dataset."""

    def __init__(self, path: str, limit: int) -> None:
        self.path, self.name, self._subfolders = path, os.path.basename(os.path.abspath(path)), {}
        with os.scandir(path) as entries:
            self.is_subfolder = dict(sorted((e.name, e.is_dir()) for e in islice(entries, limit)))
        self.names = [name for name in self.is_subfolder if not name.startswith(".")]

    def subfolder(self, name: str) -> Folder:
        return listed(self.path_of(name)) or super().subfolder(name)  # which raises the reason


def listed(path: str, limit: int = MAX_ENTRIES) -> Folder | None:
    """Return None for a folder that cannot be listed."""
    with suppress(TrainvetError, OSError, ValueError):
        return Folder(path) if is_url(path) else _FirstEntries(path, limit)
    return None


def _is_for_checkpoints(folder: Folder) -> bool:
    return re.fullmatch(names.CHECKPOINT_FOLDER, folder.name) is not None


def _real(path: str) -> str:
    return path.rstrip("/") if is_url(path) else os.path.abspath(path)


def _event_files(path: str) -> list[str]:
    """Return those in a folder and in its direct subfolders."""
    if not (folder := listed(path)):
        return []
    inner = (listed(folder.path_of(name)) for name in folder.names if folder.is_subfolder[name])
    return [f.path_of(n) for f in (folder, *inner) if f for n in f.matching(names.EVENT_FILE)]


def _started(files: list[str]) -> int:
    """The name of an event file has the second in which it was opened."""
    starts = (re.search(r"tfevents\.([0-9]{9,10})\b", file_name(file)) for file in files)
    return min((int(found[1]) for found in starts if found), default=0)


def oldest_first(logs: list[str]) -> list[str]:
    """Otherwise by name: version_2 before version_10, and watch-log.csv before watch-log-2.csv."""

    def age(log: str) -> tuple[object, ...]:
        started = _started(_event_files(log)) if os.path.isdir(log) else 0
        return started, natural_key(log.removesuffix(".csv"))

    return sorted(logs, key=age)
