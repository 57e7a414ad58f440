"""Taking a path or URL apart, joining it, and removing its credentials before it is shown.

Names are always plain text. Only an HTTP URL has a query and percent-encoding: in a bucket's
keys, `?`, `#` and `%` are ordinary characters.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable

MAX_CONCURRENT_REQUESTS = 8
MAX_CONSECUTIVE_FAILURES = 16  # files in a row that could not be fetched
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")  # one letter would be a Windows drive
# A password may hold a slash; a port and a path with an @ in it are not a password.
_USER = re.compile(r"(?<=://)[^/\s?]*(?::(?![0-9]+/)[^\s@]*)?@(?=[^/@\s]*(?:[/\s?]|\Z))")
# After a space in a path, or in a bucket's key, `?` starts a query only before a name and `=`.
_BEFORE_QUERY = r"\bhttps?://[^\s?]*|://[^\n?]*(?=\?[\w.-]+=)"
# A space or a quote ends a query, unless another of its parameters follows.
_IN_QUERY = r"""[^\s'"]|[ '"](?=(?:(?!://).){0,500}?&[\w.-]+=)"""
_QUERY = re.compile(rf"({_BEFORE_QUERY})\?(?:{_IN_QUERY})*", re.I)


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def is_web(path: str) -> bool:
    return path.lower().startswith(("http://", "https://"))


def without_secrets(text: str) -> str:
    """Remove the user, password and query, which may be a signature, from each URL in a text."""
    return _QUERY.sub(r"\1", _USER.sub("", text)) if "://" in text else text


def split_query(path: str) -> tuple[str, str]:
    """Split an HTTP URL before its query or fragment. Any other path has neither."""
    start = re.search(r"[?#]", path) if is_web(path) else None
    return (path[: start.start()], path[start.start() :]) if start else (path, "")


def join(folder: str, name: str, *, is_folder: bool = False) -> str:
    """Return the path of `name`, which may hold slashes, in a folder.

    An HTTP URL keeps its query, since a token for a folder is also needed for its files.
    It ends in a slash if `is_folder`, as nothing else marks a folder on the web.
    """
    if not is_url(folder):
        return os.path.join(folder, name)
    address, query = split_query(folder)
    if is_web(folder):
        from urllib.parse import quote

        name = quote(name, safe="/=,", errors="surrogateescape") + ("/" if is_folder else "")
    return f"{address.removesuffix('/')}/{name}{query}"


def parent(path: str) -> str:
    """Return the folder that a path is in. As from `os.path.dirname`, it may be empty."""
    if not is_url(path):
        return os.path.dirname(path.rstrip("/" + os.sep) or path)
    address, query = split_query(path)
    scheme, _, rest = address.partition("://")
    if is_web(path):
        return f"{scheme}://{rest.rstrip('/').rsplit('/', 1)[0]}/{query}"
    return f"{scheme}://{rest.rstrip('/').rpartition('/')[0]}"


def file_name(path: str) -> str:
    """Return the name of a file or folder, also if it ends in a slash."""
    if not is_url(path):
        return os.path.basename(path.rstrip("/" + os.sep))
    if not is_web(path):
        return path.partition("://")[2].rstrip("/").rpartition("/")[2]
    from urllib.parse import unquote

    below_host = split_query(path)[0].partition("://")[2].partition("/")[2]
    return unquote(below_host.rstrip("/").rpartition("/")[2], errors="surrogateescape")


def labels(paths: Iterable[str]) -> dict[str, str]:
    """Return a different name for each different path, with no secret in it.

    URLs that differ only in their secrets end in `#1`, `#2`... in the order given.
    """
    names = {path: without_secrets(path) for path in paths}
    totals, seen = Counter(names.values()), Counter[str]()
    for path, name in names.items():
        if totals[name] > 1:
            seen[name] += 1
            names[path] = f"{name}#{seen[name]}"
    return names
