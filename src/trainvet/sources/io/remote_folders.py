"""Listing folders and matching globs behind URLs. Each entry is described as by fsspec's `info`."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from trainvet.core.errors import TrainvetError
from trainvet.core.urls import is_web, join, split_query
from trainvet.sources.io import web
from trainvet.sources.io.drivers import filesystem
from trainvet.sources.io.retries import with_retries

Entries = dict[str, dict[str, Any]]

_MAX_WEB_DEPTH = 32  # a link to a folder above it makes an endless tree
_WEB_FILE = {"type": "file", "size": None}  # an index page gives only names
_FOLDER = {"type": "directory", "size": 0}


def is_folder(info: dict[str, Any]) -> bool:
    return bool(info["type"] == "directory")


def entries(folder: str) -> Entries:
    """Return a folder's entries by name. For HTTP they are the links of its index page."""
    if is_web(folder):
        links = with_retries(folder, partial(web.links, folder))
        return {name: _FOLDER if is_inner else _WEB_FILE for name, is_inner in links.items()}
    fs, path = filesystem(folder)
    return _by_name(with_retries(folder, partial(fs.ls, path, detail=True)), path)


def files_under(folder: str) -> Entries:
    """Return the files at any depth that are not hidden, by URL."""
    if is_web(folder):
        return dict.fromkeys(sorted(_walk_web(folder, 0)), _WEB_FILE)
    fs, path = filesystem(folder)
    found = _by_name(list(with_retries(folder, partial(fs.find, path, detail=True)).values()), path)
    visible = (name for name in found if "/." not in f"/{name}" and not is_folder(found[name]))
    return {join(folder, name): found[name] for name in visible}


def matches(pattern: str) -> Entries:
    """Return what a glob matches, by URL."""
    if is_web(pattern):
        address, query = split_query(pattern)
        scheme, _, host, *parts = address.rstrip("/").split("/")
        first = next(n for n, part in enumerate(parts) if re.search(r"[*[]", part))
        folder = "/".join([scheme, "", host, *parts[:first], query])
        return dict(sorted(_match_web(folder, parts[first:]), key=lambda match: match[0]))
    fs, path = filesystem(pattern)
    folder, fs_folder = (re.split(r"[*?[]", p)[0].rpartition("/")[0] for p in (pattern, path))
    found = with_retries(pattern, partial(fs.glob, path, detail=True))
    named = _by_name([info | {"name": name} for name, info in found.items()], fs_folder)
    return {f"{folder}/{name}": info for name, info in named.items()}


def _by_name(listed: list[dict[str, Any]], folder: str) -> Entries:
    """Name a bucket's objects from `folder` on, and tell folder markers from files.

    A marker is an empty object whose key is a folder's: with a slash from the S3 console, with
    `_$folder$` from Hadoop, and bare from some mounts.
    """
    prefix = folder.rstrip("/") + "/" if folder else ""
    keys = [info["name"] for info in listed]
    folders = {
        key[: slash.start()] for key in keys for slash in re.finditer(r"/|_\$folder\$$", key)
    }
    folders |= {info["name"] for info in listed if is_folder(info)}
    found = {}
    for info in listed:
        key = info["name"].rstrip("/").removesuffix("_$folder$")
        if key.startswith(prefix) and key != prefix:
            found[key.removeprefix(prefix)] = (
                _FOLDER if key in folders and not info["size"] else info
            )
    return found


def _walk_web(folder: str, depth: int) -> Iterator[str]:
    """A subfolder that cannot be listed is yielded like a file, so that it is reported."""
    try:
        found = entries(folder)
    except TrainvetError as error:
        if error.is_fatal or not depth:
            raise
        yield folder
        return
    for name, info in found.items():
        url = join(folder, name, is_folder=is_folder(info))
        if "/." not in f"/{name}":
            is_entered = is_folder(info) and depth < _MAX_WEB_DEPTH
            yield from _walk_web(url, depth + 1) if is_entered else [url]


def _match_web(folder: str, parts: list[str], depth: int = 0) -> Iterator[tuple[str, Any]]:
    from urllib.parse import unquote

    first, *rest = parts
    wanted = unquote(re.sub("(?i)%5B", "[[]", first))
    if is_recursive := first == "**" and rest:
        yield from _match_web(folder, rest, depth)
    for name, info in entries(folder).items():
        url = join(folder, name, is_folder=is_folder(info))
        if not fnmatchcase(name, wanted) or (name.startswith(".") and not first.startswith(".")):
            continue
        if not rest:
            yield url, info
        elif is_folder(info) and depth < _MAX_WEB_DEPTH:
            yield from _match_web(url, parts if is_recursive else rest, depth + 1)
