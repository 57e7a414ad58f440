"""Files and folders, whether a path or a URL names them. fsspec is imported only for a URL."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainvet.core.errors import TrainvetError
from trainvet.core.storage import Listed
from trainvet.core.urls import is_url
from trainvet.sources.files import LocalFile, explain

if TYPE_CHECKING:
    from trainvet.sources.remote import RemoteFile


def open_place(path: str) -> LocalFile | RemoteFile:
    if not is_url(path):
        return LocalFile(path)
    from trainvet.sources.remote import RemoteFile

    return RemoteFile(path)


def is_folder(path: str) -> bool:
    """On the web, only a URL that ends in a slash is one."""
    if not is_url(path):
        return os.path.isdir(path)
    from trainvet.sources import remote

    if remote.is_web(path):
        return path.endswith("/")
    try:
        return bool(remote.details(path)["type"] == "directory")
    except TrainvetError as error:
        if error.code == "not-found":
            return False
        raise


def contents(folder: str) -> dict[str, bool]:
    """Each name in it, in order and hidden ones too, with whether it is a folder."""
    if is_url(folder):
        from trainvet.sources import remote

        found = {name: info["type"] == "directory" for name, info in remote.entries(folder).items()}
    else:
        try:
            found = {name: os.path.isdir(os.path.join(folder, name)) for name in os.listdir(folder)}
        except OSError as error:
            raise explain(error, folder) from None
    return dict(sorted(found.items()))


def is_pattern(path: str) -> bool:
    """On the web a `?` starts a query."""
    if is_url(path):
        return glob.has_magic(
            path.partition("://")[2].partition("/")[2].partition("?")[0]
            if path.startswith("http")
            else path
        )
    return glob.has_magic(path) and not os.path.lexists(path)


def matches(pattern: str) -> list[str]:
    if is_url(pattern):
        from trainvet.sources import remote

        found = remote.matches(pattern)
    else:  # Brackets are commoner in folder names than in patterns, so they get a second reading.
        found = glob.glob(pattern, recursive=True) or glob.glob(
            pattern.replace("[", "[[]"), recursive=True
        )
    if not found:
        raise TrainvetError("not-found", "no file matches this pattern", "Check the path.", pattern)
    return sorted(found)


def listed(path: str, *, may_fail: bool = False) -> Listed:
    if is_url(path):
        from trainvet.sources import remote

        return _of_remote(path, remote.details(path))
    try:
        status = os.stat(path)
    except OSError as error:
        if may_fail:  # it will say why as it is opened
            return Listed(path, 0, "")
        raise explain(error, path) from None
    return Listed(path, status.st_size, f"{status.st_size} {status.st_mtime_ns}")


def _of_remote(url: str, info: dict[str, object]) -> Listed:
    from trainvet.sources.remote import version_of

    version = version_of(info)
    return Listed(url, int(str(info.get("size") or 0)), "" if version.endswith(" ") else version)


def files_under(folder: str) -> Iterator[Listed]:
    """At any depth, without hidden ones. What cannot be listed is given too, to fail on opening."""
    if is_url(folder):
        from trainvet.sources import remote

        for name, info in remote.entries(folder, is_deep=True).items():
            if info["type"] != "directory" and "/." not in f"/{name}":
                url = f"{folder.rstrip('/')}/{name}"
                # An index page on the web gives only names.
                yield listed(url) if info["size"] is None else _of_remote(url, info)
        return
    entered, stack = set(), [folder]
    while stack:
        path = stack.pop()
        try:
            if not os.path.isdir(path):
                yield listed(path)
            elif (real := os.path.realpath(path)) not in entered:  # links can form a loop
                entered.add(real)
                stack += [os.path.join(path, n) for n in contents(path) if not n.startswith(".")]
        except TrainvetError:
            yield Listed(path, 0, "")
