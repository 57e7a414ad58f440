"""Recognising URLs, and removing their credentials before they are shown or stored."""

import re

MAX_CONCURRENT_REQUESTS = 8
MAX_CONSECUTIVE_FAILURES = 16  # files in a row that could not be fetched
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")  # one letter would be a Windows drive
# A password may hold a slash; a port and a path with an @ in it are not a password.
_USER = re.compile(r"(?<=://)[^/\s?]*(?::(?![0-9]+/)[^\s@]*)?@(?=[^/@\s]*(?:[/\s?]|\Z))")
# A path may hold spaces. After one, only a `?` that a name and `=` follow starts a query.
_QUERY = re.compile(r"(\bhttps?://(?:[^\s?]*|[^\n?]*(?=\?[\w.-]+=)))\?[^\s'\"]*", re.I)


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def is_web(path: str) -> bool:
    return path.lower().startswith(("http://", "https://"))


def without_secrets(text: str) -> str:
    """Remove the user, password and query, which may be a signature, from each URL in a text."""
    return _QUERY.sub(r"\1", _USER.sub("", text)) if "://" in text else text
