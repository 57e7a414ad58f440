"""Files and folders, whether a path or a URL names them. fsspec is imported only for a URL."""

import glob
import os
from collections.abc import Iterator
from typing import Any

from trainvet.core.errors import NetworkError, NotFoundError, TrainvetError
from trainvet.core.storage import FileInfo
from trainvet.core.urls import (
    MAX_CONCURRENT_REQUESTS,
    MAX_CONSECUTIVE_FAILURES,
    is_url,
    is_web,
    join,
    split_query,
)
from trainvet.sources.io import remote
from trainvet.sources.io.local import LocalFile, read_error

_NO_MATCH = "no file matches this pattern"


def open_location(path: str) -> LocalFile | remote.RemoteFile:
    return remote.RemoteFile(path) if is_url(path) else LocalFile(path)


def is_folder(path: str) -> bool:
    """Return whether the path is a folder. An HTTP URL is one only if it ends in a slash."""
    if not is_url(path):
        return os.path.isdir(path)
    if is_web(path):
        return split_query(path)[0].endswith("/")
    try:
        return bool(remote.details(path)["type"] == "directory")
    except NotFoundError:
        return False


def list_folder(folder: str) -> dict[str, bool]:
    """Return whether each entry is a folder, by name: sorted, and including hidden ones."""
    if is_url(folder):
        found = {name: info["type"] == "directory" for name, info in remote.entries(folder).items()}
    else:
        try:
            found = {name: os.path.isdir(os.path.join(folder, name)) for name in os.listdir(folder)}
        except OSError as error:
            raise read_error(error, folder) from None
    return dict(sorted(found.items()))


def is_pattern(path: str) -> bool:
    """Return whether the path is a glob. In an HTTP URL, `?` starts a query."""
    if is_web(path):
        return glob.has_magic(path.partition("://")[2].partition("/")[2].partition("?")[0])
    return glob.has_magic(path) and not os.path.lexists(path)


def matches(pattern: str) -> list[str]:
    if is_url(pattern):
        found = list(remote.matches(pattern))
    else:  # Brackets are more common in folder names than in patterns, so try them literally too.
        literal = pattern.replace("[", "[[]")
        found = glob.glob(pattern, recursive=True) or glob.glob(literal, recursive=True)
    if not found:
        raise NotFoundError(_NO_MATCH, file=pattern)
    return sorted(found)


def list_files(path: str) -> Iterator[FileInfo]:
    """Yield the files in a folder at any depth, those that a glob matches, or the one named."""
    if not is_pattern(path):
        yield from files_under(path) if is_folder(path) else [file_info(path)]
    elif not is_url(path):
        for match in matches(path):
            yield from files_under(match)
    else:
        if not (found := remote.matches(path)):
            raise NotFoundError(_NO_MATCH, file=path)
        yield from _remote_files(found)
        for url, info in found.items():
            if info["type"] == "directory":
                yield from files_under(url.rstrip("/") + "/")


def file_info(path: str) -> FileInfo:
    if is_url(path):
        return _remote_info(path, remote.details(path))
    try:
        status = os.stat(path)
    except OSError as error:
        raise read_error(error, path) from None
    return FileInfo(path, status.st_size, f"{status.st_size} {status.st_mtime_ns}")


def _remote_info(url: str, info: dict[str, Any]) -> FileInfo:
    version = remote.version_of(info)
    return FileInfo(url, int(info.get("size") or 0), "" if version.endswith(" ") else version)


def _remote_files(found: dict[str, dict[str, Any]]) -> Iterator[FileInfo]:
    """Yield each file's details. An HTTP index page has only names, so each needs a request."""
    from trainvet.parallel.threads import Threads

    files = {url: info for url, info in found.items() if info["type"] != "directory"}
    yield from (_remote_info(url, info) for url, info in files.items() if info["size"] is not None)
    unknown = [url for url, info in files.items() if info["size"] is None]
    with Threads(MAX_CONCURRENT_REQUESTS) as pool:
        for start in range(0, len(unknown), MAX_CONSECUTIVE_FAILURES):
            batch = unknown[start : start + MAX_CONSECUTIVE_FAILURES]
            futures = {url: pool.submit(file_info, url) for url in batch}
            errors = [future.exception() for future in futures.values()]
            is_outage = sum(isinstance(e, NetworkError) for e in errors) == MAX_CONSECUTIVE_FAILURES
            for (url, future), error in zip(futures.items(), errors, strict=True):
                fails_later = isinstance(error, TrainvetError) and not is_outage
                yield FileInfo(url, 0, "") if fails_later else future.result()


def files_under(folder: str) -> Iterator[FileInfo]:
    """Yield all files that are not hidden. An unlistable path is included, to fail on opening."""
    if is_url(folder):
        found = remote.entries(folder, is_deep=True).items()
        visible = {name: info for name, info in found if "/." not in f"/{name}"}
        yield from _remote_files({join(folder, n): info for n, info in visible.items()})
        return
    entered, stack = set(), [folder]
    while stack:
        path = stack.pop()
        try:
            if not os.path.isdir(path):
                yield file_info(path)
            elif (real := os.path.realpath(path)) not in entered:  # links can form a loop
                entered.add(real)
                stack += [os.path.join(path, n) for n in list_folder(path) if not n.startswith(".")]
        except TrainvetError:
            yield FileInfo(path, 0, "")
